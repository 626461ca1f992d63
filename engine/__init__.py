"""From a source and its options to a loaded program."""

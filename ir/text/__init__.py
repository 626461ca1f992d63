"""The text form of dims, types and graphs."""

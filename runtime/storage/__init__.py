"""What is kept on disk: the cache, and the container of a program."""

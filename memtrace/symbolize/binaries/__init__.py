"""Finding the file behind a mapping, for a running process or for a recording."""

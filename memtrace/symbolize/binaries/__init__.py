"""Finding the binary behind a mapping, and building its symbol table."""

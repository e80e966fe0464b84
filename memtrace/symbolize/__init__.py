"""From an address to a name: the mapping, the file, the function or the variable."""

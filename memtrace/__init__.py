"""Where a Linux program's memory accesses go."""

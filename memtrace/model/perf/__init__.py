"""The structures and constants of the kernel's perf ABI, as plain data."""

"""The data types that every other package shares. Nothing here does I/O.

Start with `samples` (a batch of columns), `fields` (the columns that exist) and `stream` (what a
run yields). `perf` mirrors the kernel's ABI, and `program` describes the profiled program.
"""

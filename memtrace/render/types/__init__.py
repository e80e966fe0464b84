"""The output of `memtrace types`, as annotated source text or as JSON."""

"""Output formats of `memtrace advise`."""

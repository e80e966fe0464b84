"""Type inference: which member of which type a sampled instruction accesses.

This is memtrace's counterpart of perf's data type profiling. It runs in the DWARF worker process
(`worker`), and `providers` turns its answers into fields. Start reading at `accesses`, which
describes the steps for an instruction; `statics` does the same job for a data address.
"""

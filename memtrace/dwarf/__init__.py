"""Source lines, inlined functions, variables and types, read from a binary's DWARF.

The package has two halves. In memtrace's own process, `providers` fills columns such as `srcline`
through `registry`, `debug_info` and `worker.client`. The modules that call libdw run in an
unprivileged worker process, because libdw is not safe to use on untrusted files: `worker.server`
answers the requests of `worker.protocol`, and `program` is the starting point for one binary.
"""

"""Reading and writing perf.data, the only format that memtrace stores.

A file is read in stages. `header` and `description` describe its events. `blocks` and `framing` cut
its data into blocks of records, which `parser` and `decode` turn into columns. `rounds` puts
those in time order, and `reader` drives it all. `writer` and `encode` do the reverse, and
`extras` holds what memtrace stores beyond perf's own format.
"""

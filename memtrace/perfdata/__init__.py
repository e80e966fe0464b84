"""Reading and writing perf.data, the only format that memtrace stores.

A file is read in stages. `header` and `metadata` describe its events. `blocks` and `framing` cut
its data into blocks of records, which `parser` and `decode` turn into columns. `ordering` puts
those in time order, and `reader` drives it all. `writer` and `encode` do the reverse, and
`extension` holds what memtrace stores beyond perf's own format.
"""

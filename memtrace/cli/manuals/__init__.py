"""Man pages and shell completion, generated from the command line's own parsers.

`python -m memtrace.cli.manuals DIR` writes them under DIR, laid out as in /usr/share.
"""

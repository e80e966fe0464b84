"""The views that run until they are stopped: memtop, and the Prometheus endpoint (`metrics`).

memtop keeps its data apart from its display. `intervals` sums the batches of a run, and `frames`
keeps a sliding window of those sums, with statistics from `processes`. `views` turns a frame into
tables, `screen` and `draw` turn those into lines of text, and `terminal` shows them. `watch` is the
event loop, and `keys` handles the keyboard.
"""

"""Symbolization: from an address to its mapping, file, function or variable.

Start with `symbolizer`, which follows a run's sideband records. `lookup` splits a batch by process
image, `resolve` looks up the addresses of one image, and `providers` turns the results into
columns. `binaries/`, `buildid/` and `jit/` find the files that hold the names.
"""

"""The command line. `main` dispatches to a module in `commands/`, and the rest is shared by those.

A command parses its options (`options`, `values`), opens its destination (`output`), iterates over
a `Session`, and hands the batches to an analysis and the result to a renderer.
"""

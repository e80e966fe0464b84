"""Analyses, which turn `Samples` into plain results. Formatting them is left to `render`."""

"""Compiling, loading and attaching BPF programs, and access to their maps."""

"""Compiling, loading and attaching BPF programs, and access to their maps."""

from collections.abc import Callable

# Each is called just before bcc compiles a program that is not in the cache, which takes seconds.
compile_listeners: list[Callable[[], None]] = []

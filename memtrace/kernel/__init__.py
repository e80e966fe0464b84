"""Thin wrappers around the Linux interfaces that memtrace uses, one subject to a module.

`bpf/` compiles and loads BPF programs, `perf/` opens perf events and reads their ring buffers, and
`proc/` reads /proc and /sys. Nothing here knows what a report is.
"""

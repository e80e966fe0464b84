"""Live sampling: builds a run's BPF program, attaches it, and turns its output into batches.

Start with capture.py. The program's C source is in bpf/.
"""

"""Unwinds the user stacks of x86-64 programs, with no need for frame pointers.

`tables` turns a binary into an unwind rule for each byte of code. It takes them from the DWARF call
frame information (`cfi`), or from the code itself where there is none (`fallback`). bpf/unwind.c
applies the rules in the kernel, and `live` keeps it supplied. `walk` applies the same rules in
Python, to copies of stacks that BPF could not finish or that perf recorded.
"""

"""The timer source, which finds memory accesses without a PMU.

A cpu-clock event interrupts the program, and the data address is computed from the saved registers
and the interrupted code. Python decodes each piece of code once into a *recipe* (`recipe`, `x86/`)
and stores it in a table (`table`), from which bpf/timer.c evaluates it for later samples. Samples
that arrive before their recipe are finished in Python (`deferred`). See docs/timer.md.
"""

"""The timer's analysis of x86-64 code, built on `memtrace.x86`.

`attribution` chooses the access that a sample is charged to, and `addresses` turns that access into
a recipe by symbolic execution (`symbolic` and `values`). The other modules describe the loop around
an access, and calibrate the machine, for the estimate of waiting time.
"""

"""`memtrace doctor`: what works on this machine, why the rest does not, and how to fix it.

`machine` checks the kernel, privileges and settings, and `sources` tries to start each source.
`selftest` samples the program in `workload`, and compares the samples with what it really did.
"""

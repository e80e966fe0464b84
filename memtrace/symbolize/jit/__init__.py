"""Names for JIT-compiled code, from the perf maps and jitdump files that runtimes write."""

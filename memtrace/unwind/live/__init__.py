"""The Python end of bpf/unwind.c: it supplies unwinding rules and receives the stacks."""

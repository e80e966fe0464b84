"""Live sampling: targets, the BPF program, draining and accounting."""

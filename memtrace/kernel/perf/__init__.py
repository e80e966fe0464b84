"""perf_event_open(2) and what is built on it: PMUs, ring buffers and uprobes."""

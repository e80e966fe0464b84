"""Address spaces and process trees over time, rebuilt from perf's mmap, comm and task records."""

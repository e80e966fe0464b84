"""Finds and stores files by build id: debug files, perf's build-id cache, and debuginfod."""

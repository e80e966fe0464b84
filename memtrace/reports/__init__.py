"""Grouping and rendering. Nothing here makes a system call."""

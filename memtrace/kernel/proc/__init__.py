"""The state of running processes, from /proc and netlink."""

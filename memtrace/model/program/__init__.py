"""Plain data that describes the profiled program: its types, allocations and mappings."""

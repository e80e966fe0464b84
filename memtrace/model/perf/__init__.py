"""The kernel's perf ABI as data: event attributes, sideband records and data_src."""

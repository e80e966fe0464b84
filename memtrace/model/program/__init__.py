"""Facts about the profiled program, which lower layers produce and the analyses read."""

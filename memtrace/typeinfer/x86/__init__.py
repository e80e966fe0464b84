"""The part of type inference that interprets x86-64 instructions."""

"""The outputs that print every sample in one of perf's formats: `script`, `dump` and `-D`."""

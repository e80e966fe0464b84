"""The per-sample outputs that follow perf's formats: `script`, `dump` and `report -D`."""

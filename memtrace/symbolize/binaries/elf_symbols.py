"""The old path of a module, until allocations/ follows its move."""

from memtrace.elf.symbols import function_starts as function_starts  # OBSOLETE

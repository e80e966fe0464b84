from memtrace.elf.symbols import function_starts as function_starts  # OBSOLETE

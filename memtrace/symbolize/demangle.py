from memtrace.elf.demangle import demangle as demangle  # OBSOLETE

"""Names for addresses: address spaces over time, ELF files, kallsyms and JIT maps."""

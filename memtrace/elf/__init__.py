"""The reader of ELF binaries. Other packages use it through `memtrace.elf.file.ElfFile`."""

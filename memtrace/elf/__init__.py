"""The reader of ELF binaries.

`headers` parses segments and sections, and `file.Elf` adds symbols, relocations and PLT stubs.
`symbols` merges all of a binary's sources of names into one `symbol_table.SymbolTable`.
"""

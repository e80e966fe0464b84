"""Recognises the programs that a uprobe could crash, so that they are given none."""

import os
import re

from memtrace.elf.file import Elf

_BINARY_TRANSLATORS = re.compile(
    r"valgrind(\.bin)?|\w+-amd64-linux|vgpreload_.*|qemu-(x86_64|i386)(-static)?"
    r"|libdynamorio\.so.*|drrun|pinbin|rr|librrpreload\.so"
)


def why_unsafe(elf: Elf, path: str) -> str | None:
    """Return the reason why a process that maps this file must get no probes, if there is one."""
    if not elf.is_x86_64:
        return "it is not x86-64 code"
    if _BINARY_TRANSLATORS.fullmatch(os.path.basename(path)):
        return "it runs a copy of the program's code, and would take a probe for a breakpoint"
    if any(elf.find_functions(("__tsan_init", "__msan_init"))):
        return "its sanitizer allows only a fixed layout of memory, and probes add a mapping"
    return None

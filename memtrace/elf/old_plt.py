"""Deleted once allocations/machinecode.py uses Elf.plt_imports."""

from memtrace.elf.file import Elf


def stubs(elf: Elf, _indirect: object) -> list[tuple[int, int, str]]:
    """Use Elf.plt_imports."""
    return [(at, elf.plt_stubs[at].end, f"{name}@plt") for at, name in elf.plt_imports.items()]

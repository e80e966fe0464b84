"""Checks that a file from a cache, a debug directory or a server is the build that is wanted.

Such a copy may be truncated, overwritten or stale. The search must then go on to the next copy,
and if none is sound, the user must be told what is wrong with which file.
"""

import contextlib

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError, same_build
from memtrace.files.untrusted import File


def elf_with_build_id(file: File | None, build_id: bytes) -> Elf | None:
    """Open a file as ELF if it has this build id, whether or not the rest of it is sound."""
    with contextlib.suppress(ElfError):
        if file and same_build((elf := Elf.of(file)).build_id, build_id[:20]):
            return elf
    return None


def find_defect(file: File, build_id: bytes) -> str:
    """Return "" if the file is a sound copy of a build, or else a phrase such as "is damaged"."""
    try:
        elf = Elf.of(file)
    except ElfError:
        return "is damaged (it has no valid ELF header)"
    if elf.damage:
        return f"is damaged ({elf.damage})"
    return "" if same_build(elf.build_id, build_id[:20]) else "is damaged or from another build"

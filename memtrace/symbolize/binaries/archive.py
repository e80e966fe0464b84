"""Finds the ELF file behind a mapping of code, even when it is a member of an archive.

A loader can only map a member that is stored uncompressed at a page boundary. So the format of the
archive (zip, APK, JAR, tar or a program's own) does not matter: the member's ELF header is found by
scanning backwards from the mapping, one page at a time.
"""

import contextlib
import mmap

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError
from memtrace.files.untrusted import File
from memtrace.model.perf.records import PROT_EXEC, Mmap

MAX_DISTANCE = 128 << 20  # The most bytes between a member's header and its code.
_SMALLEST_PAGE = 4096


def _has_code_at(elf: Elf, offset: int, length: int) -> bool:
    return elf.code_address(offset - elf.base, length) is not None


def elf_behind(file: File, record: Mmap) -> Elf | None:
    """Return the ELF file that has code at the mapped offset, or else `file` if that is ELF."""
    outer = None
    with contextlib.suppress(ElfError):
        outer = Elf.of(file)
        if _has_code_at(outer, record.offset, record.length):
            return outer
    # A JIT compiler's shared memory is not an archive, and scanning its many mappings is slow.
    is_shared_memory = record.flags & mmap.MAP_SHARED and record.path.startswith("/memfd:")
    if record.prot & PROT_EXEC and record.offset < file.size and not is_shared_memory:
        first = record.offset & -_SMALLEST_PAGE
        for base in range(first, max(first - MAX_DISTANCE, 0), -_SMALLEST_PAGE):
            with contextlib.suppress(ElfError, OSError):
                if file.read(base, 4) == b"\x7fELF":
                    member = Elf.of(file, base)
                    if _has_code_at(member, record.offset, record.length):
                        return member
    return outer

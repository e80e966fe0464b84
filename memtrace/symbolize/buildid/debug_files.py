"""Finds a binary's separate debug files: by build id, by .gnu_debuglink, and through debuginfod.

The places are those that gdb and perf search. Each is tried under several roots, so that the debug
files inside a container, or under --symfs, are found too.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError, string_at
from memtrace.files.untrusted import File, open_regular
from memtrace.symbolize.buildid import debuginfod
from memtrace.symbolize.buildid.verify import elf_with_build_id, find_defect

MAX_CHECKSUMMED = 2 << 30  # The largest file whose CRC is computed, in bytes.
_DEBUG_DIRECTORY = "/usr/lib/debug"


def _build_id_paths(build_id: bytes) -> list[str]:
    digits = build_id.hex()
    return [f"{_DEBUG_DIRECTORY}/.build-id/{digits[:2]}/{digits[2:]}.debug"] if digits else []


def _open_all(paths: Iterable[str], roots: Sequence[str]) -> Iterator[File]:
    for path in paths:
        for root in roots:
            if file := open_regular(path, root):
                file.check_privacy(path, root)
                yield file


def _read_debuglink(elf: Elf) -> tuple[str, int] | None:
    """Return the file name and the CRC in .gnu_debuglink."""
    section = elf.named.get(b".gnu_debuglink")
    with contextlib.suppress(ElfError):
        if section and 8 <= section.size <= 4096:
            data = elf.contents(section)
            return os.fsdecode(string_at(data, 0)), struct.unpack(elf.order + "I", data[-4:])[0]
    return None


def _crc32(file: File) -> int | None:
    if file.size > MAX_CHECKSUMMED:
        return None
    crc = 0
    for chunk in file.pieces():
        crc = zlib.crc32(chunk, crc)
    return crc


class DebugFiles:
    """The search for one binary's debug files. It implements `process.binary.DebugFileSource`.

    Candidates are opened at once, because their mount namespace may soon end. They are verified
    only when they are needed.
    """

    def __init__(self, elf: Elf, path: str, roots: Sequence[str], cached: Iterable[File]) -> None:
        """`cached` holds further candidates, from the build-id caches."""
        self.problem = ""  # What is wrong with the first candidate that was rejected.
        self._roots = roots
        self._build_id, self._debuglink = elf.whole_build_id, _read_debuglink(elf)
        self._damaged: list[Elf] = []
        directory = os.path.dirname(path)
        paths = _build_id_paths(self._build_id)
        if self._debuglink:
            directories = (directory, f"{directory}/.debug", _DEBUG_DIRECTORY + directory)
            paths += [f"{each}/{self._debuglink[0]}" for each in directories]
        paths += [f"{_DEBUG_DIRECTORY}{path}.debug", _DEBUG_DIRECTORY + path]
        by_inode = {file.identity: file for file in (*_open_all(paths, roots), *cached)}
        self._candidates = [
            file for key, file in by_inode.items() if not elf.file or key != elf.file.identity
        ]

    def _verify(self, file: File) -> Elf | None:
        """Open a candidate if it is sound and was made from this very binary."""
        if self._build_id:
            defect = find_defect(file, self._build_id)
        elif self._debuglink:
            is_match = _crc32(file) == self._debuglink[1]
            defect = "" if is_match else "is damaged or from another build (its CRC differs)"
        else:
            return None
        if not defect:
            return Elf.of(file)
        self.problem = self.problem or f"{file.path} {defect}; replace or delete that file"
        self._damaged += filter(None, [elf_with_build_id(file, self._build_id)])
        return None

    @cached_property
    def local(self) -> list[Elf]:
        """The sound debug files on this machine."""
        found = []
        while self._candidates:
            with contextlib.suppress(ElfError, OSError):
                elf = self._verify(self._candidates.pop(0))
                if elf and (elf.has_symtab or elf.has_dwarf or elf.has_debug_section(b"frame")):
                    found.append(elf)
        return found

    @cached_property
    def _downloaded(self) -> list[Elf]:
        file, problem = debuginfod.fetch("debuginfo", self._build_id)
        self.problem = self.problem or problem
        return [*filter(None, [elf_with_build_id(file, self._build_id)])]

    def __iter__(self) -> Iterator[Elf]:
        """Yield the local files, then a download, then damaged files that may still be of use.

        A server is asked only if the caller goes on past the local files.
        """
        yield from self.local
        yield from self._downloaded
        yield from self._damaged

    def find_supplement(self, build_id: bytes, path: str) -> File | None:
        """Find another build id's debug file: at `path`, in the usual place, or on a server."""
        for file in _open_all([path, *_build_id_paths(build_id)], self._roots):
            if not find_defect(file, build_id):
                return file
        download = debuginfod.fetch("debuginfo", build_id)
        return None if download.problem else download.file

"""/tmp/perf-PID.map, in which a JIT compiler names the code that it makes."""

import os
import re
import stat

import numpy as np

from memtrace.symbols import procfs
from memtrace.symbols.files import File, open_regular
from memtrace.symbols.table import NO_SYMBOLS, SymbolTable

MAX_SIZE = 128 << 20
_LINE = re.compile(
    rb"^(?:0x)?([0-9a-f]{1,15}) +(?:0x)?([0-9a-f]{1,15}) +([^\r\n]{1,4096})", re.I | re.M
)


class JitMap:
    """One process's file, which is read on as it grows."""

    def __init__(self, pid: int, root: str | None) -> None:
        """`root` holds the /tmp of a recording. With None, the process is running now."""
        self._places = [(f"/tmp/perf-{pid}.map", root or "/")]
        self._owner: int | None = None
        if root is None and (identity := procfs.own_pid_and_uid(pid)):
            self._places.insert(0, (f"/tmp/perf-{identity[0]}.map", f"/proc/{pid}/root"))
            self._owner = identity[1]
        self._file: File | None = None
        self._read = 0
        self._entries: list[tuple[int, int, bytes]] = []
        self._table = NO_SYMBOLS
        self._hold()

    def _is_the_targets(self, status: os.stat_result) -> bool:
        """Anybody can put a file, or a link to a secret one, under that name."""
        if self._owner is None:
            is_open = bool(status.st_mode & stat.S_IROTH) or status.st_uid == os.getuid()
            return is_open and status.st_nlink == 1
        return status.st_uid in (self._owner, 0) and status.st_nlink == 1

    def _hold(self) -> None:
        files = (open_regular(path, root, links=False) for path, root in self._places)
        self._file = next((f for f in files if f and self._is_the_targets(f.status)), None)

    @property
    def symbols(self) -> SymbolTable:
        """Where two entries start at one address, the later holds."""
        if not self._file:
            self._hold()
        if self._file and self._read < (size := self._file.size) <= MAX_SIZE:
            text = self._file.read(self._read, size - self._read)
            unfinished = len(text) - text.rfind(b"\n") - 1  # read again, in case there is more
            self._read = size - unfinished if unfinished < 8192 else size
            entries = self._entries
            found = [
                (int(at, 16), int(length, 16), name) for at, length, name in _LINE.findall(text)
            ]
            if found and entries[-1:] != found:
                entries += found
                starts, sizes = np.array([entry[:2] for entry in entries], np.uint64).T
                self._table = SymbolTable(
                    starts, starts + sizes, lambda positions: os.fsdecode(entries[positions[-1]][2])
                )
        return self._table

"""An oracle for symbol names, built on binutils and the runtime's perf map, not on memtrace."""

import bisect
import ctypes
import functools
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

_MMAP = r"MMAP2 (\d+)/\d+: \[(\w+)\((\w+)\) @ (\w+) .*\]: ..x. (.*)"
_FORK = r"FORK\((\d+):\d+\):\((\d+):\d+\)"


def output_of(*command: object, text: str | None = None) -> str:
    """What a command prints, whether or not it succeeds."""
    words = [*map(str, command)]
    return subprocess.run(words, input=text, capture_output=True, text=True).stdout


class _Listing:
    """Ranges that may overlap, each with a name."""

    def __init__(self, entries: list[tuple[int, int, str]]) -> None:
        self._by_page = defaultdict(list)
        for entry in entries:
            for page in range(entry[0] >> 12, (entry[1] >> 12) + 1):
                self._by_page[page].append(entry)

    def at(self, address: int) -> set[str]:
        return {name for start, end, name in self._by_page[address >> 12] if start <= address < end}


def _debug_files(path: str) -> list[str]:
    ids = re.findall(r"Build ID: (\w\w)(\w+)", output_of("readelf", "-n", path))
    return [f"/usr/lib/debug/.build-id/{head}/{rest}.debug" for head, rest in ids]


@functools.cache
def _functions(path: str) -> _Listing:
    """By their offset in the file. One with no size goes on to the next symbol."""
    listing = output_of("nm", "-S", "--synthetic", path, *_debug_files(path))
    listing += output_of("nm", "-DS", "--synthetic", path)
    rows = re.findall(r"^(\w{16}) (?:(\w{16}) )?[TtWwi] (.*)$", listing, re.M)
    starts = sorted({int(start, 16) for start, _, _ in rows})
    segments = output_of("readelf", "-lW", path)
    entries = []
    for numbers in re.findall(r"LOAD +(\w+) (\w+) \w+ (\w+) \w+ R.E", segments):
        offset, address, length = (int(number, 16) for number in numbers)
        for digits, size, name in rows:
            if address <= (start := int(digits, 16)) < address + length:
                after = bisect.bisect(starts, start)
                following = starts[after] if after < len(starts) else address + length
                end = start + int(size, 16) if size else following
                entries.append((start - address + offset, end - address + offset, name))
    # A stub of an indirect function is listed by the address of that function's resolver.
    indirect = defaultdict(list)
    for start, name in re.findall(r"^(\w{16}) (?:\w{16} )?i (\w+)", listing, re.M):
        indirect[f"*ABS*+{int(start, 16):#x}@plt"].append(f"{name}@plt")
    return _Listing([(*at, alias) for *at, name in entries for alias in indirect.get(name, [name])])


def _normalized(name: str) -> str:
    """Without a version. Go's own table also lacks the mark of assembly, and type arguments."""
    name = re.sub(r"\[go\.shape.*\]", "[...]", name)
    return re.sub(r"@@?[A-Z][\w.]*$|\.abi0$", "", name)


class Oracle:
    """For the processes in one recording by perf. `unstripped` has debug copies, by path."""

    def __init__(self, recording: Path, unstripped: dict[str, str]) -> None:
        self.mappings: dict[int, list[tuple[int, int, int, str]]] = defaultdict(list)
        self._unstripped = unstripped | {"[vdso]": str(recording.with_name("vdso"))}
        own = re.search(r"(\w+)-(\w+) .*\[vdso\]", Path("/proc/self/maps").read_text())
        start, end = (int(number, 16) for number in own.groups())
        Path(self._unstripped["[vdso]"]).write_bytes(ctypes.string_at(start, end - start))
        shown = ("--show-mmap-events", "--show-task-events", "-F", "pid")
        for line in output_of("perf", "script", "-i", recording, *shown).splitlines():
            if found := re.search(_MMAP, line):
                numbers = (int(number, 0) for number in found.group(2, 3, 4))
                self.mappings[int(found[1])].append((*numbers, found[5]))
            elif (found := re.search(_FORK, line)) and found[1] != found[2]:
                self.mappings[int(found[1])] = [*self.mappings[int(found[2])]]
        self._maps = {pid: self._read_map(pid) for pid in self.mappings}

    @staticmethod
    def _read_map(pid: int) -> _Listing:
        path, entries = Path(f"/tmp/perf-{pid}.map"), []
        for line in path.read_text(errors="replace").split("\n") if path.exists() else ():
            if found := re.fullmatch(r"(\w+) (\w+) (.*)", line):
                start = int(found[1], 16)
                entries.append((start, start + int(found[2], 16), found[3].rstrip()))
        return _Listing(entries)

    def runs(self, pid: int, program: str) -> bool:
        """Whether the process maps a file whose name starts so."""
        return any(os.path.basename(it[3]).startswith(program) for it in self.mappings[pid])

    def _raw_names(self, pid: int, address: int) -> set[str]:
        names = self._maps[pid].at(address)
        for start, length, offset, path in reversed(self.mappings[pid]):
            if start <= address < start + length:
                if os.path.isfile(file := self._unstripped.get(path, path)):
                    names |= _functions(file).at(address - start + offset)
                break
        return names

    def names(self, places: list[tuple[int, int]]) -> list[set[str]]:
        """For each pid and address, every name that the code there has."""
        raw = [self._raw_names(*place) for place in places]
        mangled = [name for name in set().union(*raw) if name.startswith(("_Z", "_R"))]
        readable = output_of("c++filt", "-p", "-i", text="\n".join(mangled)).split("\n")
        spelling = dict(zip(mangled, readable, strict=False))
        return [{_normalized(spelling.get(name, name)) for name in names} for names in raw]

    @staticmethod
    def agrees(name: str, names: set[str]) -> bool:
        """Whether a name is among these. Java's perf map adds a return type and parameters."""
        methods = {found[1] for each in names if (found := re.fullmatch(r"\S+ (\S+)\(.*\)", each))}
        return _normalized(name) in names or name in {
            re.sub(r"[/+]0x\w+", "", it) for it in methods
        }

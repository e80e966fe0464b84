"""Putting probes on the files that a process maps, and taking them off."""

import contextlib
import os
from dataclasses import dataclass, field

from memtrace.allocations import runtimes
from memtrace.allocations.allocators import Point, Probes, find_probes, program_start
from memtrace.allocations.closers import Closers
from memtrace.elf.file import Elf
from memtrace.elf.headers import Corrupt
from memtrace.files.untrusted import File, open_regular
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.bpf.syscall import LoadOptions
from memtrace.kernel.perf import uprobes
from memtrace.kernel.perf.attacher import Attacher
from memtrace.model.errors import MemtraceError
from memtrace.model.perf.records import PROT_EXEC
from memtrace.process import procfs
from memtrace.symbolize.binaries.live import VDSO, has_binary, open_mapped, path_of

MAX_FILES = 4096  # whose probes are remembered
_WAITING = ("on_turning_point", "on_allocator_return")  # the programs that may sleep


class Refused(MemtraceError):
    """A process that probes could crash."""


@dataclass
class _Examined:
    path: str
    danger: str | None = None
    probes: Probes = field(default_factory=Probes)
    file: File | None = None  # only if it has any probes


@dataclass
class _Process:
    replaces_returns: bool
    files: set[object] = field(default_factory=set)
    fds: list[int] = field(default_factory=list)


class Probed:
    """The processes that have probes."""

    def __init__(self, module: Module) -> None:
        self.uses_links = uprobes.have_links()
        self._module = module
        self._attacher = Attacher()
        self._processes: dict[int, _Process] = {}
        self._examined: dict[object, _Examined] = {}
        self.closers = Closers()
        self.found_malloc = False

    def _program(self, function: str) -> int:
        options = LoadOptions(uprobes.UPROBE_MULTI if self.uses_links else 0, function in _WAITING)
        return self._module.load(function, "KPROBE", options)

    def load_programs(self) -> None:
        """Have the kernel check them now, and not while a process waits."""
        for function in ("on_allocator_entry", "on_allocator_return", "on_turning_point"):
            self._program(function)

    def _attach(
        self,
        fds: list[int],
        pid: int,
        file: File,
        function: str,
        points: list[Point],
        returns: bool = False,
    ) -> None:
        program = self._program(function)
        if not self.uses_links:
            for point in points:
                fds.append(self._attacher.event(program, file.fd, point, pid, returns))
        elif points:
            fds.append(self._attacher.link(program, file.fd, points, pid, returns))

    def attach_allocator(self, fds: list[int], pid: int, file: File, probes: Probes) -> None:
        """Probe an allocator's functions, and add the descriptors to `fds`. Raises OSError."""
        self._attach(fds, pid, file, "on_allocator_return", probes.returns, returns=True)
        self._attach(fds, pid, file, "on_allocator_return", probes.exits)
        self._attach(fds, pid, file, "on_allocator_entry", probes.entries)

    def _examine(self, key: object, file: File | None, path: str, pid: int) -> _Examined:
        examined = _Examined(path)
        if file:
            with contextlib.suppress(Corrupt):
                elf, replaces_returns = Elf.of(file), self._processes[pid].replaces_returns
                examined.danger = runtimes.danger_in(elf, path)
                if not examined.danger:
                    examined.probes = find_probes(elf, path, f"/proc/{pid}/root", replaces_returns)
                    examined.file = file if examined.probes != Probes() else None
            if len(self._examined) >= MAX_FILES:
                self._examined.clear()
            self._examined[key] = examined
        return examined

    def _key(self, pid: int, file: File) -> object:
        status = file.status
        identity = (status.st_dev, status.st_ino, status.st_ctime_ns)
        return identity, self._processes[pid].replaces_returns

    def _cover(self, pid: int, files: list[tuple[File, str]]) -> None:
        process = self._processes[pid]
        by_key = {self._key(pid, file): (file, path) for file, path in files}
        new = {
            key: self._examined.get(key) or self._examine(key, file, path, pid)
            for key, (file, path) in by_key.items()
            if key not in process.files
        }
        for each in new.values():
            if each.danger:
                raise Refused(f"{each.path} cannot be probed: {each.danger}")
        for key, each in new.items():
            process.files.add(key)
            if file := each.file:
                self.attach_allocator(process.fds, pid, file, each.probes)
                turns = each.probes.loading + each.probes.forking
                self._attach(process.fds, pid, file, "on_turning_point", turns)
                self.found_malloc |= each.probes.has_malloc

    def _take_in(self, pid: int) -> None:
        if pid not in self._processes:
            self._processes[pid] = _Process(runtimes.survives_return_probes(pid))

    def cover(self, pid: int) -> None:
        """Probe what a process has mapped since the last call. Raises Refused and OSError."""
        self._take_in(pid)
        code = [
            record
            for record in procfs.mappings(pid)
            if record.prot & PROT_EXEC and has_binary(record) and record.path != VDSO
        ]
        opened = ((open_mapped(record), path_of(record)) for record in code)
        self._cover(pid, [(file, path) for file, path in opened if file])

    def prepare(self, pid: int, program: str) -> None:
        """Probe a command that has yet to execute `program`, so that it waits before it runs."""
        self._take_in(pid)
        linkers = [path_of(it) for it in procfs.mappings(pid) if "/ld-" in it.path]
        files = [(open_regular(path), os.path.realpath(path)) for path in {program, *linkers}]
        start: list[Point] = []
        if executable := open_regular(program):
            with contextlib.suppress(Corrupt):  # It is a script.
                elf = Elf.of(executable)
                if section := elf.named.get(b".interp"):
                    linker = os.fsdecode(elf.contents(section).partition(b"\0")[0])
                    files.append((open_regular(linker), linker))
                else:
                    start = program_start(elf)
        self._cover(pid, [(file, path) for file, path in files if file])
        if executable:
            self._attach(self._processes[pid].fds, pid, executable, "on_turning_point", start)

    def release(self, pid: int, has_ended: bool = False) -> None:
        """Take a process's probes off."""
        process = self._processes.pop(pid, None)
        if process and has_ended and not self.uses_links:
            self.closers.keep(process.fds)
        elif process:
            self.closers.begin(process.fds)

    def close(self) -> None:
        """Take all probes off."""
        for pid in list(self._processes):
            self.release(pid)
        self.closers.close()
        self._attacher.close()

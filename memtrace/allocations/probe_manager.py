"""Attaches probes to the files that each process maps, and detaches them.

A file is analysed once. Each process then gets its own uprobes on it, after a check that the
process has not patched the code.
"""

import contextlib
import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from memtrace.allocations import patches, tables
from memtrace.allocations.functions import Prototype, find_functions
from memtrace.allocations.probe_points import (
    ENTRY_PROGRAM,
    EXIT_PROGRAM,
    HOOK_PROGRAM,
    ProbedFunction,
    ProbePoint,
    plan_probes,
)
from memtrace.allocations.reaper import ProbeReaper
from memtrace.allocations.tables import BlockFamily, Operation
from memtrace.allocations.unsafe_targets import why_unsafe
from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError
from memtrace.files.untrusted import File, open_regular
from memtrace.kernel.bpf import maps
from memtrace.kernel.bpf import syscall as bpf
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.perf import uprobes
from memtrace.kernel.perf.attacher import UprobeAttacher
from memtrace.model.errors import MemtraceError
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.process import procfs
from memtrace.symbolize.binaries.live import VDSO, has_binary, open_mapped, path_of
from memtrace.x86.decode import ReadCode

MAX_FILES = 4096  # whose analysis is cached
MAX_NOTES = 8
_PROGRAMS = (EXIT_PROGRAM, ENTRY_PROGRAM, HOOK_PROGRAM)  # in the order of attaching
_GO_NOTE = "Go's own heap does not come from malloc, so only what C code allocates has a site"


class UnsafeTarget(MemtraceError):
    """A process that probes could crash."""


@dataclass(eq=False)
class _AnalysedFile:
    path: str
    identity: object
    unsafe_reason: str | None = None
    functions: list[ProbedFunction] = field(default_factory=list)
    file: File | None = None  # It is kept open only if it has functions to probe.


@dataclass
class _ProbedProcess:
    fds: list[int] = field(default_factory=list)
    attached: set[tuple[object, ProbePoint]] = field(default_factory=set)  # with a file's identity
    # The files that it maps, by device and inode. This saves opening each again at every dlopen.
    files: dict[tuple[object, ...], _AnalysedFile] = field(default_factory=dict)


_MappedCode = list[tuple[_AnalysedFile, list[Mmap]]]  # each file, with its executable mappings


class ProbeManager:
    """Owns the probes of all processes."""

    def __init__(self, module: Module) -> None:
        self.uses_links = uprobes.have_links()
        self.reaper = ProbeReaper()
        self.found_malloc = False
        self.notes: dict[str, None] = {}  # warnings for the user, as an ordered set
        self._attacher = UprobeAttacher()
        self._processes: dict[int, _ProbedProcess] = {}
        self._analysed: dict[object, _AnalysedFile] = {}
        self._module = module

    def load_programs(self) -> None:
        """Load the programs now, so that no process is held while the verifier runs."""
        for name in _PROGRAMS:
            self._program(name)

    def _program(self, name: str) -> int:
        attach_type = uprobes.UPROBE_MULTI if self.uses_links else 0
        return self._module.load(
            name, "KPROBE", bpf.LoadOptions(attach_type, name != ENTRY_PROGRAM)
        )

    def warn(self, note: str) -> None:
        """Add a warning for the user, unless there are enough."""
        if len(self.notes) < MAX_NOTES:
            self.notes[note] = None

    def attach_points(self, fds: list[int], pid: int, file: File, points: list[ProbePoint]) -> None:
        """Attach probes to one file, and append their descriptors to `fds`. Raises OSError."""
        for name in _PROGRAMS:
            chosen = [(each.offset, each.cookie) for each in points if each.program == name]
            for group in [chosen] if self.uses_links and chosen else ([each] for each in chosen):
                program = self._program(name)
                fds.append(self._attacher.attach(program, file.fd, group, pid, self.uses_links))

    def _attach(self, pid: int, file: _AnalysedFile, functions: Iterable[ProbedFunction]) -> None:
        process = self._processes[pid]
        wanted = dict.fromkeys(
            (file.identity, point) for each in functions for point in each.points
        )
        if file.file and (new := [key for key in wanted if key not in process.attached]):
            self.attach_points(process.fds, pid, file.file, [point for _, point in new])
            process.attached.update(new)

    def _analyse(self, pid: int, file: File, path: str) -> _AnalysedFile:
        """Raises UnsafeTarget."""
        identity = (file.status.st_dev, file.status.st_ino, file.status.st_ctime_ns)
        if identity not in self._analysed:
            if len(self._analysed) >= MAX_FILES:
                self._analysed.clear()
            self._analysed[identity] = analysed = _AnalysedFile(path, identity)
            with contextlib.suppress(ElfError):
                elf = Elf.of(file)
                analysed.unsafe_reason = why_unsafe(elf, path)
                if not analysed.unsafe_reason:
                    found = find_functions(elf, path, f"/proc/{pid}/root")
                    planned = (plan_probes(elf, name, *key) for key, name in found.items())
                    analysed.functions = list(filter(None, planned))
                    analysed.file = file if analysed.functions else None
                    self.found_malloc |= any("alloc" in name for name in found.values())
                if elf.is_go:
                    self.warn(_GO_NOTE)
        analysed = self._analysed[identity]
        if analysed.unsafe_reason:
            raise UnsafeTarget(f"{analysed.path} cannot be probed: {analysed.unsafe_reason}")
        return analysed

    def _mapped_code(self, pid: int, records: list[Mmap]) -> _MappedCode:
        process = self._processes[pid]
        by_file: dict[tuple[object, ...], list[Mmap]] = {}
        for record in records:
            if record.prot & PROT_EXEC and has_binary(record) and record.path != VDSO:
                by_file.setdefault((record.device, record.inode, record.path), []).append(record)
        process.files = {key: process.files[key] for key in by_file if key in process.files}
        for key, (first, *_) in by_file.items():
            if key not in process.files and (file := open_mapped(first)):
                process.files[key] = self._analyse(pid, file, path_of(first))
        return [(file, by_file[key]) for key, file in process.files.items() if file.functions]

    def _attach_replacement(
        self, pid: int, function: ProbedFunction, start: int, records: list[Mmap], read: ReadCode
    ) -> bool:
        """Probe the function that the patch at `start` jumps to. Returns whether there is one."""
        for target in patches.jump_targets(start, read):
            record = next(
                (each for each in records if 0 <= target - each.start < each.length), None
            )
            if not (record and has_binary(record) and (file := open_mapped(record))):
                continue
            with contextlib.suppress(ElfError):
                elf = Elf.of(file)
                address = (
                    (elf.code_address(record.offset, record.length) or 0) - record.start + target
                )
                if address in elf.plt_stubs or elf.function_extent(address).start != address:
                    continue
                replacement = plan_probes(elf, function.name, address, function.role)
                if replacement and not patches.is_patched(replacement, [record], read):
                    identity = self._analyse(pid, file, path_of(record)).identity
                    self._attach(
                        pid, _AnalysedFile(record.path, identity, file=file), [replacement]
                    )
                    return True
        return False

    def _handle_patch(
        self,
        pid: int,
        file: _AnalysedFile,
        function: ProbedFunction,
        mappings: list[Mmap],
    ) -> int:
        """Probe a patched function's replacement. Returns the block families that are now lost."""
        # The process may have been running, so make sure that this is no unmapped or new code.
        with patches.process_memory(pid) as read:
            records = procfs.mappings(pid)
            mappings = [each for each in mappings if each in records]
            if not patches.is_patched(function, mappings, read):
                return 0
            start = next(patches.address_in(mappings, function.offset), 0)
            is_replaced = self._attach_replacement(pid, function, start, records, read)
        patched = f"the target has patched {function.name} in {file.path}"
        if is_replaced:
            if (file.identity, function.points[0]) in self._processes[pid].attached:
                self.warn(f"{patched} during the run; calls just after that may have been missed")
            return 0
        return self._skip(function, f"{patched} in a way that cannot be probed")

    def _skip(self, function: ProbedFunction, reason: str) -> int:
        """Warn of a function that gets no probes. Returns the block families that are now lost."""
        role = function.role
        if not isinstance(role, Prototype):
            return 0  # A process that runs before it has its probes gets a warning of its own.
        if role.operation >= Operation.ALLOCATE:
            self.warn(f"{reason}, so its calls are missed")
            return 0
        blocks = "mappings" if role.family == BlockFamily.MAPPING else "heap blocks"
        self.warn(f"{reason}, so that process's {blocks} are N/A")
        return role.family

    def _update_file(
        self, pid: int, file: _AnalysedFile, mappings: list[Mmap], read: ReadCode
    ) -> int:
        """Probe a file's functions where that is safe. Returns the block families that are lost."""
        lost, intact = 0, []
        # The kernel reports success for a probe in a writable mapping, but sets no breakpoint.
        writable = [each for each in mappings if each.prot & mmap.PROT_WRITE]
        for function in file.functions:
            if patches.is_patched(function, mappings, read):
                lost |= self._handle_patch(pid, file, function, mappings)
            elif any(
                any(patches.address_in(writable, point.offset))
                and (file.identity, point) not in self._processes[pid].attached
                for point in function.points
            ):
                reason = f"{function.name} in {file.path} is in writable code, which takes no probe"
                lost |= self._skip(function, reason)
            else:
                intact.append(function)
        self._attach(pid, file, intact)
        return lost

    def update(self, pid: int) -> None:
        """Bring a process's probes up to date with its code. Raises UnsafeTarget and OSError."""
        self._processes.setdefault(pid, _ProbedProcess())
        probed = np.zeros((), tables.PROBED_CODE.dtype)
        with patches.process_memory(pid) as read:
            code = self._mapped_code(pid, procfs.mappings(pid))
            for file, mappings in code:
                lost = self._update_file(pid, file, mappings, read)
                probed["untracked_families"] |= np.uint64(lost)
        for index, (_, mappings) in enumerate(code[: tables.MAX_PROBED_RANGES]):
            probed["starts"][index] = mappings[0].start
            probed["ends"][index] = mappings[-1].start + mappings[-1].length
        bpf.update(self._module.map_fd("probed_code"), np.uint64(pid).tobytes(), probed.tobytes())

    def prepare_exec(self, pid: int, program: str) -> None:
        """Probe a program that a process is about to execute, and the program's dynamic linker.

        The linker's hook then holds the process until its libraries have probes too. Raises
        UnsafeTarget and OSError.
        """
        process = self._processes.setdefault(pid, _ProbedProcess())
        root = f"/proc/{pid}/root"
        paths = [os.path.join(os.readlink(f"/proc/{pid}/cwd"), program)]
        for path in paths:
            if not (file := open_regular(path, root)):
                continue
            analysed = self._analyse(pid, file, os.readlink(f"/proc/self/fd/{file.fd}"))
            if analysed not in process.files.values():  # The running program may have patched it.
                self._attach(pid, analysed, analysed.functions)
            try:
                interpreter = Elf.of(file).interpreter
            except ElfError:  # It is a script, whose interpreter follows `#!`.
                interpreter = os.fsdecode(b"".join(file.read(2, 254).split()[:1]))
            if interpreter and len(paths) < 3:
                paths.append(interpreter)

    @property
    def pids(self) -> list[int]:
        """The processes that have probes."""
        return list(self._processes)

    def detach(self, pid: int, has_exited: bool = False) -> None:
        """Remove a process's probes."""
        if not (process := self._processes.pop(pid, None)):
            return
        with contextlib.suppress(FileNotFoundError):
            maps.delete(self._module.map_fd("probed_code"), np.uint64(pid).tobytes())
        if has_exited and not self.uses_links:
            self.reaper.defer(process.fds)
        else:
            self.reaper.close_now(process.fds)

    def close(self) -> None:
        """Remove all probes."""
        for pid in self.pids:
            self.detach(pid)
        self.reaper.close()
        self._attacher.close()

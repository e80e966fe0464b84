"""Follows the processes that run a language runtime, in a thread of its own.

The thread attaches to each process that maps a runtime's binary, which here means only that it
reads the process's memory and fills in the BPF tables. It then resolves the messages of the
runtimes' BPF programs as they arrive, however slow the report is.
"""

import os
import queue
import select
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from memtrace.elf.file import Elf
from memtrace.kernel.proc import tasks
from memtrace.kernel.wakeup import Wakeup
from memtrace.model.errors import MemtraceError
from memtrace.model.groupby import GroupBy
from memtrace.model.perf.records import Mmap
from memtrace.model.program.runtimes import RUNTIME_CODE
from memtrace.model.samples import NA, Samples, distinct_values
from memtrace.model.structs import Structs
from memtrace.runtimes.interface import NotARuntime, NotReady, Process, Resolver, Unsupported
from memtrace.runtimes.memory import BadMemory, ProcessMemory
from memtrace.runtimes.programs import (
    LoadedProgram,
    MainProgram,
    ProcessTable,
    exec_key,
    start_time_ns,
)
from memtrace.runtimes.results import PendingResults, Resolved, resolve_messages
from memtrace.runtimes.table import Runtime
from memtrace.symbolize.binaries.live import open_mapped
from memtrace.symbolize.source_text import MAX_FILES, SourceFiles

# Messages are read at the short tick for a while after a new process is seen, since it may not
# live long. After that the tick grows with the time since then: each reading has a fixed cost, and
# a large batch has more repeats. Nothing can be read after a process has exited, so the ring
# buffers also wake the thread when many messages are waiting.
_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.025, 2.0
_FAST_POLL_SECONDS, _TICK_SHARE = 2, 1 / 12
_MAX_HEAD_START = 8  # A process that was already running counts as seen up to so many seconds ago.
_STARTING_TICK_SECONDS = 0.005  # while a runtime that has just been mapped is starting
_MAX_OPEN = 256  # the most processes, and the most binaries, that are kept open
_MAX_NOTES = 8
# The deadline of SIGTERM is checked between chunks. In a large JVM, a message can take 2 ms.
_CHUNK_MESSAGES = 256
_LOCK_TIMEOUT_SECONDS = 10  # A read blocks if the target maps a file whose server does not answer.


class _Binary(NamedTuple):
    """A runtime's binary as it is mapped in one process, and so in its forked children."""

    program: LoadedProgram
    path: str
    elf: Elf
    bias: int
    owner: int  # the user who runs the process
    started_ns: int  # when it started, in wall time


@dataclass
class _StartingProcess:
    """A process that has mapped a runtime's binary, and to which we have yet to attach."""

    runtime: Runtime
    mapping: Mmap
    since: float
    next_try: float = 0
    process: tuple[_Binary, ProcessMemory] | None = None


class _AttachedProcess(NamedTuple):
    """An attached process, with what is needed to resolve its messages."""

    memory: ProcessMemory
    resolver: Resolver
    binary: _Binary
    source_files: set[str]  # those that its frames have named


class RuntimeTracker:
    """Call `add` for each mapping of a runtime, and `complete` for each batch of samples."""

    def __init__(
        self, main: MainProgram, sources: SourceFiles, is_overdue: Callable[[], bool]
    ) -> None:
        """Once `is_overdue()`, only the first chunk of the waiting messages is resolved."""
        self.notes: list[str] = []
        self._main, self._table = main, ProcessTable(main)
        self._sources, self._is_overdue = sources, is_overdue
        self._added: set[str] = set()  # the languages of the processes that have been added
        self._failed: set[str] = set()  # those in which some process could not be read
        self._programs: dict[Runtime, LoadedProgram | None] = {}
        self._new: queue.SimpleQueue[_StartingProcess] = queue.SimpleQueue()
        # The new processes whose runtime's BPF program has been loaded.
        self._loaded: queue.SimpleQueue[_StartingProcess] = queue.SimpleQueue()
        self._starting: list[_StartingProcess] = []
        self._files: dict[tuple[object, ...], Elf] = {}
        self._execs: dict[int, tuple[int, _Binary]] = {}  # by slot: the key and the binary
        # By pid and key.
        self._attached: OrderedDict[tuple[int, int], _AttachedProcess] = OrderedDict()
        self._results = PendingResults()
        self._lock, self._loading = threading.Lock(), threading.RLock()
        self._error: BaseException | None = None
        self._is_closed = self._is_stuck = False
        self._last_new_process_at = self._last_read_at = 0.0
        self._chunks_resolved = 0
        self._wakeup = Wakeup()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, runtime: Runtime, mapping: Mmap) -> None:
        """Attach to a process as soon as its runtime has started. Any thread may call this."""
        self._added.add(runtime.language)
        self._new.put(_StartingProcess(runtime, mapping, time.monotonic()))
        self._wakeup.set()

    def reads(self, language: str) -> bool:
        """Whether a process runs this language, and nothing has kept its names from being read."""
        return language in self._added and language not in self._failed

    def prepare(self, runtimes: Iterable[Runtime]) -> None:
        """Load these runtimes' programs, and try the added processes, before sampling starts."""
        for runtime in runtimes:
            self._load(runtime)
        self._load_for_new_processes()
        with self._lock:
            self._attach_to_starting()

    def _acquire_lock(self) -> bool:
        """Wait for the thread for as long as it makes progress. Returns False if it is stuck."""
        chunks = -1
        while chunks != self._chunks_resolved:
            chunks = self._chunks_resolved
            if self._lock.acquire(timeout=0 if self._is_stuck else _LOCK_TIMEOUT_SECONDS):
                return True
        return False

    def complete(self, samples: Samples, oldest_to_come: int) -> None:
        """Replace the ids in a batch's runtime columns by the codes of their names."""
        if self._error:
            raise self._error
        self._is_stuck = not self._acquire_lock()
        if self._is_stuck:
            self._note("some Python or Java names are N/A: the target's memory was slow to read")
            if len(samples):
                PendingResults().complete(samples)
            return
        try:
            if len(samples):
                self._read_messages()
                self._results.complete(samples)
            self._results.evict_before(oldest_to_come)
        finally:
            self._lock.release()

    def renew_rings(self, cpu: int) -> None:
        """Give new ring buffers to a CPU that has come online."""
        with self._lock:
            for program in filter(None, self._programs.values()):
                program.renew_ring(cpu)

    def close(self) -> None:
        """Stop the thread, and release the programs."""
        with self._loading:
            self._is_closed = True
        self._wakeup.set()
        if self._acquire_lock():
            for program in filter(None, self._programs.values()):
                program.close()
            self._programs.clear()
            self._attached.clear()
            self._lock.release()

    def _run(self) -> None:
        try:
            while True:
                self._wakeup.clear()
                self._load_for_new_processes()
                with self._lock:
                    if self._is_closed:
                        return
                    self._attach_to_starting()
                    self._read_messages()
                    poller = select.poll()
                    for program in filter(None, self._programs.values()):
                        program.rings.wake(poller)
                    poller.register(self._wakeup, select.POLLIN)
                    tick = self._tick()
                self._sleep(poller, tick)
        except BaseException as error:
            self._error = error
        finally:
            self._wakeup.close()

    def _sleep(self, poller: select.poll, tick: float) -> None:
        """Wait for a tick. That starts afresh if `complete` has read the messages meanwhile."""
        wait = tick
        while wait > 0 and not poller.poll(1000 * wait) and not self._starting:
            wait = self._last_read_at + tick - time.monotonic()

    def _tick(self) -> float:
        """The seconds until the thread next has something to do."""
        now = time.monotonic()
        tick = (now - self._last_new_process_at - _FAST_POLL_SECONDS) * _TICK_SHARE
        tick = min(max(tick, _TICK_SECONDS), _LONGEST_TICK_SECONDS)
        tries = (each.next_try - now for each in self._starting)
        return max(min([tick, *tries]), _STARTING_TICK_SECONDS)

    def _note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(text)

    def _load(self, runtime: Runtime) -> None:
        """Compiling can take seconds, so batches are completed meanwhile."""
        with self._loading:
            if runtime in self._programs or self._is_closed:
                return
            program = None
            try:
                program = LoadedProgram(runtime, self._main)
            except MemtraceError as error:
                self._failed.add(runtime.language)
                self._note(f"{runtime.language} lines and classes are N/A: {error}")
            self._programs = self._programs | {runtime: program}  # Others may be iterating.

    def _load_for_new_processes(self) -> None:
        with self._loading:
            while not self._new.empty():
                starting = self._new.get()
                self._load(starting.runtime)
                self._loaded.put(starting)

    def _open_binary(self, runtime: Runtime, mapping: Mmap) -> _Binary:
        if not (file := open_mapped(mapping)):
            raise NotARuntime
        identity = (*file.identity, file.status.st_mtime_ns)
        if len(self._files) >= _MAX_OPEN:
            self._files.clear()
        elf = self._files[identity] = self._files.get(identity) or Elf.of(file)
        address = elf.code_address(mapping.offset, mapping.length)
        if address is None or not (program := self._programs.get(runtime)):
            raise NotARuntime
        owner, bias = os.stat(tasks.folder(mapping.pid)).st_uid, mapping.start - address
        return _Binary(program, mapping.path, elf, bias, owner, start_time_ns(mapping.pid))

    def _attach(self, pid: int, binary: _Binary, memory: ProcessMemory) -> _AttachedProcess:
        program = binary.program
        process = Process(pid, binary.path, binary.elf, binary.bias, memory, program.mark_app_code)
        try:
            return _AttachedProcess(memory, program.implementation.attach(process), binary, set())
        except (BadMemory, LookupError, ValueError, OverflowError, struct.error):
            raise NotReady from None  # The dynamic linker may not have finished.

    def _cache_attached(
        self, pid: int, key: int, attached: _AttachedProcess, age: float = 0
    ) -> None:
        if (pid, key) not in self._attached:
            seen_at = time.monotonic() - min(age, _MAX_HEAD_START)
            self._last_new_process_at = max(self._last_new_process_at, seen_at)
        self._attached[pid, key] = attached
        self._attached.move_to_end((pid, key))
        if len(self._attached) > _MAX_OPEN:
            self._attached.popitem(last=False)

    def _try_to_attach(self, starting: _StartingProcess) -> bool:
        """Returns whether to try again later."""
        pid, language = starting.mapping.pid, starting.runtime.language
        try:
            if not starting.process:
                memory = ProcessMemory(pid)
                starting.process = self._open_binary(starting.runtime, starting.mapping), memory
            binary, memory = starting.process
            if memory.has_ended:
                return False
            attached, key = self._attach(pid, binary, memory), exec_key(pid)
            if not memory.has_ended:  # Otherwise the key may be that of the next exec.
                slot = self._table.add(key, binary.program, attached.resolver.settings)
                self._execs[slot] = key, binary
                was_running = not starting.mapping.time  # as read from /proc at our start
                age = time.time() - binary.started_ns / 1e9 if was_running else 0
                self._cache_attached(pid, key, attached, age)
        except NotReady:
            return True
        except Unsupported as reason:
            self._failed.add(language)
            name = os.path.basename(starting.mapping.path)
            self._note(f"{language} lines and classes are N/A in {name}: {reason}")
        except PermissionError:
            self._failed.add(language)
            self._note(f"{language} lines and classes are N/A: reading them needs CAP_SYS_PTRACE")
        except (NotARuntime, OSError, ValueError):  # The process has gone, or the ELF is corrupt.
            pass
        return False

    def _attach_to_starting(self) -> None:
        while not self._loaded.empty():
            self._starting.append(self._loaded.get())
        waiting = []
        for starting in self._starting:
            if (now := time.monotonic()) >= starting.next_try:
                starting.next_try = now + (now - starting.since) / 4
                if not self._try_to_attach(starting):
                    continue
            waiting.append(starting)
        self._starting = waiting[-_MAX_OPEN:]

    def _sender(self, pid: int, key: int, slot: int) -> _AttachedProcess | None:
        """The process that sent a message, which may be a forked child that is not attached yet."""
        attached = self._attached.get((pid, key))
        exec_in_slot = self._execs.get(slot)
        if (not attached or attached.memory.has_ended) and exec_in_slot and exec_in_slot[0] == key:
            try:
                memory = ProcessMemory(pid)
                if exec_key(pid) == key:
                    attached = self._attach(pid, exec_in_slot[1], memory)
            except (OSError, NotReady, Unsupported, NotARuntime):
                pass  # It has gone. A resolver that we had still knows the names that it has seen.
        if not attached:
            self._last_new_process_at = time.monotonic()  # so as to be in time for its siblings
            return None
        self._cache_attached(pid, key, attached)
        self._table.touch(slot)
        return attached

    def _note_source_files(self, pid: int, attached: _AttachedProcess, resolved: Resolved) -> None:
        """Find the files of the program's own lines while its mount namespace exists."""
        codes = (code for code in distinct_values(resolved.code["code"]).tolist() if code != NA)
        frames = filter(None, (RUNTIME_CODE[code].app_frame for code in codes))
        for path in {frame.file for frame in frames} - attached.source_files:
            if len(attached.source_files) < MAX_FILES:
                attached.source_files.add(path)
                root, binary = f"{tasks.folder(pid)}/root", attached.binary
                self._sources.add(path, root, binary.started_ns, binary.owner)

    def _resolve(self, messages: Structs) -> None:
        requests = messages["request"]
        senders = GroupBy(requests["pid"], requests["key"], requests["slot"])
        ids = zip(*(column.tolist() for column in senders.keys), strict=True)
        for (pid, key, slot), rows in zip(ids, senders.rows(), strict=True):
            if attached := self._sender(pid, key, slot):
                resolved = resolve_messages(attached.resolver, messages[rows])
                self._results.add(resolved)
                self._note_source_files(pid, attached, resolved)

    def _read_messages(self) -> None:
        self._last_read_at = time.monotonic()
        for program in filter(None, self._programs.values()):
            messages = program.read()
            for start in range(0, len(messages), _CHUNK_MESSAGES):
                if self._is_closed:
                    return
                if start and self._is_overdue():
                    self._note("some Python or Java names are N/A: SIGTERM left no time for them")
                    break
                self._resolve(messages[start : start + _CHUNK_MESSAGES])
                self._chunks_resolved += 1

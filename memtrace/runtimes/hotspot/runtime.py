"""HotSpot's side of runtimes/interface.py: checking a JVM, and naming the words that BPF sends."""

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.model.program.runtimes import RuntimeCode, RuntimeFrame
from memtrace.model.samples import NA
from memtrace.runtimes.hotspot import layouts
from memtrace.runtimes.hotspot.caches import LruCache
from memtrace.runtimes.hotspot.classes import JavaClasses
from memtrace.runtimes.hotspot.frames import FrameResolver
from memtrace.runtimes.hotspot.heap import JavaHeap
from memtrace.runtimes.hotspot.methods import JavaMethods
from memtrace.runtimes.hotspot.origins import is_application_class
from memtrace.runtimes.hotspot.settings import IS_INTERPRETED, program, settings_of
from memtrace.runtimes.hotspot.vmstructs import VmStructs
from memtrace.runtimes.interface import NotReady, ObjectType, Process, Unsupported
from memtrace.runtimes.memory import BadMemory, ProcessMemory

__all__ = ["attach", "program"]

RELEASES = (17, 21, 25)
_COLLECTORS = ("UseG1GC", "UseSerialGC", "UseParallelGC")
_OTHER_COLLECTORS = {"UseZGC": "ZGC", "UseShenandoahGC": "Shenandoah", "UseEpsilonGC": "Epsilon"}
_HEAP = "Universe::_collectedHeap"
_heap_variables: WeakKeyDictionary[ProcessMemory, int] = WeakKeyDictionary()  # its address


def _read_tables(process: Process) -> VmStructs:
    """The tables are filled in while libjvm.so loads, so they are trusted only once it has a heap.

    Reading them takes milliseconds. So while the JVM starts, only that one variable is polled.
    """
    memory = process.memory
    if not _heap_variables.get(memory):
        early = VmStructs(memory, process.symbols)
        _heap_variables[memory] = early.static(_HEAP) if early.has(_HEAP) else 0
    if not memory.u64(_heap_variables[memory]):
        raise NotReady
    return VmStructs(memory, process.symbols)


def _check_has_started(vm: VmStructs) -> None:
    """Java code starts the second thread, so by then the JVM has set itself up."""
    threads = vm.pointer("ThreadsSMRSupport::_java_thread_list")
    if vm.memory.u32(threads + vm.offset("ThreadsList::_length")) < 2:
        raise NotReady


def _check_release(vm: VmStructs) -> int:
    release = vm.integer("Abstract_VM_Version::_vm_major_version")
    if release not in RELEASES:
        raise Unsupported(f"it runs HotSpot {release}, and only 17, 21 and 25 are known")
    return release


def _check_collector(vm: VmStructs) -> None:
    if not any(map(vm.is_on, _COLLECTORS)):
        names = (name for flag, name in _OTHER_COLLECTORS.items() if vm.is_on(flag))
        name = next(names, "another collector")
        raise Unsupported(f"it uses {name}, and only G1, Serial and Parallel are known")


def _launched(vm: VmStructs) -> str:
    """The main class or the jar that the `java` command named, or "" if that cannot be told."""
    try:
        return vm.memory.string(vm.pointer("Arguments::_java_command"), 1 << 16).partition(" ")[0]
    except BadMemory:  # A program that embeds a JVM has no such command.
        return ""


class HotSpotResolver:
    """Names the frames and objects of one JVM."""

    def __init__(self, process: Process, vm: VmStructs, release: int) -> None:
        self._mark_app_code = process.mark_app_code
        self._classes = JavaClasses(vm)
        self._heap = JavaHeap(self._classes)
        self.settings = settings_of(vm, self._heap)
        is_application = partial(is_application_class, self._heap, launched=_launched(vm))
        self._methods = JavaMethods(self._classes, release)
        self._frames = FrameResolver(self._methods, self._heap, is_application)
        self._types: LruCache[ObjectType] = LruCache(4096)

    def begin_messages(self) -> None:
        """Classes may have been unloaded since the last messages, and their addresses reused."""
        self._classes.cache.expire()
        self._methods.cache.expire()

    def code(self, words: np.void) -> RuntimeCode | None:
        """Resolve a `struct code_words`, as far as its frames are valid."""
        frames: list[RuntimeFrame] = []
        symbol, is_caller, is_cut = "", bool(words["in_native_code"]), not words["is_whole"]
        for owner, version, position in words["frames"][: words["depth"]].tolist():
            try:
                if owner & IS_INTERPRETED:
                    frame = self._frames.interpreted(owner - IS_INTERPRETED, position, version)
                else:
                    frame = self._frames.compiled(owner, version, position, is_caller)
            except BadMemory:
                is_cut = True
                break
            if any(each.is_app for each in frame.frames):
                place = 0 if owner & IS_INTERPRETED else version << 32 | position
                self._mark_app_code(
                    (owner ^ place << 8) & NA
                )  # as add_java_frame() in bpf/hotspot.c
            if not is_caller:
                symbol, is_caller = frame.symbol, True
            frames += frame.frames
        return RuntimeCode(tuple(frames), symbol, is_cut=is_cut) if frames or symbol else None

    def accessed_member(self, words: np.void) -> tuple[ObjectType, int] | None:
        """The field that the innermost frame's instruction accesses, by its bytecode."""
        owner, version, position = words["frames"][0].tolist()
        if not owner or owner & IS_INTERPRETED or words["in_native_code"]:
            return None
        if not (found := self._frames.field_at(owner, version, position)):
            return None
        klass, offset = found
        return self._types.get(klass, lambda: layouts.object_type(self._heap, klass)), offset

    def object(self, words: np.void) -> ObjectType | None:
        """Resolve a `struct object_words`."""
        klass = self._classes[int(words["klass"])]
        if not words["statics_of"]:
            return self._types.get(klass, lambda: layouts.object_type(self._heap, klass))
        owner = self._classes[int(words["statics_of"])]
        return self._types.get(
            (klass, owner), lambda: layouts.statics_type(self._heap, klass, owner)
        )


def attach(process: Process) -> HotSpotResolver:
    """Check that a JVM is one that memtrace knows, and that it has started."""
    vm = _read_tables(process)
    release = _check_release(vm)
    _check_collector(vm)
    _check_has_started(vm)
    return HotSpotResolver(process, vm, release)

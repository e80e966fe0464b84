"""Turning the physical frames that BPF walked into Java frames, with inlined methods expanded."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from memtrace.model.program.runtimes import RuntimeFrame
from memtrace.runtimes.hotspot.caches import LruCache
from memtrace.runtimes.hotspot.classes import JavaClass
from memtrace.runtimes.hotspot.code_cache import NMethod, Position, read_blob
from memtrace.runtimes.hotspot.heap import JavaHeap
from memtrace.runtimes.hotspot.methods import JavaMethods
from memtrace.runtimes.hotspot.positions import PositionFinder
from memtrace.runtimes.memory import BadMemory

_NO_BCI = -1  # It is before every entry of a line table, so it has no line.


class PhysicalFrame(NamedTuple):
    """What one frame on the stack stands for."""

    symbol: str  # the method that owns the frame, or the name of a stub
    frames: tuple[RuntimeFrame, ...]  # innermost first


class FrameResolver:
    """Resolves frames, and caches what it can. Its methods raise BadMemory for a stale frame."""

    def __init__(
        self, methods: JavaMethods, heap: JavaHeap, is_application: Callable[[JavaClass], bool]
    ) -> None:
        self._methods, self._heap, self._is_application = methods, heap, is_application
        self._verdicts: LruCache[bool] = LruCache(4096)
        # A JVM never reuses a compile id, so what is cached under one cannot become stale.
        self._blobs: LruCache[NMethod | str] = LruCache(4096)
        self._finders: LruCache[PositionFinder] = LruCache(256)
        self._compiled: LruCache[PhysicalFrame] = LruCache(1 << 15)

    def _expand(self, position: Position) -> PhysicalFrame:
        """Like a Java stack trace, this leaves out the classes that the JVM made for lambdas."""
        frames = []
        for method, bci in reversed(position):
            if not (holder := method.holder).is_hidden:
                is_app = self._verdicts.get(holder, partial(self._is_application, holder))
                line = method.line_at(bci)
                frames.append(RuntimeFrame(method.name, holder.source_path, line, is_app))
        return PhysicalFrame(position[0][0].name, tuple(frames))

    def interpreted(self, address: int, *bytecode_pointers: int) -> PhysicalFrame:
        """The frame of a `Method`, at the first of some pointers' low halves that lies in it."""
        method = self._methods[address]
        indices = ((pointer - method.code_start) % (1 << 32) for pointer in bytecode_pointers)
        bci = next((index for index in indices if index < method.code_size), _NO_BCI)
        if bci == _NO_BCI and method.code_size:  # Only a native method has no bytecode.
            raise BadMemory("a frame is not in its method")
        return self._expand(((method, bci),))

    def compiled(self, blob: int, compile_id: int, offset: int, is_caller: bool) -> PhysicalFrame:
        """The frame of a blob. For a caller, `offset` is that of the return address."""
        key = blob, compile_id, offset, is_caller
        return self._compiled.get(key, lambda: self._resolve_compiled(*key))

    def field_at(self, blob: int, compile_id: int, offset: int) -> tuple[JavaClass, int] | None:
        """The class and the offset of the field that a compiled instruction accesses."""
        key = blob, compile_id
        nmethod = self._blobs.get(key, lambda: read_blob(self._methods, *key))
        if isinstance(nmethod, str):
            return None
        finder = self._finders.get(key, lambda: PositionFinder(nmethod, self._heap))
        return finder.field_at(offset + blob - nmethod.code_start)

    def _resolve_compiled(
        self, blob: int, compile_id: int, offset: int, is_caller: bool
    ) -> PhysicalFrame:
        key = blob, compile_id
        nmethod = self._blobs.get(key, lambda: read_blob(self._methods, *key))
        if isinstance(nmethod, str):
            # A stub between two frames is the JVM's plumbing, and is left out.
            stub = RuntimeFrame(nmethod, "", 0, is_app=False)
            return PhysicalFrame(nmethod, () if is_caller else (stub,))
        offset += blob - nmethod.code_start
        if is_caller and offset in nmethod.scope_offsets:
            return self._expand(nmethod.position_at(offset))
        # A call of a stub that cannot stop the thread, such as a copy of an array, has no scope.
        finder = self._finders.get(key, lambda: PositionFinder(nmethod, self._heap))
        if is_caller and nmethod.method.code_size and finder.is_other_than_call(offset - 1):
            raise BadMemory("the walk of the stack has gone astray")
        # A deoptimized frame returns to a handler past the code, and so has no position.
        position = finder.position_at(offset - is_caller)
        return self._expand(position or ((nmethod.method, _NO_BCI),))

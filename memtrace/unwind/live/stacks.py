"""Receives the call stacks that bpf/stack.c sends, which samples refer to by their ids."""

import platform
import select
import struct
from collections.abc import Callable
from typing import Protocol

from memtrace.kernel.bpf import features
from memtrace.kernel.bpf.ringbuffer import RingBuffer
from memtrace.kernel.perf.ring import Rings
from memtrace.model.samples import NA, Column, map_distinct
from memtrace.model.structs import Struct
from memtrace.model.text import RAW_STACKS

MAX_STACKS = 500_000  # Past this many ids, new stacks are counted as lost.
STACK = Struct("stack", id="u64", depth="u64", frames=("u64", 256))
_IS_COPY = 1 << 62  # This bit is set in the id of a stack that is still to be unwound.
_CONTEXT_MARKS = (1 << 64) - 4095  # PERF_CONTEXT_*, which a precise event's stack keeps


class CopyUnwinder(Protocol):
    """The part of `unwinder.Unwinder` that is used here. Runs that do not unwind never load it."""

    def finish(self, messages: list[bytes], codes: Callable[[Column], Column]) -> dict[int, int]:
        """Unwind some copies, and map the id of each to its code in RAW_STACKS."""


def can_unwind() -> bool:
    """Whether bpf/unwind.c works here. Elsewhere the kernel follows frame pointers."""
    return platform.machine() == "x86_64" and features.has_maple_tree()


class StackChannel:
    """Reads stacks from their buffers, and maps the id of each to its code in RAW_STACKS."""

    def __init__(self, rings: Rings) -> None:
        self._rings = rings
        self._codes: dict[int, int] = {}
        self._unwinding: tuple[CopyUnwinder, Rings] | None = None
        self._uprobe_ring: RingBuffer | None = None

    def finish_with(self, unwinder: CopyUnwinder, copies: Rings) -> None:
        """Also read the copies of stacks that BPF could not unwind, and have them unwound."""
        self._unwinding = unwinder, copies

    def add_uprobe_ring(self, fd: int) -> None:
        """Also read the BPF ring buffer through which uprobes send both stacks and copies."""
        self._uprobe_ring = RingBuffer(fd)

    def wake(self, poller: select.poll) -> None:
        """Let `poller` return when a uprobe has sent a stack."""
        if self._uprobe_ring:
            poller.register(self._uprobe_ring.fd, select.POLLIN)

    def code(self, stack_id: int) -> int:
        """The code in RAW_STACKS of a stack that has been read, or NA. Any thread may ask."""
        return self._codes.get(stack_id, NA)

    def _known(self, ids: Column) -> Column:
        return map_distinct(ids, self.code)

    def read(self) -> None:
        """Read the stacks that are waiting."""
        # A copy refers to the id of its inner frames, which are sent first. So copies are read
        # first, and unwound last.
        copies = list(self._unwinding[1].payloads()) if self._unwinding else []
        from_uprobes = self._uprobe_ring.messages() if self._uprobe_ring else ()
        for message in (*from_uprobes, *self._rings.payloads()):
            stack_id, depth = struct.unpack_from("=QQ", message)
            if stack_id & _IS_COPY:
                copies.append(message)
            elif len(self._codes) < MAX_STACKS:
                frames = struct.unpack_from(f"={depth}Q", message, 16)
                self._codes[stack_id] = RAW_STACKS.code(
                    tuple(f for f in frames if f < _CONTEXT_MARKS)
                )
        if self._unwinding:
            finished = self._unwinding[0].finish(copies, self._known)
            if len(self._codes) < MAX_STACKS:
                self._codes |= finished

    def codes(self, ids: Column) -> Column:
        """Return the `frames` column. A stack is always sent before its first sample."""
        self.read()
        return self._known(ids)

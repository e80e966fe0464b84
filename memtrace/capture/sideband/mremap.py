"""The Python end of bpf/mremap.c, which reports the mappings that mremap() moves or resizes.

Its events join the sideband as Remap records. `Symbolizer.apply_records` turns those into ordinary
mmap records, which is also how they are stored in a recording.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack

from memtrace.kernel.bpf import tracepoints
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.bpf.ringbuffer import RingBuffer
from memtrace.model.perf.records import Remap
from memtrace.model.samples import NA
from memtrace.model.structs import Struct

_RING_PAGES = (1 << 20) // mmap.PAGESIZE
_MEMBERS = ("time", "pid", "tid", "start", "length", "page_offset", "old_address", "old_length")
_EVENT = Struct("mremap_event", **dict.fromkeys(_MEMBERS, "u64"))
_LOSSES = Struct("mremap_losses", count="u64")
C_DECLARATIONS = f"#define MREMAP_RING_PAGES {_RING_PAGES}\n{_EVENT.c}\n{_LOSSES.c}"


def _page_align(length: int) -> int:
    return length + mmap.PAGESIZE - 1 & -mmap.PAGESIZE


class MremapTracer:
    """Attaches the BPF program until `stack` is closed, and reads its events."""

    def __init__(self, module: Module, stack: ExitStack) -> None:
        self._ring = RingBuffer(module.map_fd("mremap_events"))
        self._losses = module.shared("mremap_losses", _LOSSES, 1)
        program = module.load("on_vma_store", "RAW_TRACEPOINT")
        stack.callback(os.close, tracepoints.attach("ma_write", program))

    @property
    def lost(self) -> int:
        """The number of events that found the ring full."""
        return int(self._losses["count"][0])

    def read(self) -> Iterator[Remap]:
        """Take the pending events."""
        for message in self._ring.messages():
            time, pid, tid, start, length, page, old, old_length = struct.unpack("=8Q", message)
            offset = NA if page == NA else page * mmap.PAGESIZE & NA
            yield Remap(
                *(time, pid, tid, start, _page_align(length), offset),
                path="",
                old_address=old,
                old_length=_page_align(old_length),
            )

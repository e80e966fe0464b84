"""The user-space side of bpf/blocks.c: registers processes, finds blocks and collects garbage."""

import contextlib
import itertools
import struct

import numpy as np

from memtrace.allocations import tables
from memtrace.allocations.tables import ProcessStage
from memtrace.clock import kernel_time
from memtrace.kernel.bpf import maps
from memtrace.kernel.bpf import syscall as bpf
from memtrace.kernel.bpf.bcc import Module
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Column, Samples

_KEY = struct.Struct("=Q")
_FIRST_BPF_SPACE = 1 << 32  # Address spaces are numbered by BPF from here on, and below by us.
_COLLECTIONS_PER_FILL = 4  # garbage collections, for as many allocations as the table has entries


class BlockTable:
    """The kernel's table of live blocks."""

    def __init__(self, module: Module, capacity: int) -> None:
        self._module, self._capacity = module, capacity
        self._processes = module.map_fd("processes")
        self._lookup_program = module.load("look_up_block", "RAW_TRACEPOINT")
        self._answer = module.shared("block_answers", tables.BLOCK)
        self._state = module.shared("follower_states", tables.FOLLOWER_STATE)
        self._state["next_space"] = _FIRST_BPF_SPACE
        self._spaces = itertools.count(1)
        self._allocated_at_collection = 0
        # Whether an address space may have ended since the last collection.
        self.has_garbage = False

    def add_process(self, pid: int, stage: ProcessStage) -> bool:
        """Register a process with no blocks. Returns False if it is known, or the map is full."""
        process = np.zeros((), tables.PROCESS.dtype)
        process["stage"], process["partitions"] = stage, 1
        process["code_changed_at"] = kernel_time()
        process["layers"][0] = (next(self._spaces), NA, 0)
        try:
            maps.insert(self._processes, _KEY.pack(pid), process.tobytes())
        except FileExistsError:
            return False
        except OSError:
            self._state["untracked_processes"] += 1
            return False
        return True

    def has_process(self, pid: int) -> bool:
        """Whether a process is registered."""
        return maps.lookup(self._processes, _KEY.pack(pid), tables.PROCESS.dtype) is not None

    def remove_process(self, pid: int) -> None:
        """Unregister a process, which makes all its blocks N/A."""
        with contextlib.suppress(FileNotFoundError):
            maps.delete(self._processes, _KEY.pack(pid))

    def origin(self, origin: int) -> tuple[int, int, int, int]:
        """Return the members of the ORIGIN with this id. They are all NA if it is unknown."""
        found = maps.lookup(self._module.map_fd("origins"), _KEY.pack(origin), tables.ORIGIN.dtype)
        return (NA, NA, NA, NA) if found is None else found.item()

    def find(self, samples: Samples) -> tuple[Column, Column]:
        """Return the origin and size of each sample's block, unless it has been freed since."""
        groups = GroupBy(samples["pid"], samples["addr"])
        queries = np.stack(groups.keys, axis=1)
        answers = np.full(len(queries), NA, tables.BLOCK.dtype)
        for index, query in enumerate(queries):
            if query[1] != NA and bpf.run(self._lookup_program, query.tobytes()):
                answers[index] = self._answer
        blocks = answers[groups.ids]
        existed = blocks["allocated_at"] <= samples["time"]
        return np.where(existed, blocks["origin"], NA), np.where(existed, blocks["size"], NA)

    def collect_garbage(self, allocated: int) -> None:
        """Delete the blocks of address spaces that have ended, if enough were allocated since."""
        interval = self._capacity // _COLLECTIONS_PER_FILL
        if not self.has_garbage or allocated - self._allocated_at_collection < interval:
            return
        self.has_garbage, self._allocated_at_collection = False, allocated
        next_space = int(self._state["next_space"])
        in_use = [np.empty(0, np.uint64)]
        # Scan twice: a parent can pass its layers to a child that the scan has passed, and exit.
        for _ in range(2):
            for _, processes in maps.items(self._processes, np.dtype("u8"), tables.PROCESS.dtype):
                in_use.append(processes["layers"]["space"].ravel())
        table, live_spaces = self._module.map_fd("blocks"), np.concatenate(in_use)
        for keys, _ in maps.items(table, tables.BLOCK_KEY.dtype, tables.BLOCK.dtype):
            spaces = keys["partition"] // 2
            maps.delete_all(table, keys[(spaces < next_space) & ~np.isin(spaces, live_spaces)])

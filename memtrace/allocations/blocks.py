"""The Python end of blocks.c: the processes, late look-ups, and clearing out the dead."""

import contextlib
import itertools
import struct

import numpy as np

from memtrace.allocations import tables
from memtrace.allocations.tables import Stage
from memtrace.clock import kernel_time
from memtrace.kernel.bpf import maps
from memtrace.kernel.bpf import syscall as bpf
from memtrace.kernel.bpf.bcc import Module
from memtrace.model.samples import NA, Column, Samples

_WORD = struct.Struct("=Q")
_SWEEPS_PER_FILL = 4


class Blocks:
    """The table of live blocks."""

    FIRST_SPACE_OF_KERNEL = 1 << 32  # the address spaces below it are numbered here

    def __init__(self, module: Module, cap: int) -> None:
        self._module, self._cap = module, cap
        self._processes = module.map_fd("processes")
        self._question = module.load("on_block_question", "RAW_TRACEPOINT")
        self._answer = module.shared("block_answers", tables.BLOCK)
        self._lineage = module.shared("lineages", tables.LINEAGE)
        self._spaces = itertools.count(1)
        self._made_at_sweep = 0
        self.has_garbage = False  # whether an address space may have ended since the last sweep

    def add_process(self, pid: int, stage: Stage) -> bool:
        """Give a process an empty table. False if it has one, or there are too many."""
        process = np.zeros((), tables.PROCESS.dtype)
        process["stage"], process["shelves"] = stage, 1
        process["era"] = kernel_time()
        process["layers"][0] = (next(self._spaces), NA, 0)
        try:
            maps.insert(self._processes, _WORD.pack(pid), process.tobytes())
        except FileExistsError:
            return False
        except OSError:
            self._lineage["unfollowed"] += 1
            return False
        return True

    def has_process(self, pid: int) -> bool:
        """Whether it has a table."""
        return maps.lookup(self._processes, _WORD.pack(pid), tables.PROCESS.dtype) is not None

    def drop_process(self, pid: int) -> None:
        """Make all its blocks N/A."""
        with contextlib.suppress(FileNotFoundError):
            maps.delete(self._processes, _WORD.pack(pid))

    def origin(self, origin: int) -> tuple[int, int, int]:
        """The stack, first time and action behind a block's origin; all NA if it is unknown."""
        found = maps.lookup(self._module.map_fd("origins"), _WORD.pack(origin), tables.ORIGIN.dtype)
        return (NA, NA, NA) if found is None else found.item()

    def find(self, samples: Samples) -> tuple[Column, Column]:
        """The origin and size of each sample's block, if that has not been freed since."""
        asked = np.stack([samples["pid"], samples["addr"]], axis=1)
        questions, inverse = np.unique(asked, axis=0, return_inverse=True)
        answers = np.full(len(questions), NA, tables.BLOCK.dtype)
        for at, question in enumerate(questions):
            if question[1] != NA and bpf.run(self._question, question.tobytes()):
                answers[at] = self._answer
        blocks = answers[inverse.ravel()]
        was_there = blocks["born"] <= samples["time"]
        origins, sizes = (np.where(was_there, blocks[it], NA) for it in ("origin", "size"))
        return origins, sizes

    def sweep(self, made: int) -> None:
        """Delete the blocks of address spaces that have ended, once enough have been `made`."""
        if not self.has_garbage or made - self._made_at_sweep < self._cap // _SWEEPS_PER_FILL:
            return
        self.has_garbage, self._made_at_sweep = False, made
        first_unborn = int(self._lineage["spaces"])
        living = [np.empty(0, np.uint64)]
        # Twice, as a parent may hand its layers to a child behind the first pass, and exit.
        for _ in range(2):
            for _, processes in maps.items(self._processes, np.dtype("u8"), tables.PROCESS.dtype):
                living.append(processes["layers"]["space"].ravel())
        table, alive = self._module.map_fd("blocks"), np.concatenate(living)
        for keys, _ in maps.items(table, tables.BLOCK_KEY.dtype, tables.BLOCK.dtype):
            spaces = keys["shelf"] // 2
            maps.delete_all(table, keys[(spaces < first_unborn) & ~np.isin(spaces, alive)])

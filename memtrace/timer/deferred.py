"""Finishing in Python the timer samples for which BPF found no recipe.

bpf/timer.c sends such a sample up with its registers and the code around it. This module decodes
that code, stores the recipe for later samples, and computes the fields that BPF would have set.
"""

import time

import numpy as np

from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.perf.ring import Rings
from memtrace.model.groupby import GroupBy, groups
from memtrace.model.samples import NA, Column, Samples
from memtrace.model.structs import SAMPLE, Struct, Structs
from memtrace.timer import recipe
from memtrace.timer.architecture import Architecture
from memtrace.timer.table import RecipeTable
from memtrace.timer.waiting.code import MAX_SNAPSHOTS, PLACE_BITS
from memtrace.timer.waiting.context import ProbeContext

PAGE = Struct("page_at_register", phys_addr="u64", size="u64", folio_size="u64")
# The state of the interrupted thread. `pages` has the page that each register points into.
SNAPSHOT = Struct(
    "snapshot",
    sample=SAMPLE,
    key="u64",
    flag_state="u64",
    regs=("u64", recipe.REGISTERS),
    pages=(PAGE, recipe.REGISTERS),
    code=("u64", recipe.WINDOW // 8),
    recipe=recipe.RECIPE,
)
# For this much CPU time in each read, the other instructions of a hot block get their recipes too.
_EAGER_SECONDS = 0.02


def _pages(address: Column, registers: Column, pages: Structs) -> dict[str, Column]:
    """The page fields of each address. They are NA unless a register pointed into its page."""
    phys, sizes = pages["phys_addr"], pages["size"]
    same_page = (sizes != NA) & (registers ^ address[:, None] < sizes)
    found, which = same_page.any(axis=1), (np.arange(len(address)), same_page.argmax(axis=1))
    translated = phys[which] + (address - registers[which])
    return {
        "phys_addr": np.where(found & (phys[which] != NA), translated, np.uint64(NA)),
        "page_size": np.where(found, sizes[which], np.uint64(NA)),
        "folio_size": np.where(found, pages["folio_size"][which], np.uint64(NA)),
    }


class DeferredSamples:
    """The timer's side channel, which receives the deferred samples of bpf/timer.c."""

    def __init__(
        self, architecture: Architecture, wanted: frozenset[str], module: Module, rings: Rings
    ) -> None:
        self._architecture, self._rings = architecture, rings
        self._table = RecipeTable(architecture, module.shared("recipes", recipe.SLOT, recipe.SLOTS))
        self._context = ProbeContext(architecture, finds_footprints="footprint" in wanted)
        self._pending = [np.empty(0, SNAPSHOT.dtype)]

    def read(self) -> None:
        """Read the pending samples from the perf buffers, and store their recipes for BPF."""
        if not (self._rings.pending_bytes and len(snapshots := self._rings.structs(SNAPSHOT))):
            return
        eager_until = time.thread_time() + _EAGER_SECONDS
        lookups = GroupBy(snapshots["key"], snapshots["flag_state"])
        recipes = []
        for example in snapshots[lookups.first_rows]:
            key, flag_state = int(example["key"]), int(example["flag_state"])
            packed = self._table.find(key, flag_state)
            if packed is None:
                window = example["code"].tobytes()
                is_eager = time.thread_time() < eager_until
                packed = self._table.decode(key, flag_state, window, is_eager)
            recipes.append(packed)
        snapshots["recipe"] = np.frombuffer(b"".join(recipes), recipe.RECIPE.dtype)[lookups.ids]
        self._pending.append(snapshots)
        self._keep_code(snapshots)

    def _keep_code(self, snapshots: Structs) -> None:
        """Pass each window of code to the ProbeContext, with the registers of a few samples."""
        for _, rows in groups(snapshots["key"] >> PLACE_BITS):
            for snapshot in snapshots[rows][:MAX_SNAPSHOTS]:
                registers, pid = snapshot["regs"].tolist(), int(snapshot["sample"]["pid"])
                ip = registers[self._architecture.instruction_pointer]
                code = snapshot["code"].tobytes()
                self._context.learn(int(snapshot["key"]), code, pid, ip, registers)

    def take(self) -> tuple[Structs, int]:
        """Return the samples since the last call that had an access, and a count of the rest."""
        self.read()
        self._table.save()
        snapshots, self._pending = np.concatenate(self._pending), self._pending[:1]
        samples, registers = snapshots["sample"], snapshots["regs"]
        if not len(snapshots):
            return samples, 0
        fields = recipe.evaluate(
            snapshots["recipe"], registers, self._architecture.instruction_pointer
        )
        general = slice(self._architecture.general_registers)
        fields |= _pages(fields["addr"], registers[:, general], snapshots["pages"][:, general])
        for name, column in fields.items():
            samples[name] = column
        accesses = samples[samples["data_src"] != NA]
        return accesses, len(samples) - len(accesses)

    def complete(self, samples: Samples) -> None:
        """Add the loop's shape and the calibration to probed samples, which BPF cannot do."""
        if "code_place" in samples:
            self._context.complete(samples)

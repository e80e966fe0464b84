"""Timer samples that came before their recipe: settled here as the program would have."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from memtrace.capture.program import SAMPLED, Layout
from memtrace.kernel.bcc import Module
from memtrace.kernel.ring import Rings
from memtrace.model.fields import Context, compute
from memtrace.model.filter import Filter
from memtrace.model.samples import NA, Column, Samples, constant
from memtrace.model.stream import Accounting
from memtrace.sources.recipe import SLOT_WORDS, SLOTS, WINDOW, Register, follow

Decode = Callable[[Sequence[str], Column], dict[str, Column]]

# `struct scene` of bpf/timer.c, in words. It starts with a `struct sample`.
_SAMPLE = (*SAMPLED, "comm", "process_comm", "cpu_node")
_KEY = len(_SAMPLE) + 2  # the two names take two words each
_REGISTERS = _KEY + 2
_WALKED = int(Register.FS)  # the registers before this one come with their pages
_PAGES = _REGISTERS + len(Register)
_CODE = _PAGES + 2 * _WALKED
_WORDS = _CODE + WINDOW // 8

_EAGER_SECONDS = 0.02  # of each read, in which code that no sample has hit yet is decoded too


def _pages(address: Column, scenes: Column) -> dict[str, Column]:
    """What the walks at the time of each sample say of its address; NA if none was on its page."""
    registers = scenes[:, _REGISTERS : _REGISTERS + _WALKED]
    phys, sizes = scenes[:, _PAGES:_CODE:2], scenes[:, _PAGES + 1 : _CODE : 2]
    same_page = (sizes != NA) & (registers ^ address[:, None] < sizes)
    found, which = same_page.any(axis=1), (np.arange(len(scenes)), same_page.argmax(axis=1))
    moved = phys[which] + (address - registers[which])
    return {
        "phys_addr": np.where(found & (phys[which] != NA), moved, np.uint64(NA)),
        "page_size": np.where(found, sizes[which], np.uint64(NA)),
    }


class Deferred:
    """The Python end of timer.c."""

    def __init__(
        self, module: Module, rings: Rings, layout: Layout, selection: Filter, context: Context
    ) -> None:
        from memtrace.capture.recipes import RecipeTable  # which loads the decoder

        self.rings = rings
        self._table = RecipeTable(module.shared("recipes", SLOTS, SLOT_WORDS))
        self._layout, self._filter, self._context = layout, selection, context
        self._waiting: list[Column] = []  # scenes, with a recipe in place of the code

    def read(self) -> None:
        """Take in the samples that are waiting, and give the program their recipes."""
        scenes = self.rings.rows(_WORDS)
        if not len(scenes):
            return
        eager_until = time.thread_time() + _EAGER_SECONDS
        cases, examples, inverse = np.unique(
            scenes[:, _KEY:_REGISTERS], axis=0, return_index=True, return_inverse=True
        )
        recipes = np.empty((len(cases), SLOT_WORDS - 1), np.uint64)
        for case, (key, situation) in enumerate(cases.tolist()):
            recipe = self._table.find(key, situation)
            if recipe is None:
                window = scenes[examples[case], _CODE:].tobytes()
                recipe = self._table.learn(key, situation, window, time.thread_time() < eager_until)
            recipes[case] = recipe
        self._waiting.append(np.hstack([scenes[:, :_CODE], recipes[inverse.ravel()]]))

    def take(self, decode: Decode) -> tuple[Samples, Accounting]:
        """Rows like the program's own for the samples since the last call, and their fates."""
        self.read()
        if not self._waiting:
            return Samples.empty(), Accounting()
        scenes, self._waiting = np.concatenate(self._waiting), []
        columns = decode(_SAMPLE, scenes) | follow(scenes[:, _CODE:], scenes[:, _REGISTERS:_PAGES])
        samples = Samples.single(columns | _pages(columns["addr"], scenes), len(scenes))
        samples = samples.take(samples["data_src"] != NA)
        compute(samples, (*self._layout.key, *self._filter.fields), self._context)
        kept = samples.take(self._filter.mask(samples))
        accounting = Accounting(
            seen=len(scenes),
            counted=len(kept),
            filtered=len(samples) - len(kept),
            not_memory=len(scenes) - len(samples),
            deferred=len(scenes),
        )
        return self._as_laid_out(kept), accounting

    def _as_laid_out(self, samples: Samples) -> Samples:
        layout = self._layout
        samples["last_time"] = samples["time"]
        if not ("local_weight" in layout.key if layout.emits else layout.weights):
            samples["weight"] = samples["weighted_samples"] = constant(0, len(samples))
        return samples.select(layout.key if layout.emits else layout.key + layout.values)

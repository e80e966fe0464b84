"""The hash table in which bpf/timer.c looks up recipes. Python writes it through shared memory.

Each slot works like a seqlock. The writer clears the key, writes the recipe and then sets the key,
and the BPF program reads the key both before and after the recipe. Neither side needs a barrier,
because x86-64 reorders neither stores with stores nor loads with loads, and the timer runs nowhere
else. A timer for arm64 would need two barriers on each side.
"""

import itertools
import sys
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from memtrace.model.resolver import function_at
from memtrace.model.structs import Structs
from memtrace.timer.architecture import Architecture
from memtrace.timer.recipe import BLOCK, SLOT, SLOTS, WAYS, Recipes
from memtrace.timer.recipe_cache import PackedBlock, RecipeCache

_SLOT_BYTES = SLOT.dtype.itemsize
# A whole block is decoded after this many misses in it. That costs as much as decoding about ten
# instructions singly. Early in a run it is done sooner, because a deferred sample has no probe.
_EARLY_MISSES, _LATE_MISSES, _EARLY_SECONDS = 2, 10, 5
_BLOCKS_BEFORE_CACHE = 16  # For a program with less hot code, loading the cache would not pay.


def _recipe_for(flag_state: int, recipes: Iterable[bytes]) -> bytes | None:
    """The packed recipe that applies to a flag state. Each starts with its mask of them."""
    masks = ((int.from_bytes(each[:4], sys.byteorder), each) for each in recipes)
    return next((each for mask, each in masks if mask >> flag_state & 1), None)


def _slots_for(key: int) -> range:
    """The slots that can hold a key, by Fibonacci hashing. find_recipe() in C must agree."""
    first = (key * 0x9E3779B97F4A7C15 % (1 << 64) >> 32) % (SLOTS - WAYS)
    return range(first, first + WAYS)


class RecipeTable:
    """A set-associative cache of recipes.

    A key is the hash of a window of code, with the offset of ip in its block as the low bits. A key
    takes one slot for each of its recipes.
    """

    def __init__(self, architecture: Architecture, slots: Structs) -> None:
        self._decoder = architecture.decoder
        # These views are much faster than numpy for one element at a time.
        self._bytes = slots.view(np.uint8).data
        self._keys = self._bytes.cast("Q")[:: _SLOT_BYTES // 8]
        self._turn = itertools.count()
        self._misses: Counter[int] = Counter()  # by block
        self._cache: RecipeCache | None = None
        self._began = time.monotonic()

    def _recipe_in(self, slot: int) -> slice:
        return slice(slot * _SLOT_BYTES + 8, (slot + 1) * _SLOT_BYTES)

    def find(self, key: int, flag_state: int) -> bytes | None:
        """The packed recipe that the BPF program would find, if there is one."""
        slots = (slot for slot in _slots_for(key) if self._keys[slot] == key)
        return _recipe_for(flag_state, (bytes(self._bytes[self._recipe_in(at)]) for at in slots))

    def _store(self, key: int, recipes: list[bytes], evict: bool) -> None:
        slots = _slots_for(key)
        usable = [slot for slot in slots if self._keys[slot] in (key, 0)]
        if evict and len(usable) < len(recipes):
            turn = next(self._turn)  # The victims are chosen round-robin.
            usable += sorted(set(slots) - set(usable), key=lambda slot: (slot + turn) % WAYS)
        for slot, packed in zip(usable, recipes, strict=False):
            self._keys[slot] = 0
            self._bytes[self._recipe_in(slot)] = packed
            self._keys[slot] = key

    def _is_hot(self, block: int) -> bool:
        """Count a miss, and say whether the block has had enough to be decoded whole."""
        if len(self._misses) >= SLOTS:
            self._misses.clear()
        self._misses[block] += 1
        is_early = time.monotonic() < self._began + _EARLY_SECONDS
        return self._misses[block] % (_EARLY_MISSES if is_early else _LATE_MISSES) == 0

    def _recipes(self, key: int, window: bytes, may_decode_block: bool) -> PackedBlock:
        offset, is_hot = key % BLOCK, self._is_hot(key // BLOCK)
        if not self._cache and len(self._misses) >= _BLOCKS_BEFORE_CACHE:
            self._cache = RecipeCache()
        if self._cache and (block := self._cache.get(window)) and offset in block:
            return block
        is_whole = is_hot and may_decode_block
        decoded: dict[int, Recipes] = function_at(self._decoder)(window, offset, is_whole)
        block = {at: [each.pack(states) for each, states in decoded[at].items()] for at in decoded}
        if self._cache and is_whole:
            self._cache.add(window, block)
        return block

    def decode(self, key: int, flag_state: int, window: bytes, may_decode_block: bool) -> bytes:
        """Decode the code of a sample, store its recipes, and return the one for its flag state.

        The other instructions of a hot block get recipes too, if slots are free.
        """
        offset, block = key % BLOCK, self._recipes(key, window, may_decode_block)
        for other, recipes in block.items():
            self._store(key - offset + other, recipes, evict=other == offset)
        own = _recipe_for(flag_state, block[offset])
        assert own
        return own

    def save(self) -> None:
        """Keep the recipes for later runs, if there are enough new ones."""
        if self._cache:
            self._cache.save_if_due()

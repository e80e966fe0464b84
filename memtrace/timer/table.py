"""The hash table in which bpf/timer.c looks up recipes. Python writes it through shared memory.

Each slot works like a seqlock. The writer clears the key, writes the recipe and then sets the key,
and the BPF program reads the key both before and after the recipe. Neither side needs a barrier,
because x86-64 reorders neither stores with stores nor loads with loads, and the timer runs nowhere
else. A timer for arm64 would need two barriers on each side.
"""

import itertools

import numpy as np

from memtrace.model.resolver import function_at
from memtrace.model.structs import Structs
from memtrace.timer.architecture import Architecture
from memtrace.timer.recipe import BLOCK, RECIPE, SLOTS, WAYS, Recipes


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
        self._keys, self._recipes = slots["key"], slots["recipe"]
        self._turn = itertools.count()

    def find(self, key: int, flag_state: int) -> bytes | None:
        """The packed recipe that the BPF program would find, if there is one."""
        for slot in _slots_for(key):
            if (
                self._keys[slot] == key
                and int(self._recipes[slot]["flag_states"]) >> flag_state & 1
            ):
                return bytes(self._recipes[slot].tobytes())
        return None

    def _write(self, slot: int, key: int, packed: bytes) -> None:
        self._keys[slot] = 0
        self._recipes[slot : slot + 1] = np.frombuffer(packed, RECIPE.dtype)
        self._keys[slot] = key

    def _store(self, key: int, recipes: Recipes, evict: bool) -> None:
        slots = _slots_for(key)
        usable = [slot for slot in slots if int(self._keys[slot]) in (key, 0)]
        if evict and len(usable) < len(recipes):
            turn = next(self._turn)  # The victims are chosen round-robin.
            usable += sorted(set(slots) - set(usable), key=lambda slot: (slot + turn) % WAYS)
        for slot, (recipe, flag_states) in zip(usable, recipes.items(), strict=False):
            self._write(slot, key, recipe.pack(flag_states))

    def decode(self, key: int, flag_state: int, window: bytes, whole_block: bool) -> bytes:
        """Decode the code of a sample, store its recipes, and return the one for its flag state.

        With `whole_block`, the block's other instructions get recipes too, if slots are free.
        """
        offset = key % BLOCK
        by_offset: dict[int, Recipes] = function_at(self._decoder)(window, offset, whole_block)
        for other, recipes in by_offset.items():
            self._store(key - offset + other, recipes, evict=other == offset)
        own = by_offset[offset].items()
        return next(recipe.pack(states) for recipe, states in own if states >> flag_state & 1)

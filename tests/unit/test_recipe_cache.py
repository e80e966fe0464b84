"""Recipes come from the cache on disk in a later run, and are the same as if they were decoded."""

import numpy as np
import pytest

from memtrace.kernel import disk_cache
from memtrace.timer import recipe, table
from memtrace.timer.architecture import this_architecture

attribution = pytest.importorskip("memtrace.timer.x86.attribution")


def window(number):
    """`mov rax, [rbx + number]; nop`, again and again."""
    return (b"\x48\x8b\x83" + number.to_bytes(4, "little") + b"\x90") * (recipe.WINDOW // 8)


def one_run(blocks, offsets):
    recipes = table.RecipeTable(this_architecture(), np.zeros(recipe.SLOTS, recipe.SLOT.dtype))
    found = [
        recipes.find(key := 7919 * number * recipe.BLOCK + offset, 0)
        or recipes.decode(key, 0, window(number), True)
        for number in blocks
        for offset in offsets
    ]
    recipes.save()
    return found


def test_a_second_run_decodes_only_what_is_new(monkeypatch):
    disk, decoded, decode = {}, [], attribution.recipes_in
    monkeypatch.setattr(disk_cache, "fetch", lambda key: dict(disk))
    monkeypatch.setattr(disk_cache, "keep", lambda key, value: disk.update(value))
    monkeypatch.setattr(table, "_EARLY_SECONDS", float("inf"))
    monkeypatch.setattr(table, "_BLOCKS_BEFORE_CACHE", 0)
    first = one_run(range(1, 41), (7, 15, 23))
    steps = np.frombuffer(b"".join(first), recipe.RECIPE.dtype)["steps"]
    assert steps["constant"].sum(axis=1).tolist() == np.repeat(range(1, 41), 3).tolist()

    monkeypatch.setattr(attribution, "recipes_in", lambda *a: decoded.append(a[0]) or decode(*a))
    assert one_run(range(1, 42), (7, 15, 23))[:-3] == first
    assert set(decoded) == {window(41)}

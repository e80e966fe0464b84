"""Children that share their parent's mappings get the names that each would get by itself."""

import random
import tracemalloc

import numpy as np
import pytest

from memtrace.model.perf.records import PROT_EXEC, PROT_READ, Comm, Fork, Mmap
from memtrace.model.samples import NA, Samples
from memtrace.model.text import AMBIGUOUS, LABELS
from memtrace.process import image
from memtrace.symbolize import providers
from memtrace.symbolize.lookup import BatchLookup
from memtrace.symbolize.symbolizer import Symbolizer

PAGE = 4096


def mapped(time, pid, page, pages, path, prot=PROT_READ):
    return Mmap(time, pid, pid, page * PAGE, pages * PAGE, 0, path, prot)


def lookup_of(symbolizer, rows):
    columns = np.array(rows, np.uint64).T
    named = dict(zip(("pid", "addr", "time", "last_time"), columns, strict=True))
    return BatchLookup(symbolizer, Samples.single(named, len(rows)))


def names(lookup):
    return [None if code == NA else LABELS[code] for code in providers.mapping(lookup).tolist()]


def expected(mappings, address, first, last):
    """By a list that each process has to itself."""
    holders = [it for it in mappings if 0 <= address - it.start < it.length and it.time <= last]
    at_first = [it for it in holders if it.time <= first][-1:]
    paths = {it.path for it in [*at_first, *(it for it in holders if it.time > first)]}
    return AMBIGUOUS if len(paths) > 1 else next(iter(paths), None)


@pytest.mark.parametrize("seed", range(12))
def test_against_a_copy_for_each_process(seed):
    dice, symbolizer = random.Random(seed), Symbolizer(())
    copies, born, time = {1: []}, {1: 0}, 0
    for _ in range(4):
        began = time
        for _ in range(dice.choice([30, 700])):
            time += 1
            pid = dice.choice([1, 1, max(copies), dice.choice([*copies])])
            if dice.random() < 0.1:
                child = max(copies) + 1
                record = Fork(time, child, pid, child, pid)
                copies[child], born[child] = [*copies[pid]], time
            elif dice.random() < 0.005:
                record = Comm(time, pid, pid, "new", exec=True)
                copies[pid], born[pid] = [], time
            else:
                path, prot = f"[{dice.randrange(4)}]", PROT_READ
                if dice.random() < 0.01:
                    path, prot = "[vsyscall]", PROT_EXEC
                record = mapped(time, pid, dice.randrange(60), dice.randint(1, 4), path, prot)
                copies[pid].append(record)
            symbolizer.apply_records([record])
        rows = []
        for pid in dice.choices([*copies], k=400):
            first = dice.randint(max(began, born[pid]), time)
            last = dice.choice([first, dice.randint(first, time)])
            rows.append((pid, dice.randrange(64 * PAGE), first, last))
        wanted = [expected(copies[pid], *rest) for pid, *rest in rows]
        assert names(lookup_of(symbolizer, rows)) == wanted
        alone = lookup_of(symbolizer, rows).column("addr", lambda data: data.mappings())
        assert [None if code == NA else LABELS[code] for code in alone.tolist()] == wanted
        symbolizer.evict_before(time)


def forking_parent(size, places, own_prot):
    """A symbolizer, and a row for each child at its parent's latest mapping."""
    symbolizer, rows = Symbolizer(()), []
    for time in range(10, 10 * size + 10, 10):
        page, child = time // 10 % places, time
        symbolizer.apply_records([mapped(time, 1, page, 1, f"[{time % 7}]")])
        if time % 100 == 0:
            own = mapped(time + 2, child, 1 << 20, 1, "[vsyscall]", own_prot)
            symbolizer.apply_records([Fork(time + 1, child, 1, child, 1), own])
            rows.append((child, page * PAGE, 10 * size + 5, 10 * size + 5))
    return symbolizer, rows


@pytest.mark.parametrize(
    ("places", "own_prot"), [(1, PROT_READ), (1 << 19, PROT_READ), (3, PROT_EXEC)]
)
def test_work_and_memory_grow_with_the_records(places, own_prot, monkeypatch):
    viewed, make_view = [], image.MappingView.__init__
    monkeypatch.setattr(
        image.MappingView, "__init__", lambda view, m: viewed.append(len(m)) or make_view(view, m)
    )
    costs = []
    for size in (1000, 4000):
        viewed.clear()
        tracemalloc.start()
        symbolizer, rows = forking_parent(size, places, own_prot)
        assert names(lookup_of(symbolizer, rows)) == [f"[{pid % 7}]" for pid, *_ in rows]
        costs.append(np.array([sum(viewed), tracemalloc.get_traced_memory()[1]]))
        tracemalloc.stop()
    assert (costs[1] < 5 * costs[0]).all()


def test_a_daemon_that_forks_itself_for_ever():
    symbolizer = Symbolizer(())
    symbolizer.apply_records([mapped(0, 1, 0, 1, "[first]")])
    for pid in range(1, 40):
        symbolizer.apply_records(mapped(2 * pid, pid, 1 + page, 1, "[own]") for page in range(70))
        symbolizer.apply_records([Fork(2 * pid + 1, pid + 1, pid, pid + 1, pid)])
    assert symbolizer.spaces.image(40, 100).history.ancestors < 10
    assert names(lookup_of(symbolizer, [(40, 0, 100, 100)])) == ["[first]"]

"""A long run forgets the names that it no longer uses, and never one that it does."""

import numpy as np
import pytest

from memtrace.clock import kernel_time
from memtrace.elf.symbol_table import SymbolTable
from memtrace.live import intervals
from memtrace.model import text
from memtrace.model.machine.topology import Topology
from memtrace.model.perf.records import Mmap
from memtrace.model.samples import Samples
from memtrace.model.stream import Batch
from memtrace.model.text import LABELS, Interner, evict_names, intern_evictable
from memtrace.process.image import Mapping, MappingView


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(text, "_MIN_VALUES_TO_SWEEP", -(1 << 30))


def test_only_unused_passing_values_go():
    names = Interner()
    codes = {name: names.code(name, evictable=True) for name in ("old", "pinned", "asked", "kept")}
    names.code("kept"), names.code("kept", evictable=True)
    pin, time = names.pin([codes["pinned"]]), kernel_time()
    names.code("asked", evictable=True)
    names.evict_before(time)
    assert len(names) == 3 and all(names[codes[name]] == name for name in list(codes)[1:])
    assert names.code("old", evictable=True) not in codes.values()
    del pin
    names.evict_before(kernel_time())
    assert len(names) == 1


def test_tables_that_outlive_their_names_ask_again():
    one = np.ones(1, np.uint64)
    table = SymbolTable(one, one + one, lambda _: "a passing function")
    view = MappingView([Mapping(Mmap(0, 1, 1, 0, 1, 0, "[a passing mapping]"), None)])
    for _ in range(2):
        assert LABELS[int(table.find(one)[0][0])] == "a passing function"
        assert LABELS[int(view.names[0])] == "[a passing mapping]"
        evict_names(kernel_time())


def test_memtop_keeps_the_names_of_a_paused_frame_and_no_others():
    def batches():
        for number in range(30):
            columns = {
                name: np.zeros(1, np.uint64) for name in (*intervals.FIELDS, "event", "time")
            }
            for name in ("process_comm", "sym", "mapping"):
                columns[name] = np.array([intern_evictable(f"{name} {number}")], np.uint64)
            yield Batch(Samples.single(columns, 1), ends_interval=True, time=kernel_time())

    stream = intervals.intervals(batches(), Topology())
    paused, before = next(stream), len(LABELS)
    for _ in stream:
        assert len(LABELS) <= before + 6
    assert LABELS[paused.names[0]] == "process_comm 0"
    assert LABELS[int(paused.tables["pages"]["sym"][0])] == "sym 0"

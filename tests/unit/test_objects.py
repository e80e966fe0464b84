"""Which mappings are one object, from made-up records."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

from memtrace.model.perf.records import Mmap
from memtrace.model.samples import NA, Samples
from memtrace.model.text import AMBIGUOUS, LABELS
from memtrace.symbolize import objects, providers
from memtrace.symbolize.lookup import BatchLookup
from memtrace.symbolize.symbolizer import Symbolizer

FILE = Mmap(0, 5, 5, 0x10000, 0x8000, 0, "/no/such/file", 3, mmap.MAP_SHARED, (8, 1), 99, 7)
SEGMENT = replace(FILE, path="/dev/zero (deleted)", device=(0, 1))


@pytest.mark.parametrize(
    ("first", "change", "is_same"),
    [
        (FILE, {"path": "/no/such/file (deleted)"}, True),
        (FILE, {"path": "/a/hard/link"}, True),
        (FILE, {"generation": 0}, True),
        (replace(FILE, generation=0), {"generation": 7}, True),
        (FILE, {"generation": 8}, False),
        (FILE, {"inode": 100}, False),
        (FILE, {"device": (8, 2)}, False),
        (SEGMENT, {"path": "[anon_shmem:buffers]", "generation": 0}, True),
        (SEGMENT, {"path": "/SYSV00000000 (deleted)"}, False),
        (SEGMENT, {"inode": 100}, False),
    ],
)
def test_what_is_one_object(first, change, is_same):
    known = objects.SharedObjectNames()
    name = known.name(first)
    assert (known.name(replace(first, **change)) == name) is is_same
    assert known.name(first) == name


def test_only_so_many_names_are_remembered(monkeypatch):
    monkeypatch.setattr(objects, "MAX_OBJECTS", 10)
    known = objects.SharedObjectNames()
    assert len({known.name(replace(SEGMENT, inode=inode)) for inode in range(1, 100)}) == 99
    assert len(known._known) == 20 and len(known._taken) == 10


def test_a_row_that_spans_two_segments_at_one_address_is_ambiguous():
    symbolizer = Symbolizer(())
    symbolizer.apply_records([SEGMENT, replace(SEGMENT, time=10, inode=100)])
    columns = {
        "pid": [5] * 4,
        "small_page": [0x11000, 0x11000, 0x11000, 0x90000],
        "time": [1, 1, 11, 1],
        "last_time": [9, 11, 12, 2],
    }
    samples = Samples.single({name: np.array(it, np.uint64) for name, it in columns.items()}, 4)
    *names, unmapped = providers.object_name(BatchLookup(symbolizer, samples)).tolist()
    assert [LABELS[name] for name in names] == ["shared_anon#99", AMBIGUOUS, "shared_anon#100"]
    assert unmapped == NA
    assert providers.object_start(BatchLookup(symbolizer, samples)).tolist() == [
        0x10000,
        NA,
        0x10000,
        NA,
    ]

"""Small functions at the edges of their ranges, where a recording or a live run seldom goes."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from memtrace.analysis.advice.huge_pages.causes import _reading_of
from memtrace.dwarf.worker import client
from memtrace.dwarf.worker.protocol import DwarfQuery
from memtrace.elf.symbol_table import SymbolTable
from memtrace.kernel.proc import smaps
from memtrace.kernel.topology import disjoint
from memtrace.live.views import _percent
from memtrace.model.errors import UsageError
from memtrace.model.field import Context
from memtrace.model.fields import SAMPLED
from memtrace.model.perf import datasrc
from memtrace.model.program.residence import (
    HugePageSettings,
    SmapsEntry,
    SmapsHistory,
    SmapsSnapshot,
)
from memtrace.model.resolver import resolve
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting, Batch
from memtrace.model.text import LABELS
from memtrace.perfdata import features
from memtrace.sources import watchpoint
from memtrace.sources.plan import Sampling
from memtrace.timer import deferred
from tests.support.batches import TOPOLOGY

GIGA = 1 << 30


def column(*values):
    return np.array(values, np.uint64)


def computed(name, **inputs):
    columns = {key: column(*values) for key, values in inputs.items()}
    samples = Samples.single(columns, len(next(iter(inputs.values()))))
    resolve(samples, [name], frozenset(SAMPLED), Context(TOPOLOGY))
    return samples[name].tolist()


def test_a_weight_goes_in_the_bucket_of_its_highest_bit():
    powers = [1 << bit for bit in range(63)]
    assert computed("weight_bucket", local_weight=powers) == powers
    assert computed("weight_bucket", local_weight=[2 * power - 1 for power in powers]) == powers


def test_a_node_ends_before_its_last_address():
    addresses = [0, GIGA - 1, GIGA, 4 * GIGA - 1, 4 * GIGA, 8 * GIGA - 1, 8 * GIGA]
    assert computed("node", phys_addr=addresses) == [0, 0, NA, NA, 1, 1, NA]


def test_remote_is_unknown_if_either_node_is():
    assert computed("remote", phys_addr=[0, 0, NA, 0], cpu=[0, 1, 0, 7]) == [0, 1, NA, NA]


def test_memory_that_two_nodes_claim_is_neithers():
    claims = ((0, 2 * GIGA, 0), (GIGA, 3 * GIGA, 1), (3 * GIGA, 4 * GIGA, 1))
    sole = ((0, GIGA, 0), (2 * GIGA, 4 * GIGA, 1))
    assert disjoint(list(claims)) == sole
    assert (
        features.memory_ranges(features.SectionCursor(features.pack_memory_ranges(claims), "="))
        == sole
    )


def test_remote_ram_that_also_claims_l3_is_ram():
    """As Intel's driver spells it before Skylake: a hit in remote RAM, with lvl_num L3."""
    data_src = (0x100 | 2) << 5 | 3 << 33 | 1 << 37 | datasrc.LOAD
    assert datasrc.level_label(data_src) == "Remote RAM hit"


def test_a_filter_adds_to_what_was_filtered_before():
    batch = Batch(Samples.single({}, 3), accounting=Accounting(seen=10, counted=3, filtered=7))
    batch.keep(np.array([True, False, False]))
    assert batch.accounting == Accounting(seen=10, counted=1, filtered=9)


def test_the_latest_reading_that_has_a_range_tells_of_it():
    small, huge = (SmapsEntry(0, GIGA, GIGA, size, frozenset(), True) for size in (0, GIGA))
    residence = SmapsHistory(HugePageSettings())
    for time, areas in enumerate([[small], [huge], []]):
        residence.add(5, SmapsSnapshot(time, areas))
    place = SimpleNamespace(start=0, end=4096)
    assert _reading_of(residence.readings[5], place, 0, 9).areas == [huge]


def test_hugetlb_pages_are_resident_though_rss_leaves_them_out():
    entry = b"200000-600000 rw-p 00000000 00:10 9 /anon_hugepage (deleted)\n"
    (area,) = smaps.parse_smaps(entry + b"Rss: 0 kB\nPrivate_Hugetlb: 2048 kB\nVmFlags: rd ht \n")
    assert area.resident == area.huge == 2 << 20


def test_a_symbol_ends_before_its_last_address():
    table = SymbolTable(column(0x100), column(0x110), lambda _: "only")
    labels, offsets = table.find(column(0xFF, 0x100, 0x10F, 0x110))
    assert offsets.tolist() == [NA, 0, 0xF, NA] and LABELS[int(labels[1])] == "only"


def test_a_deferred_sample_takes_a_registers_page_only_if_it_is_on_it():
    page = np.array([[(0x9008, 4096, 4096)]] * 3, deferred.PAGE.dtype)
    found = deferred._pages(column(0x4FFF, 0x5008, 0x3FFF), column(*[[0x4008]] * 3), page)
    assert found["phys_addr"].tolist() == [0x9FFF, NA, NA]


def test_a_watchpoint_must_be_aligned_to_its_length():
    with pytest.raises(UsageError, match="divide the address"):
        watchpoint.plan(SOURCES["watchpoint"], Sampling("mem:0x1004/8"), frozenset())


def test_memtop_shows_no_share_as_all_or_nothing_unless_it_is():
    assert list(map(_percent, (0, 0.001, 0.5, 0.999, 1))) == ["0%", "1%", "50%", "99%", "100%"]


def test_a_mapping_is_searched_for_malloc_once_it_is_among_the_largest(monkeypatch):
    small, large = (
        SmapsEntry(start, start + size, size, 0, frozenset(), is_anonymous=True)
        for start, size in ((1 << 30, 2 << 20), (2 << 30, 8 << 20))
    )
    mappings = [small, large]
    monkeypatch.setattr(smaps, "_MAX_EXAMINED", 1)
    monkeypatch.setattr(smaps, "read_smaps", lambda pid: mappings)
    monkeypatch.setattr(smaps.glibc_blocks, "malloc_end", lambda memory, pagemap, entry: entry.end)
    earlier = smaps.read(os.getpid()).areas
    assert [each.malloc_end for each in earlier] == [0, large.end]
    mappings.remove(large)
    assert [each.malloc_end for each in smaps.read(os.getpid(), earlier).areas] == [small.end]


def test_a_worker_that_is_slow_to_start_is_not_taken_for_a_missing_libdw(monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.001)
    worker, binary = client.WorkerClient(), client.WorkerBinary("/bin/program", [])
    assert worker.ask(binary, DwarfQuery.ACCESS, [0]) == [None]
    (note,) = worker.notes
    assert "to start" in note and "libdw" not in note

"""The advisor's judgement, on made-up samples of cases that this machine cannot produce."""

import numpy as np
import pytest

from memtrace.analysis.advice.advisor import Advisor, fields_for
from memtrace.analysis.advice.huge_pages.obstacles import obstacles_in
from memtrace.model.field import Context
from memtrace.model.fields import sampled_inputs
from memtrace.model.perf.attr import Attr
from memtrace.model.program.residence import (
    HugePageSettings,
    SmapsEntry,
    SmapsHistory,
    SmapsSnapshot,
)
from memtrace.model.program.software import Software
from memtrace.model.resolver import resolve
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import label
from memtrace.model.waiting import Waiting
from memtrace.render.advice.text import closing
from tests.support.batches import TOPOLOGY

MIB, BASE = 1 << 20, 1 << 40
STORE, NODE_1 = 0x1E05080024, 1 << 32


def spread(start, size, count, seed=1, **columns):
    """Loads at random addresses and times, by default from small pages on the CPU's own node."""
    random = np.random.default_rng(seed)
    usual = {"event": label("timer"), "pid": 5, "tid": 5, "cpu": 0, "mapping": label("anon")}
    usual |= {"in_bss": 0, "map_start": BASE, "map_end": 2 * BASE, "map_time": 0}
    usual |= {"software": 0, "family": 1, "object_is_shared": 0, "object_start": 0}
    usual |= dict.fromkeys(("object", "srcline", "member", "typeoff", "layout", "folio_size"), NA)
    usual |= dict.fromkeys(("ip", "dso", "inlined", "app_sym", "app_line", "runtime_code"), NA)
    usual |= dict.fromkeys(("process_comm", "sym", "data_sym"), label("a"))
    usual |= {"page_size": 4096, "phys_addr": 4096, "data_src": 0x1E05080022}
    usual |= {"addr": BASE + start + random.integers(0, size, count)}
    usual |= {"time": random.integers(1, 10**10, count)}
    arrays = {n: np.broadcast_to(v, count).astype(np.uint64) for n, v in (usual | columns).items()}
    return Samples.single(arrays, count)


def advice_on(*batches, residence=None, waiting=None):
    fields = fields_for(SOURCES["timer"], False)
    advisor = Advisor(
        Info(
            SOURCES["timer"], [Event("timer", None, Attr(1))], sampled_inputs(fields), {}, TOPOLOGY
        )
    )
    for samples in batches:
        resolve(samples, fields, frozenset(samples.columns), Context(TOPOLOGY))
        advisor.add(samples)
    return advisor.advice(residence, waiting)


def findings(*batches, residence=None):
    return advice_on(*batches, residence=residence).findings


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [16 * MIB, 512 * MIB, 64 << 30])
def test_the_range_is_found_beside_lukewarm_data_and_a_very_hot_page(size, seed):
    hot, lukewarm = spread(2 * size, size, 4000, seed), spread(0, 8 * size, 150, seed + 9)
    (finding,) = findings(hot, lukewarm, spread(2 * size + size // 2, 4096, 6000))
    assert abs(finding.start - BASE - 2 * size) < size / 7
    assert abs(finding.end - BASE - 3 * size) < size / 7


def test_two_hot_ranges_of_one_mapping_are_two_findings():
    found = findings(spread(0, 64 * MIB, 3000), spread(1024 * MIB, 2048 * MIB, 2000))
    assert [round(finding.share, 1) for finding in found] == [0.6, 0.4]


def test_the_hot_patches_of_a_heap_are_one_finding():
    patches = (spread(start * MIB, 32 * MIB, 2000, start) for start in (0, 48, 96))
    (finding,) = findings(*patches)
    assert (finding.samples, round((finding.end - finding.start) / MIB)) == (6000, 128)


def test_what_a_tlb_covers_or_is_huge_already_is_left_alone():
    assert findings(spread(0, 2 * MIB, 5000)) == []
    assert findings(spread(0, 512 * MIB, 5000, page_size=2 * MIB)) == []
    assert findings(*(spread(n * 64 * MIB, 4096, 100) for n in range(30))) == []


def test_one_pass_over_a_buffer_is_not_hot():
    steps = np.arange(5000)
    assert findings(spread(0, 1, 5000, addr=BASE + steps * 400_000, time=steps * 10**6)) == []


def test_multi_size_thp_is_noted():
    area = SmapsEntry(BASE, BASE + 64 * MIB, 64 * MIB, 0, frozenset(), True)
    settings = HugePageSettings(mode="madvise", smaller_sizes=(65536,))
    residence = SmapsHistory(settings, {5: [SmapsSnapshot(1, [area]), SmapsSnapshot(10**11, [])]})
    (finding,) = findings(spread(0, 64 * MIB, 3000), residence=residence)
    assert "Multi-size THP is on for 64K" in " ".join(finding.evidence)
    assert (finding.details["obstacle"], finding.details["resident_bytes"]) == (
        "no_madvise",
        64 * MIB,
    )


@pytest.mark.parametrize(
    ("name", "start", "size", "flags", "mode", "expected"),
    [
        ("anon", 0, 64, "hg", "never", "thp_mode"),
        ("anon", 0, 64, "", None, "thp_mode"),
        ("anon", 0, 64, "", "madvise", "no_madvise"),
        ("anon", 0, 64, "nh", "always", "nohugepage"),
        ("anon", 0, 1, "", "always", "size"),
        ("anon", 1, 2, "", "always", "alignment"),
        ("[heap]", 1, 64, "hg", "madvise", "not_collapsed"),
        ("/data/index", 0, 64, "", "always", "file_mapping"),
        ("/dev/shm/pool", 0, 64, "", "always", "shared_memory"),
    ],
)
def test_obstacles(name, start, size, flags, mode, expected):
    area = SmapsEntry(
        start * MIB, (start + size) * MIB, 1, 0, frozenset(flags.split()), name[0] != "/"
    )
    assert obstacles_in(area, name, HugePageSettings(mode=mode), False)[0].name == expected


def test_remote_data_but_not_what_both_nodes_use_or_hold():
    def far(start, seed=1, **columns):
        return spread(
            start, 64 * MIB, 1000, seed, page_size=2 * MIB, **{"phys_addr": NODE_1} | columns
        )

    shared, interleaved = (
        (far(256 * MIB), far(256 * MIB, 2, cpu=1)),
        (far(512 * MIB), far(512 * MIB, 2, phys_addr=4096)),
    )
    (finding,) = findings(far(0), *shared, *interleaved)
    assert (finding.kind, finding.start, finding.end) == ("remote_node", BASE, BASE + 64 * MIB)
    assert finding.details == {"node": 1, "cpu_node": 0, "remote_share": 1}
    assert "migratepages 5 1 0" in finding.remedy


def test_a_remote_range_of_both_page_sizes_is_one_finding():
    small, huge = ({"page_size": size, "phys_addr": NODE_1} for size in (4096, 2 * MIB))
    found = findings(spread(0, 32 * MIB, 400, **small), spread(32 * MIB, 32 * MIB, 400, **huge))
    assert [finding.share for finding in found if finding.kind == "remote_node"] == [1]


@pytest.mark.parametrize(("later", "cpu", "count"), [(0, 1, 1), (1000, 1, 0), (0, 0, 0)])
def test_writers_contend_only_at_the_same_time_and_on_different_cpus(later, cpu, count):
    first = spread(0, 1, 200, data_src=STORE, time=np.arange(200))
    second = spread(8, 1, 200, data_src=STORE, time=np.arange(200) + later, tid=6, cpu=cpu)
    assert [finding.details["sharing"] for finding in findings(first, second)] == ["false"] * count


@pytest.mark.parametrize("base_page", [4 << 10, 16 << 10, 64 << 10])
def test_small_pages_are_those_of_the_machine_that_was_sampled(base_page):
    small = spread(0, 1024 * MIB, 4000, page_size=base_page)
    huge = spread(4096 * MIB, 8192 * MIB, 4000, page_size=2 * MIB)
    (finding,) = findings(small, huge)
    assert (finding.kind, finding.samples) == ("huge_pages", 4000)
    assert f"different {base_page >> 10}K pages" in finding.evidence[0]


def area(start, size, *flags):
    return SmapsEntry(BASE + start, BASE + start + size, size, 0, frozenset(flags), True)


def mapped(start, size, count, seed=1, **columns):
    """Samples all over a mapping of their own."""
    bounds = {"map_start": BASE + start, "map_end": BASE + start + size}
    return spread(start, size, count, seed, **bounds | columns)


def in_mode(mode, *readings):
    return SmapsHistory(HugePageSettings(mode=mode), {5: list(readings)})


def test_a_buffer_that_is_mapped_again_gets_one_finding():
    times = np.random.default_rng(1).integers(1, 10**9, 3000)
    first = mapped(0, 64 * MIB, 3000, time=times)
    second = mapped(0, 64 * MIB, 2000, 2, time=times[:2000] + 2 * 10**9, map_time=2 * 10**9)
    residence = in_mode("madvise", SmapsSnapshot(10**8, [area(0, 64 * MIB)]))
    assert [each.samples for each in findings(first, second, residence=residence)] == [5000]


def test_each_mapping_of_an_address_has_its_own_obstacle():
    times = np.random.default_rng(1).integers(1, 10**9, 3000)
    first = mapped(0, 64 * MIB, 3000, time=times)
    second = mapped(0, 64 * MIB, 2000, 2, time=times[:2000] + 2 * 10**9, map_time=2 * 10**9)
    readings = (
        SmapsSnapshot(10**8, [area(0, 64 * MIB, "nh")]),
        SmapsSnapshot(22 * 10**8, [area(0, 64 * MIB)]),
    )
    found = findings(first, second, residence=in_mode("madvise", *readings))
    assert [(each.samples, each.details["obstacle"]) for each in found] == [
        (3000, "nohugepage"),
        (2000, "no_madvise"),
    ]


def test_a_mapping_that_was_never_read_borrows_no_obstacle():
    later = SmapsSnapshot(10**11, [area(0, 64 * MIB, "nh")])
    (finding,) = findings(mapped(0, 64 * MIB, 3000), residence=in_mode("madvise", later))
    assert finding.details["obstacle"] is None and finding.details["resident_bytes"] is None


def test_a_finding_cites_one_obstacle():
    areas = [area(0, 64 * MIB, "nh"), area(64 * MIB, 64 * MIB, "hg")]
    residence = in_mode("madvise", SmapsSnapshot(1, areas))
    found = findings(mapped(0, 128 * MIB, 6000), residence=residence)
    assert sorted(each.details["obstacle"] for each in found) == ["nohugepage", "not_collapsed"]
    assert all(" ".join(each.evidence).count("In the way") == 1 for each in found)


def test_scattered_mappings_do_not_make_one_vast_range():
    pieces = [mapped(n << 36, MIB // 4, 40, n, software=Software.NODE) for n in range(100)]
    (finding,) = findings(*pieces)
    assert finding.end - finding.start <= MIB // 4 and finding.details["range_count"] == 100


def test_a_shared_object_is_one_finding_wherever_it_is_mapped():
    """Alone, none of the processes has enough samples."""
    segment = {"object": label("segment"), "object_is_shared": 1, "mapping": label("/dev/shm/a")}
    users = [
        mapped(n << 30, 16 * MIB, 40, n, pid=n, family=n, object_start=BASE + (n << 30), **segment)
        for n in range(1, 41)
    ]
    (finding,) = findings(*users)
    assert finding.pids == list(range(1, 41)) and finding.details["obstacle"] == "shared_memory"
    assert finding.start >> 30 == (BASE >> 30) + finding.pid
    assert round((finding.end - finding.start) / MIB) == 16


def test_only_forked_processes_share_a_finding():
    processes = {5: 1, 6: 1, 7: 2}
    found = findings(*(mapped(0, 64 * MIB, 2000, p, pid=p, family=f) for p, f in processes.items()))
    assert [finding.pids for finding in found] == [[5, 6], [7]]


def test_larger_folios_are_told_from_small_pages():
    (finding,) = findings(spread(0, 64 * MIB, 3000, folio_size=64 << 10))
    assert finding.details["folio_size"] == 64 << 10
    assert "100% of those samples are on larger folios, mostly of 64K" in finding.evidence[1]


def translating(start, count, share):
    """A hot range, that share of whose time would go on huge pages."""
    waits = dict.fromkeys(("wait_ns", "tlb_wait_ns"), round(share * 1000))
    errors = dict.fromkeys(("wait_error_ns", "tlb_error_ns"), round(share * 200))
    samples = spread(start, 64 * MIB, count)
    for name, value in {"period": 1000, "cpu_ns": 1000, **waits, **errors}.items():
        samples[name] = np.full(count, value, np.uint64)
    return samples


def test_findings_go_by_their_gain_and_a_tiny_one_is_not_advice():
    ranges = (
        translating(0, 5000, 0.2),
        translating(1 << 30, 2500, 0.8),
        translating(2 << 30, 2500, 0.07),
    )
    advice = advice_on(*ranges, waiting=Waiting())
    assert [each.gain.speedup for each in advice.findings] == pytest.approx([1 / 0.8, 1 / 0.9])
    assert all(each.gain.low < each.gain.speedup < each.gain.high for each in advice.findings)
    assert advice.negligible == []  # A kind is never both advised and not worth a change.
    alone = advice_on(translating(0, 5000, 0.015), waiting=Waiting())
    assert alone.findings == [] and "would gain under 2%" in closing(alone)[0]


def test_samples_without_an_address_are_not_called_checked():
    advice = advice_on(spread(0, 4096, 100), spread(0, 1, 900, addr=NA, page_size=NA))
    assert "Not checked: 90% of the samples, whose address is not known." in closing(advice)


def test_a_long_tail_is_found_behind_many_warm_pages():
    (finding,) = findings(spread(0, 128 * MIB, 1000), spread(64 * MIB, 60 * 4096, 1200))
    assert finding.samples > 2000


def test_readings_after_an_exit_displace_none():
    residence = in_mode("madvise")
    for time, size in enumerate([MIB, 64 * MIB] + [0] * 100, 1):
        residence.add(5, SmapsSnapshot(time, [area(0, size)] if size else []))
    (finding,) = findings(mapped(0, 64 * MIB, 3000), residence=residence)
    assert finding.details["resident_bytes"] == 64 * MIB

"""The working-set estimator, on simulated draws, and the curves of made-up recordings."""

import json
import mmap
from dataclasses import replace

import numpy as np
import pytest

from memtrace.analysis.wss import counts
from memtrace.analysis.wss.estimate import Pages, curve
from memtrace.analysis.wss.overlay import LiveRanges, assign_slots
from memtrace.analysis.wss.resident import ResidentSizes
from memtrace.cli.main import main
from memtrace.kernel.caches import tlb_reach
from memtrace.kernel.proc.smaps import parse_smaps
from memtrace.model.machine.caches import Caches
from memtrace.model.perf.records import Fork, Mmap
from memtrace.model.program.residence import SmapsSnapshot
from memtrace.model.samples import NA
from memtrace.model.text import label
from tests.support.batches import batch_of, example, write
from tests.support.popularity import draws, places, true_bytes, two_level, uniform, zipf

BASE, MIB = 1 << 40, 1 << 20
HEAP = Mmap(0, 5, 5, BASE, 512 * MIB, 0, "//anon", 3, mmap.MAP_PRIVATE)


def simulated(popularity, run, count, seed=1, region_mib=2048):
    random = np.random.default_rng(seed)
    where = places(len(popularity), region_mib, run, random)
    pages, seen = np.unique(where[draws(popularity, count, random)], return_counts=True)
    return Pages(pages.astype(float), seen, seen, seen.astype(float), region_mib * 256.0)


@pytest.mark.parametrize("run", [0, 1, 64])
@pytest.mark.parametrize(
    ("popularity", "factor"),
    [(uniform(4), 1.3), (uniform(1024), 1.3), (two_level(16, 512, 0.8), 2), (zipf(1024, 0.99), 2)],
    ids=["4M", "1G", "two-level", "zipf"],
)
def test_the_estimate_is_near_the_truth(popularity, factor, run):
    points = curve(simulated(popularity, run, 50_000), (0.5, 0.9))
    for point in points:
        assert 1 / factor < 4096 * point.pages / true_bytes(popularity, point.share) < factor
        assert point.low <= point.pages <= point.high


def test_intervals_cover_the_truth_with_few_samples_too():
    random, covered = np.random.default_rng(5), []
    for seed in range(20):
        mib = int(2 ** random.uniform(4, 10))
        popularity = zipf(mib, random.uniform(0.5, 1.3)) if seed % 2 else two_level(8, mib, 0.7)
        (point,) = curve(simulated(popularity, seed % 3, 8000, seed), (0.9,))
        truth = true_bytes(popularity, 0.9) / 4096
        covered.append(point.low <= truth <= (point.high or np.inf))
    assert sum(covered) >= 16


def test_with_no_repeats_there_is_only_a_lower_bound():
    (point,) = curve(simulated(uniform(1024), 1, 150), (0.9,))
    assert point.pages is point.high is None
    assert 150 < point.low < 0.9 * 1024 * 256


def test_a_share_with_no_samples_beyond_it_is_not_told():
    one_page = Pages(np.array([3.0]), *[np.array([200])] * 2, np.array([200.0]), 1000.0)
    assert [point.pages for point in curve(one_page, (0.5, 0.9, 0.99))] == [1, 1, None]


def test_any_counts_give_an_ordered_curve():
    random = np.random.default_rng(7)
    for _ in range(25):
        room = int(2 ** random.uniform(0, 34))
        where = np.unique(random.integers(room, size=int(2 ** random.uniform(0, 9))))
        visits = np.minimum(random.zipf(random.uniform(1.2, 4), len(where)), 10**6)
        samples = visits * random.integers(1, random.integers(2, 9), len(where))
        time = samples * np.exp(random.normal(5, 2, len(where)))
        points = curve(Pages(where.astype(float), samples, visits, time, room), (0.1, 0.5, 0.9))
        told = [point for point in points if point.pages]
        assert all(1 <= point.low <= point.pages <= point.high <= room for point in told)
        assert [point.pages for point in told] == sorted(point.pages for point in told)


@pytest.fixture
def wss(tmp_path, capsys):
    """The output for a made-up timer recording of some addresses."""

    def run(addresses, *options, records=(HEAP,), pids=None, caches=None):
        count = len(addresses)
        pids = np.full(count, 5) if pids is None else pids
        fixed = {"event": label("timer"), "period": 1000, "cpumode": 2}
        columns = {name: [value] * count for name, value in fixed.items()}
        columns |= {"pid": pids, "tid": pids, "addr": addresses}
        info = replace(example()[0], fields=frozenset({*columns, "time"}))
        info.caches = caches or Caches()
        batch = batch_of(records, times=np.arange(count) * 1000 + 10, **columns)
        write(tmp_path / "made-up.data", info, [batch])
        assert main(["wss", "-i", str(tmp_path / "made-up.data"), *options]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in options else output

    return run


def at(report, share):
    return next(point for point in report["curve"] if point["share"] == share)


def scattered(mib, count):
    random = np.random.default_rng(3)
    return places(mib * 256, 512, 1, random)[draws(uniform(mib), count, random)] * 4096


def test_samples_of_one_visit_are_not_taken_for_repeats(wss):
    report = wss(BASE + np.repeat(scattered(200, 10_000), 4), "--json")
    assert 0.8 < at(report, 0.9)["bytes"] / (180 * MIB) < 1.25


def test_a_stack_that_takes_half_the_time_is_one_page(wss):
    stack = replace(HEAP, start=2 * BASE, length=8 * MIB, path="[stack]")
    addresses = BASE + scattered(100, 30_000)
    addresses[::2] = 2 * BASE + 4096
    report = wss(addresses, "--json", records=(HEAP, stack))
    assert at(report, 0.4)["bytes"] == 4096
    assert 0.8 < at(report, 0.9)["bytes"] / (80 * MIB) < 1.25
    assert {each["object"]: each["share"] for each in report["mappings"]} == {
        "anon (pid 5)": 0.5,
        "[stack] (pid 5)": 0.5,
    }


@pytest.mark.parametrize("step", [1, 5])
def test_a_single_pass_of_a_stream_is_what_it_passed_over(wss, step):
    report = wss(BASE + np.arange(20_000) * step * 4096, "--json")
    assert 0.77 < at(report, 0.9)["bytes"] / (0.9 * 20_000 * step * 4096) < 1.3


@pytest.mark.parametrize(("flags", "copies"), [(mmap.MAP_SHARED, 1), (mmap.MAP_PRIVATE, 4)])
def test_what_processes_share_counts_once_and_their_copies_do_not(wss, flags, copies):
    file = replace(HEAP, path="/memfd:pool (deleted)", flags=flags, inode=9)
    records = [replace(file, pid=pid, tid=pid, start=pid * BASE) for pid in (5, 6, 7, 8)]
    pids = 5 + np.arange(40_000) % 4
    report = wss(pids * BASE + scattered(20, 40_000), "--json", records=records, pids=pids)
    assert 0.85 < at(report, 0.9)["bytes"] / (copies * 18 * MIB) < 1.15
    assert [len(each["pids"]) for each in report["mappings"]] == [4 // copies] * copies


def test_a_heap_that_grew_is_one_mapping_and_strays_are_kept(wss):
    records = [replace(HEAP, time=n, length=n * 256 * MIB, path="[heap]") for n in (1, 2)]
    addresses = (BASE + scattered(4, 5000)).astype(np.uint64)
    addresses[:500], addresses[500:600] = 3 * BASE, NA
    report = wss(addresses, "--json", records=records)
    listed = [(each["object"], each["size"], each["samples"]) for each in report["mappings"]]
    assert listed == [("[heap] (pid 5)", 512 * MIB, 4400), (None, None, 500)]
    assert (report["unplaced"], report["resident"]) == (100, None)


def in_turn(turns, each=4000):
    """The time at which each turn begins, and the turn of each sample."""
    return np.arange(turns) * each * 1000 + 1, np.arange(turns * each) // each


def test_a_buffer_that_moves_counts_once_beside_a_large_cold_mapping(wss):
    times, turn = in_turn(10)
    moves = [replace(HEAP, time=int(t), start=(n + 2) * BASE) for n, t in enumerate(times)]
    addresses = (turn + 2) * BASE + scattered(20, len(turn))
    addresses[::500] = BASE
    report = wss(addresses, "--json", records=[HEAP, *moves])
    assert 0.85 < at(report, 0.9)["bytes"] / (18 * MIB) < 1.15


def test_mappings_that_exist_together_add_up_though_they_are_used_in_turn(wss):
    _, turn = in_turn(10)
    records = [replace(HEAP, time=1, start=(n + 2) * BASE) for n in range(10)]
    report = wss((turn + 2) * BASE + scattered(4, len(turn)), "--json", records=records)
    assert 0.85 < at(report, 0.9)["bytes"] / (36 * MIB) < 1.15


def test_children_that_run_one_after_another_count_once(wss):
    times, turn = in_turn(10)
    forks = [Fork(int(time), 6 + n, 5, 6 + n, 5) for n, time in enumerate(times)]
    report = wss(BASE + scattered(20, len(turn)), "--json", records=[HEAP, *forks], pids=6 + turn)
    assert 0.85 < at(report, 0.9)["bytes"] / (18 * MIB) < 1.15


@pytest.mark.parametrize("seed", range(20))
def test_pages_share_a_slot_only_if_they_are_never_live_together(seed):
    random = np.random.default_rng(seed)
    starts, created = random.integers(200, size=(2, 25))
    ends, last_used = starts + random.integers(1, 20, 25), created + random.integers(40, size=25)
    ranges = LiveRanges(starts * 1.0, ends * 1.0, *np.array([created, last_used], np.uint64))
    slots, total = assign_slots(np.arange(220.0), 220, ranges)
    covers = [(starts <= page) & (page < ends) for page in range(220)]
    spans = np.array(
        [(created[c].min(), last_used[c].max()) if c.any() else (0, 999) for c in covers]
    )
    live = [slots[(spans[:, 0] <= time) & (time <= spans[:, 1])] for time in range(240)]
    assert all(len(set(each)) == len(each) for each in live)
    assert slots.max() + 1 == total == max(map(len, live))


def test_caches_are_those_of_the_recording_or_else_unknown(wss):
    addresses, caches = BASE + scattered(4, 3000), Caches({"L2": 3 * MIB}, {4096: 7 * MIB})
    assert "Caches: L2 3M. TLB reach: 7M on 4K pages." in wss(addresses, caches=caches)
    assert "Caches: N/A. TLB reach: N/A." in wss(addresses)
    report = wss(addresses, "--json")
    assert (report["caches"], report["tlb_reach"]) == ({}, [])


def test_past_the_cap_pages_get_larger(wss, monkeypatch):
    monkeypatch.setattr(counts, "MAX_PAGES", 3000)
    report = wss(
        BASE + draws(uniform(64), 30_000, np.random.default_rng(1)) * np.uint64(4096), "--json"
    )
    assert report["granularity"] > 4096
    assert 0.85 < at(report, 0.9)["bytes"] / (0.9 * 64 * MIB) < 1.15


def test_the_text_fits_a_terminal_and_spells_names_out(wss, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    file = replace(HEAP, path="/no/such/\x1b[2J" + "long" * 30, flags=mmap.MAP_SHARED, inode=9)
    text = wss(BASE + scattered(16, 20_000), records=[file])
    assert "90% of the time at accesses goes to 14M (" in text and "\\x1b[2J" in text
    assert max(map(len, text.splitlines())) <= 80
    plotted = [line.index("*") for line in text.splitlines() if "% |" in line]
    assert len(plotted) == 11 and plotted == sorted(plotted, reverse=True)


def test_with_no_address_nothing_is_told(wss):
    assert "cannot tell" in wss([NA] * 3)
    assert {point["bytes"] for point in wss([NA] * 3, "--json")["curve"]} == {None}


def test_a_few_addresses_do_not_stand_for_samples_that_have_none(wss):
    addresses = (BASE + scattered(4, 20_000)).astype(np.uint64)
    addresses[np.arange(20_000) % 5 > 0] = NA
    assert "cannot tell the working set: 80% of them have no address" in wss(addresses)
    assert {point["bytes"] for point in wss(addresses, "--json")["curve"]} == {None}


def test_the_resident_size_counts_a_shared_object_once():
    def smaps(shared_kib, part_kib):
        return parse_smaps(
            b"1000-9000 rw-p 00000000 00:00 0 \nRss: 8 kB\nPss: 4 kB\n"
            b"10000-90000 rw-s 00000000 00:01 7 /dev/zero (deleted)\n"
            + f"Rss: {shared_kib} kB\nPss: {part_kib} kB\nVmFlags: sh\n".encode()
        )

    resident = ResidentSizes()
    resident.add(5, SmapsSnapshot(1, smaps(100, 60)))
    resident.add(6, SmapsSnapshot(1, smaps(80, 40)))
    resident.add(6, SmapsSnapshot(2, smaps(8, 4)))  # which is far below its peak
    assert resident.total() == (100 + 2 * 8) << 10
    assert resident.within([(6, 0x10000, 0x90000)]) == 100 << 10
    assert resident.within([(6, 0x1000, 0x9000)]) == 8 << 10
    assert resident.within([(7, 0x1000, 0x9000)]) is None


@pytest.mark.parametrize(
    ("leaves", "entries"),
    [
        ({(0x80000000, 0): (0x80000008,), (0x80000006, 0): (0x48002200, 0x68004200)}, 2048),
        ({(0, 0): (0x16,), (2, 0): (0x76036301, 0xF0B5FF, 0, 0xC30000)}, 1536),
        (
            {
                (0, 0): (0x1B,),
                (0x18, 0): (2, 0x40001, 16, 0x24),
                (0x18, 2): (0, 0x80003, 128, 0x43),
            },
            1024,
        ),
        ({}, None),
    ],
    ids=["amd", "descriptors", "leaf-0x18", "hidden"],
)
def test_the_tlbs_reach_from_made_up_cpuid_leaves(leaves, entries):
    reach = tlb_reach(lambda *leaf: (*leaves.get(leaf, ()), 0, 0, 0, 0)[:4])
    assert reach == ({4096: entries * 4096, 2 * MIB: entries * 2 * MIB} if entries else {})

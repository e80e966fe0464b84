"""Real PEBS samples, as perf dumps them, through the hardware source's BPF program.

Page faults run the program, which is pointed at a recorded perf_sample_data each time. When the
recording has run out, it is pointed at a blank one.
"""

import functools
import subprocess
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from memtrace.capture import capture, planning, program
from memtrace.capture.limits import Limits
from memtrace.kernel.bpf.btf import kernel_btf
from memtrace.model.field import Context
from memtrace.model.filter import Filter
from memtrace.model.filter_parser import parse_filter
from memtrace.model.perf import datasrc
from memtrace.model.perf.attr import Sample
from memtrace.model.query import Query, Target
from memtrace.model.resolver import resolve
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting
from memtrace.model.structs import Struct
from memtrace.sources import hardware
from memtrace.sources.plan import Sampling
from tests.support import sysfs
from tests.support.harness import recording

CONTENDED = "mem-coffeelake-c2c-contended.attr128.data"
WORDS, ROOM = 64, 13_000
RECORDED = Struct("recorded", words=("u64", WORDS))
FEED = f"""
{RECORDED.c}
SHARED_ARRAY(recorded, struct recorded, {ROOM});
BPF_ARRAY(cursor, u32, 1);

static u64 next_recorded(void)
{{
	u32 zero = 0, *at = cursor.lookup(&zero), index = at ? (*at)++ : 0;
	struct recorded *found = recorded.lookup(&index);

	return read_kernel_u64((u64)&found); /* as a plain number, like the real one */
}}
#undef SAMPLE_DATA
#define SAMPLE_DATA(ctx) next_recorded()
"""
FAULTS = f"""
import mmap
pages = mmap.mmap(-1, {ROOM} * mmap.PAGESIZE, mmap.MAP_PRIVATE)
pages.madvise(mmap.MADV_NOHUGEPAGE)
pages[::mmap.PAGESIZE] = bytes({ROOM})
"""
# The kernel takes these faults, as it fills the pages.
KERNEL_FAULTS = FAULTS.replace(
    f"pages[::mmap.PAGESIZE] = bytes({ROOM})", "open('/dev/zero', 'rb', 0).readinto(pages)"
)


@functools.cache
def dumped(name):
    """A row of addr, data_src and weight for each sample."""
    command = ["perf", "script", "-f", "-i", recording(name), "-F", "addr,data_src,weight"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in lines.splitlines())
    return np.array([(int(w[0], 16), int(w[1], 16), int(w[-1])) for w in rows], np.uint64)


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """Count `rows` in the kernel; the result has data_src and the `fields`."""
    monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, "pretend_pebs")))
    c_file, module, make_plan = program.c_file, capture.Module, planning.make_plan
    monkeypatch.setattr(program, "c_file", lambda name: c_file(name) + FEED * (name == "common"))

    def run(rows, fields=(), selection="", defines=None, each=False, valid=None, job=FAULTS):
        def planned(*args):
            return replace(make_plan(*args), defines=defines or hardware.NO_CORRECTIONS)

        def filled(text):
            made = module(text)
            records = made.shared("recorded", RECORDED, ROOM)["words"][: len(rows)]
            offsets = kernel_btf().members("perf_sample_data")
            for column, member in enumerate(("addr", "data_src", "weight", "ip")[: rows.shape[1]]):
                records[:, offsets[member] // 8] = rows[:, column]
            if "sample_flags" in offsets:
                flags = valid or Sample.ADDR | Sample.DATA_SRC | Sample.WEIGHT_STRUCT
                records[:, offsets["sample_flags"] // 8] = flags
            return made

        monkeypatch.setattr(capture, "Module", filled)
        monkeypatch.setattr(planning, "make_plan", planned)
        target = Target(command=(sys.executable, "-c", job))
        parsed = parse_filter(selection) if selection else Filter()
        with closing(capture.Capture(target, Sampling("hardware", period=1), Limits())) as live:
            live.start(Query(("data_src", *fields), parsed, weight=True, each=each))
            batches = list(live.batches())
        tally = Accounting()
        for batch in batches:
            tally.add(batch.accounting)
        assert tally.seen == tally.counted + tally.filtered + tally.not_memory > len(rows)
        return Samples.concatenate([batch.samples for batch in batches]), tally

    return run


def totals(samples, key, measure="samples"):
    sums = Counter()
    for value, count in zip(samples[key].tolist(), samples[measure].tolist(), strict=True):
        sums[value] += count
    return +sums


@pytest.mark.parametrize("each", [False, True], ids=["counted", "emitted"])
def test_the_totals_that_perf_c2c_gave(replay, each):
    parts = ("mem_op", "mem_lvl", "mem_lock", "mem_snoop", "cacheline")
    samples, _ = replay(dumped(CONTENDED), parts, "mem_op != na", each=each)
    assert (samples.total(), samples.total("weight")) == (12_247, 464_654)
    loads, stores = (samples.take(samples["mem_op"] == op) for op in (datasrc.LOAD, datasrc.STORE))
    level = datasrc.LEVELS | {"miss": datasrc.MISSED}
    served = {"l1": 1189, "lfb": 1509, "l2": 4, "l3": 792, "ram": 1, "miss": 1}
    assert totals(loads, "mem_lvl") == {level[name]: count for name, count in served.items()}
    assert totals(stores, "mem_lvl") == {level["l1"]: 8470, level["miss"]: 281}
    assert totals(samples, "mem_lock")[2] == 870
    modified = samples.take(samples["mem_snoop"] == 16)
    assert totals(modified, "cacheline") == {0x643765F2A280: 295, 0x643765F2A380: 4}


@pytest.mark.parametrize(
    ("name", "count", "weight"),
    [("mem-skylakesp-weight-struct.data", 14, 1725), ("mem-ivybridge-rhel6-c4986.data", 253, 7145)],
)
def test_the_totals_of_other_cpus(replay, name, count, weight):
    samples, _ = replay(dumped(name), selection="addr != na")
    assert (samples.total(), samples.total("weight")) == (count, weight)


@pytest.mark.parametrize(
    "selection",
    [
        "mem_op == load, weight > 100",
        "mem_lvl == l1 || mem_lvl == lfb, mem_op != store",
        "mem_lvl > l2, weight <= 250",
        "mem_snoop == hitm || mem_lock == locked",
        "mem_dtlb & l1_hit, mem_remote == 0, mem_blk == na",
        "cacheline == 0x643765f2a280, weight == na",
        "addr >= 0x7000000000000000 || data_src & 0x2000000",
    ],
)
def test_bpf_and_numpy_keep_the_same_samples(replay, selection):
    rows = dumped(CONTENDED)
    kept, _ = replay(rows, ("addr",), f"addr != na, {selection}")
    columns = np.where(rows == 0, np.uint64(NA), rows).T
    names = ("addr", "data_src", "local_weight")
    everything = Samples.single(dict(zip(names, columns, strict=True)), len(rows))
    parsed = parse_filter(f"addr != na, {selection}")
    resolve(everything, parsed.fields, frozenset(names), Context())
    expected = everything.take(parsed.mask(everything))
    assert 0 < len(expected) < len(rows)
    for key in ("addr", "data_src"):
        for measure in ("samples", "weight", "weighted_samples"):
            assert totals(kept, key, measure) == totals(expected, key, measure)


def defines_on(machine, tmp_path, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, machine)))
        patch.setattr(hardware.features, "flags_sample_fields", lambda: True)
        patch.setattr(hardware.features, "prepares_samples", lambda: True)
        return hardware.plan(SOURCES["hardware"], Sampling(**options), frozenset()).defines


ibs_defines = functools.partial(defines_on, "zen3")


def test_a_store_event_gives_stores_even_if_they_come_marked_as_loads(replay, tmp_path):
    rows = dumped(CONTENDED)
    defines = defines_on("hybrid", tmp_path, ops=frozenset({"store"}))
    samples, _ = replay(rows, selection="mem_op == store", defines=defines)
    as_stores = rows[:, 1] & ~np.uint64(0x1F) | np.uint64(datasrc.STORE)
    assert totals(samples, "data_src") == Counter(as_stores.tolist())


def test_a_load_event_beside_a_store_event_keeps_its_loads(replay, tmp_path):
    defines = defines_on("hybrid", tmp_path)
    samples, _ = replay(dumped(CONTENDED), selection="mem_op == load", defines=defines)
    assert samples.total() == 3496


def test_power_has_its_instruction_in_the_sample_and_not_in_the_registers(replay, tmp_path):
    user, kernel = 0x1000_0A40, 0xC000_0000_0012_3450
    rows = np.array([(8, datasrc.LOAD, 1, ip) for ip in [user] * 5 + [kernel] * 3], np.uint64)
    valid = Sample.IP | Sample.ADDR | Sample.DATA_SRC
    defines = defines_on("power10", tmp_path)
    samples, _ = replay(rows, ("ip", "cpumode"), "addr == 8", defines, valid=valid)
    assert totals(samples, "ip") == {user: 5, kernel: 3}
    assert totals(samples, "cpumode") == {2: 5, 1: 3}


def test_ibs_counts_other_ops_as_not_memory(replay, tmp_path):
    other_ops = np.full((101, 3), (0, datasrc.NOT_AVAILABLE, 0), np.uint64)
    defines = ibs_defines(tmp_path, ops=frozenset({"store"}))
    _, tally = replay(np.concatenate([other_ops, dumped(CONTENDED)]), defines=defines)
    assert (tally.counted, tally.filtered) == (8751, 3496)


def test_ibs_gets_its_latency_threshold_in_bpf(replay, tmp_path):
    rows = dumped(CONTENDED)
    samples, _ = replay(rows, ("mem_op",), defines=ibs_defines(tmp_path, ldlat=200))
    slow = int((rows[:, 2] > 200).sum())
    assert totals(samples, "mem_op") == {datasrc.LOAD: slow, datasrc.STORE: 8751}


def test_ibs_gets_its_privilege_level_in_bpf(replay, tmp_path):
    rows = dumped(CONTENDED)
    for mode, options in ((2, {"kernel": False}), (1, {"user": False})):
        defines = ibs_defines(tmp_path / f"{mode}", **options)
        samples, tally = replay(rows, ("cpumode",), defines=defines, job=KERNEL_FAULTS)
        assert {*totals(samples, "cpumode")} == {mode}
        assert tally.counted + tally.filtered == len(rows)
        # Python's start has some hundreds of faults in user code, and the rest are the kernel's.
        assert 100 < (tally.counted if mode == 2 else tally.filtered) < len(rows) / 2


def test_what_the_driver_did_not_write_is_not_read(replay):
    if "sample_flags" not in kernel_btf().members("perf_sample_data"):
        pytest.skip("before Linux 6.1 every member is initialised")
    samples, _ = replay(dumped(CONTENDED), ("addr",), valid=Sample.DATA_SRC)
    assert ({*samples["addr"].tolist()}, samples.total("weight")) == ({NA}, 0)


def test_garbage_above_the_latency_is_left_out(replay):
    rows = dumped(CONTENDED) | np.array([0, 0, 0xDEAD_BEEF << 32], np.uint64)
    assert replay(rows)[0].total("weight") == 464_654

"""What the hardware source makes of each machine, option and spelling."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.kernel.bpf import features
from memtrace.kernel.perf.pmu import all_pmus
from memtrace.model.errors import MemtraceError, UsageError
from memtrace.model.perf.attr import Flag, Sample
from memtrace.model.sources import SOURCES
from memtrace.sources import hardware
from memtrace.sources.plan import Sampling, SourceUnavailable
from tests.support import sysfs

LOADS, STORES = frozenset({"load"}), frozenset({"store"})


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sysfs")
    return {machine: sysfs.build(folder, machine) for machine in sysfs.MACHINES}


@pytest.fixture
def plan(roots, monkeypatch):
    monkeypatch.setattr(features, "flags_sample_fields", lambda: True)

    def make(machine, event="auto", wanted=(), **options):
        monkeypatch.setenv("SYSFS_PATH", str(roots[machine]))
        return hardware.plan(SOURCES["hardware"], Sampling(event, **options), frozenset(wanted))

    return make


def test_a_hybrid_has_events_for_each_kind_of_core(plan):
    made = plan("hybrid")
    assert {made.events[p.event].name: (p.cpus, bool(p.leader)) for p in made.triggers} == {
        "cpu_core/mem-loads,ldlat=30/": ({0}, True),
        "cpu_atom/mem-loads,ldlat=30/": ({1}, False),
        "cpu_core/mem-stores/": ({0}, False),
        "cpu_atom/mem-stores/": ({1}, False),
    }


@pytest.mark.parametrize("event", ["auto", "cpu/mem-loads/", "cpu/event=0xcd,umask=1,ldlat=9/"])
def test_the_auxiliary_event_only_counts(plan, event):
    leader = plan("sapphire_rapids", event).triggers[0].leader
    assert (leader.config, leader.sample_period, leader.precise_ip) == (0x8203, 0, 0)


def test_a_fixed_period_does_not_allow_large_pebs(plan):
    for probe in plan("skylake", period=1000).triggers:
        assert probe.attr.wakeup_events == 1
        assert not probe.attr.flags & (Flag.FREQ | Flag.WATERMARK)


@pytest.mark.parametrize(
    ("machine", "configs"),
    [("power9", [0x34340401E0, 0x343C0401E0]), ("power10", [0x35340401E0, 0x353C0401E0])],
)
def test_power_has_no_precision_and_gets_its_threshold_in_bpf(plan, machine, configs):
    made = plan(machine, ldlat=50)
    assert [(p.attr.config, p.attr.config1, p.attr.precise_ip) for p in made.triggers] == [
        (config, 0, 0) for config in configs
    ]
    assert made.defines["LOAD_LATENCY_OVER"] == 50
    assert made.triggers[0].attr.sample_type == Sample.IP | Sample.DATA_SRC | Sample.WEIGHT_STRUCT


@pytest.mark.parametrize("prepared", [True, False])
def test_power_takes_the_sampled_instruction_or_says_that_it_cannot(plan, monkeypatch, prepared):
    monkeypatch.setattr(features, "prepares_samples", lambda: prepared)
    made = plan("power10")
    assert made.defines["IP_IN_SAMPLE_DATA"] == prepared
    assert any("before Linux 6.3" in note for note in made.notes) != prepared
    assert not plan("skylake").defines["IP_IN_SAMPLE_DATA"]
    assert plan("skylake").notes == ()


@pytest.mark.parametrize(
    ("machine", "event", "test"),
    [
        ("hybrid", "auto", "((event) == 2 || (event) == 3)"),
        ("hybrid", "cpu_atom/event=0xd0,umask=6/,cpu_atom/mem-loads/", "((event) == 0)"),
        ("hybrid", "mem-loads", None),
        ("power10", "auto", None),
    ],
)
def test_bpf_is_told_which_pebs_events_are_stores(plan, machine, event, test):
    assert plan(machine, event).defines["IS_STORE_EVENT(event)"] == (test or False)


def test_ibs_leaves_its_choosing_to_bpf(plan):
    made = plan("zen3", wanted={"page_size"}, ops=STORES, kernel=False, period=1001)
    (probe,) = made.triggers
    assert (probe.attr.flags, probe.attr.sample_period) == (0, 992)
    assert probe.attr.sample_type == Sample.ADDR | Sample.DATA_SRC | Sample.DATA_PAGE_SIZE
    assert made.defines == hardware.NO_CORRECTIONS | {"ONLY_OPS": 4, "ONLY_USER": True}


@pytest.mark.parametrize("ops", [LOADS, LOADS | STORES])
def test_zen5_gets_its_threshold_in_bpf_as_its_own_drops_cache_hits(plan, ops):
    made = plan("zen5", ldlat=256, ops=ops)
    assert (made.triggers[0].attr.config1, made.defines["LOAD_LATENCY_OVER"]) == (0, 256)
    assert made.notes == ()


def test_the_ldlat_term_of_ibs_comes_with_a_warning(plan):
    made = plan("zen5", "ibs_op/ldlat=256/")
    assert made.triggers[0].attr.config1 == 256
    assert "drops every load that hits a cache" in made.notes[0]


def test_ibs_without_addresses_is_unavailable(plan, monkeypatch):
    monkeypatch.setattr(features, "flags_sample_fields", lambda: False)
    with pytest.raises(SourceUnavailable, match=r"Linux 6\.1"):
        plan("zen3")


@pytest.mark.parametrize(
    ("machine", "measured"),
    [
        ("skylake", set()),
        ("zen3", {"ins_lat"}),
        ("zen5", {"ins_lat"}),
        ("power9", set()),
        ("sapphire_rapids", {"ins_lat"}),
        ("hybrid", {"ins_lat"}),
        ("granite_rapids", {"ins_lat", "retire_lat"}),
        ("power10", {"ins_lat", "retire_lat"}),
    ],
)
def test_unmeasured_parts_of_the_weight_are_not_offered(plan, machine, measured):
    assert plan(machine).fields & {"ins_lat", "retire_lat"} == measured


def test_stacks_of_precise_events_need_the_callchain(plan):
    assert plan("skylake", wanted={"frames"}).triggers[0].attr.sample_type == Sample.CALLCHAIN


@pytest.mark.parametrize(
    ("event", "names"),
    [
        ("ldlat-loads", ["cpu/mem-loads,ldlat=30/"]),
        ("mem-stores:u, mem-loads", ["cpu/mem-stores/", "cpu/mem-loads,ldlat=30/"]),
        ("mem-ldst,mem-stores", ["cpu/mem-loads,ldlat=30/", "cpu/mem-stores/"]),
        ("cpu/mem-loads,name=a/,cpu/mem-stores/P", ["a", "cpu/mem-stores/P"]),
    ],
)
def test_names(plan, event, names):
    assert [each.name for each in plan("skylake", event).events] == names


@pytest.mark.parametrize("event", ["cpu/mem-loads,ldlat=32/", "cpu/ldlat=32,mem-loads/"])
def test_a_term_replaces_the_aliass_and_the_option(plan, event):
    assert plan("skylake", event, ldlat=99).triggers[0].attr.config1 == 32


def test_a_cpu_without_store_sampling_gives_its_loads(plan):
    assert [probe.attr.config for probe in plan("nehalem").triggers] == [0x100B]


def test_a_split_bit_field(roots, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(roots["zen3"]))
    assert all_pmus()["cpu"].encode({"event": 0x28F, "umask": 3}) == (0x2_0000_038F, 0, 0)


@pytest.mark.parametrize(
    ("machine", "event", "options", "words"),
    [
        ("no_pmu", "auto", {}, "no PMU is visible.*-e timer"),
        ("no_pmu", "cpu/mem-loads/P", {}, "no PMU is visible"),
        ("spe", "hardware", {}, "Arm SPE.*perf mem"),
        ("spe", "arm_spe_0/load_filter=1/", {}, "Arm SPE"),
        ("amd_guest", "hardware", {}, "hypervisor"),
        ("amd_guest", "cpu/mem-loads/", {}, "hypervisor"),
        ("hybrid_without_pebs", "hardware", {}, "hypervisor"),
        ("hybrid_without_pebs", "cpu_core/mem-loads/", {}, "hypervisor"),
        ("nehalem", "hardware", {"ops": STORES}, "not stores; use -t load"),
        ("hybrid", "cpu_cor/mem-loads/", {}, "did you mean 'cpu_core'"),
        ("zen3", "cpu/mem-loads/", {}, "cpu has no mem-loads; -e hardware"),
    ],
)
def test_what_a_machine_lacks(plan, machine, event, options, words):
    with pytest.raises(SourceUnavailable, match=words):
        plan(machine, event, **options)


@pytest.mark.parametrize(
    ("machine", "event", "options", "words"),
    [
        ("skylake", "cpu/mem-loads", {}, "spell it PMU/term"),
        ("skylake", "cpu/mem-load/", {}, "did you mean 'mem-loads'"),
        ("skylake", "mem-load", {}, "did you mean 'mem-loads'"),
        ("skylake", "cpu/mem-loads,ldlat=fast/", {}, "needs a decimal or hex number"),
        ("skylake", "cpu/mem-loads,ldlat=/", {}, "needs a decimal or hex number"),
        ("skylake", "cpu/mem-loads/z", {}, "bad modifiers"),
        ("skylake", "cpu/mem-loads,period=0/", {}, "above 0"),
        ("skylake", "cpu/mem-loads,period=1,freq=1/", {}, "one of period and freq"),
        ("skylake", "cpu/mem-loads,name=a/,cpu/mem-stores,name=a/", {}, "one name"),
        ("skylake", "cpu/" + "inv," * 300 + "/", {}, "longer than"),
        ("skylake", "auto", {"ldlat": 65536}, "at most 65535"),
        ("skylake", "auto", {"ldlat": 30, "ops": STORES}, "--ldlat is for loads"),
        ("skylake", "mem-loads", {"ops": STORES}, "drop -t"),
        ("sapphire_rapids", "cpu/mem-loads-aux/", {}, "samples nothing"),
        ("zen3", "auto", {"period": 100}, "at least 144"),
        ("zen3", "mem-loads,mem-stores", {}, "one IBS event at a time"),
    ],
)
def test_bad_options(plan, machine, event, options, words):
    with pytest.raises(UsageError, match=words):
        plan(machine, event, **options)


PIECES = ["cpu", "ibs_op", "mem-loads", "mem-loads-aux", "ldlat", "period", "name", "config", "P"]
PIECES += ["cpu/", "cpu/mem-loads,", "0x", "7", "9" * 19, "..", "\0", "é", *"/,={}: u"]


@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_spelling_gives_attrs_or_one_error(plan, text):
    try:
        made = plan("sapphire_rapids", text)
    except MemtraceError as error:
        assert str(error).isprintable()
    else:
        assert {len(probe.attr.pack()) for probe in made.triggers} == {128}

"""Files that `perf inject` converted from Arm SPE, laid out as perf's util/arm-spe.c does."""

import pytest

from memtrace.model.perf.attr import Flag
from memtrace.model.perf.attr import Sample as S
from tests.support.perf_files import SAMPLE_ID_ALL, USUAL, Builder, Event, read_bytes

TRACED = USUAL | S.IDENTIFIER | S.DATA_SRC
MEMORY = TRACED | S.WEIGHT
OPENED = SAMPLE_ID_ALL | Flag.DISABLED | Flag.INHERIT
EVENT_DESC = 12


def info_of(tmp_path, events, names):
    builder = Builder(events)
    if names:
        builder.features[EVENT_DESC] = builder.names(*names)
    sample = builder.sample(event=len(events) - 1, ip=0x1000, addr=0x2000, time=1)
    return read_bytes(tmp_path, builder.file(sample)).info


@pytest.mark.parametrize(
    "names", [("arm_spe_0//", "memory"), ("arm_spe_0/load_filter=1/", "l1d-miss"), ()]
)
def test_it_is_hardware_with_an_exact_ip_whatever_its_names(tmp_path, names):
    trace = Event(TRACED | S.DATA_PAGE_SIZE, type=9, config=1, flags=OPENED, ids=(40, 41))
    made = Event(MEMORY, type=0, config=0, ids=(1_000_000_040,))
    info = info_of(tmp_path, [trace, made], names)
    (event,) = info.events
    assert info.source.name == "hardware"
    assert event.name == (names[1] if names else "arm_spe")
    assert (event.attr.precise_ip, event.weight_unit) == (3, "cycles")
    assert "Arm SPE does not record page sizes" in info.why_not("page_size")


def test_without_the_trace_event(tmp_path):
    made = Event(MEMORY, type=0, config=0, ids=(1_000_000_040,))
    assert info_of(tmp_path, [made], ["memory"]).source.name == "hardware"


@pytest.mark.parametrize(
    ("event", "name"),
    [
        (Event(MEMORY, type=0, config=0, flags=OPENED, ids=(1_000_000_040,)), "cycles"),
        (Event(MEMORY, type=0, config=0, ids=(40,)), "memory"),
        (Event(USUAL, type=0, config=1, ids=(1_000_000_040,)), "instructions"),  # from Intel PT
        (Event(MEMORY, type=0, config=0, ids=(1_000_000_040,)), "branch-miss"),
    ],
)
def test_events_that_only_look_like_it(tmp_path, event, name):
    assert info_of(tmp_path, [event], [name]).source.name == ""

"""The finding sparse_lines, on loops whose use of each cache line is known from their source."""

import json

import pytest

from tests.support import on_demand
from tests.support.advice import sampled, working
from tests.support.harness import memtrace, workload

SIZE = 256 << 20


def advice_on(name, size=SIZE, *flags, command="advise", options=(), as_json=True):
    with on_demand.loop(name, size, program=workload("records", *flags)) as loop, working(loop):
        return sampled(command, loop.pid, 0.6, *options, as_json=as_json)


def sparse_among(advice):
    return [finding for finding in advice["findings"] if finding["kind"] == "sparse_lines"]


@pytest.mark.parametrize(
    ("name", "stride", "members"),
    [
        ("one_member", 256, {"particle.mass"}),
        ("unrolled", 256, {"particle.mass"}),
        ("two_members", 200, {"order.quantity", "order.price"}),
        ("at_random", 256, {"particle.mass"}),
    ],
)
def test_the_stride_the_bytes_and_the_members(name, stride, members):
    (finding,) = sparse_among(advice_on(name))
    assert (finding["stride"], finding["bytes_used"]) == (stride, 8)
    assert set(finding["members"]) == members
    assert all(member in finding["remedy"] for member in members)
    assert "records.c:" in finding["srclines"][0]["srcline"]
    assert 1 <= finding["gain"]["low"] < finding["gain"]["speedup"] < finding["gain"]["high"]


def test_it_comes_first_also_from_a_recording_without_debug_information(tmp_path):
    options = ("--data-page-size", "-o", tmp_path / "perf.data")
    advice_on("one_member", SIZE, "-g0", command="record", options=options, as_json=False)
    advice = json.loads(memtrace("advise", "-i", tmp_path / "perf.data", "--json").stdout)
    first = advice["findings"][0]
    assert (first["kind"], first["stride"], first["bytes_used"]) == ("sparse_lines", 256, 8)
    assert first["members"] == [] and first["srclines"] == []


@pytest.mark.parametrize(
    "name", ["every_word", "every_member", "whole_at_random", "words_at_random"]
)
def test_code_that_uses_whole_lines_or_has_no_elements(name):
    assert sparse_among(advice_on(name)) == []


def test_what_fits_the_cache_gets_no_finding_and_no_clean_bill():
    said = advice_on("one_member", 256 << 10, as_json=False)
    assert "\n1. " not in said and "Nothing to change" not in said
    assert "Looked for and not found: huge_pages, sparse_lines" in said

"""Filters on names and on words, which must keep the same samples live and from a file."""

import pandas
import pytest

import memtrace as api
from tests.support.harness import memtrace, memtrace_json, samples_by, workload


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """A recording of a program whose function `touch` takes 1,022 faults, each on its own page."""
    path = tmp_path_factory.mktemp("filters") / "perf.data"
    options = ("-e", "faults", "--data-page-size", "-o", path)
    memtrace("record", *options, "--", workload("pages"), input="\n")
    return path


@pytest.mark.parametrize(
    "selection",
    [
        "sym == touch, mapping == anon",
        "sym ~ tou*, dso == pages, comm == pages, addr < 0x110000000000, addr >= 0x100000000000",
        "sym == touch || time < 1, mapping == anon || page_size > 1G",
    ],
)
def test_a_filter_on_names_keeps_equal_rows_live_and_from_a_file(faults, selection):
    options = ("hist", "--by", "page", "--filter", selection)
    live = memtrace_json(*options, "-e", "faults", "--", workload("pages"), input="\n")
    stored = memtrace_json(*options, "-i", faults)
    assert samples_by(live, "page") == samples_by(stored, "page")
    for report in (live, stored):
        assert len(report["rows"]) == report["accounting"]["counted"] == 1022
        assert report["accounting"]["filtered"] == report["accounting"]["seen"] - 1022 > 0


def test_a_recording_holds_only_what_a_filter_on_names_keeps(tmp_path):
    options = ("-e", "faults", "--filter", "sym == touch, mapping == anon", "-o", tmp_path / "a")
    memtrace("record", *options, "--", workload("pages"), input="\n")
    report = memtrace_json("hist", "--by", "sym", "-i", tmp_path / "a")
    assert samples_by(report, "sym") == {"touch": 1022}


def test_an_instruction_that_loads_and_stores_passes_a_filter_on_either(tmp_path):
    def on_counter(*options):
        report = memtrace_json("hist", "--by", "data_sym,op", "-e", "timer", *options)
        return samples_by(report, "data_sym", "op").get(("counter", "LOAD or STORE"), 0)

    memtrace("record", "-e", "timer", "-o", tmp_path / "a", "--", workload("adding"))
    everything = on_counter("-i", tmp_path / "a")
    assert everything > 50
    for op in ("load", "store"):
        assert on_counter("--filter", f"op == {op}", "-i", tmp_path / "a") == everything
        assert on_counter("--filter", f"op == {op}", "--", workload("adding")) > 50
        assert on_counter("--filter", f"op != {op}", "--", workload("adding")) == 0


def test_addresses_with_gaps_stay_integers_in_a_data_frame(faults):
    frame = pandas.DataFrame(api.read(faults, "addr,data_symoff,data_sym"))
    assert frame.addr.dtype == "uint64"
    assert 0 < frame.data_symoff.count() < len(frame)
    assert {type(offset) for offset in frame.data_symoff.dropna()} == {int}

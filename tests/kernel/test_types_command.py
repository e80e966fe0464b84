"""memtrace types, and the same in the HTML page and in memtop."""

import html
import json
import re

import pytest

from tests.support import known_types
from tests.support.harness import memtrace
from tests.support.memtop_frames import rows_in

FAULTS = ("-e", "faults", "--filter", "type == Gauge")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return known_types.build("pages.c", "gcc", tmp_path_factory.mktemp("types") / "pages")


def test_the_layout_is_the_sources_and_the_counts_are_the_programs(program):
    (gauge,) = json.loads(memtrace("types", "--json", *FAULTS, "--", program).stdout)["types"]
    assert (gauge["type"], gauge["size"], gauge["samples"]) == ("Gauge", 4096, 151)
    assert [(m["name"], m["offset"], m["size"], m["samples"]) for m in gauge["members"]] == [
        *[("flag", 0, 1, 0), (None, 1, 7, 0), ("id", 8, 8, 37), ("range", 16, 8, 101)],
        *[("alarm", 24, 1, 0), ("level", 24, 1, 0), (None, 25, 1, 0), ("history", 26, 40, 13)],
        *[(None, 66, 6, 0), ("peer", 72, 8, 0), ("rest", 80, 4016, 0)],
    ]
    assert [m["samples"] for m in gauge["members"][3]["members"]] == [0, 101]
    assert gauge["wait_ns"] is gauge["share_of_waiting"] is None


def test_the_text_and_the_page_show_the_same_declaration(program, tmp_path):
    path, page = tmp_path / "perf.data", tmp_path / "page.html"
    memtrace("record", "-e", "faults", "-d", "-o", path, "--", program)
    printed = memtrace("types", "-i", path).stdout
    declaration = re.search(r"^struct Gauge \{.*?^\};", printed, re.MULTILINE | re.DOTALL)[0]
    assert re.search(r"float high; +/\* +20 +4 +[0-9.]+% ", declaration)
    memtrace("heatmap", "-i", path, "--html", page)
    assert declaration in html.unescape(re.sub("<[^>]*>", "", page.read_text()))


def test_memtop_has_a_row_for_each_line_and_member(program):
    printed = memtrace("top", "-b", "-d", 600, "--view", "lines", *FAULTS, "--", program).stdout
    rows = rows_in(printed.splitlines())
    assert [(row["SAMPLES"], row["MEMBER"], row["FUNCTION"]) for row in rows] == [
        ("101", "Gauge.range.high", "raise_to"),  # which is inlined in widen_all
        ("37", "Gauge.id", "number"),
        ("13", "Gauge.history[]", "poke"),
    ]
    assert rows[0]["SHARE"] == "66.9%" and re.fullmatch(r"pages\.c:\d+", rows[0]["LINE"])

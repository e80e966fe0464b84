"""Tallies and timelines, against the plain loops that they stand for."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from memtrace.analysis.tally import Tally, with_span
from memtrace.model.samples import NA, Samples
from memtrace.model.text import label
from memtrace.process.timeline import FEW_PAIRS, NONE, SEVERAL, Timeline
from memtrace.render.export import csv_cell
from memtrace.render.grid import TextColumn, lay_out

VALUES = st.sampled_from([0, 1, 7, 1 << 63, NA])
BATCHES = st.lists(st.lists(st.tuples(VALUES, VALUES, st.integers(1, 99)), min_size=1), max_size=5)
SMALL = st.integers(0, 12)


def tallied(batches, max_rows):
    tally = Tally(("pid", "addr"), max_rows)
    for rows in batches:
        pid, addr, number = np.array(rows, np.uint64).T
        columns = {"pid": pid, "addr": addr, "local_weight": number, "time": number}
        columns["event"] = np.full(len(rows), label("timer"), np.uint64)
        tally.add(with_span(Samples.single(columns, len(rows))))
    return tally.rows()


@given(BATCHES)
def test_a_tally_sums_and_keeps_first_and_last_times(batches):
    numbers = {}
    for pid, addr, number in (row for rows in batches for row in rows):
        numbers.setdefault((pid, addr), []).append(number)
    rows = tallied(batches, 100)
    names = ("pid", "addr", "samples", "weight", "since", "until")
    expected = [(*key, len(n), sum(n), min(n), max(n)) for key, n in sorted(numbers.items())]
    assert sorted(zip(*(rows[name].tolist() for name in names), strict=True)) == expected


@given(BATCHES, st.integers(1, 4))
def test_past_its_cap_a_tally_keeps_the_commonest_and_loses_nothing(batches, cap):
    counts = Counter(row[:2] for rows in batches for row in rows)
    rows = tallied(batches, cap)
    assert rows.total() == counts.total()
    kept = sorted(rows["samples"][rows["other"] == 0].tolist(), reverse=True)
    assert kept == [count for _, count in counts.most_common(cap)]


@given(st.lists(st.tuples(SMALL, SMALL, st.integers(1, 3)), min_size=1), SMALL, SMALL, SMALL)
def test_a_timeline_finds_what_was_on_top(drawn, address, first, length):
    ranges = [(start, start + size + 1, time, who) for time, (start, size, who) in enumerate(drawn)]

    def top(time):
        return max((t for s, e, t, _ in ranges if s <= address < e and t <= time), default=NONE)

    holders = {ranges[at][3] for at in map(top, range(first, first + length + 1)) if at != NONE}
    for copies in (1, FEW_PAIRS + 1):  # compared one by one, and through the tree
        asked = (np.full(copies, value, np.uint64) for value in (address, first, first + length))
        (found,) = set(Timeline(ranges).find(*asked).tolist())
        assert found == (SEVERAL if len(holders) > 1 else top(first + length))


@given(st.lists(st.text("abc 漢", max_size=90), min_size=1, max_size=4), st.integers(40, 120))
def test_names_are_cut_to_fit_and_numbers_never(names, width):
    from rich.cells import cell_len

    columns = [TextColumn("Samples", ["123456789012"] * len(names), right=True)]
    _, lines = lay_out([*columns, *[TextColumn("Name", names, elastic=True)] * 2], width)
    assert all(cell_len(line) <= width and line.startswith("123456789012") for line in lines)


def test_a_name_is_never_a_spreadsheets_formula():
    cells = [*map(csv_cell, ("=cmd()", 'a,"b"', "x\ny", None, 4096))]
    assert cells == ["'=cmd()", '"a,""b"""', r"x\ny", "", "4096"]

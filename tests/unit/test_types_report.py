"""Placing samples in a layout, and printing that."""

import numpy as np
import pytest

from memtrace.analysis import types as counts
from memtrace.model.machine.topology import Topology
from memtrace.model.perf.attr import Attr
from memtrace.model.program.layouts import LAYOUTS, Layout, Part
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import label
from memtrace.render.html import types as page
from memtrace.render.types import json as export
from memtrace.render.types import text


def member(path, type_name, offset, size, *parts, bits=None):
    return Part("member", path.rpartition(".")[2], type_name, path, offset, size, bits, parts)


UNION = (member("Job.n", "long", 64, 8), member("Job.x", "double", 64, 8))
JOB = Layout(
    "class",
    "Job",
    80,
    8,
    (
        Part("base", "", "Task", "", 0, 8, None, (member("Job.id", "long", 0, 8),)),
        member("Job.id", "int", 8, 4),
        Part("hole", "", "", "", 12, 4, None, ()),
        member("Job.steps", "Step[6]", 16, 48, member("Job.steps[].cost", "char *", 16, 8)),
        member("", "union", 64, 8, *UNION),
        member("Job.done", "unsigned", 72, 1, bits=(2, 1)),
        Part("hole", "", "", "", 73, 7, None, ()),
    ),
)
# The member, its offset, the access, the samples, and their waiting.
ROWS = [
    ("Job.id", 0, "LOAD", 2, 0),
    ("Job.id", 8, "LOAD or STORE", 3, 100),
    ("Job.steps[].cost", None, "LOAD", 50, 100),
    (None, 64, "STORE", 7, 0),
    (None, None, "LOAD", 11, 0),
]
INFO = Info(SOURCES["timer"], [Event("timer", None, Attr())], frozenset(), {}, Topology())


def profile_of(*rows, by_wait=False):
    def row_of(layout, path, offset, op, samples, wait_ns):
        code = LAYOUTS.code(layout) if layout else NA
        names = (label(path) if path else NA, NA if offset is None else offset)
        place = (label("timer"), code, *names, label("/src/job.c:7"), label(op))
        return (*place, samples, samples, 0, 0, wait_ns)

    names = ("event", *counts.KEYS, "samples", "period", "weight", "weighted_samples", "wait_ns")
    columns = np.array([row_of(*row) for row in rows], np.uint64).T
    counted = counts.TypeCounts()
    counted.add(Samples(dict(zip(names, columns, strict=True))))
    return counted.profiles(INFO, by_wait)[0]


@pytest.fixture
def profile():
    return profile_of(*((JOB, *row) for row in ROWS), (None, None, None, "LOAD", 27, 200))


def test_the_declaration(profile):
    lines = [line.text for line in text.declaration(INFO, profile, profile.types[0], None)]
    assert lines == [
        "class Job {               /* offset  size   time  waiting  loads  stores */",
        "    /* base */ Task {     /*      0     8   2.0%     0.0%      2       0 */",
        "        long id;          /*      0     8   2.0%     0.0%      2       0 */",
        "    };",
        "    int id;               /*      8     4   3.0%    25.0%      3       3 */",
        "    /* hole of 4 bytes */",
        "    Step {                /*     16    48  50.0%    25.0%     50       0 */",
        "        char *cost;       /*     16     8  50.0%    25.0%     50       0 */",
        "    } steps[6];",
        "    /* --- cache line 1 at 64 --- */",
        "    union {               /*     64     8   7.0%     0.0%      0       7 */",
        "        long n;           /*     64     8                                */",
        "        double x;         /*     64     8                                */",
        "    };",
        "    unsigned done:1;      /*   72:2     1                                */",
        "    /* padding of 7 bytes */",
        "    /* member unknown */  /*               11.0%     0.0%     11       0 */",
        "};  /* 80 bytes, 2 cache lines, 11 bytes unused */",
    ]


def test_figures_stay_in_their_columns_after_a_long_declaration():
    name = "S.number_of_entries_that_were_ever_put_here"
    layout = Layout("struct", "S", 16, 8, (member(name, "long", 0, 8), member("S.n", "long", 8, 8)))
    profile = profile_of((layout, name, 0, "LOAD", 1, 1))
    lines = [line.text for line in text.declaration(INFO, profile, profile.types[0], 80)]
    assert lines[1] == f"    long {name[2:]};"
    assert {line.index("/*") for line in (lines[0], *lines[2:4])} == {30}
    assert max(map(len, lines)) <= 80


def test_json_accounts_for_every_sample(profile):
    found = export.as_json([profile])
    (job,), (untyped,) = found["types"], found["untyped"]
    assert [each["samples"] for each in job["members"]] == [2, 3, 0, 50, 7, 0, 0]
    assert (job["samples"], job["unknown_member"]["samples"], untyped["samples"]) == (73, 11, 27)
    assert (job["share"], job["wait_ns"], job["share_of_waiting"]) == (0.73, 200, 0.5)
    assert [each["samples"] for each in job["lines"]] == [50, 18, 5]


@pytest.mark.parametrize(("by_wait", "first"), [(False, "Job"), (True, "int")])
def test_the_order(by_wait, first):
    plain = (Layout("plain", "int", 4, 4, ()), "int", 0, "LOAD", 1, 900)
    assert profile_of((JOB, *ROWS[2]), plain, by_wait=by_wait).types[0].layout.name == first


def test_names_stay_text():
    name = "<script>\x1b[2J"
    layout = Layout("struct", name, 8, 8, (member(f"{name}.{name}", name, 0, 8),))
    profile = profile_of((layout, f"{name}.{name}", 0, "LOAD", 1, 0))
    printed = "".join(text.as_text(INFO, profile, 0, None))
    html = "".join(page.section(INFO, profile))
    assert "\x1b" not in printed + html and "<script" not in html
    assert "<script>\\x1b[2J" in printed and "&lt;script&gt;" in html

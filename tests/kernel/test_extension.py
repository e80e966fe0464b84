"""CONTRIBUTING.md's recipes, followed on a copy of the source: new keys, and a new source."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.harness import ROOT, checked, samples_by, workload

REGION_FILTER = "addr >= 0x100000000000, addr < 0x110000000000"
KEY_ROWS = """
    Field("low_ip", Sampled("s->ip & 0xfff"), "Low IP", Kind.NUMBER, "a sampled key"),
    Field("in_line", Computed(lambda samples, _: samples["addr"] % 64, ("addr",)),
          "In Line", Kind.NUMBER, "a computed key"),
    Field("shout", _by_address("ip", _SYMBOLS + "shout", reads_files=True),
          "Shout", Kind.NAME, "a named key"),
"""
PROVIDER = """
def shout(lookup):
    from memtrace.model.text import label
    return map_distinct(sym(lookup), lambda code: label(LABELS[code].upper()))
"""
SOURCE_ROW = """
    Source(
        name="starts",
        meaning="A sample is the start of a page fault.",
        summary="the starts of page faults",
        fields=("addr",),
        attrs=(Attr(TYPE_SOFTWARE, config=2),),
    ),
"""
SOURCE_C = """
static enum disposition read_access(struct invocation *inv, struct sample *s)
{
	s->addr = CTX_FIELD(inv->ctx, SAMPLE_ADDRESS);
	return COUNTED;
}
"""


class Copy:
    """The package in a folder of its own, where it can be changed and run."""

    def __init__(self, folder):
        self.folder, self.package = folder, folder / "memtrace"
        shutil.copytree(ROOT / "memtrace", self.package)

    def add_rows(self, table, rows):
        path = self.package / "model" / table
        head, end, tail = path.read_text().partition(
            "\n)\n# fmt: on" if "fields" in table else "\n)\n\nSOURCES"
        )
        imports = "from memtrace.model.field import Computed\n"
        path.write_text(
            head.replace("\nfrom memtrace", f"\n{imports}from memtrace", 1) + rows + end + tail
        )

    def python(self, *args):
        environment = os.environ | {"PYTHONPATH": str(self.folder)}
        command = [sys.executable, *map(str, args)]
        return subprocess.run(
            command, cwd=self.folder, env=environment, input="\n", capture_output=True, text=True
        )

    def run(self, *args):
        done = self.python("-m", "memtrace", *args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, command, *args):
        return checked(json.loads(self.run(command, "--json", *args)))


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """With three more keys and one more source, and a recording of 1,022 known faults."""
    copy = Copy(tmp_path_factory.mktemp("extended"))
    copy.add_rows("fields.py", KEY_ROWS)
    with (copy.package / "symbolize/providers.py").open("a") as providers:
        providers.write(PROVIDER)
    copy.add_rows("sources.py", SOURCE_ROW)
    (copy.package / "bpf/starts.c").write_text(SOURCE_C)
    copy.run("record", "-e", "faults", "--filter", REGION_FILTER, "--", workload("pages"))
    return copy


@pytest.fixture(scope="module")
def expected(extended):
    """The value of each new key on those faults, from the keys that were there before."""
    (row,) = extended.json("hist", "--by", "ip,sym", "-i", "perf.data")["rows"]
    assert (row["sym"], row["samples"]) == ("touch", 1022)
    return {"low_ip": int(row["ip"], 16) & 0xFFF, "in_line": 8, "shout": "TOUCH"}


@pytest.mark.parametrize("key", ["low_ip", "in_line", "shout"])
def test_a_new_key_works_everywhere(extended, expected, key):
    value = expected[key]
    live = ("-e", "faults", "--filter", REGION_FILTER, "--", workload("pages"))
    for target in (live, ("-i", "perf.data")):
        kept = extended.json("hist", "--by", key, "--filter", f"{key} == {value}", *target)
        assert samples_by(kept, key) == {value: 1022}
        dropped = extended.json("report", "--sort", key, "--filter", f"{key} != {value}", *target)
        assert dropped["rows"] == [] and dropped["accounting"]["filtered"] >= 1022
    assert str(value) in extended.run("report", "--sort", key).split()
    assert f"\n  {key} " in extended.run("help", "keys")
    script = f"import memtrace; print(set(memtrace.read('perf.data', '{key}')['{key}'].tolist()))"
    assert extended.python("-c", script).stdout == f"{ {value} }\n"


def test_perf_reads_a_recording_that_has_a_new_field(extended):
    command = ["perf", "script", "-f", "-F", "ip,sym", "-i", extended.folder / "perf.data"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout.count(" touch\n"), done.stderr) == (1022, "")


@pytest.mark.parametrize("row", ['Field("orphan", None),', 'Field("orphan", Sampled()),'])
def test_a_key_with_no_provider_is_an_error(tmp_path, row):
    copy = Copy(tmp_path)
    copy.add_rows("fields.py", f"\n{row}")
    done = copy.python("-m", "memtrace", "hist", "--help")
    assert done.returncode and "the field orphan has no provider" in done.stderr


def test_a_new_source_works_in_the_report_record_and_doctor(extended):
    live = ("-e", "starts", "--filter", REGION_FILTER, "--", workload("pages"))
    assert "Source: starts. A sample is the start of a page fault." in extended.run(*live)
    extended.run("record", "-o", "starts.data", *live)
    report = extended.json("report", "--sort", "sym", "-i", "starts.data")
    assert (report["source"], samples_by(report, "sym")) == ("starts", {"touch": 1022})
    assert "ok starts the starts of page faults" in " ".join(extended.run("doctor").split())

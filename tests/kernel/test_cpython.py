"""Python's lines and classes, from Debian's interpreter on programs whose answers are known."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from memtrace.model.query import Query, Target
from memtrace.model.samples import NA, Samples
from memtrace.run import Run
from memtrace.runtimes import tracker
from memtrace.runtimes.memory import BadMemory, ProcessMemory
from memtrace.runtimes.results import resolve_messages
from memtrace.sources.plan import Sampling
from tests.support.harness import memtrace, memtrace_json, running, samples_by, sampling, workload
from tests.support.python_programs import (
    OBJECTS,
    PANDAS,
    at_work,
    marked_lines,
    pandas_report,
    record_job,
    score_classes,
    share_on_hot_lines,
)

PYTHON = "/usr/bin/python3"  # It is stripped, and has libpython linked in.
BY_LINE = ("hist", "-e", "timer", "--by", "app_sym,app_line")


def _share(report, key, *values):
    counts = samples_by(report, key)
    return sum(counts.get(value, 0) for value in values) / sum(counts.values())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The recording and the census of each job, whose process has gone."""
    folder = tmp_path_factory.mktemp("python")
    jobs = ("slots", "attributes", "tables")
    return {job: record_job(PYTHON, job, folder, 1.5, OBJECTS=200_000) for job in jobs}


@pytest.mark.parametrize("job", ["slots", "attributes", "tables"])
def test_a_recording_has_the_lines_and_classes(recorded, job):
    data, census = recorded[job]
    report = memtrace_json("report", "-i", data, "--sort", "app_sym,app_line")
    assert share_on_hot_lines(report, job) >= 0.95
    score = score_classes(data, census)
    assert score["right"] >= 0.9 * score.total() > 0
    assert score["wrong"] < 0.01 * score.total()


def test_names_are_kept_when_resolving_them_falls_behind(monkeypatch):
    """The thread is busy for far longer than a stuck one is waited for, but it makes progress."""

    def slowly(*arguments):
        time.sleep(0.05)
        return resolve_messages(*arguments)

    monkeypatch.setattr(tracker, "resolve_messages", slowly)
    monkeypatch.setattr(tracker, "_CHUNK_MESSAGES", 16)
    monkeypatch.setattr(tracker, "_LOCK_TIMEOUT_SECONDS", 0.7)
    with (
        at_work(PYTHON, "slots", OBJECTS=10_000) as process,
        Run(Target(pids=(process.pid,), duration=1.5), Sampling("timer")) as run,
    ):
        run.start(Query(("runtime_line",)))
        samples = Samples.concatenate([batch.samples for batch in run])
        assert not run.notes
    assert samples.take(samples["runtime_line"] != NA).total() > 0.9 * samples.total()


READER = """
import os
class Node: __slots__ = ("next", "seen")
class Order: pass
value, node, order = object(), Node(), Order()
node.next = order.number = None
{store}
def read(owner):
    for _ in range(3000):
        {load}
print(id(owner), id(value), flush=True)
input()
read(owner)
os._exit(0)
"""


def _address_holding(memory, owner, value):
    """Search an object, and then the memory that it points to, for a pointer to `value`."""
    pointers = memory.unpack("=12Q", owner - 32)
    for start in (owner, *(pointer + pointer % 2 for pointer in pointers)):
        with contextlib.suppress(BadMemory):
            if value in (words := memory.unpack("=8Q", start)):
                return start + 8 * words.index(value)
    raise AssertionError


@pytest.mark.parametrize(
    ("store", "load", "member"),
    [
        ("owner = node; owner.seen = value", "owner.seen", "Node.seen"),
        ("owner = order; owner.total = value", "owner.total", "Order.total"),
        ("owner = [None, value] + [None] * 500", "owner[1]", "list.items[]"),
        ("owner = {7: value}", "owner[7]", "dict.table.entries[]"),
    ],
)
def test_a_watched_attribute_or_item_is_named(store, load, member):
    """A watchpoint samples exactly that word, whatever the caches hold."""
    with running(PYTHON, "-c", READER.format(store=store, load=load)) as process:
        owner, value = map(int, process.stdout.readline().split())
        event = f"mem:{_address_holding(ProcessMemory(process.pid), owner, value):#x}/8:rw"
        by_member = ("--by", "member,app_line", "-p", process.pid)
        with sampling("hist", "--json", "-e", event, *by_member) as sampler:
            process.communicate("\n")
            counts = samples_by(json.loads(sampler.communicate()[0]), "member", "app_line")
    assert counts[member, "<string>:10"] >= 0.9 * sum(counts.values())


def test_a_copy_keeps_the_names_and_perf_reads_it(recorded, tmp_path):
    data, copy = recorded["slots"][0], tmp_path / "copy.data"
    memtrace("record", "-i", data, "-o", copy)
    keys = ("app_line", "member", "typeoff")
    reports = [memtrace_json("hist", "-i", each, "--by", ",".join(keys)) for each in (data, copy)]
    assert samples_by(reports[0], *keys) == samples_by(reports[1], *keys)
    script = subprocess.check_output(["perf", "script", "-F", "tid", "-i", data], text=True)
    assert len(script.split()) == reports[0]["accounting"]["counted"]


def test_types_prints_the_class_with_its_slots(recorded):
    text = memtrace("types", "-i", recorded["slots"][0]).stdout
    assert re.search(r"class Node \{.*object next;.*object seen;.*python_objects.py:", text, re.S)


@pytest.mark.parametrize("job", ["thread", "fork"])
def test_threads_and_forked_workers_are_followed(job):
    with at_work(PYTHON, job, OBJECTS=100_000) as process:
        try:
            report = memtrace_json(*BY_LINE, "-p", process.pid, "--duration", 1)
        finally:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            subprocess.run(["kill", *children.split()], capture_output=True, check=False)
    assert share_on_hot_lines(report, "slots") >= 0.95


def test_a_worker_forked_by_a_launched_script_is_followed():
    script = f"OBJECTS=20000 {PYTHON} {OBJECTS} fork 1.5 >/dev/null"
    report = memtrace_json(*BY_LINE, "--", "sh", "-c", script)
    assert samples_by(report, "app_sym")["chase"] > 100


def test_a_shared_libpython_in_another_mount_namespace_is_found(tmp_path):
    """The library is on a tmpfs that only the process sees."""
    version = subprocess.check_output([PYTHON, "-V"], text=True).split()[1].rpartition(".")[0]
    library = next(Path("/usr/lib").glob(f"*/libpython{version}.so.1.0"))
    (source := tmp_path / "main.c").write_text(
        "int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }"
    )
    subprocess.run(["gcc", source, library, "-o", tmp_path / "embedded"], check=True)
    (hidden := tmp_path / "hidden").mkdir()
    script = f'mount -t tmpfs none {hidden}; cp {library} {hidden}; exec "$@"'
    inside = ("unshare", "-m", "sh", "-c", script, "sh", "env", f"LD_LIBRARY_PATH={hidden}")
    with at_work(tmp_path / "embedded", "slots", before=inside, OBJECTS=100_000) as process:
        assert str(hidden) in Path(f"/proc/{process.pid}/maps").read_text()
        report = memtrace_json(*BY_LINE, "-p", process.pid, "--duration", 1)
    assert share_on_hot_lines(report, "slots") >= 0.95


def test_python_frames_lie_between_the_native_ones():
    with at_work(PYTHON, "callback", OBJECTS=100_000) as process:
        report = memtrace_json(
            "hist", "-e", "timer", "--by", "stack", "-p", process.pid, "--duration", 1
        )
    stack = ";".join(max(report["rows"], key=lambda row: row["samples"])["stack"])
    assert re.search(
        r"chase;.+;by_callback;main;.*<module>;.*PyEval_EvalCode;.*Py_BytesMain", stack
    )
    assert "_PyEval_EvalFrameDefault" not in stack


def test_samples_in_pandas_have_the_calling_line():
    report, _ = pandas_report(sys.executable, 500_000, 8)
    shares = [
        _share(report, "app_line", *marked_lines(PANDAS, step)) for step in ("merge", "group")
    ]
    assert min(shares) > 0.05
    assert sum(shares) > 0.7  # The rest is the interpreter's exit.


def test_page_faults_have_the_line_that_touched_the_page():
    program = "import mmap, sys; m = mmap.mmap(-1, 2000 << 12); print(flush=True); input()\n"
    program += "for page in range(2000): m[page << 12] = 1\nprint(flush=True); input()"
    with running(PYTHON, "-c", program) as process:
        process.stdout.readline()
        by_line = ("hist", "--json", "-e", "faults", "--by", "app_line", "-p", process.pid)
        with sampling(*by_line) as sampler:
            print(file=process.stdin, flush=True)
            process.stdout.readline()
            sampler.send_signal(signal.SIGINT)  # Names can be read only while the process lives.
            assert '"<string>:2"' in sampler.communicate()[0]


def test_an_unknown_version_gets_one_message_and_no_names(tmp_path):
    binary = bytearray(Path(PYTHON).read_bytes())
    symbols = subprocess.check_output(["nm", "-D", PYTHON], text=True)
    address = int(re.search(r"(\w+) R Py_Version", symbols)[1], 16)
    binary[address - 0x400000 + 2] = 99  # the minor version, in a program that is not relocated
    (future := tmp_path / "python3.99").write_bytes(binary)
    shutil.copymode(PYTHON, future)
    with at_work(future, "slots", OBJECTS=20_000, PYTHONHOME="/usr") as process:
        done = memtrace(*BY_LINE, "-p", process.pid, "--duration", 0.5)
    assert done.stderr.count("it is version 3.99, and memtrace knows CPython 3.10 to") == 1
    assert "chase" not in done.stdout


def test_a_native_target_loads_nothing_of_the_runtimes():
    python = (sys.executable, "-X", "importtime", "-m", "memtrace")
    command = [*python, *BY_LINE, "--", workload("phases"), "0.2", "arithmetic"]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    assert set(re.findall(r"memtrace\.runtimes\.(\w+)", done.stderr)) == {"table"}

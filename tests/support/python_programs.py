"""Runs the Python workloads under memtrace, and scores the names against what is known of them."""

import bisect
import contextlib
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from memtrace.runtimes.cpython import versions
from tests.support.harness import ROOT, memtrace, memtrace_json, running, samples_by, sampling

OBJECTS = ROOT / "tests" / "workloads" / "python_objects.py"
PANDAS = ROOT / "tests" / "workloads" / "pandas_job.py"
FUNCTIONS = {  # the function that has each job's hot lines
    "slots": "chase",
    "attributes": "revenue",
    "tables": "look_up",
    "graph": "bfs",
    "library": "count_children",
    "sort": "sort_records",
}


def marked_lines(source, mark):
    """The values of `app_line` for the lines of a file that end in the comment `mark`."""
    lines = enumerate(source.read_text().splitlines(), 1)
    return {f"{source}:{number}" for number, text in lines if text.endswith(f"  # {mark}")}


@contextlib.contextmanager
def at_work(python, job, *arguments, before=(), **environment):
    """A job of python_objects.py, once it has built its data."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    with running(*before, python, OBJECTS, job, 600, *arguments, env=environment) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def record_job(python, job, folder, seconds, *options, **environment):
    """Record a job and end it. Returns the recording, and the census of the job's objects."""
    data, census = folder / f"{job}.data", folder / f"{job}.census"
    with at_work(python, job, census, **environment) as process:
        target = ("-p", process.pid, "--duration", seconds)
        memtrace("record", "-N", "-e", "timer", "-o", data, *options, *target)
    return data, census


def share_on_hot_lines(report, job):
    """The share of a report's samples that have the job's function and one of its hot lines."""
    counts, lines = samples_by(report, "app_sym", "app_line"), marked_lines(OBJECTS, job)
    return sum(counts.get((FUNCTIONS[job], line), 0) for line in lines) / sum(counts.values())


def score_classes(data, census):
    """Count the samples inside the census's objects as "right", "wrong" or "unnamed"."""
    objects = sorted(
        (int(start), int(size), name)
        for start, size, name in map(str.split, census.read_text().splitlines())
    )
    starts, score = [start for start, _, _ in objects], Counter()
    report = memtrace_json("report", "-i", data, "--sort", "addr,type", "--top", 0)
    for (address, found), samples in samples_by(report, "addr", "type").items():
        start, size, name = objects[bisect.bisect(starts, int(address or "0", 16)) - 1]
        if 0 <= int(address or "0", 16) - start < size:
            is_right = found and found.rpartition(".")[2] == name
            score["right" if is_right else "wrong" if found else "unnamed"] += samples
    return score


def pandas_report(python, rows, rounds):
    """A report of the pandas job by line, and the CPU seconds of its merge and of its grouping."""
    with running(python, PANDAS, rows, rounds) as job, tempfile.TemporaryDirectory() as folder:
        assert job.stdout.readline() == "ready\n"
        data = Path(folder, "perf.data")
        with sampling("record", "-N", "-e", "timer", "-o", data, "-p", job.pid) as recorder:
            seconds = job.communicate("\n")[0].split()
            assert recorder.wait() == 0
        return memtrace_json("report", "-i", data, "--sort", "app_line"), [*map(float, seconds)]


def wrong_offsets(python):
    """The numbers in versions.py that differ from an interpreter's headers, with both values."""
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    include = subprocess.check_output(ask, text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        source, program = ROOT / "tests" / "workloads" / "cpython_offsets.c", f"{folder}/offsets"
        flags = (f"-I{include}", f"-I{include}/internal/mimalloc", "-DNDEBUG", "-w")
        subprocess.run(["gcc", *flags, source, "-o", program], check=True)
        lines = subprocess.check_output([program], text=True).splitlines()
    theirs = {name: int(value) for name, value in map(str.split, lines)}
    ours = vars(versions) | versions.VERSIONS[theirs["minor"]]._asdict()
    return {name: (ours[name], value) for name, value in theirs.items() if ours[name] != value}

"""app_sym and app_line, on programs whose marked lines cause page faults inside libraries."""

import json
import re
import subprocess

import pytest

import memtrace as api
from tests.support.harness import ROOT, memtrace, memtrace_json, samples_by

SOURCES = ROOT / "tests" / "workloads" / "own_lines"
KEYS = ("app_sym", "app_line")
PAGES = 64


def marked(source):
    """The function and line of each mark in a source."""
    lines = enumerate((SOURCES / source).read_text().splitlines(), 1)
    marks = ((re.search(r"MARK (\S+)", line), number) for number, line in lines)
    return {mark[1]: f"{SOURCES / source}:{number}" for mark, number in marks if mark}


def build(command, folder):
    source, *words = command.split()
    subprocess.run([*words, "-o", folder / "program", source], cwd=SOURCES, check=True)
    return folder / "program"


def counts(*arguments):
    report = memtrace_json("hist", "--by", ",".join(KEYS), *arguments)
    return samples_by(report, *KEYS)


@pytest.mark.parametrize(
    "command",
    [
        "copy.c gcc -O2 -g -static -D_FORTIFY_SOURCE=2",
        "copy.c clang -O2 -g",
        "containers.cc g++ -O2 -g",
        "containers.cc g++ -O0 -g",
        "containers.cc clang++ -O2 -g",
        "collections.rs rustc -O -g",
        "maps.go go build",
    ],
)
def test_faults_in_libraries_go_to_the_users_line(command, tmp_path):
    source = command.split()[0]
    found = counts("-e", "faults", "--", build(command, tmp_path))
    for function, line in marked(source).items():
        assert found.get((function, line), 0) >= PAGES, (function, found)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("copy.c gcc -O2 -g", tmp_path_factory.mktemp("own_lines"))


def record(program, *options):
    path = program.with_name(f"perf{''.join(options)}.data")
    memtrace("record", "-e", "faults", *options, "-o", path, "--", program)
    return path


def test_a_recording_in_filters_csv_diff_and_python(program):
    path, line = record(program, "-g"), marked("copy.c")["clear_vector"]
    assert counts("-i", path)["copy_text", marked("copy.c")["copy_text"]] >= PAGES
    name = line.rpartition("/")[2]
    assert counts("-i", path, "--filter", f"app_line == {name}") == {("clear_vector", line): PAGES}
    assert (
        f"clear_vector,{line},"
        in memtrace("report", "--sort", "app_sym,app_line", "--csv", "-i", path).stdout
    )
    rows = json.loads(memtrace("diff", "--by", "app_line", "--json", path, path).stdout)["rows"]
    assert line in [row["app_line"] for row in rows]
    assert list(api.read(path, KEYS)["app_line"]).count(line) == PAGES


def test_without_stacks_inlined_code_is_passed_and_the_rest_is_explained(program):
    done = memtrace("hist", "--by", ",".join(KEYS), "--json", "-i", record(program))
    found = samples_by(json.loads(done.stdout), *KEYS)
    assert found["clear_vector", marked("copy.c")["clear_vector"]] == PAGES
    assert "copy_text" not in [function for function, _ in found]
    assert "record with -g" in done.stderr


def test_without_debug_information_the_caller_is_named(tmp_path):
    program = build("copy.c gcc -O2", tmp_path)
    done = memtrace("hist", "--by", ",".join(KEYS), "--json", "-e", "faults", "--", program)
    assert samples_by(json.loads(done.stdout), *KEYS)["copy_text", None] >= PAGES
    assert f"no lines or types for {program} (" in done.stderr

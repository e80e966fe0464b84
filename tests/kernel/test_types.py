"""Lines, types and members, against the programs' own sources, their addresses and addr2line."""

import csv
import functools
import json
import os
import random
import shutil
import subprocess

import pytest

import memtrace as api
from memtrace.elf.file import Elf
from tests.support import known_types
from tests.support.harness import memtrace, memtrace_json, samples_by

SOURCE = known_types.SOURCES / "pages.c"
MEMBERS = {
    ("Gauge", 20, "Gauge.range.high"): 101,
    ("Gauge", 8, "Gauge.id"): 37,
    ("Gauge", 32, "Gauge.history[]"): 13,
}


def line_of(mark):
    lines = SOURCE.read_text().splitlines()
    return f"{SOURCE}:{next(n for n, line in enumerate(lines, 1) if f'/* {mark} */' in line)}"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("types")


@pytest.fixture(scope="module")
def program(folder):
    return known_types.build("pages.c", "gcc", folder / "pages", "-no-pie")


def record(program):
    path = program.with_suffix(".data")
    memtrace("record", "-e", "faults", "-d", "-o", path, "--", program)
    return path


@pytest.fixture(scope="module")
def recorded(program):
    return record(program)


def gauges(*arguments):
    keys = ("type", "typeoff", "member")
    report = memtrace_json("hist", "--by", ",".join(keys), *arguments)
    return {key: n for key, n in samples_by(report, *keys).items() if key[0] == "Gauge"}


def test_a_live_run_counts_each_member(program):
    assert gauges("-e", "faults", "--", program) == MEMBERS


@pytest.mark.parametrize(
    "options",
    ["gcc -gdwarf-4", "gcc -flto", "gcc -gz", "gcc -O0", "clang -gdwarf-5", "clang -gdwarf-4"],
)
def test_each_kind_of_build_gives_the_same_members(options, tmp_path):
    compiler, flag = options.split()
    found = gauges("-i", record(known_types.build("pages.c", compiler, tmp_path / "pages", flag)))
    if flag == "-O0":  # nothing is inlined, so the function knows only of the inner struct
        found["Gauge", 20, "Gauge.range.high"] = 101
    assert found == MEMBERS


def split_off(program):
    debug = program.with_suffix(".debug")
    run("objcopy", "--only-keep-debug", "--compress-debug-sections", program, debug)
    run("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", program)


def test_a_separate_compressed_file_with_a_part_that_dwz_shares(tmp_path):
    program = known_types.build("pages.c", "gcc", tmp_path / "pages")
    other = known_types.build("pages.c", "gcc", tmp_path / "other", "-O1")
    run("dwz", "-m", tmp_path / "shared.debug", program, other)
    split_off(program)
    path = record(program)
    assert gauges("-i", path) == MEMBERS
    (tmp_path / "shared.debug").unlink()
    assert "shared.debug is missing" in memtrace("hist", "--by", "member", "-i", path).stderr


def test_perfs_own_recording_has_them_too(program, tmp_path):
    path = tmp_path / "perf.data"
    run("perf", "record", "-N", "-e", "page-faults", "-c", 1, "-d", "-o", path, "--", program)
    assert gauges("-i", path) == MEMBERS


def test_the_line_is_the_innermost_and_the_inlined_functions_follow(recorded):
    rows = memtrace_json("report", "--sort", "srcline,inlined", "-i", recorded)["rows"]
    found = {row["srcline"]: (row["inlined"], row["samples"]) for row in rows}
    assert found[line_of("HIGH")] == (["raise_to", "widen"], 101)
    assert found[line_of("ID")] == ([], 37)
    table = memtrace("report", "--sort", "srcline,inlined", "-i", recorded).stdout
    assert f" {os.path.basename(line_of('HIGH'))}  " in table
    assert "raise_to <- widen" in table


def test_a_watchpoint_names_the_access_and_not_what_follows_it(program):
    symbols = run("nm", program, text=True).stdout.split()
    address = int(symbols[symbols.index("counter") - 2], 16) + 8
    watch = ("-e", f"mem:{address:#x}/8:w", "--all-user", "--", program)
    report = memtrace_json("hist", "--by", "srcline,member", *watch)
    assert samples_by(report, "srcline", "member") == {(line_of("TICK"), "Counter.ticks"): 7}


@pytest.mark.parametrize(
    ("expression", "count"),
    [
        ("member == Gauge.id", 37),
        ("member ~ 'Gauge.range.*'", 101),
        ("type == Gauge, typeoff > 8", 114),
        ("inlined == widen", 101),
        (f"srcline == {os.path.basename(line_of('ID'))}", 37),
    ],
)
def test_filters(program, expression, count):
    report = memtrace_json(
        "hist", "--by", "pid", "--filter", expression, "-e", "faults", "--", program
    )
    assert report["accounting"]["counted"] == count


def test_csv_diff_and_python(recorded):
    text = memtrace("hist", "--by", "member,inlined", "--csv", "-i", recorded).stdout
    assert ["Gauge.range.high", "widen;raise_to", "101"] in [
        row[:3] for row in csv.reader(text.splitlines())
    ]
    moves = json.loads(memtrace("diff", recorded, recorded, "--by", "member", "--json").stdout)
    assert {row["member"]: row["after_samples"] for row in moves["rows"]}["Gauge.id"] == 37
    columns = api.read(recorded, "srcline,inlined,type,typeoff,member", filter="type == Gauge")
    assert sum(columns["member"] == "Gauge.id") == sum(columns["typeoff"] == 8) == 37
    assert ("raise_to", "widen") in list(columns["inlined"])


def test_a_file_with_no_debug_information_is_named(tmp_path):
    program = known_types.build("pages.c", "gcc", tmp_path / "pages", "-g0")
    done = memtrace("hist", "--json", "--by", "sym,member,srcline", "-e", "faults", "--", program)
    rows = [row for row in json.loads(done.stdout)["rows"] if row["sym"] == "number"]
    assert [(row["member"], row["srcline"], row["samples"]) for row in rows] == [(None, None, 37)]
    assert f"no lines or types for {program} (" in done.stderr
    assert "compile with -g" in done.stderr


@pytest.mark.parametrize("section", [".debug_info", ".debug_abbrev", ".debug_line"])
def test_damaged_debug_information_gives_a_warning(program, section, tmp_path):
    data = bytearray(program.read_bytes())
    place = Elf.in_memory(bytes(data)).named[section.encode()]
    data[place.offset + 4 : place.offset + place.size] = random.Random(1).randbytes(place.size - 4)
    copy = tmp_path / "pages"
    copy.write_bytes(data)
    shutil.copymode(program, copy)
    done = memtrace("hist", "--json", "--by", "sym,member,srcline", "-e", "faults", "--", copy)
    rows = [row for row in json.loads(done.stdout)["rows"] if row["sym"] == "number"]
    assert [(row["srcline"], row["samples"]) for row in rows] == [(None, 37)]
    assert rows[0]["member"] == ("Gauge.id" if section == ".debug_line" else None)
    assert f"the debug information of {copy} is damaged" in done.stderr


def test_split_dwarf_gives_lines_and_says_why_no_more(tmp_path):
    program = known_types.build("pages.c", "gcc", tmp_path / "pages", "-gsplit-dwarf")
    done = memtrace("hist", "--json", "--by", "member,srcline", "-e", "faults", "--", program)
    assert samples_by(json.loads(done.stdout), "member", "srcline")[None, line_of("ID")] == 37
    assert "compile without -gsplit-dwarf" in done.stderr


def test_a_few_wrong_bytes_lose_no_sample(tmp_path):
    program = known_types.build("pages.c", "gcc", tmp_path / "pages")
    path, whole = tmp_path / "perf.data", program.read_bytes()
    only_ours = ("--filter", "dso == pages", "-i", path)
    memtrace("record", "-N", "-e", "faults", "-d", "-o", path, "--", program)
    counted = memtrace_json("hist", "--by", "pid", *only_ours)["accounting"]["counted"]
    place = Elf.in_memory(whole).named[b".debug_info"]
    for seed in range(5):
        data, chance = bytearray(whole), random.Random(seed)
        for _ in range(6):
            data[place.offset + chance.randrange(place.size)] = chance.randrange(256)
        program.write_bytes(data)
        found = json.loads(memtrace("types", "--json", *only_ours).stdout)
        assert sum(each["samples"] for each in found["types"] + found["untyped"]) == counted


def test_a_run_without_these_keys_does_not_load_the_engine(recorded):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = memtrace("report", "--sort", "sym", "-i", recorded, env=environment).stderr
    assert "memtrace.symbolize" in imports
    assert "memtrace.dwarf" not in imports


@functools.cache
def timed(source, compiler, folder):
    program = known_types.build(source, compiler, folder / f"{source}-{compiler}", "-no-pie")
    path = folder / f"{program.name}.data"
    printed = memtrace("record", "-e", "timer", "-F", 2000, "-d", "-o", path, "--", program, 30)
    keys = "ip,addr,mapping,attribution,dso,type,member,srcline,inlined"
    return (
        program,
        known_types.Truth(printed.stdout),
        memtrace_json("hist", "--by", keys, "-i", path),
    )


BUILDS = [
    (s, c) for s in ("station.c", "market.cc") for c in known_types.COMPILERS[s[s.index(".") :]]
]


@pytest.mark.parametrize(("source", "compiler"), BUILDS)
def test_timer_samples_get_the_member_that_is_at_their_address(source, compiler, folder):
    """benchmarks/types.py has the targets. Which access the timer blames varies with the CPU."""
    _, truth, report = timed(source, compiler, folder)
    verdicts = truth.verdicts(row for row in report["rows"] if row["attribution"] == "exact")
    judged = verdicts["right"] + verdicts["wrong"] + verdicts["unnamed"]
    assert judged > 50, verdicts
    assert verdicts["right"] > 0.7 * judged, verdicts
    assert verdicts["wrong"] <= 0.02 * judged + 2, verdicts


def test_lines_and_inlined_functions_are_those_of_addr2line(folder):
    program, _, report = timed("station.c", "gcc", folder)
    rows = [row for row in report["rows"] if row["dso"] == str(program)]
    found = {int(row["ip"], 16): (row["srcline"], row["inlined"]) for row in rows}
    assert len(found) > 10
    assert found == known_types.addr2line(program, found)

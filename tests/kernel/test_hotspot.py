"""Java's methods, lines, classes and fields, from a JVM that runs with no flag for profilers.

The oracles are the marks in the workloads' source, the JVM's own field offsets, and thread names.
"""

import contextlib
import json
import os
import random
import re
import struct
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from memtrace.elf.file import Elf
from memtrace.runtimes.hotspot import code_cache, layouts, runtime
from memtrace.runtimes.interface import NotReady, Process, Unsupported
from memtrace.runtimes.memory import BadMemory, ProcessMemory
from tests.support import java
from tests.support.harness import memtrace, memtrace_json, running, samples_by, stopped
from tests.support.pprof import top_lines

TIMER = ("-e", "timer", "-F", 1000, "--ring-size", "16M")
KNOWN = java.KnownLines("Warehouse")
INDEX_CHAIN = next(line for (_, line), it in KNOWN.loops["arrays"].items() if "int[]" in it)


def record(folder, *arguments, flags=(), options=()):
    """Record Warehouse. The JVM has gone by the time that the recording is read."""
    path = folder / "java.data"
    command = java.command("Warehouse", *arguments, flags=("-Xlog:pagesize", *flags))
    done = memtrace("record", *TIMER, "-d", *options, "-o", path, "--", *command)
    return SimpleNamespace(path=path, output=done.stdout, heap=java.heap_range(done.stdout))


def rows_by(recording, keys):
    only = ("--comm", ",".join(KNOWN.loops))
    return memtrace_json("hist", "--by", keys, *only, "-i", recording.path)["rows"]


def in_loop(recording, loop, key):
    rows = [row for row in rows_by(recording, f"comm,{key}") if row["comm"] == loop]
    counts = Counter()
    for row in rows:
        counts[tuple(row[key] or ()) if key == "stack" else row[key]] += row["samples"]
    return counts


def assert_is_accurate(recording):
    # The arrays of a copy and of `at = steps[at]` have no type, and their share of the time depends
    # on the CPU's caches. tools/bench counts them.
    rows = [row for row in rows_by(recording, java.KEYS) if row["comm"] != "stub"]
    rows = [row for row in rows if row["member"] or row["app_line"] != INDEX_CHAIN]
    lines, members = KNOWN.verdicts(rows, recording.heap)
    assert members.total() > 100
    assert java.percent(lines, "right") >= 95, lines
    assert java.percent(members, "right") >= 85, members
    assert java.percent(members, "wrong") < 1, members


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    flags = ("-XX:+UseG1GC", "-Xlog:gc")
    return record(tmp_path_factory.mktemp("java"), 1000, 400_000, flags=flags, options=["-g"])


def test_lines_and_fields_are_right_while_the_collector_runs(warehouse):
    assert "Pause Young" in warehouse.output.partition("ready")[2]
    assert_is_accurate(warehouse)


@pytest.mark.parametrize(
    "flags",
    [
        "-XX:+UseSerialGC -XX:-UseCompressedOops -XX:-UseCompressedClassPointers -Xshare:off",
        "-XX:+UseParallelGC -XX:TieredStopAtLevel=1 -XX:HeapBaseMinAddress=64g",
    ],
)
def test_other_collectors_compilers_and_pointers(tmp_path, flags):
    assert_is_accurate(record(tmp_path, 1000, 400_000, "fields", "arrays", flags=flags.split()))


def test_interpreted_code_has_its_method_and_line(tmp_path):
    recording = record(tmp_path, 700, 2000, "arrays", flags=["-Xint"])
    assert in_loop(recording, "arrays", "sym").most_common(1)[0][0] == "com.shop.Warehouse.restock"
    rows = rows_by(recording, "comm,member,app_line")
    for (_, line), (member,) in KNOWN.loops["arrays"].items():
        own = [row for row in rows if (row["comm"], row["member"]) == ("arrays", member)]
        assert {row["app_line"] for row in own} <= {line}
    lines = in_loop(recording, "arrays", "app_line")
    assert {line for _, line in KNOWN.loops["arrays"]} <= set(lines)


@pytest.mark.parametrize(
    "loop, inner",
    [("fields", ["revenue", *["descend"] * 4]), ("library", ["lookUp"])],
)
def test_stacks_go_through_java_frames_to_the_threads_start(warehouse, loop, inner):
    def is_whole(stack):
        own = [name.removeprefix("com.shop.Warehouse.") for name in stack if "com.shop" in name]
        return own[:-2] == inner and stack[-1] == "java.lang.Thread.run"

    stacks = in_loop(warehouse, loop, "stack")
    assert sum(count for stack, count in stacks.items() if is_whole(stack)) > 0.9 * stacks.total()


def test_a_copy_in_a_stub_or_in_the_jvm_has_its_callers_line(warehouse):
    ((_, line),) = KNOWN.loops["stub"]
    assert in_loop(warehouse, "stub", "app_line").most_common(1)[0][0] == line


def test_the_jdks_classes_are_named_under_the_applications_line(warehouse):
    assert in_loop(warehouse, "library", "type")["java.util.HashMap$Node"]
    assert any("java.util.HashMap.getNode" in it for it in in_loop(warehouse, "library", "stack"))


def test_types_prints_the_layout_that_the_jvm_reports(warehouse):
    types = json.loads(
        memtrace("types", "--json", "--comm", "fields", "-i", warehouse.path).stdout
    )["types"]
    (order,) = (each for each in types if each["type"] == "com.shop.Order")
    fields = [each for each in order["members"] if each["name"] not in (None, "<header>")]
    expected = {name: int(at) for name, at in re.findall(r"offset (\w+) (\d+)", warehouse.output)}
    assert {each["name"]: each["offset"] for each in fields} == expected
    assert sum(each["size"] for each in order["members"]) == order["size"]
    assert any("Warehouse.java:" in (each["srcline"] or "") for each in order["lines"])


def test_pprof_has_the_function_line_and_member_and_the_reports_total(warehouse, tmp_path):
    profile = tmp_path / "profile.pb.gz"
    by_member = ("--sort", "member", "--pprof", profile)
    rows = memtrace_json("report", "-i", warehouse.path, *by_member)["rows"]
    assert top_lines(profile)[0] == sum(row["wait_ns"] for row in rows) > 0
    focus = r"-tagfocus=member=^com\.shop\.Order\.next$"
    _, lines = top_lines(profile, "-sample_index=samples", focus)
    ((function, line),) = KNOWN.loops["chain"]
    assert max(lines, key=lines.get) == f"com.shop.{function} {line}"
    (row,) = (row for row in rows if row["member"] == "com.shop.Order.next")
    assert sum(flat for flat, _ in lines.values()) == row["samples"]


def test_perf_reads_the_recording(warehouse):
    command = ["perf", "script", "-G", "-F", "comm", "-i", warehouse.path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert lines.count("fields") == in_loop(warehouse, "fields", "pid").total()


def test_code_and_classes_at_reused_addresses_get_their_own_names():
    command = java.command("Reloading", 10, flags=["-XX:+UseSerialGC", "-Xbatch"])
    keys = ("comm", "sym")
    report = memtrace_json("hist", *TIMER, "--by", ",".join(keys), "--", *command)
    named = set()
    for comm, *names in samples_by(report, *keys):
        if comm.startswith("Turn"):
            turns = set(re.findall(r"Turn\d+", str(names)))
            assert all(turn >= comm for turn in turns)  # A starved reader may see a later class.
            named |= turns & {comm}
    assert len(named) > 4


def test_an_unknown_collector_gets_one_message_and_no_names():
    command = java.command("Warehouse", 500, 20_000, "fields", flags=["-XX:+UseShenandoahGC"])
    done = memtrace("hist", *TIMER, "--json", "--by", "comm,dso,app_line,member", "--", *command)
    assert done.stderr.count("it uses Shenandoah") == 1
    rows = json.loads(done.stdout[done.stdout.index("{") :])["rows"]
    # The thread also calls native code, which is named from its own debug information.
    compiled = [row for row in rows if row["comm"] == "fields" and ".map" in str(row["dso"])]
    assert {(row["app_line"], row["member"]) for row in compiled} == {(None, None)}


class DamagedMemory(ProcessMemory):
    """Changes a byte in some of the reads."""

    def __init__(self, pid):
        super().__init__(pid)
        self.rate, self.random = 0, random.Random(1)

    def read(self, address, size):
        data = bytearray(super().read(address, size))
        if data and self.random.random() < self.rate:
            data[self.random.randrange(size)] = self.random.randrange(256)
        return bytes(data)


@pytest.fixture(scope="module")
def stopped_jvm():
    """A JVM that has compiled some methods, as a `Process`."""
    with running(*java.command("Warehouse", 60_000, 100_000, flags=["-Xbatch"])) as jvm:
        while jvm.stdout.readline() not in ("ready\n", ""):
            pass
        maps = Path(f"/proc/{jvm.pid}/maps").read_text()
        start, path = re.search(r"^(\w+)-.* (/\S+/libjvm\.so)$", maps, re.M).groups()
        with stopped(jvm.pid), open(path, "rb") as file:
            elf = Elf.from_fds(os.dup(file.fileno()), os.dup(file.fileno()))
            yield Process(jvm.pid, path, elf, int(start, 16), DamagedMemory(jvm.pid), id)


def blobs(resolver, memory):
    """The address and compile id of each blob in the heap of fully optimized code."""
    settings, block = resolver.settings, resolver.settings["code_heap_2"]
    while segments := memory.u32(block):
        blob = block + settings["block_header_size"]
        if memory.u8(block + 8):
            yield blob, memory.u32(blob + settings["compile_id_at"])
        block += segments << settings["segment_shift"]


def test_a_blob_is_refused_if_another_compilation_has_taken_its_place(stopped_jvm):
    resolver = runtime.attach(stopped_jvm)
    blob, compile_id = next(blobs(resolver, stopped_jvm.memory))
    assert code_cache.read_blob(resolver._frames._methods, blob, compile_id).method.name
    with pytest.raises(BadMemory):
        code_cache.read_blob(resolver._frames._methods, blob, compile_id + 1)


def test_damaged_memory_gives_a_name_or_an_error_that_is_handled(stopped_jvm):
    memory, outcomes = stopped_jvm.memory, Counter()
    handled = (BadMemory, NotReady, Unsupported, LookupError, ValueError, struct.error)
    compiled = list(blobs(runtime.attach(stopped_jvm), memory))
    for _ in range(10):
        memory.rate = 0
        resolver = runtime.attach(stopped_jvm)
        memory.rate = 0.02
        with contextlib.suppress(*handled):
            runtime.attach(stopped_jvm)
        for blob, compile_id in memory.random.choices(compiled, k=100):
            try:
                offset = memory.random.randrange(400, 700)
                outcomes["named"] += bool(
                    resolver._frames.compiled(blob, compile_id, offset, False)
                )
                found = code_cache.read_blob(resolver._frames._methods, blob, compile_id)
                if not isinstance(found, str):
                    layouts.object_type(resolver._heap, found.method.holder)
            except handled:
                outcomes["refused"] += 1
    memory.rate = 0
    assert outcomes["named"] > 100 and outcomes["refused"] > 10

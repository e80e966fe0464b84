"""Files that are cut, damaged, or something else."""

import contextlib
import gzip
import os
import struct
import subprocess
import tracemalloc
import warnings

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from memtrace import MemtraceError
from memtrace.cli.main import main
from memtrace.model.perf.attr import Sample as S
from tests.support.batches import write_example
from tests.support.harness import MEMTRACE, memtrace
from tests.support.perf_files import USUAL, Builder, Event, read_all, read_bytes

IT = Builder()
SAMPLES = [IT.sample(time=time, addr=time) for time in range(1, 11)]
WHOLE = IT.file(b"".join(SAMPLES))
DATA_AT = WHOLE.index(SAMPLES[0])
TABLE_AT = DATA_AT + 10 * len(SAMPLES[0])


def patched(at, value, layout="<Q", data=WHOLE):
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


def test_a_cut_anywhere_gives_the_samples_before_it(tmp_path):
    for length in range(DATA_AT, len(WHOLE)):
        found = read_bytes(tmp_path, WHOLE[:length])
        assert found["addr"] == list(range(1, 11))[: (length - DATA_AT) // len(SAMPLES[0])]
        assert len(found.notes) == 1 and "truncated" in found.notes[0]
    for length in range(DATA_AT):
        with pytest.raises(MemtraceError):
            read_bytes(tmp_path, WHOLE[:length])


@pytest.mark.parametrize("kind", [81, 83])
def test_a_cut_in_compressed_data(tmp_path, kind):
    many = b"".join(IT.sample(time=time, addr=time * 7919) for time in range(1, 9001))
    data = IT.file(IT.compressed(many, kind, piece=1000))
    found = read_bytes(tmp_path, data[: len(data) * 2 // 3])
    assert 0 < len(found.samples) < 9000
    assert found["time"] == list(range(1, len(found.samples) + 1))
    assert "truncated" in found.notes[0]


@pytest.mark.parametrize("tail", [b"", bytes(4096), SAMPLES[0][:20]])
def test_unfinished_file(tmp_path, tail):
    found = read_bytes(tmp_path, patched(48, 0)[:TABLE_AT] + tail)
    assert len(found.samples) == 10
    assert "was not finished" in found.notes[0]


TWO = Builder([Event(), Event()])
CHAINS = Builder([Event(USUAL | S.CALLCHAIN)])
BAD = {
    "is empty": b"",
    "not a perf.data file": b"\x7fELF" + bytes(500),
    "pipe `gzip -dc`": gzip.compress(WHOLE),
    "before 3.4": b"PERFFILE" + WHOLE[8:],
    "its header would end": patched(8, 1 << 40),
    "in entries of 0": patched(16, 0),
    "list of events would end": patched(32, 144 << 50),
    "describes no event": patched(32, 0),
    "from byte 1099511627776": patched(40, 1 << 40),
    "bytes from byte 248": patched(48, 1 << 62),
    "would end outside its data": patched(TABLE_AT - len(SAMPLES[0]) + 6, 4000, "<H"),
    "event ids would end": patched(DATA_AT - 8, 1 << 40),
    "feature 3 would end": patched(TABLE_AT + 8, 1 << 60),
    "size 0 at byte 304": patched(DATA_AT + len(SAMPLES[0]) + 6, 0, "<H"),
    "fields would end outside": IT.file(IT.record(9, bytes(16))),
    "would end outside its record": CHAINS.file(CHAINS.sample()[:-8] + b"\xff" * 8),
    "too short for its type": IT.file(IT.record(10, bytes(16))),
    "which of its events": TWO.file(TWO.sample()),
    "claim a size of 9999": patched(28, 9999, "<I", IT.pipe(b"")),
    "compressed data is not valid": IT.file(IT.record(81, b"not zstd at all!")),
    "compressed bytes would end": IT.file(IT.record(83, IT.pack("QQ", 1 << 50, 0))),
    "perf inject --itrace=M": IT.file(
        IT.record(70, IT.pack("II", 4, 0))
        + IT.record(71, IT.pack("5Q", 24, 0, 0, 0, 0))
        + bytes(24)
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_clear_error(tmp_path, message):
    with pytest.raises(MemtraceError) as caught:
        read_bytes(tmp_path, BAD[message])
    assert message in str(caught.value)
    assert str(tmp_path) in str(caught.value)


def test_paths_that_are_no_recording(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    places = {
        tmp_path: "is a directory",
        tmp_path / "no": "No such",
        "/dev/zero": "not a perf.data",
    }
    for path, message in places.items():
        with pytest.raises(MemtraceError, match=message):
            read_all(path)
    assert len(os.listdir("/proc/self/fd")) == before


def test_damaged_feature_costs_only_itself(tmp_path):
    found = read_bytes(tmp_path, Builder(features={12: b"\xff" * 40}).file(SAMPLES[0]))
    assert (len(found.samples), found.info.events[0].name) == (1, "page-faults")
    assert "damaged EVENT_DESC" in found.notes[0]


@pytest.mark.parametrize(
    "unit",
    [bytes(8), IT.round(), IT.comm(b"x"), IT.record(69), SAMPLES[0]],
    ids=["zeros", "rounds", "comms", "perfs_own", "samples"],
)
def test_compression_bomb_is_refused_in_bounded_memory(tmp_path, unit):
    packer = zstandard.ZstdCompressor(1).compressobj()
    piece = unit * ((1 << 20) // len(unit))
    stream = b"".join(packer.compress(piece) for _ in range(500)) + packer.flush()
    (tmp_path / "bomb").write_bytes(IT.file(IT.record(81, stream[:65000])))
    limit = ["prlimit", f"--data={400 << 20}"]  # it unpacks to 500 MiB
    done = memtrace("hist", "--by", "comm", "-i", tmp_path / "bomb", before=limit, status=1)
    assert "is damaged" in done.stderr


def test_a_huge_trace_payload_is_not_held(tmp_path):
    path = tmp_path / "trace"
    path.write_bytes(IT.pipe(SAMPLES[0] + IT.record(71, IT.pack("5Q", 200 << 20, 0, 0, 0, 0))))
    os.truncate(path, path.stat().st_size + (200 << 20))
    with path.open("ab") as file:
        file.write(SAMPLES[1])
    tracemalloc.start()
    found = read_all(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found["time"], found.notes) == ([1, 2], [])
    assert peak < 50 << 20


@pytest.mark.parametrize("data", [WHOLE, IT.pipe(b"".join(SAMPLES))], ids=["file", "pipe"])
def test_standard_input(data):
    command = [*MEMTRACE, "script", "-i", "-", "-F", "addr"]
    done = subprocess.run(command, input=data, capture_output=True, check=True)
    assert [int(line, 16) for line in done.stdout.split()] == list(range(1, 11))


def test_command_line_gives_one_message(tmp_path):
    (tmp_path / "cut").write_bytes(WHOLE[: TABLE_AT - 1])
    done = memtrace("script", "-F", "addr", "-i", tmp_path / "cut")
    assert len(done.stdout.split()) == 9
    assert done.stderr.startswith("memtrace: warning:") and done.stderr.count("\n") == 1
    done = memtrace("dump", "-i", tmp_path, status=1)
    assert done.stderr.startswith("memtrace: error:") and done.stderr.count("\n") == 1


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    every = sum(S) - S.WEIGHT
    it = Builder([Event(every, 4, user_regs=3, ids=(1,)), Event(USUAL | S.IDENTIFIER, ids=(2,))])
    it.features = {12: it.names("a", "b"), 22: it.pack("7Q", 1, 1 << 27, 1, 0, 3, 3, 7)}
    data = it.comm(b"x") + it.mmap(b"/bin/sh", 0x1000, 0x9000) + it.round()
    for time in range(1, 4):
        data += it.sample(0, time=time, ip=0x2000, addr=0x3000, chain=(0x2000, 5), filler=1)
        data += it.sample(1, time=time, ip=0x2000, addr=0x3000) + it.round()
    ours = tmp_path_factory.mktemp("seeds") / "ours"
    write_example(ours)
    return [it.file(data), it.pipe(data), it.file(it.compressed(data)), ours.read_bytes()]


EDGES = [bytes(8), b"\xff" * 8, b"\xff" * 4, b"\xfe" + b"\xff" * 7, bytes(7) + b"\x80", b"\1\0\0\0"]
CHANGES = st.tuples(
    st.integers(0, 1 << 16), st.binary(min_size=1, max_size=2) | st.sampled_from(EDGES)
)
COMMANDS = [
    ["report", "--phys-data", "-g"],
    ["hist", "--by", "node,cpu_node,page,cgroup,weight", "--json"],
    ["script", "-F", "+addr"],
    ["script", "-g"],
    ["dump"],
    ["report", "-D"],
    ["record", "-o", os.devnull],
]


@settings(max_examples=int(os.environ.get("MEMTRACE_MUTATIONS", 700)))
@given(
    seed=st.integers(0, 3),
    changes=st.lists(CHANGES, min_size=1, max_size=4),
    command=st.sampled_from(COMMANDS),
)
def test_mutated_files_never_raise(tmp_path, seeds, seed, changes, command):
    data = bytearray(seeds[seed])
    for at, new in changes:
        at = at * len(new) % len(data) // len(new) * len(new)
        data[at : at + len(new)] = new
    (tmp_path / "mutated").write_bytes(data)
    with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert main([*command, "-i", str(tmp_path / "mutated")]) in (0, 1, 2)

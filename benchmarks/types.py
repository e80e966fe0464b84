"""Lines and types: how many are right, against known members, perf and addr2line, and how fast."""

import contextlib
import json
import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import memtrace
from benchmarks import types_peer, types_programs
from benchmarks.harness import MEMTRACE, Result
from memtrace.elf.file import Elf
from memtrace.files.untrusted import open_regular
from tests.support import known_types

_SOURCES = (
    *("station.c", "depot.c", "clinic.c", "foundry.c", "quarry.c"),
    *("market.cc", "arcade.cc", "airline.cc", "studio.cc", "library.cc"),
    *("galaxy.rs", "harbour.rs", "orchard.rs", "railway.rs", "apiary.rs"),
    *("vineyard.c", "theatre.cc", "glacier.rs"),
)
_ROUNDS = 3
_LARGE = 500_000_000  # bytes of debug information


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def _rows(path: Path, keys: str) -> list[dict]:
    return json.loads(_run(*MEMTRACE, "hist", "--json", "--by", keys, "-i", path).stdout)["rows"]


def _record(program: Path) -> tuple[Path, known_types.Truth]:
    path = program.with_suffix(".data")
    done = _run(*MEMTRACE, "record", "-N", "-e", "timer", "-F", 3000, "-d", "-o", path, program, 50)
    return path, known_types.Truth(done.stdout)


def _right_members(what: str, path: Path, truth: known_types.Truth) -> Iterator[Result]:
    verdicts = truth.verdicts(_rows(path, "addr,mapping,type,member"))
    scored = verdicts["right"] + verdicts["wrong"] + verdicts["unnamed"]
    right, wrong = (100 * verdicts[name] / scored for name in ("right", "wrong"))
    yield Result(f"{what}: right member", right, "%", at_least=85, detail=f"of {scored} samples")
    yield Result(f"{what}: wrong member", wrong, "%", at_most=1)


def known_members(folder: Path, sources: tuple[str, ...] = _SOURCES) -> Iterator[Result]:
    """Score the members named in programs that print where their objects are."""
    for source in sources:
        for compiler in known_types.COMPILERS[Path(source).suffix]:
            program = known_types.build(
                source, compiler, folder / f"{Path(source).stem}-{compiler}"
            )
            yield from _right_members(f"{source}, {compiler}", *_record(program))


def _cpu_seconds(*command: object) -> float:
    """Those of a command and all its processes, whether it waits for them or not."""
    printed = _run("perf", "stat", "-x,", "-e", "task-clock", *command).stderr
    return float(re.search(r"^([\d.]+),msec,task-clock", printed, re.MULTILINE)[1]) / 1000


def _compare_with_perf(name: str, path: Path) -> Iterator[Result]:
    theirs, counts, differences = types_peer.types_by_ip(path), Counter(), Counter()
    for row in _rows(path, "ip,addr,type,member,srcline"):
        if row["addr"] is None:
            continue
        samples, (their_type, their_member) = row["samples"], theirs[int(row["ip"], 16)]
        counts["all"] += samples
        for side, type_name in (("ours", row["type"]), ("theirs", their_type)):
            if type_name:  # Both have names in brackets for such things as saved registers.
                counts[side if type_name[0] not in "[(" else f"{side} in brackets"] += samples
        if their_member and row["member"] and row["member"] != row["type"]:
            counts["both"] += samples
            paths = [*map(types_peer.names_in, (row["member"][len(row["type"]) :], their_member))]
            if types_peer.agree(*paths):
                continue
            if types_peer.source_says(row["srcline"], *paths):
                counts["perf is wrong"] += samples
            else:
                place = Path(row["srcline"] or "").name
                differences[f"{place} {row['member']} / {their_type}.{their_member}"] += samples
    share = {key: 100 * count / counts["all"] for key, count in counts.items()}
    ours, peer = (share[side] + share.get(f"{side} in brackets", 0) for side in ("ours", "theirs"))
    detail = f"of {counts['all']} samples; {share['ours']:.1f}% without names in brackets"
    yield Result(f"{name}: samples with a type", ours, "%", at_least=85, detail=detail)
    detail = f"perf has {peer:.1f}%, and {share['theirs']:.1f}% without names in brackets"
    yield Result(f"{name}: points more than perf", ours - peer, at_least=0.01, detail=detail)
    same = 100 - 100 * differences.total() / counts["both"]
    details = [f"perf is wrong in {counts['perf is wrong']} of {counts['both']}, by the source"]
    details += [f"{count} at {what}" for what, count in differences.most_common(4)]
    what = f"{name}: perf's member, or perf is wrong"
    yield Result(what, same, "%", at_least=98, detail="; ".join(details))


def _compare_time_with_perf(name: str, path: Path) -> Result:
    commands = (
        (*MEMTRACE, "report", "--sort", "type,typeoff,member", "-i", path),
        (*types_peer.PERF, "report", "--stdio", "-s", "type,typeoff", "-i", path),
    )
    rounds = [[_cpu_seconds(*command) for command in commands] for _ in range(_ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    detail = f"{ours:.2f} s, {theirs:.2f} s"
    return Result(f"{name}: CPU time, to perf's", ours / theirs, "x", at_most=2, detail=detail)


def _compare_with_addr2line(name: str, path: Path) -> Result:
    program = types_programs.built(name)
    listed = map(str.split, _run("nm", "--defined-only", program).stdout.splitlines())
    starts: dict[str, list[int]] = {}
    for address, _, symbol in listed:
        starts.setdefault(symbol, []).append(int(address, 16))
    columns = memtrace.read(path, "ip,sym,symoff,srcline,inlined", filter=f"dso == {program}")
    rows = list(zip(*(column.tolist() for column in columns.values()), strict=True))
    bias = next(
        ip - at - starts[sym][0] for ip, sym, at, *_ in rows if len(starts.get(sym, ())) == 1
    )
    ours = {ip - bias: (line, list(inlined or ())) for ip, _, _, line, inlined in rows}
    answers = known_types.addr2line(program, ours, tool="addr2line")
    theirs = {at: (line, inlined or []) for at, (line, inlined) in answers.items()}
    differing = [f"{at:#x} {ours[at]} / {theirs[at]}" for at in ours if ours[at] != theirs[at]]
    detail = "; ".join([f"of {len(ours)} addresses", *differing[:3]])
    return Result(f"{name}: lines unlike addr2line's", len(differing), at_most=0, detail=detail)


def real_program(name: str, path: Path) -> Iterator[Result]:
    """Compare with perf and addr2line, on a recording of one of types_programs.NAMES."""
    yield from _compare_with_perf(name, path)
    yield _compare_time_with_perf(name, path)
    yield _compare_with_addr2line(name, path)


def _debug_bytes(path: Path) -> int:
    sections = Elf.of(open_regular(str(path))).named
    return sum(each.size for name, each in sections.items() if name.startswith(b".debug"))


def _large_program(folder: Path, compiler: str) -> Path:
    """A C++ program whose own unit comes after many copies of another's."""
    own = known_types.build("market.cc", compiler, folder / "own.o", "-c")
    filler = known_types.build("airline.cc", compiler, folder / "filler.o", "-c", "-Dmain=other")
    _run("objcopy", "--weaken", filler)
    # The linker keeps only one copy of their strings, which are about half.
    copies, program = _LARGE // _debug_bytes(filler), folder / "large"
    while not program.exists() or _debug_bytes(program) < _LARGE:
        copies = copies * _LARGE // _debug_bytes(program) + 5 if program.exists() else copies
        _run(compiler, "-fuse-ld=lld", *[filler] * copies, own, "-o", program)
    return program


def _peak_mib(*command: object) -> float:
    """The largest resident sets of a command and of its children, added up."""
    peaks: dict[str, int] = {}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):  # one of them has just exited
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                for pid in (str(process.pid), *children.split()):
                    status = Path(f"/proc/{pid}/status").read_text()
                    peaks.update((pid, int(kib)) for kib in re.findall(r"VmHWM:\s*(\d+)", status))
            time.sleep(0.02)
    assert not process.returncode
    return sum(peaks.values()) / 1024


def large_binary(folder: Path, compiler: str, compressed: bool) -> Iterator[Result]:
    """Measure time, memory and accuracy on a binary with 500 MB of debug information."""
    program = _large_program(folder, compiler)
    what = f"{_debug_bytes(program) / 1e6:.0f} MB of DWARF, {compiler}"
    if compressed:
        _run("objcopy", "--compress-debug-sections", program)
        what += ", zlib"
    path, truth = _record(program)
    command = (*MEMTRACE, "report", "--sort", "srcline,inlined,type,member", "-i", path)
    yield Result(f"{what}: CPU time", _cpu_seconds(*command), "s", at_most=10)
    yield Result(f"{what}: peak memory", _peak_mib(*command), "MiB", at_most=1e9 / (1 << 20))
    yield from _right_members(what, path, truth)
    program.unlink()


def run(folder: Path) -> Iterator[Result]:
    """It needs rustc 1.77. The first time, it builds three programs and fetches perf 6.12."""
    yield from known_members(folder)
    types_peer.install()
    for name in types_programs.NAMES:
        yield from real_program(name, types_programs.record(name, folder))
    for compiler, compressed in (("g++", False), ("clang++", False), ("clang++", True)):
        yield from large_binary(folder, compiler, compressed)

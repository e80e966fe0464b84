"""--allocations: the cost of a call beside memleak and heaptrack, and how right the sites are."""

import contextlib
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.types_programs import built
from memtrace.kernel.bpf.bcc import C_FOLDER
from tests.support import allocation_sites
from tests.support.harness import memtrace_json, running, samples_by, sampling, workload

_ALTERNATIONS, _PAIRS, _READS = 9, 20_000, 100_000_000
_DEPTHS = (0, 16)  # frames, beside the four that any call of this workload has
_LIBC = Path("/lib/x86_64-linux-gnu/libc.so.6")
_MEMLEAK = "/usr/sbin/memleak-bpfcc"
# bcc needs tracefs, which a machine need not have mounted.
_WITH_TRACEFS = (
    "unshare",
    "-m",
    "sh",
    "-c",
    'mount -t tracefs none /sys/kernel/tracing; exec "$@"',
    "-",
)

Process = subprocess.Popen[str]


def _time(target: Process, job: str, count: int) -> float:
    assert target.stdout
    print(job, count, file=target.stdin)
    return float(target.stdout.readline())


def _started(stack: contextlib.ExitStack, *command: object) -> Process:
    target: Process = stack.enter_context(running(*command, stderr=subprocess.DEVNULL))
    assert target.stdout
    while target.stdout.readline().strip() != "ready":
        pass
    return target


def _attach_memleak(stack: contextlib.ExitStack, target: Process, scratch: Path) -> None:
    """Attach memleak to the target, giving it our stand-in kernel headers and two more."""
    headers = scratch / "headers"
    subprocess.run(["cp", "-rT", C_FOLDER / "headers", headers], check=True)
    registers = "r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax, ip, cs"
    (headers / "include/uapi/linux/ptrace.h").write_text(
        f"#pragma once\nstruct pt_regs {{ unsigned long {registers}, flags, sp, ss; }};\n"
    )
    (headers / "include/linux/log2.h").write_text(
        "#define roundup_pow_of_two(n) (1 << (32 - __builtin_clz((n) - 1)))\n"
    )
    environment = os.environ | {"BCC_KERNEL_SOURCE": str(headers)}
    command = (
        *_WITH_TRACEFS,
        "/usr/bin/python3",
        _MEMLEAK,
        "-O",
        scratch / _LIBC.name,
        "-p",
        target.pid,
        3600,
    )
    peer = stack.enter_context(running(*command, env=environment, stdout=subprocess.DEVNULL))
    # It does not say when it has attached. It then sleeps until its first report.
    while "nanosleep" not in Path(f"/proc/{peer.pid}/wchan").read_text():
        if peer.poll() is not None:
            raise RuntimeError("memleak could not start")
        time.sleep(0.1)


def _time_alternately(targets: dict[str, Process], job: str, count: int) -> dict[str, list[float]]:
    rounds = [
        [_time(target, job, count) for target in targets.values()] for _ in range(_ALTERNATIONS + 1)
    ]
    return dict(zip(targets, map(list, zip(*rounds[1:], strict=True)), strict=True))


def _ratio(times: dict[str, list[float]], ours: str, theirs: str) -> tuple[float, str]:
    ratios = [one / other for one, other in zip(times[ours], times[theirs], strict=True)]
    medians = " and ".join(f"{statistics.median(times[it]):.1f}" for it in (ours, theirs))
    return statistics.median(ratios), f"{medians} ns; {min(ratios):.2f} to {max(ratios):.2f}"


def costs(scratch: Path, depth: int) -> Iterator[Result]:
    """The workload times itself, in CPU time, under each tool in turn."""
    program = (workload("pairs"), depth)
    with contextlib.ExitStack() as stack:
        targets = {name: _started(stack, *program) for name in ("plain", "ours")}
        # The kernel refuses two tools' probes on one function unless they agree on a detail that
        # bcc leaves to chance, so memleak's target has a C library of its own.
        shutil.copy(_LIBC, scratch)
        targets["memleak"] = _started(stack, "env", f"LD_LIBRARY_PATH={scratch}", *program)
        targets["heaptrack"] = _started(stack, "heaptrack", "-o", scratch / "heap", *program)
        _attach_memleak(stack, targets["memleak"], scratch)
        for name, key in (("plain", "mapping"), ("ours", "alloc_site")):
            stack.enter_context(
                sampling("hist", "-e", "timer", "--by", key, "-p", targets[name].pid)
            )
        times = _time_alternately(targets, "pairs", _PAIRS)
        for peer, bound in (("memleak", 1), ("heaptrack", None), ("plain", None)):
            ratio, detail = _ratio(times, "ours", peer)
            what = f"a malloc and a free, {depth + 5} frames deep, against {peer}"
            yield Result(what, ratio, "x", at_most=bound, detail=detail)
        if not depth:
            reads = _time_alternately(
                {name: targets[name] for name in ("plain", "ours")}, "reads", _READS
            )
            ratio, detail = _ratio(reads, "ours", "plain")
            what = "a program that has stopped allocating, against no --allocations"
            yield Result(what, ratio, "x", at_most=1.02, detail=detail)


def accuracy() -> Iterator[Result]:
    """Measure the share of samples with the right site, for five sites in three threads."""
    for name, flags in allocation_sites.ALLOCATORS.items():
        command = (workload("owners", *flags), 2000, "threads")
        counts = allocation_sites.verdicts(
            memtrace_json("hist", "-e", "timer", *allocation_sites.KEYS, "--", *command)
        )
        right, wrong = (100 * counts[verdict] / counts["all"] for verdict in ("right", "wrong"))
        detail = f"of {counts['all']:,} samples"
        yield Result(f"samples with the right site, {name}", right, "%", at_least=98, detail=detail)
        yield Result(f"samples with a wrong site, {name}", wrong, "%", at_most=0.5)


def redis(scratch: Path, name: str, program: object) -> Iterator[Result]:
    """Measure the sites found in a Redis server that is filled and read after the attach."""
    with allocation_sites.redis(program, scratch) as (server, client):
        options = ("-e", "timer", "--by", "alloc_site", "-p", server.pid)
        report = memtrace_json("hist", *options, "--", *client(200_000, 1_000_000))
    sites = {site: count for site, count in samples_by(report, "alloc_site").items() if site}
    past = sum(sites[site] for site in sites if not allocation_sites.REDIS_WRAPPERS.fullmatch(site))
    detail = ", ".join(sorted(sites, key=sites.__getitem__, reverse=True)[:6])
    share = 100 * past / sum(sites.values())
    yield Result(f"sites past the wrappers, {name}", share, "%", at_least=99.5, detail=detail)


def run(scratch: Path) -> Iterator[Result]:
    """Run the whole suite. The first run builds Redis."""
    for depth in _DEPTHS:
        yield from costs(scratch, depth)
    yield from accuracy()
    yield from redis(scratch, "the distribution's Redis", "redis-server")
    yield from redis(scratch, "Redis with its own jemalloc", built("redis-jemalloc"))

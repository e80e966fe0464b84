"""Measuring call stacks on running programs, for tests and benchmarks."""

import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

from memtrace.clock import kernel_time
from memtrace.model.perf.attr import TYPE_SOFTWARE, Attr
from memtrace.model.query import Query, Target
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import SOURCES
from memtrace.model.text import RAW_STACKS
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support.harness import memtrace_json, stopped

_CONTEXT_SWITCHES = 3


def whole_share(pid, seconds, *options):
    """The share of the timer's stacks that are not cut, and how many stacks there were."""
    target = ("-p", pid, "--duration", seconds)
    report = memtrace_json("hist", "-e", "timer", "--by", "stack", *options, *target)
    rows, count = report["rows"], report["accounting"]["counted"]
    whole = sum(row["samples"] for row in rows if row["stack"] and row["stack"][-1] != "[cut]")
    return whole / count, count


def _eu_stack_frames(pid):
    """The addresses of each thread's frames. It fails on a stack that it cannot finish."""
    command = ["eu-stack", "-q", "-n", "0", "-p", str(pid)]
    environment = os.environ | {"DEBUGINFOD_URLS": ""}
    text = subprocess.run(command, capture_output=True, text=True, env=environment).stdout
    threads = re.findall(r"TID (\d+):\n((?:#.*\n)*)", text)
    return {
        int(tid): tuple(int(each, 16) for each in re.findall(r"0x\w+", frames))
        for tid, frames in threads
    }


def stopped_stacks(pid, stops):
    """Stop a process again and again. Each thread gives a pair: memtrace's frames, and eu-stack's.

    Context switches stand in for faults, so that the program in the kernel unwinds each thread
    just as it goes to sleep.
    """
    switches = replace(SOURCES["faults"], attrs=(Attr(TYPE_SOFTWARE, config=_CONTEXT_SWITCHES),))
    theirs = []
    with (
        mock.patch.dict(SOURCES, faults=switches),
        Run(Target((pid,)), Sampling("faults")) as run,
        ThreadPoolExecutor(1) as pool,
    ):
        run.start(Query(("frames", "tid", "time"), each=True))
        batches = pool.submit(lambda: [batch.samples for batch in run])
        try:
            for _ in range(stops):
                time.sleep(0.02)
                with stopped(pid):
                    theirs.append((_eu_stack_frames(pid), kernel_time()))
        finally:
            run.stop()
        samples = Samples.concatenate(batches.result())
    pairs = []
    for threads, moment in theirs:
        for tid, frames in threads.items():
            before = samples.take((samples["tid"] == tid) & (samples["time"] < moment))
            code = int(before["frames"][before["time"].argmax()]) if len(before) else NA
            ours = () if code == NA else RAW_STACKS[code]
            pairs.append((tuple(address for address in ours if not address >> 63), frames))
    return pairs

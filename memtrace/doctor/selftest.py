"""The self-test: sample workload.py with a source, and check the samples against known answers.

The answers come from the workload's own design, from /proc/PID/pagemap and from smaps.
"""

import mmap
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from memtrace.doctor import workload
from memtrace.doctor.check import Check, CheckStatus
from memtrace.doctor.sources import SMALL_LIMITS
from memtrace.kernel.proc.pagemap import physical_pages
from memtrace.kernel.proc.smaps import read_smaps
from memtrace.model.errors import MemtraceError
from memtrace.model.perf import datasrc
from memtrace.model.query import Query, Target
from memtrace.model.samples import NA, Column, Mask, Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Accounting, Info
from memtrace.model.text import label
from memtrace.run import Run
from memtrace.sources.choose import make_plan
from memtrace.sources.plan import Sampling

_FIELDS = ("event", "addr", "phys_addr", "page_size", "mem_op", "mem_lvl")
_SECONDS = 1.5  # of CPU time, on each kind of core
_MIN_SAMPLES = 20  # for each event, in the workload's table
_PAGES = workload.WATCHED // mmap.PAGESIZE + 1  # in the workload's memory
# Not all samples can be right: a page can migrate twice between the readings of pagemap, and the
# timer infers some addresses.
_MIN_CORRECT = 0.95
_MAX_LOST = 0.01  # as a share of the samples seen
_LIMITS = replace(SMALL_LIMITS, ring_size=None)  # with ring buffers of the default size


@dataclass(frozen=True)
class SelfTestRun:
    """The samples that one source took of the workload."""

    info: Info
    samples: Samples  # those in the workload's own memory, with their `offset` in it
    accounting: Accounting
    rows_total: int  # the number of all samples, including those outside that memory
    huge_bytes: int  # how much of the table smaps says is on huge pages

    def check(self, passed: bool, text: str) -> Check:
        """Make a result for this source."""
        return Check(CheckStatus.OK if passed else CheckStatus.FAILED, self.info.source.name, text)

    def check_share(
        self, rows: Samples, right: Mask, text: str, least: float = _MIN_CORRECT
    ) -> Check:
        """Check that `right` is true for a share of at least `least` of the samples in `rows`."""
        good, total = rows.take(right).total(), rows.total()
        return self.check(good >= least * total > 0, f"{good} of {total} {text}")


def _job(source: Source) -> str:
    """The workload's command for a source. On a hybrid CPU, `stall` visits each kind of core."""
    if source.self_test != "stall":
        return source.self_test
    allowed = os.sched_getaffinity(0)
    kinds = (
        trigger.cpus or allowed
        for trigger in make_plan(Sampling(source.name), frozenset()).triggers
    )
    cpus = {min(allowed & kind) for kind in kinds if allowed & kind}
    return f"stall {_SECONDS} {' '.join(map(str, cpus))}"


def _stop_when_done(answers: IO[str], run: Run) -> None:
    answers.readline()
    run.stop()


def _translate(offsets: Column, pages: Column) -> Column:
    """Turn offsets in the workload's memory into physical addresses, or NA for an unknown page."""
    numbers, within = np.divmod(offsets, np.uint64(mmap.PAGESIZE))
    return np.where(pages[numbers], pages[numbers] + within, np.uint64(NA))


def observe(source: Source) -> SelfTestRun:
    """Sample the workload while it does the job that suits `source`."""
    command = [sys.executable, "-c", Path(workload.__file__).read_text()]
    pipe = subprocess.PIPE
    # It starts in /, because `python -c` imports from the current directory and this may be root.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd="/", start_new_session=True
    ) as child:
        assert child.stdin and child.stdout
        if not (line := child.stdout.readline()):
            raise MemtraceError("the workload did not start; it needs 200 MB of free memory")
        base = int(line)
        event = (
            f"mem:{base + workload.WATCHED:#x}/1:w" if source.self_test == "write" else source.name
        )
        with Run(Target(tids=(child.pid,)), Sampling(event), _LIMITS) as run:
            info = run.start(Query(_FIELDS, weight=True))
            batches, accounting = [], Accounting()
            pages_before = physical_pages(child.pid, base, _PAGES)
            print(_job(source), file=child.stdin, flush=True)
            # Only iterating the run drains its rings, so another thread waits for the workload.
            threading.Thread(target=_stop_when_done, args=(child.stdout, run), daemon=True).start()
            for batch in run:
                batches.append(batch.samples)
                accounting.add(batch.accounting)
            pages_after = physical_pages(child.pid, base, _PAGES)
        everything = Samples.concatenate(batches)
        everything["offset"] = everything["addr"] - np.uint64(base)
        own = everything.take(everything["offset"] <= workload.WATCHED)
        own["pagemap_before"] = _translate(own["offset"], pages_before)
        own["pagemap_after"] = _translate(own["offset"], pages_after)
        huge_half = base + workload.HALF
        huge_bytes = sum(vma.huge for vma in read_smaps(child.pid) if vma.start == huge_half)
    return SelfTestRun(info, own, accounting, everything.total(), huge_bytes)


def _check_exact_counts(result: SelfTestRun, expected: range, times: int, what: str) -> Check:
    """For sources that sample every event: each `expected` offset must occur exactly `times`."""
    rows = result.samples.take(result.samples["offset"] >= workload.FRESH)
    offsets = np.repeat(rows["offset"], rows["samples"].astype(np.intp))
    exact = np.array_equal(np.sort(offsets), np.repeat(expected, times))
    where = "at their addresses" if exact else "not all at their addresses"
    return result.check(exact, f"{len(offsets)} samples for {workload.COUNT} {what}, {where}")


def _check_accesses(result: SelfTestRun) -> Iterator[Check]:
    """The workload loads and stores at fixed offsets in a cache line, which samples must show."""
    for event in result.info.events:
        rows = result.samples.take(result.samples["event"] == label(event.name))
        if rows.total() < _MIN_SAMPLES:
            yield result.check(False, f"only {rows.total()} samples of {event.name} in the table")
            continue
        at = rows["offset"] % np.uint64(workload.LINE)
        right = (at == workload.LOAD_AT) & (rows["mem_op"] == datasrc.LOAD)
        right |= (at == workload.STORE_AT) & (rows["mem_op"] == datasrc.STORE)
        yield result.check_share(rows, right, f"samples of {event.name} have a true address and op")
    loads = result.samples.take(result.samples["mem_op"] == datasrc.LOAD)
    if result.info.source.uses_pmu:  # Half is enough, as IBS has no latency for an L1 hit.
        right = (loads["mem_lvl"] != NA) & (loads["weight"] > 0)
        yield result.check_share(loads, right, "loads have a cache level and a latency", least=0.5)


def _check_pages(result: SelfTestRun) -> Iterator[Check]:
    """Compare physical addresses with pagemap, and page sizes with smaps."""
    rows, source = result.samples, result.info.source.name
    if reason := result.info.why_not("phys_addr"):
        yield Check(CheckStatus.NOTE, source, f"pages not checked: {reason}")
        return
    if (rows["pagemap_after"] == NA).all():
        text = "physical addresses not checked: pagemap needs CAP_SYS_ADMIN"
        yield Check(CheckStatus.NOTE, source, text)
    else:
        # If the kernel migrated a page during the job, both of its addresses were true for a time.
        sampled = rows["phys_addr"]
        right = (sampled == rows["pagemap_before"]) | (sampled == rows["pagemap_after"])
        right &= sampled != NA
        yield result.check_share(rows, right, "physical addresses agree with pagemap")
    is_in_huge_half = (rows["offset"] >= workload.HALF) & (rows["offset"] < workload.FRESH)
    small, huge = rows["page_size"] == mmap.PAGESIZE, rows["page_size"] == workload.HUGE_PAGE
    # If only part of that half got huge pages, smaps does not say which, so either size passes.
    expected = {0: small, workload.HALF: huge}.get(result.huge_bytes, small | huge)
    yield result.check_share(
        rows, np.where(is_in_huge_half, expected, small), "page sizes agree with smaps"
    )


def check_samples(result: SelfTestRun) -> Iterator[Check]:
    """Run all the checks that apply to the source."""
    if result.info.source.self_test == "touch":
        pages = range(workload.FRESH + workload.STORE_AT, workload.WATCHED, mmap.PAGESIZE)
        yield _check_exact_counts(result, pages, 1, "first touches")
    elif result.info.source.self_test == "write":
        watched = range(workload.WATCHED, workload.WATCHED + 1)
        yield _check_exact_counts(result, watched, workload.COUNT, "writes")
    else:
        yield from _check_accesses(result)
    if len(result.samples):
        yield from _check_pages(result)
    accounting = result.accounting
    accounted = (
        result.rows_total + accounting.filtered + accounting.not_memory + accounting.total_lost
    )
    yield result.check(
        accounting.seen == accounted and accounting.total_lost <= _MAX_LOST * accounting.seen,
        f"{accounted} of {accounting.seen} samples accounted for, {accounting.total_lost} as lost",
    )


def self_test(source: Source) -> list[Check]:
    """Test a source that the diagnosis found to be working."""
    try:
        return list(check_samples(observe(source)))
    except MemtraceError as error:
        return [Check(CheckStatus.FAILED, source.name, str(error))]

"""The BPF page walk, against what the kernel itself gives for the same faults."""

import contextlib
from pathlib import Path

import pytest

from memtrace.capture import pagewalk
from memtrace.kernel.bpf import features
from memtrace.kernel.bpf import syscall as bpf
from memtrace.model.filter_parser import parse_filter
from memtrace.model.query import Query, Target
from memtrace.model.samples import NA, Samples
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support.faults import IN_REGION
from tests.support.harness import running, workload

FIELDS = ("addr", "page_size", "phys_addr", "code_page_size")
QUERY = Query(FIELDS, parse_filter(IN_REGION[-1]))


@contextlib.contextmanager
def reserved(kibibytes, count):
    """Yields whether the kernel found so many more hugetlb pages."""
    pool = Path(f"/sys/kernel/mm/hugepages/hugepages-{kibibytes}kB/nr_hugepages")
    if not pool.exists():
        yield False
        return
    before = int(pool.read_text())
    pool.write_text(str(before + count))
    try:
        yield int(pool.read_text()) == before + count
    finally:
        pool.write_text(str(before))


def rows_of(batches):
    samples = Samples.concatenate([batch.samples for batch in batches])
    return sorted(zip(*(samples[name].tolist() for name in FIELDS), strict=True))


def test_the_walk_equals_the_kernels_own(monkeypatch):
    """Before Linux 6.3 the kernel gives BPF nothing, and tests against pagemap cover the walk."""
    with contextlib.ExitStack() as stack:
        if not stack.enter_context(reserved(2048, 2)):
            pytest.skip("no room for two hugetlb pages")
        has_giant = stack.enter_context(reserved(1 << 20, 1))
        process = stack.enter_context(running(workload("sizes"), *["giant"] * has_giant))
        process.stdout.readline()
        runs = [stack.enter_context(Run(Target((process.pid,)), Sampling("faults"))) for _ in "ab"]
        runs[0].start(QUERY)
        monkeypatch.setattr(features, "prepares_samples", lambda: False)
        runs[1].start(QUERY)
        process.communicate("\n")
        own, walked = map(rows_of, runs)
    assert walked == own
    assert [row[1] for row in walked] == [4096] * 5 + [2 << 20] * 5 + [1 << 30] * has_giant
    assert NA not in {value for row in walked for value in row}


def test_a_walk_that_cannot_be_proved_is_not_used(monkeypatch):
    monkeypatch.setattr(pagewalk, "physical_address", lambda pid, address: 0x1000)
    with Run(Target(command=(workload("moving"),)), Sampling("timer")) as run:
        info = run.start(QUERY)
        rows = rows_of(run)
    assert info.why_not("phys_addr") == info.why_not("page_size") == pagewalk.WALK_FAILED
    assert rows and {row[1:] for row in rows} == {(NA, NA, NA)}


def constants_tried(monkeypatch):
    """Start a run, and return the base and the levels of each self-test that it made."""
    tried, controls = [], []
    enable_walk, run_program = pagewalk.enable_walk, bpf.run

    def spy(program, arguments):
        if len(arguments) == 16:
            tried.append((int(controls[0]["direct_map"]), int(controls[0]["levels"])))
        return run_program(program, arguments)

    monkeypatch.setattr(bpf, "run", spy)
    monkeypatch.setattr(
        pagewalk, "enable_walk", lambda m, c: controls.append(c) or enable_walk(m, c)
    )
    with Run(Target(command=("true",)), Sampling("timer")) as run:
        return tried, run.start(QUERY).why_not("phys_addr")


def test_the_first_base_that_is_read_through_is_the_right_one(monkeypatch):
    tried, why_not = constants_tried(monkeypatch)
    assert why_not is None
    [(_, levels)] = set(tried)
    assert levels == (5 if " la57" in Path("/proc/cpuinfo").read_text() else 4)


@pytest.mark.parametrize("register", [0, 4096, 0x7F00_0000_0000, 0xFFFF_8880_0000_0008])
def test_nothing_is_read_if_the_register_holds_no_direct_map_address(monkeypatch, register):
    sample = pagewalk._sample_test_page

    def with_register(stack):
        user, _, physical = sample(stack)
        return user, register + physical, physical

    monkeypatch.setattr(pagewalk, "_sample_test_page", with_register)
    assert constants_tried(monkeypatch) == ([], pagewalk.WALK_FAILED)

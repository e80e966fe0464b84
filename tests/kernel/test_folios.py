"""The key `folio_size`, against the kernel's counters and /proc/kpageflags."""

import itertools
import re
from pathlib import Path

import pytest

from memtrace.capture import pagewalk
from memtrace.kernel.bpf.btf import KernelBtf
from memtrace.kernel.proc.pagemap import physical_address
from memtrace.kernel.thp import THP
from memtrace.model.query import Query, Target
from memtrace.model.samples import NA
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support.faults import IN_REGION, attached
from tests.support.harness import memtrace, memtrace_json, running, samples_by, workload

RUNS = THP / "hugepages-64kB"
_TAIL = 1 << 16


@pytest.fixture
def run_size():
    """The folios that 64K of advised memory gets. Linux has multi-size THP since 6.8."""
    if not RUNS.exists():
        yield 4096
        return
    before = re.findall(r"\[(.*)\]", (RUNS / "enabled").read_text())[0]
    (RUNS / "enabled").write_text("madvise")
    yield 64 << 10
    (RUNS / "enabled").write_text(before)


def allocated_runs():
    counter = RUNS / "stats" / "anon_fault_alloc"
    return int(counter.read_text()) if counter.exists() else None


def allocated_huge_pages():
    return int(re.findall(r"^thp_fault_alloc (\d+)", Path("/proc/vmstat").read_text(), re.M)[0])


def folio_by_flags(pid, address):
    frame = physical_address(pid, address) // 4096
    with open("/proc/kpageflags", "rb", buffering=0) as flags:

        def is_tail(number):
            flags.seek(8 * number)
            return int.from_bytes(flags.read(8), "little") & _TAIL

        head = next(at for at in itertools.count(frame, -1) if not is_tail(at))
        return 4096 * (next(at for at in itertools.count(frame + 1) if not is_tail(at)) - head)


def test_faults_have_the_folios_that_the_kernel_counted(run_size):
    before, huge_before = allocated_runs(), allocated_huge_pages()
    report, _ = attached(("hist", "--by", "folio_size,page_size", *IN_REGION), workload("folios"))
    expected = {(4096, 4096): 101, (2 << 20, 2 << 20): 3}
    expected[run_size, 4096] = expected.get((run_size, 4096), 0) + 13
    assert samples_by(report, "folio_size", "page_size") == expected
    assert before is None or allocated_runs() - before >= 13  # The counter is the whole machine's.
    assert allocated_huge_pages() - huge_before >= 3


def test_a_recording_of_the_timer_agrees_with_kpageflags(run_size, tmp_path):
    file = tmp_path / "perf.data"
    with running(workload("folios", "-DPINNED"), "read") as process:
        process.stdout.readline()
        print(file=process.stdin)
        target = ("-p", process.pid, "--duration", 1)
        memtrace("record", "-e", "timer", "--data-page-size", "-o", file, *target)
        keys = ("addr", "page_size", "folio_size")
        report = memtrace_json("hist", "--by", ",".join(keys), *IN_REGION[2:], "-i", file)
        rows = [row for row in report["rows"] if row["page_size"]]
        for row in rows:
            assert row["folio_size"] == folio_by_flags(process.pid, int(row["addr"], 16))
    sizes = {(row["page_size"], row["folio_size"]) for row in rows}
    assert sizes == {(4096, 4096), (4096, run_size), (4096, 2 << 20), (2 << 20, 2 << 20)}


def test_folios_that_cannot_be_proved_are_unknown_and_page_sizes_stay(monkeypatch):
    monkeypatch.setattr(KernelBtf, "size", lambda *_: 65)
    with Run(Target(command=("true",)), Sampling("faults")) as run:
        info = run.start(Query(("folio_size", "page_size")))
        batches = [batch.samples for batch in run]
    assert info.why_not("folio_size") == pagewalk.VMEMMAP_NOT_FOUND
    assert {size for samples in batches for size in samples["folio_size"].tolist()} == {NA}
    assert any(4096 in samples["page_size"] for samples in batches)

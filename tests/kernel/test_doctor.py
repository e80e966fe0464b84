"""memtrace doctor, on this machine as it is and with parts taken away."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from memtrace.doctor import selftest, workload
from memtrace.doctor.check import CheckStatus
from memtrace.kernel.bpf.bcc import load_bcc
from memtrace.model.samples import Samples
from memtrace.model.sources import SOURCES
from tests.support import sysfs
from tests.support.harness import memtrace

NO_CAPABILITIES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
JUST_ENOUGH = ("setpriv", "--bounding-set=-all,+bpf,+perfmon", "--inh-caps=-all")


@pytest.fixture(autouse=True)
def doctor(tmp_path, monkeypatch):
    def run(*args, machine="no_pmu", **options):
        monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, machine)))
        done = memtrace("doctor", *args, **options)
        assert max(map(len, done.stdout.splitlines())) <= 100
        return " ".join((done.stdout + done.stderr).split())

    return run


def test_the_self_test_passes_on_every_source_that_works(doctor):
    said = doctor("--self-test")
    assert re.search("no hardware no PMU is visible.*ok timer.*ok faults.*ok watchpoint", said)
    assert "Without -e, memtrace uses timer." in said
    assert "weight yes yes N/A op locked yes N/A N/A mem tlb snoop yes N/A N/A blocked N/A" in said
    assert "1009 samples for 1009 first touches, at their addresses" in said
    assert said.endswith("Passed: timer, faults, watchpoint")


def test_the_self_test_fails_a_pmu_that_samples_something_else(doctor):
    said = doctor("--self-test", machine="pretend_pebs", status=1)
    assert "FAILED hardware only 0 samples of cpu/mem-loads,ldlat=30/ in the table" in said
    assert "memtrace: error: the self-test failed for hardware;" in said


def test_without_privilege_it_still_reads_the_pmu(doctor):
    said = doctor(machine="hybrid", before=NO_CAPABILITIES)
    assert "no privilege sampling needs root" in said
    assert re.search("note hardware .*cpu_atom/mem-stores/.*not tried, see privilege", said)
    assert "would use hardware" in said
    assert "mem tlb snoop yes yes N/A N/A blocked yes N/A N/A N/A ins_lat yes" in said


def test_a_self_test_without_privilege_gives_the_command(doctor):
    said = doctor("--self-test", before=NO_CAPABILITIES, status=1)
    assert re.search(r"memtrace: error: .* run: sudo .*memtrace doctor --self-test$", said)


def test_each_missing_capability_is_named_with_what_it_costs(doctor):
    said = doctor("--self-test", before=JUST_ENOUGH)
    assert all(f"no CAP_{name}: " in said for name in ("SYS_ADMIN", "SYS_PTRACE", "SYSLOG"))
    assert re.search("note timer no page_size, code_page_size, phys_addr: .*CAP_SYS_ADMIN", said)
    assert said.endswith("Passed: timer, faults, watchpoint")


@pytest.mark.parametrize("machine", ["skylake", "zen3"])
def test_without_bcc(doctor, machine):
    said = doctor(machine=machine, before=sysfs.hiding(Path(load_bcc().__file__).parent))
    assert re.search("no bcc bcc is not installed.*apt install python3-bpfcc ok kernel", said)
    assert "note faults page faults, with their duration; not tried, see bcc" in said


def test_without_btf(doctor):
    said = doctor("--self-test", before=sysfs.hiding("/sys/kernel/btf"), status=1)
    assert re.search("ok bcc .*no kernel this kernel has no BTF.*CONFIG_DEBUG_INFO_BTF", said)
    assert "no source works here" in said


def test_arm_spe_is_named(doctor):
    assert "no hardware this CPU samples memory with Arm SPE" in doctor(machine="spe")


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--mount-proc"], "note namespace"), ([], "no namespace /proc does not belong")],
)
def test_in_a_pid_namespace(doctor, flags, words):
    assert words in doctor(before=("unshare", "-pf", *flags))


@pytest.fixture(scope="module")
def outcomes():
    return {name: selftest.observe(SOURCES[name]) for name in ("timer", "faults", "watchpoint")}


@pytest.mark.parametrize(
    ("source", "column", "flip", "words"),
    [
        ("timer", "offset", 8, "true address"),
        ("timer", "mem_op", 6, "true address and op"),
        ("timer", "phys_addr", 4096, "pagemap"),
        ("timer", "page_size", 4096 | 2 << 20, "smaps"),
        ("faults", "offset", 1, "not all at their addresses"),
        ("watchpoint", "samples", 1, "1008 samples for 1009"),
    ],
)
def test_the_self_test_notices_a_wrong_column(outcomes, source, column, flip, words):
    outcome = outcomes[source]
    wrong = Samples(outcome.samples.columns | {column: outcome.samples[column] ^ np.uint64(flip)})
    checks = selftest.check_samples(replace(outcome, samples=wrong))
    (failure,) = [check for check in checks if check.verdict is CheckStatus.FAILED]
    assert words in failure.text


def test_the_self_test_passes_although_pages_migrate(tmp_path, monkeypatch):
    """The workload gets new physical pages after its job, as it can from compaction."""
    done = 'print("done", flush=True)'
    migrate = "memory.madvise(mmap.MADV_DONTNEED, skip, HALF); memory.madvise(23, skip, HALF)"
    migrating = tmp_path / "workload.py"  # 23 is MADV_POPULATE_WRITE.
    migrating.write_text(Path(workload.__file__).read_text().replace(done, f"{migrate}; {done}"))
    monkeypatch.setattr(workload, "__file__", migrating)
    outcome = selftest.observe(SOURCES["timer"])
    rows = outcome.samples
    assert rows.take(rows["pagemap_before"] != rows["pagemap_after"]).total() > 0.1 * rows.total()
    (check,) = [check for check in selftest.check_samples(outcome) if "pagemap" in check.text]
    assert check.verdict is CheckStatus.OK, check.text


def test_the_self_test_reads_the_timer_while_its_workload_runs(outcomes):
    counts = outcomes["timer"].accounting
    assert counts.total_lost == 0
    assert counts.deferred < counts.seen - counts.not_memory  # the rest found their recipes


def test_the_self_test_fails_a_source_that_loses_its_samples(outcomes):
    counts = replace(outcomes["timer"].accounting, lost={"ring_full": 1050})
    counts.seen += 1050
    checks = selftest.check_samples(replace(outcomes["timer"], accounting=counts))
    (failure,) = [check for check in checks if check.verdict is CheckStatus.FAILED]
    assert failure.text.endswith("1050 as lost")

"""The commands that advise prints, run as they are printed."""

import contextlib
import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import runtimes
from tests.support.advice import POOL, THP, restoring, sampled, thp_mode
from tests.support.harness import MEMTRACE, ROOT, memtrace, samples_by

HUGETLBFS = Path("/run/hugepages")
HEAPS = ("anon", "[heap]", "shared_anon", "/anon_hugepage", "/memfd:java_heap", str(HUGETLBFS))
JEMALLOC = ("-Wl,--no-as-needed", "-l:libjemalloc.so.2")
TCMALLOC = ("-Wl,--no-as-needed", "-l:libtcmalloc_minimal.so.4")


@contextlib.contextmanager
def machine_in(mode):
    """Whatever a remedy changes is put back."""
    had_folder, had_mount = HUGETLBFS.exists(), HUGETLBFS.is_mount()
    with thp_mode(mode), restoring(THP / "shmem_enabled", POOL):
        (THP / "shmem_enabled").write_text("never")
        try:
            yield
        finally:
            if HUGETLBFS.is_mount() and not had_mount:
                subprocess.run(["umount", HUGETLBFS], check=True)
            if HUGETLBFS.exists() and not had_folder:
                HUGETLBFS.rmdir()


def huge_page_findings(pid, seconds=0.4):
    """Without probes, since it depends on the CPU whether the gain would be worth a finding."""
    findings = sampled("advise", pid, seconds, "--no-probe")["findings"]
    return [finding for finding in findings if finding["kind"] == "huge_pages"]


def apply(finding, **options):
    """Run the commands that prepare the machine, and return the one that starts the program."""
    for command in finding["commands"]:
        assert command in finding["remedy"]
        if "COMMAND" not in command:
            subprocess.run(command, shell=True, check=True, capture_output=True, **options)
    return next((command for command in finding["commands"] if "COMMAND" in command), "COMMAND")


def huge_share(pid, mappings=HEAPS, seconds=0.3):
    report = sampled("hist", pid, seconds, "--by", "mapping,page_size")
    rows = [row for row in report["rows"] if (row["mapping"] or "").startswith(mappings)]
    sizes = samples_by({"rows": [row for row in rows if row["page_size"]]}, "page_size")
    assert sum(sizes.values()) > 50
    return sizes.get(2 << 20, 0) / sum(sizes.values())


CASES = {
    "glibc": (runtimes.c_program("block"), "madvise", "glibc"),
    "glibc, THP never": (runtimes.c_program("nodes"), "never", "glibc"),
    "glibc in a thread, THP always": (runtimes.c_program("thread"), "always", "glibc"),
    "jemalloc": (runtimes.c_program("nodes", *JEMALLOC), "madvise", "jemalloc"),
    "tcmalloc": (runtimes.c_program("nodes", *TCMALLOC), "madvise", "tcmalloc"),
    "its own mmap": (runtimes.c_program("mapped"), "madvise", None),
    "shared memory": (runtimes.c_program("shared"), "madvise", None),
    "CPython": (runtimes.cpython, "madvise", "cpython"),
    "JVM": (runtimes.jvm, "madvise", "jvm"),
    "ZGC": (runtimes.zgc, "madvise", "jvm"),
    "Redis": (runtimes.redis, "always", "jemalloc"),
    "Node's buffers": (runtimes.node("buffer"), "madvise", "node"),
    "Node's large arrays": (runtimes.node("array"), "madvise", "node"),
    "Go": (runtimes.go, "madvise", "go"),
}


CHURNERS = {
    "jemalloc": runtimes.c_churn(*JEMALLOC),
    "tcmalloc": runtimes.c_churn(*TCMALLOC),
    "glibc in a thread, THP always": runtimes.c_churn(arguments=(1024, 100, "thread")),
    "glibc, THP never": runtimes.c_churn(arguments=(20 << 10, 20)),
    "CPython": runtimes.cpython_churn,
    "JVM": runtimes.jvm_churn,
    "ZGC": runtimes.zgc_churn,
    "Redis": runtimes.redis_churn,
    "Node's buffers": runtimes.node_churn,
    "Node's large arrays": runtimes.node_churn,
    "Go": runtimes.go_churn,
}


@pytest.mark.parametrize("case", CASES)
def test_the_remedy_moves_the_pages_and_does_not_multiply_faults(case, tmp_path):
    churn = CHURNERS.get(case, runtimes.c_churn())
    start, mode, runtime = CASES[case]
    with machine_in(mode):
        with start(tmp_path, "COMMAND") as pid:
            finding = huge_page_findings(pid)[0]
        assert finding["runtime"] == runtime
        faults, line = churn(tmp_path, "COMMAND"), apply(finding)
        with start(tmp_path, line) as pid:
            assert huge_share(pid) > 0.8
        assert churn(tmp_path, line) <= 2 * faults


def defining(*symbols):
    """Flags that make a C program stand in for software that is recognised by its symbols."""
    return tuple(f"-Wl,--defsym={symbol}=main" for symbol in symbols)


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        (defining("_Py_DecRefShared"), "MIMALLOC_ALLOW_LARGE_OS_PAGES=1", "PYTHONMALLOC"),
        ((*JEMALLOC, *defining("redisSetProcTitle")), "MALLOC_CONF=thp:always", "--disable-thp"),
        ((*JEMALLOC, *defining("_rjem_mallctl")), "_RJEM_MALLOC_CONF=thp:always", "GLIBC"),
    ],
    ids=["free-threaded CPython", "Redis before 6.2", "Rust's jemalloc"],
)
def test_the_remedy_fits_the_build(flags, present, absent, tmp_path):
    with machine_in("madvise"):
        with runtimes.c_program("nodes", *flags)(tmp_path, "COMMAND") as pid:
            line = apply(huge_page_findings(pid)[0])
        assert present in line and absent not in line
        churn = runtimes.c_churn(*flags)
        assert churn(tmp_path, line) <= 2 * churn(tmp_path, "COMMAND")


def test_after_a_prctl_is_removed_the_rest_of_the_remedy_moves_the_pages(tmp_path):
    with machine_in("never"):
        with runtimes.c_program("prctl")(tmp_path, "COMMAND") as pid:
            finding = huge_page_findings(pid)[0]
        assert finding["obstacles"] == ["prctl", "thp_mode"]
        assert finding["remedy"].startswith("Remove the prctl call")
        with runtimes.c_program("block")(tmp_path, apply(finding)) as pid:
            assert huge_share(pid) > 0.8


@pytest.mark.parametrize(
    ("churn", "most"),
    [
        (runtimes.c_churn(arguments=(40 << 10, 10)), 0.2),
        (runtimes.c_churn(arguments=(40 << 10, 10, "thread")), 0.2),
        (runtimes.c_churn(arguments=(70 << 10, 8, "thread")), 0.2),
        (runtimes.c_churn(*JEMALLOC, arguments=(40 << 10, 10)), 0.2),
        (runtimes.cpython_churn, 0.5),
        (runtimes.go_churn, 0.5),
        (runtimes.jvm_churn, 2),  # How much its heap shrinks depends on the collector.
    ],
    ids=["glibc", "a thread", "beyond a thread's heap", "jemalloc", "CPython", "Go", "JVM"],
)
def test_the_command_of_fault_churn_removes_the_faults(churn, most, tmp_path):
    file = tmp_path / "advice.json"
    advise = shlex.join(map(str, [*MEMTRACE, "advise", "-e", "faults", "--json", "-o", file]))
    with machine_in("madvise"):
        faults = churn(tmp_path, "COMMAND")
        churn(tmp_path, f"{advise} --as-root -- COMMAND")
        finding = json.loads(file.read_text())["findings"][0]
        assert finding["kind"] == "fault_churn"
        assert churn(tmp_path, apply(finding)) <= most * faults


def test_the_shared_buffers_of_postgres_are_one_finding_whose_remedy_moves_them():
    with machine_in("madvise"), runtimes.postgres_folder() as folder:
        with runtimes.postgres(folder, "COMMAND") as pid:
            (finding,) = huge_page_findings(pid, 2)
            assert finding["obstacle"] == "shared_memory"
            assert finding["runtime"] == "postgres" and len(finding["pids"]) >= 8
            faults = runtimes.postgres_churn(folder)
            line = apply(finding, env=runtimes.postgres_environment(folder))
        with runtimes.postgres(folder, line) as pid:
            assert huge_share(pid, ("shared_anon", "/anon_hugepage"), 1) > 0.8
            assert runtimes.postgres_churn(folder) <= 2 * faults


def test_the_objects_of_node_have_no_remedy_and_no_vast_range(tmp_path):
    with thp_mode("madvise"), runtimes.node("objects")(tmp_path, "COMMAND") as pid:
        finding = huge_page_findings(pid)[0]
    assert (finding["runtime"], finding["obstacle"], finding["commands"]) == ("node", "size", [])
    assert "no remedy" in finding["remedy"]
    assert int(finding["end"], 16) - int(finding["start"], 16) < 16 << 20
    assert finding["range_count"] > 100 and 32 << 20 < finding["resident_bytes"] < 512 << 20


@pytest.mark.parametrize("is_starved", [False, True])
def test_forked_workers_give_one_finding(is_starved, tmp_path, monkeypatch):
    if is_starved:  # Then memtrace reads no smaps while the samples come.
        patch = "from memtrace.cli.advising import SessionAdvisor\n"
        patch += "SessionAdvisor.add = lambda self, samples: self.advisor.add(samples)"
        (tmp_path / "sitecustomize.py").write_text(patch)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    with thp_mode("madvise"), runtimes.c_program("forks")(tmp_path, "COMMAND") as pid:
        (finding,) = huge_page_findings(pid, 1)
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    assert finding["pids"] == sorted(map(int, children)) and len(children) == 4
    assert finding["runtime"] == "glibc" and finding["share"] > 0.9


@pytest.mark.parametrize("case", ["jemalloc", "Go"])
def test_a_recording_tells_the_runtime(case, tmp_path):
    start, _, runtime = CASES[case]
    file = tmp_path / "perf.data"
    with thp_mode("madvise"), start(tmp_path, "COMMAND") as pid:
        sampled("record", pid, 0.4, "--data-page-size", "-o", file, as_json=False)
    said = memtrace("advise", "-i", file, "--no-probe").stdout
    assert f"owned by {runtime}" in " ".join(said.split()) and "   Commands  " in said

"""Our recordings: perf reads them, we read perf's, and a replay gives the live rows."""

import os
import re
import signal
import stat
import subprocess
import time

import pandas
import pytest

import memtrace as api
from tests.support import sysfs
from tests.support.faults import IN_REGION, PAGE_COUNTS, REGION, launched, pages_in
from tests.support.harness import MEMTRACE, memtrace, memtrace_json, samples_by, sampling, workload
from tests.support.perf import perf, script_lines, with_plain_names

ALL = ("--phys-data", "--data-page-size", "--code-page-size")


def source_and_command(source, tmp_path, monkeypatch):
    if source == "hardware":
        monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, "pretend_pebs")))
        return ("-e", source, "-c", 1, "--all-user", "--", workload("named"))
    if source == "watchpoint":
        program = workload("named", "-no-pie")
        address = re.search(r"(\w+) B watched", subprocess.check_output(["nm", program], text=True))
        return ("-e", f"mem:0x{address[1]}/8:rw", "--all-user", "--", program)
    return ("-e", source, "--all-user", "--", workload("moving" if source == "timer" else "named"))


@pytest.mark.parametrize("source", ["faults", "timer", "watchpoint", "hardware"])
def test_perf_reads_ours(source, tmp_path, monkeypatch):
    file = tmp_path / "perf.data"
    memtrace(
        "record", *ALL, "-o", file, *source_and_command(source, tmp_path, monkeypatch), input=""
    )
    monkeypatch.delenv("SYSFS_PATH", raising=False)
    for fields in ("comm,pid,tid,cpu,time,event,addr,phys_addr,data_page_size", "ip,sym,dso"):
        ours, theirs = (
            [line for line in script_lines(text) if "vdso" not in line and "@plt" not in line]
            for text in (
                memtrace("script", "-F", fields, "-i", file).stdout,
                with_plain_names(perf("script", "-F", fields, "-i", file)),
            )
        )
        assert ours == theirs != []
    options = ("--sort", "sym", "-i", file)
    ours = memtrace_json("report", *options)["rows"][0]
    theirs = perf("mem", "report", "--stdio", *options)
    assert re.search(
        rf"^ *[0-9.]+% +{ours['samples']} +\[\.\] {re.escape(ours['sym'])}", theirs, re.M
    )


@pytest.mark.parametrize("flags", [(), ("-z",), ("-g",)])
def test_we_read_perfs(tmp_path, flags):
    file = tmp_path / "perf.data"
    record = ("record", "-q", "-N", "-e", "minor-faults", "-c", 1, "-d", *ALL, *flags, "-o", file)
    pages = pages_in(perf(*record, "--", workload("pages"), may_warn=True))
    keys = ("--by", "pid,page_size,sym", "--filter", IN_REGION[-1])
    report = memtrace_json("hist", *keys, "-i", file)
    assert samples_by(report, "page_size") == PAGE_COUNTS
    assert samples_by(report, "sym") == {"touch": len(pages)}
    assert {*samples_by(report, "pid")} == {page.pid for page in pages}


@pytest.mark.parametrize(
    "selection", ["page_size == 4K", "page_size > 4K || addr & 0x3000", "node == 0, ip != 0"]
)
def test_a_replay_gives_the_rows_that_the_kernel_counts(tmp_path, selection):
    file, program = tmp_path / "perf.data", workload("pages")
    keys = (
        "--by",
        "comm,sym,dso,mapping,page,page_size,code_page_size,node",
        "--filter",
        selection,
    )
    live, _ = launched(("hist", *IN_REGION, *keys), program)
    memtrace("record", "-e", "faults", *ALL, "-o", file, "--", program, input="")
    replayed = memtrace_json("hist", *IN_REGION, *keys, "-i", file)
    assert live["rows"] and sorted(map(str, live["rows"])) == sorted(map(str, replayed["rows"]))


def test_the_file_is_private_and_an_old_one_is_kept(tmp_path):
    (tmp_path / "perf.data").write_text("old")
    as_user = os.environ | {"SUDO_UID": "65534", "SUDO_GID": "65534"}
    memtrace("record", "-e", "faults", "--", "true", cwd=tmp_path, env=as_user)
    status = (tmp_path / "perf.data").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o600, 65534)
    assert (tmp_path / "perf.data.old").read_text() == "old"


def test_what_was_written_before_sigkill_opens(tmp_path):
    file = tmp_path / "perf.data"
    command = ("sh", "-c", f"{workload('pages')} </dev/null; exec cat")
    with sampling("record", *IN_REGION, "--data-page-size", "-o", file, "--", *command) as recorder:
        for _ in range(1023):
            recorder.stdout.readline()
        time.sleep(1)
        recorder.send_signal(signal.SIGKILL)
    assert (
        samples_by(memtrace_json("hist", "--by", "page_size", "-i", file), "page_size")
        == PAGE_COUNTS
    )
    # perf 7.2 warns of any file that was not finished, its own too.
    assert len(perf("script", "-F", "addr", "-i", file, may_warn=True).splitlines()) == 1022


def test_what_was_written_before_the_disk_filled_opens(tmp_path):
    record = f'"$@" record -e faults -o {tmp_path}/a -- {workload("refault")} 1009 1000 </dev/null'
    read = f'"$@" hist --by comm -i {tmp_path}/a'
    script = f"mount -t tmpfs -o size=2M none {tmp_path}; {record}; echo status $?; {read}"
    done = memtrace(before=("unshare", "--mount", "sh", "-c", script, "sh"))
    assert "status 1" in done.stdout and "No space left" in done.stderr
    assert re.search(r"^refault +[0-9.]+% +[0-9]{4,}", done.stdout, re.M)


def test_through_a_pipe():
    record = (
        *MEMTRACE,
        "record",
        *IN_REGION,
        "--data-page-size",
        "-o",
        "-",
        "--",
        workload("pages"),
    )
    with subprocess.Popen(record, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as recorder:
        report = memtrace_json("hist", "--by", "page_size", "-i", "-", stdin=recorder.stdout)
    assert samples_by(report, "page_size") == PAGE_COUNTS


def test_perf_reads_our_pipe(tmp_path):
    with (tmp_path / "piped").open("w+") as piped:
        record = ("record", *IN_REGION, "-g", "--all-cgroups", "-o", "-", "--", workload("pages"))
        subprocess.run([*MEMTRACE, *record], stdin=subprocess.DEVNULL, stdout=piped, check=True)
        piped.seek(0)
        assert len(perf("script", "-G", "-F", "addr", "-i", "-", stdin=piped).splitlines()) == 1022


def test_a_field_that_was_not_recorded_names_its_flag(tmp_path):
    memtrace("record", "-e", "faults", "--", "true", cwd=tmp_path)
    assert "--phys-data" in memtrace("script", "-F", "phys_addr", cwd=tmp_path, status=1).stderr


def test_dump_prints_each_field_as_perf_does(tmp_path):
    file = tmp_path / "perf.data"
    memtrace("record", *IN_REGION, *ALL, "-o", file, "--", workload("pages"), input="")
    ours, theirs = (
        sorted(
            re.findall(
                r"(?<= )addr: 0x100.*|^ ?\.+ (?:weight|data_src|phys_addr|data page).*", text, re.M
            )
        )
        for text in (memtrace("dump", "-i", file).stdout, perf("report", "-D", "-i", file))
    )
    assert ours == theirs
    assert len(ours) == 5 * 1022


def test_pandas_takes_a_live_run_and_a_file(tmp_path):
    command = ["sh", "-c", f"exec {workload('pages')} </dev/null >/dev/null"]
    live = api.sample(command, "addr,page_size,sym", event="faults", filter=IN_REGION[-1])
    memtrace("record", *IN_REGION, "--data-page-size", "-o", tmp_path / "a", "--", *command)
    for columns in (live, api.read(tmp_path / "a")):
        frame = pandas.DataFrame(columns)
        assert frame.groupby("page_size").size().to_dict() == PAGE_COUNTS
        assert (frame.addr.min(), {*frame.sym}) == (REGION + 8, {"touch"})
        assert (columns.source, columns.accounting["counted"]) == ("faults", 1022)
    with pytest.raises(api.MemtraceError, match="--phys-data"):
        api.read(tmp_path / "a", ["phys_addr"])

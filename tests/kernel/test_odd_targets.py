"""Targets and neighbours that do unusual things, and what memtrace says of them."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest

from memtrace.capture.sideband import reader
from memtrace.kernel import thp
from memtrace.kernel.proc import smaps, tasks
from memtrace.model.program.residence import SmapsHistory
from memtrace.model.query import Query, Target
from memtrace.run import Run
from memtrace.sources import choose, software
from memtrace.sources.plan import Sampling
from tests.support.faults import IN_REGION, OWN_NAMESPACE, attached, launched
from tests.support.harness import memtrace, memtrace_json, running, samples_by, sampling, workload


def test_a_deleted_program_whose_main_thread_has_exited_has_names(tmp_path):
    program = shutil.copy(workload("odd"), tmp_path)

    def deleted(pid):
        os.unlink(program)
        return "-p", pid

    options = ("hist", *IN_REGION, "--by", "sym,mapping")
    report, _ = attached(options, program, "headless", target=deleted)
    assert samples_by(report, "sym", "mapping") == {("touch", "anon"): 101}


def test_a_process_whose_main_thread_has_exited_still_has_memory():
    with running(workload("odd"), "headless") as process:
        process.stdout.readline()
        while Path(f"/proc/{process.pid}/statm").read_text()[0] != "0":
            time.sleep(0.01)
        residence = SmapsHistory(thp.huge_page_settings())
        smaps.read_into(residence, process.pid)
        assert residence.readings[process.pid][0] and tasks.usage(process.pid).resident
        said = memtrace("--tid", process.pid, status=1).stderr
    assert f"has exited; for the others, use -p {process.pid}" in said


def test_a_target_that_exits_during_the_start_is_not_called_idle():
    with running("true") as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        said = memtrace("-e", "timer", "-p", process.pid).stderr
    assert "the target exited while memtrace was still starting" in said


def test_nor_is_a_command_that_ends_before_its_first_sample():
    assert "idle" not in memtrace("-e", "timer", "-c", 10**12, "--", "true").stderr


def test_time_in_32_bit_code_is_explained():
    _, said = launched(("hist", "-e", "timer", "--by", "ip"), workload("odd"), "32-bit")
    assert "cannot decode 32-bit code" in said and "execute-only" not in said


def test_notes_of_the_start_come_before_the_end():
    options = ("serve", "--listen", 0, "-e", "timer", "--freq", 20_000)
    with running("sleep", 100) as target, sampling(*options, "-p", target.pid) as server:
        assert "the timer runs at 10,007 Hz" in server.stderr.readline()
        server.terminate()
        assert "10,007 Hz" not in server.stderr.read()


def test_auto_says_that_the_kernel_refused_a_listed_pmu(monkeypatch):
    def listed(source, _, wanted):
        return software.plan(choose.SOURCES["faults"], Sampling(), wanted)

    monkeypatch.setattr("memtrace.sources.hardware.plan", listed)
    monkeypatch.setattr(
        choose.trial, "open_error", lambda *_: OSError(errno.ENOENT, "No such thing")
    )
    plan = choose.make_plan(Sampling(), frozenset())
    assert plan.source.name == "timer"
    assert "(No such thing), so the source is timer" in plan.notes[0]


def test_a_neighbours_mappings_are_not_parsed(monkeypatch):
    parsed, parse = [], reader.parse_record
    monkeypatch.setattr(reader, "parse_record", lambda *a: parsed.append(1) or parse(*a))
    taken, take = [], reader.RecordIndex
    monkeypatch.setattr(reader, "RecordIndex", lambda data: taken.append(len(data)) or take(data))
    with (
        running("sleep", 100) as target,
        running(workload("odd"), "mapping") as neighbour,
        Run(Target((target.pid,), duration=1), Sampling("faults")) as run,
    ):
        run.start(Query(("sym",)))
        print(file=neighbour.stdin)
        list(run)
    assert len(parsed) < sum(taken) / 100 / 10  # A record takes some 100 bytes.


def test_nor_are_they_kept_when_the_target_is_a_name(tmp_path):
    options = ("record", "-e", "faults", "--comm", "nobody", "-o", tmp_path / "a", "--duration", 1)
    memtrace(*options, "--", workload("odd"), "mapping", before=OWN_NAMESPACE, input="")
    assert (tmp_path / "a").stat().st_size < 1 << 20


def test_a_busy_mapper_that_joins_the_target_has_names():
    options = ("hist", *IN_REGION, "--by", "sym,mapping", "--comm", "joined")
    report, _ = launched(options, workload("odd"), "renamed", before=OWN_NAMESPACE)
    assert samples_by(report, "sym", "mapping") == {("touch", "anon"): 101}


@pytest.mark.parametrize("kind", ["late", "sized", "kept"])
def test_many_forked_children_have_their_own_and_their_parents_names(kind, tmp_path):
    command = ("--", workload("forks"), kind, 600, 53)
    memtrace("record", "-e", "faults", "-o", tmp_path / "data", *command)
    options = ("hist", "--by", "sym,mapping,data_sym", "--filter", "sym == in_child")
    for target in (("-i", tmp_path / "data"), ("-e", "faults", *command)):
        report = memtrace_json(*options, *target)
        by_mapping = samples_by(report, "mapping")
        assert by_mapping["anon"] == by_mapping["shared_anon"] == 53
        assert samples_by(report, "data_sym")["counter"] == 53


@pytest.mark.parametrize(("period", "warns"), [(1000, True), (2, False)])
def test_lives_shorter_than_a_period_of_faults_are_warned_of(period, warns):
    loop = "for i in $(seq 300); do /bin/true; done"
    _, said = launched(("hist", "-e", "faults", "-c", period, "--by", "pid"), "sh", "-c", loop)
    assert ("short-lived ones are under-counted" in said) == warns

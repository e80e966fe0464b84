"""A signal at any stage leaves nothing behind, and an attached target runs on."""

import contextlib
import json
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.busy import busy
from tests.support.harness import MEMTRACE, checked, running, sampling

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
OPTIONS = ("hist", "-e", "timer", "--by", "sym,phys_page", "-g", "--json")


def settings():
    kernel = Path("/proc/sys/kernel")
    names = ("perf_event_paranoid", "kptr_restrict", "task_delayacct", "bpf_stats_enabled")
    return [(kernel / name).read_text() for name in names]


def bpf_objects():
    shown = {kind: subprocess.check_output(["bpftool", "-j", kind]) for kind in ("prog", "map")}
    return {(kind, each["id"]) for kind, text in shown.items() for each in json.loads(text)}


def held_by(pid):
    """Its programs and maps so far. A program outlives every event that it is attached to."""
    held = set()
    for info in Path(f"/proc/{pid}/fdinfo").glob("*"):
        with contextlib.suppress(OSError):
            found = re.findall(r"^(prog|map)_id:\s*(\d+)", info.read_text(), re.M)
            held |= {(kind, int(number)) for kind, number in found}
    return held


def assert_gone(objects):
    deadline = time.monotonic() + 10
    while left := objects & bpf_objects():
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def runs(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "R"


@pytest.mark.parametrize("number", SIGNALS)
def test_during_start_up(number):
    before, seen = settings(), set()
    with busy("heavy") as heavy:
        for delay in (0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.5, 0.8):
            with running(*MEMTRACE, *OPTIONS, "-p", heavy.pid, stderr=subprocess.PIPE) as tracer:
                # Before this, it may be Python that is starting, and not memtrace.
                while "numpy" not in Path(f"/proc/{tracer.pid}/maps").read_text():
                    time.sleep(0.002)
                time.sleep(delay)
                seen |= held_by(tracer.pid)
                tracer.send_signal(number)
                output, said = tracer.communicate(timeout=30)
            assert "Traceback" not in said
            assert tracer.returncode in (0, -number, 128 + number)
            if tracer.returncode == 0:
                checked(json.loads(output))
        assert runs(heavy.pid)
        assert_gone(seen)
    assert settings() == before


@pytest.mark.parametrize("number", SIGNALS)
def test_while_sampling(number):
    with busy("heavy") as heavy, sampling(*OPTIONS, "-p", heavy.pid) as tracer:
        time.sleep(0.3)
        held = held_by(tracer.pid)
        assert {kind for kind, _ in held} == {"prog", "map"}
        tracer.send_signal(number)
        if number != signal.SIGKILL:
            assert checked(json.load(tracer.stdout))["rows"]
        tracer.wait()
        assert_gone(held)
        assert runs(heavy.pid)


def test_a_command_that_was_never_released_does_not_run(tmp_path):
    with running(*MEMTRACE, *OPTIONS, "--", "touch", tmp_path / "ran") as tracer:
        children = Path(f"/proc/{tracer.pid}/task/{tracer.pid}/children")
        while not children.read_text():
            time.sleep(0.002)
        tracer.kill()
        assert tracer.stdout.read() == ""  # which ends once the child has let go of it too
    assert not (tmp_path / "ran").exists()

"""No command harms a file until it has a whole new one, whatever the path leads through."""

import itertools
import os
import resource
import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from memtrace.cli.main import main
from memtrace.files.destination import Destination
from memtrace.kernel.caller import STOP_SIGNALS
from memtrace.replay import Replay
from tests.support.batches import batch_of, example, write, write_example
from tests.support.harness import MEMTRACE, memtrace
from tests.support.perf_files import read_all

NOBODY = 65534
WRITERS = [
    "report -i in.data -o",
    "report -D -i in.data -o",
    "hist --by sym -i in.data -o",
    "hist --by sym --interval 1 -i in.data -o",
    "script -i in.data -o",
    "dump -i in.data -o",
    "advise -i in.data -o",
    "heatmap -i in.data -o",
    "heatmap -i in.data --html",
    "report -i in.data --pprof",
    "record -i in.data -o",
    "diff in.data in.data -o",
]
each_writer = pytest.mark.parametrize("line", WRITERS)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example("in.data")
    Path("out").write_text("precious")
    Path("out.old").write_text("older")


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run(line, path):
    return main([*line.split(), path])


def their_link(name, target):
    os.makedirs("theirs", exist_ok=True)
    os.chown("theirs", NOBODY, NOBODY)
    os.symlink(target, f"theirs/{name}")
    os.lchown(f"theirs/{name}", NOBODY, NOBODY)


@as_root
@each_writer
def test_another_users_link_leads_to_nothing_of_ours(line, capsys):
    their_link("parent", "..")
    their_link("chain", "parent/out")
    their_link("dangling", "../new")
    os.symlink("theirs/parent", "ours")
    before = files()
    for path in ("theirs/parent/out", "theirs/parent/new", "ours/out"):
        assert run(line, path) == 1
        assert f"link of user {NOBODY}" in capsys.readouterr().err
    assert files() == before
    for path in ("theirs/chain", "theirs/dangling"):
        assert run(line, path) == (0 if line.startswith("record") else 1)
    assert Path("out").read_text() == "precious" and not os.path.exists("new")


@as_root
def test_links_that_can_be_trusted_are_followed(monkeypatch):
    their_link("near", "real")
    their_link("far", "../out")
    os.symlink("out", "ours")
    assert run(WRITERS[0], "theirs/near") == run(WRITERS[0], "ours") == 0
    assert Path("theirs/real").read_text() == Path("out").read_text() != "precious"
    assert os.path.islink("ours")
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    monkeypatch.setenv("SUDO_GID", str(NOBODY))
    assert run(WRITERS[0], "theirs/far") == run(WRITERS[0], "new") == 0
    assert (os.stat("out").st_uid, os.stat("new").st_uid) == (0, NOBODY)


@each_writer
def test_a_hard_link_keeps_its_contents(line):
    os.link("out", "other")
    os.chmod("out", 0o640)
    assert run(line, "out") == 0
    assert Path("other").read_text() == "precious" and os.path.getsize("out") > 100
    assert stat.S_IMODE(os.stat("out").st_mode) == (0o600 if "record" in line else 0o640)
    assert sorted(files()) == ["in.data", "other", "out", "out.old"]


@each_writer
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_full_disk_changes_nothing(line, has_unnamed_files, monkeypatch, capsys):
    if not has_unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60, limits[1]))
    try:
        statuses = run(line, "out"), run(line, "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert statuses == (1, 1) and "cannot write out" in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize("line", WRITERS[:-1])
def test_an_interrupted_reading_replaces_nothing(line, monkeypatch, capsys):
    batches = Replay.batches

    def interrupted(replay):
        signal.raise_signal(signal.SIGTERM)
        return batches(replay)

    monkeypatch.setattr(Replay, "batches", interrupted)
    before = files()
    assert run(line, "out") == 1 and "out is unchanged" in capsys.readouterr().err
    assert files() == before


# Sends a signal just after the run has been closed, and another just before the process exits.
LATE_SIGNAL = """import contextlib, os, signal, sys, time
import memtrace.cli.main as program, memtrace.cli.session as module
session, exit, number, seconds = module.session, os._exit, *map(int, sys.argv[1:3])

@contextlib.contextmanager
def signalled(*args, **options):
    with session(*args, **options) as current:
        yield current
    signal.raise_signal(number)
    time.sleep(seconds)

module.session = signalled
os._exit = lambda status: (signal.raise_signal(number), exit(status))
del sys.argv[1:3]
program.run()"""


def run_with_late_signal(line, number, seconds=0):
    command = [sys.executable, "-c", LATE_SIGNAL, str(int(number)), str(seconds), *line.split()]
    return subprocess.run([*command, "out"], capture_output=True, timeout=100).returncode


@pytest.mark.parametrize(
    ("line", "number"), list(zip(WRITERS[:-1], itertools.cycle(sorted(STOP_SIGNALS)), strict=False))
)
def test_a_signal_that_comes_as_the_run_ends_by_itself_loses_nothing(line, number):
    assert run_with_late_signal(line, number) == 0
    assert Path("out").read_bytes() not in (b"", b"precious")


def test_such_a_signal_still_ends_a_command_that_is_stuck():
    assert run_with_late_signal(WRITERS[0], signal.SIGTERM, seconds=200) == -signal.SIGTERM


@each_writer
def test_the_input_is_kept_under_any_name(line):
    os.link("in.data", "same")
    whole = Path("in.data").read_bytes()
    assert run(line, "same") == (0 if line.startswith("record") else 2)
    with open("in.data", "ab") as file:
        assert run(line, f"/dev/fd/{file.fileno()}") == 2
    assert Path("in.data").read_bytes() == whole


def test_a_copy_onto_its_own_input():
    whole = Path("in.data").read_bytes()
    assert run("record -t load -i in.data -o", "in.data") == 0
    assert len(read_all("in.data").samples) == 2
    assert run("record -t store -i in.data.old -o", "in.data") == 2
    assert Path("in.data.old").read_bytes() == whole


def test_the_input_may_be_standard_input():
    with open("in.data", "rb") as file:
        memtrace("report", "-i", "-", "-o", "in.data", stdin=file, status=2)


def test_two_outputs_need_two_files():
    assert run("heatmap -i in.data -o new --html", "./new") == 2


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "link"])
def test_standard_output_is_appended_to(name):
    os.symlink("/dev/stdout", "link")
    with open("out", "a") as log:
        subprocess.run([*MEMTRACE, *WRITERS[2].split(), name], stdout=log, check=True)
    assert Path("out").read_text().startswith("precious# Source")


def test_a_descriptor_keeps_its_offset_and_may_be_a_socket():
    with open("log", "wb", buffering=0) as log:
        log.write(b"before\n")
        assert run(WRITERS[2], f"/dev/fd/{log.fileno()}") == 0
        log.write(b"after")
    text = Path("log").read_text()
    assert text.startswith("before\n# Source") and text.endswith("\nafter")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert run(WRITERS[2], f"/dev/fd/{ours.fileno()}") == 0
        assert theirs.recv(8) == b"# Source"


def test_an_unfinished_recording_costs_no_earlier_one():
    before = files()
    write("out", example()[0], [batch_of(event=[], times=[])], finish=False)
    assert files() == before
    write_example("out", finish=False)
    assert len(read_all("out").samples) == 3
    assert (files()["out.old"], files()["out.old.1"]) == (b"precious", b"older")
    write_example("out")
    assert sorted(files()) == ["in.data", "out", "out.old", "out.old.1"]


def test_sigkill_leaves_no_draft():
    script = """import os; from memtrace.files.destination import Destination
os.write(Destination("out").fd, b"half"); os.kill(os.getpid(), 9)"""
    before = files()
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert files() == before


def test_a_file_that_grows_can_be_followed():
    for name in ("new", "out"):
        destination = Destination(name, grows=True)
        os.write(destination.fd, b"first")
        assert Path(name).read_text() == ("first" if name == "new" else "precious")
        destination.publish()
        os.write(destination.fd, b" second")
        assert Path(name).read_text() == "first second"
        destination.close()


@as_root
def test_a_file_that_is_mounted_in_place_is_filled():
    shutil.copy("out", "mounted")
    mounting = ("unshare", "-m", "sh", "-c", 'mount --bind out mounted && exec "$@"', "sh")
    memtrace(*WRITERS[2].split(), "mounted", before=mounting)
    assert Path("out").read_text() == memtrace(*WRITERS[2].split(), "-").stdout


@as_root
def test_a_writable_file_in_a_closed_folder_is_filled():
    os.chmod(".", 0o555)
    powerless = ("setpriv", "--bounding-set=-all")
    memtrace(*WRITERS[2].split(), "out", before=powerless)
    assert Path("out").read_text().startswith("# Source")
    os.chmod("out", 0o444)
    memtrace(*WRITERS[2].split(), "out", before=powerless, status=1)

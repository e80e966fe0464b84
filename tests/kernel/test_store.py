"""Compiled programs are kept between runs, and used only while nothing about them has changed."""

import os

import pytest

from memtrace.kernel import disk_cache
from memtrace.kernel.bpf import bcc
from tests.support.faults import IN_REGION, launched
from tests.support.harness import memtrace, running, samples_by, workload

KEY = ["a", 1]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


def test_a_second_run_needs_no_compiler_and_counts_the_same(folder):
    options = ("hist", *IN_REGION, "--by", "sym")
    noisy = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    first, said_first = launched(options, workload("pages"), env=noisy)
    kept = entries(folder)
    second, said_second = launched(options, workload("pages"), env=noisy)
    assert samples_by(first, "sym") == samples_by(second, "sym") == {"touch": 1022}
    assert "bcc.libbcc" in said_first and "bcc.libbcc" not in said_second
    assert entries(folder) == kept
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize("source", ["timer", "faults"])
def test_another_target_takes_the_same_program(folder, source):
    kept = []
    for _ in range(2):
        with running("sleep", 100) as target:
            memtrace("hist", "-e", source, "--by", "pid", "-p", target.pid, "--duration", 0.01)
        kept.append(entries(folder))
    assert kept[0] == kept[1]


def test_whatever_a_program_depends_on_is_in_its_key(folder, monkeypatch, tmp_path):
    made, library = [], tmp_path / "libbcc.so"
    library.write_text("one")
    monkeypatch.setattr(
        bcc, "_compile", lambda text: made.append(text) or bcc.CompiledObject({}, {}, "")
    )
    monkeypatch.setattr(
        bcc, "_compiler_libraries", lambda: {str(library): disk_cache.identity(library)}
    )
    changes = [
        lambda: None,
        lambda: library.write_text("another"),
        lambda: monkeypatch.setenv("LD_LIBRARY_PATH", "/elsewhere"),
        lambda: monkeypatch.setattr(disk_cache, "kernel_identity", lambda: ["another"]),
        lambda: monkeypatch.setattr(bcc, "C_FOLDER", tmp_path),
    ]
    for count, change in enumerate(changes, 1):
        change()
        bcc.compiled("text"), bcc.compiled("text")
        assert len(made) == count
    bcc.compiled("another text")
    assert made[-1] == "another text"


def test_a_damaged_entry_is_a_miss(folder):
    disk_cache.keep(KEY, {"answer": 42})
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert disk_cache.fetch(KEY) is None
    disk_cache.keep(KEY, {"answer": 42})
    assert disk_cache.fetch(KEY) == {"answer": 42}


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["entry", "folder", "parent"])
@pytest.mark.parametrize("share", [lambda p: os.chown(p, 65534, 0), lambda p: p.chmod(0o777)])
def test_what_another_user_could_have_written_is_not_read(folder, depth, share):
    disk_cache.keep(KEY, 42)
    assert disk_cache.fetch(KEY) == 42
    share([*folder.iterdir(), folder, folder.parent][depth])
    assert disk_cache.fetch(KEY) is None


def test_the_longest_unused_entries_go(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_ENTRIES", 3)
    for number in range(3):
        disk_cache.keep(number, "kept")
    for entry in folder.iterdir():
        os.utime(entry, (1, 1))
    assert disk_cache.fetch(0)
    disk_cache.keep(3, "kept"), disk_cache.keep(4, "kept")
    assert [number for number in range(5) if disk_cache.fetch(number)] == [0, 3, 4]


@pytest.mark.parametrize("place", ["", "/proc/no/such/folder"])
def test_a_run_needs_no_place_to_keep_things(place, monkeypatch):
    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, place)
    report, said = launched(("hist", *IN_REGION, "--by", "sym"), workload("pages"))
    assert samples_by(report, "sym") == {"touch": 1022} and "warning" not in said

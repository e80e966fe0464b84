"""--symfs, on a recording whose program is not where it was. nm says where its function is."""

import json
import shutil
import subprocess

import pytest

from memtrace.cli.main import main
from memtrace.model.perf.attr import Attr
from memtrace.model.perf.records import Mmap
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import label
from tests.support.batches import batch_of, write

PATH, BASE, BUILD_ID = "/no/such/folder/library.so", 0x7F00_0000_0000, "ab" * 20


def build(file, function, build_id=BUILD_ID):
    """A library of one function. Returns the function's offset."""
    file.parent.mkdir(parents=True, exist_ok=True)
    options = ("-shared", "-nostdlib", f"-Wl,--build-id=0x{build_id},-z,noseparate-code")
    source = f"static __attribute__((used)) int {function}(void) {{ return 1; }}"
    subprocess.run(["gcc", *options, "-xc", "-", "-o", file], input=source, text=True, check=True)
    symbols = subprocess.check_output(["nm", file], text=True).splitlines()
    return next(int(line.split()[0], 16) for line in symbols if line.endswith(function))


@pytest.fixture
def root(tmp_path):
    build(tmp_path / "root" / PATH[1:], "recorded")
    return tmp_path / "root"


@pytest.fixture
def named(tmp_path, capsys):
    """The symbol of the recording's one sample, and the warnings."""
    ip = BASE + build(tmp_path / "original.so", "recorded")
    info = Info(SOURCES["faults"], [Event("faults", None, Attr(1))], frozenset())
    info.fields = frozenset({"event", "time", "period", "pid", "tid", "ip", "cpumode"})
    columns = {"event": [label("faults")], "pid": [5], "tid": [5], "ip": [ip], "cpumode": [2]}
    batch = batch_of([Mmap(0, 5, 5, BASE, 4096, 0, PATH)], times=[9], **columns)

    def name(symfs, with_build_id=True):
        build_ids = {PATH: bytes.fromhex(BUILD_ID)} if with_build_id else {}
        write(tmp_path / "perf.data", info, [batch], build_ids)
        words = ["hist", "--by", "sym,dso", "--json", "-i", str(tmp_path / "perf.data")]
        assert main([*words, "--symfs", str(symfs)] if symfs else words) == 0
        said = capsys.readouterr()
        (row,) = json.loads(said.out)["rows"]
        assert row["dso"] == PATH
        return row["sym"], said.err

    return name


@pytest.mark.parametrize("with_build_id", [True, False])
def test_it_finds_what_is_missing_without_it(named, root, with_build_id):
    symbol, said = named(None, with_build_id)
    assert symbol is None and PATH in said and "--symfs" in said
    assert named(root, with_build_id) == ("recorded", "")


def test_another_build_under_that_name_gives_no_name(named, root):
    build(root / PATH[1:], "rebuilt", build_id="cd" * 20)
    symbol, said = named(root)
    assert symbol is None and PATH in said


def test_a_stripped_file_has_its_symbols_in_the_folders_debug_files(named, root):
    debug = root / f"usr/lib/debug/.build-id/{BUILD_ID[:2]}/{BUILD_ID[2:]}.debug"
    debug.parent.mkdir(parents=True)
    subprocess.run(["strip", root / PATH[1:]], check=True)
    assert named(root)[0] is None
    shutil.copy(root.parent / "original.so", debug)
    assert named(root)[0] == "recorded"


def test_an_absolute_link_is_followed_inside_the_folder(named, root):
    link = root / PATH[1:]
    link.rename(root / "moved.so")
    link.symlink_to("/moved.so")
    assert named(root)[0] == "recorded"
    link.unlink()
    link.symlink_to(root.parent / "original.so")
    assert named(root)[0] is None

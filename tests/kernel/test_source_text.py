"""Quoting source lines, which must never show more than the calling user can read."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from memtrace.model.query import Query, Target
from memtrace.model.samples import NA
from memtrace.model.text import LABELS
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from memtrace.symbolize.source_text import MAX_FILE_BYTES, MAX_LINE, SourceFiles
from tests.support.harness import running

NOBODY = 65534
STORE = "for (;;) *page = 1, madvise(page, 4096, MADV_DONTNEED);"
PROGRAM = f"""#include <sys/mman.h>
int main(void) {{
    char *page = mmap(0, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    {STORE}
}}
"""


@pytest.fixture
def source():
    """A file that every user can read."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        path = Path(name, "shop.c")
        path.write_text("first\n\t  second \r\n")
        path.chmod(0o644)
        yield path


def quote(path, number=2, owner=0):
    files = SourceFiles()
    files.add(str(path), "/", time.time_ns(), owner)
    return files.text(f"{path}:{number}")


def test_a_line_is_trimmed_escaped_and_bounded(source):
    assert [quote(source, number) for number in range(4)] == [None, "first", "second", None]
    source.write_bytes(b"a\x1b[2J\x0c\xff\n" + b"x" * 10_000)
    assert quote(source, 1) == "a\\x1b[2J\\x0c\ufffd"
    assert len(quote(source)) == MAX_LINE


def test_only_regular_files_of_modest_size(source):
    os.mkfifo(fifo := source.with_name("fifo"))
    os.truncate(source, MAX_FILE_BYTES + 1)
    assert [quote(path, 1) for path in (fifo, source, source.parent, "/dev/zero")] == [None] * 4


def test_a_file_that_changed_after_the_build_or_the_run_is_not_quoted(source):
    stale, edited, written = SourceFiles(), SourceFiles(), source.stat().st_mtime_ns
    stale.add(str(source), "/", written - 1, 0)
    edited.add(str(source), "/", written, 0)
    assert stale.text(f"{source}:1") is None
    os.utime(source, ns=(written, written + 10**9))
    assert edited.text(f"{source}:1") is None


def test_the_user_behind_sudo_must_be_able_to_read_it(source, monkeypatch):
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    monkeypatch.setenv("SUDO_GID", str(NOBODY))
    assert quote(source) == "second"
    source.chmod(0o640)
    assert quote(source) is None
    source.chmod(0o644)
    source.parent.chmod(0o700)
    assert quote(source) is None


def test_one_users_binary_cannot_name_anothers_private_file(source):
    source.chmod(0o600)
    assert (quote(source, owner=0), quote(source, owner=NOBODY)) == ("second", None)


def test_the_file_is_the_one_in_the_targets_mount_namespace(source):
    inside, program = source.with_name("inside.c"), source.with_name("shop")
    inside.write_text(f'#line 1 "{source}"\n{PROGRAM}')
    subprocess.run(["gcc", "-g", inside, "-o", program], check=True)
    inside_time = inside.stat().st_mtime_ns
    inside.write_text(PROGRAM)
    source.write_text("another file\n" * 9)
    for path in (inside, source):
        os.utime(path, ns=(inside_time, inside_time))
    script = 'mount --bind "$1" "$2" && echo mounted && exec "$3"'
    command = ("unshare", "-m", "sh", "-c", script, "sh", inside, source, program)
    with running(*command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with Run(Target(pids=(process.pid,), duration=30), Sampling("faults")) as run:
            run.start(Query(("app_line",), interval=0.1))
            for batch in run:
                lines = {
                    LABELS[code] for code in batch.samples.get("app_line").tolist() if code != NA
                }
                if f"{source}:4" in lines:
                    break
            assert SourceFiles.of(run.origin.symbolizer).text(f"{source}:4") == STORE

"""PostgreSQL's shared buffers under pgbench: one object, one band and one working set."""

import json
import re
from pathlib import Path

import pytest

from tests.support.harness import memtrace, memtrace_json, samples_by
from tests.support.postgres import postgres

CLIENTS = 8


@pytest.fixture(scope="module")
def server():
    with postgres(CLIENTS) as pid:
        yield pid


@pytest.fixture(scope="module")
def buffers(server):
    """The segment's name and size, from the postmaster's maps."""
    maps = Path(f"/proc/{server}/maps").read_text()
    ((start, end, inode),) = re.findall(r"^(\w+)-(\w+) rw-s \S+ \S+ (\d+) +/dev/zero", maps, re.M)
    return f"shared_anon#{inode}", int(end, 16) - int(start, 16)


@pytest.fixture(scope="module", params=["live", "file"])
def target(request, server, tmp_path_factory):
    live = ("-e", "timer", "--freq", 2999, "-p", server, "--duration", 2)
    if request.param == "live":
        return live
    file = tmp_path_factory.mktemp("postgres") / "perf.data"
    memtrace("record", "-o", file, *live)
    return "-i", file


def test_one_object(target, buffers):
    name, size = buffers
    report = memtrace_json("hist", "--by", "object,object_offset,pid", "--bucket", "1M", *target)
    rows = [row for row in report["rows"] if (row["object"] or "").startswith("shared_anon")]
    assert {row["object"] for row in rows} == {name}
    assert len({row["pid"] for row in rows}) >= CLIENTS
    assert max(int(row["object_offset"], 16) for row in rows) < size
    assert samples_by(report, "object")[name] > 0.02 * report["accounting"]["counted"]


def test_one_band(target, buffers):
    text = memtrace("heatmap", "--rows", 60, *target).stdout
    ((name, processes),) = re.findall(r"^(shared_anon\S*)(?: by offset, (\d+) proc)?", text, re.M)
    assert name == buffers[0] and int(processes) >= CLIENTS


def test_the_page_of_a_running_server(server, buffers, tmp_path):
    memtrace("heatmap", "-p", server, "--duration", 2, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count(f"{buffers[0]} by offset") == 1
    assert len(re.findall(rf"<td>{buffers[0]} \(\d+ processes\)</td>", page)) == 1


def test_one_working_set(target, buffers):
    report = json.loads(memtrace("wss", "--json", *target).stdout)
    (found,) = (it for it in report["mappings"] if (it["object"] or "").startswith("shared_anon"))
    assert (found["object"], found["size"]) == buffers and len(found["pids"]) >= CLIENTS
    assert found["resident"] is None if "-i" in target else 0 < found["resident"] <= buffers[1]

"""memtrace serve, scraped on loopback by hand and by a real Prometheus."""

import contextlib
import json
import re
import socket
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.busy import HOSTILE, busy
from tests.support.faults import IN_REGION, PAGE_COUNTS
from tests.support.harness import MEMTRACE, ROOT, memtrace, running, workload

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@contextlib.contextmanager
def serving(*args):
    with running(*MEMTRACE, "serve", "--listen", 0, *args, stderr=subprocess.PIPE) as server:
        said = next(line for line in server.stderr if "compiling" not in line)
        yield re.fullmatch(r"memtrace: serving http://(127\.0\.0\.1:\d+)/metrics\n", said)[1]
        server.terminate()
        assert server.wait() == 0


def eventually(read, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := read():
                return found
        time.sleep(0.2)
    pytest.fail("no answer in time")


def scraped(address, counted):
    """Each metric's samples, once so many are counted; they must then add up."""

    def read():
        metrics = {}
        for family in text_string_to_metric_families(fetch(f"http://{address}").read().decode()):
            for sample in family.samples:
                metrics.setdefault(sample.name.removeprefix("memtrace_"), []).append(sample)
        return metrics if metrics["counted_total"][0].value >= counted else None

    metrics = eventually(read)
    sums = {name.removesuffix("_total"): sum(s.value for s in m) for name, m in metrics.items()}
    assert sums["seen"] == sums["counted"] + sums["filtered"] + sums["not_memory"] + sums["lost"]
    assert sums["samples"] == sums["counted"]
    return metrics


@contextlib.contextmanager
def prometheus(folder, target):
    """Yields a function that answers a query with (labels, value) pairs."""
    job = {"job_name": "memtrace", "static_configs": [{"targets": [target]}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def ask(query):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        return [
            (r["metric"], float(r["value"][1])) for r in json.load(fetch(url))["data"]["result"]
        ]

    options = (f"--web.listen-address={address}", f"--storage.tsdb.path={folder / 'data'}")
    options += (f"--config.file={folder / 'prometheus.yml'}",)
    with running("prometheus", *options, stderr=subprocess.DEVNULL):
        yield lambda query: eventually(lambda: ask(query))


def test_prometheus_gets_the_exact_counts(tmp_path):
    command = ("sh", "-c", f"{workload('pages')} </dev/null >/dev/null; exec sleep 300")
    with serving(*IN_REGION, "--", *command) as address, prometheus(tmp_path, address) as ask:
        ask("memtrace_counted_total == 1022")
        answer = ask('sum by (page_size) (memtrace_samples_total{comm="pages", node!=""})')
        counts = {labels["page_size"]: value for labels, value in answer}
        assert counts == {"4K": PAGE_COUNTS[4096], "2M": PAGE_COUNTS[2 << 20]}
        assert ask("sum(memtrace_weighted_samples_total)") == [({}, 1022)]


def test_the_documented_query_finds_who_runs_hot_on_small_pages(tmp_path):
    query = re.search(r"```promql\n(.*?)```", (ROOT / "docs/live.md").read_text(), re.S)[1]
    with contextlib.ExitStack() as stack:
        names = [("heavy",), *((name, "light") for name in HOSTILE)]
        pids = ",".join(str(stack.enter_context(busy(*name)).pid) for name in names)
        address = stack.enter_context(serving("-e", "timer", "--freq", 997, "-p", pids))
        ask = stack.enter_context(prometheus(tmp_path, address))
        ask("count_over_time(memtrace_counted_total[1m]) > 4")
        answer = ask(query)
    assert answer[0][0]["comm"] == "heavy"
    assert {labels["comm"] for labels, _ in answer} == {"heavy", *HOSTILE.values()}


def test_series_past_the_cap_count_under_other(tmp_path):
    names = ["other", *(f"program{n}" for n in range(6))]
    for name in names:
        (tmp_path / name).symlink_to(workload("refault"))
    script = "".join(f"{tmp_path / n} {100 - at} 1 </dev/null; " for at, n in enumerate(names))
    options = (*IN_REGION, "--max-series", 3, "--", "sh", "-c", f"{script} exec sleep 300")
    with serving(*options) as address:
        series = scraped(address, sum(range(94, 101)))["samples_total"]
    counts = {sample.labels["comm"]: sample.value for sample in series}
    assert counts == {r"\x6fther": 100, "program0": 99, "program1": 98, "other": 97 + 96 + 95 + 94}


def test_by_cgroup_with_no_address_in_any_label():
    with busy("heavy") as heavy, serving("--by", "cgroup", "-e", "timer", "-p", heavy.pid) as at:
        series = scraped(at, 100)["samples_total"]
    with open("/proc/self/cgroup") as file:
        own = file.read().split("0::")[1].strip()
    assert {frozenset(s.labels) for s in series} == {
        frozenset({"event", "cgroup", "page_size", "node"})
    }
    assert {sample.labels["cgroup"] for sample in series} == {own}


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        said = memtrace("serve", "--listen", address, "--", "true", status=1).stderr
    assert (
        said
        == f"memtrace: error: cannot listen on {address}: Address already in use; change --listen\n"
    )

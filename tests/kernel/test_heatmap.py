"""memtrace heatmap: in text, and as a page in a real browser."""

import re
import shutil
import subprocess

import numpy as np

from tests.support.faults import IN_REGION, REGION, pages_in
from tests.support.harness import memtrace, workload

SYMBOL = '<img src=//x.invalid/a onerror=alert(1)></script>"&$x'


def rows_of(text):
    found = re.findall(r"^ *(0x[0-9a-f]+) \|(.*)\|$", text, re.M)
    return [(int(address, 16), cells) for address, cells in found]


def assert_is_a_diagonal(text):
    hot = [
        (a, cells.index("#"))
        for a, cells in rows_of(text)
        if a >> 32 == REGION >> 32 and "#" in cells
    ]
    assert len(hot) >= 14
    ranks = np.argsort(np.argsort([column for _, column in hot], kind="stable"))
    assert np.corrcoef(ranks, np.arange(len(hot)))[0, 1] > 0.98
    # The last step begins 1.5 s of CPU time after the first. Each end can be a column off.
    number, unit = re.search(r"^Samples in ([\d.]+)(m?s):", text, re.M).groups()
    column_ms = float(number) * {"ms": 1, "s": 1000}[unit]
    assert (hot[-1][1] - hot[0][1] + 2) * column_ms >= 1500
    assert re.search(r"^anon, pid \d+ \(moving\): ", text, re.M)


def test_a_moving_spot_is_a_diagonal_live():
    assert_is_a_diagonal(
        memtrace("heatmap", "-e", "timer", "--", workload("moving"), input="").stdout
    )


def test_and_from_a_recording(tmp_path):
    memtrace("record", "-e", "timer", "-o", tmp_path / "a", "--", workload("moving"), input="")
    assert_is_a_diagonal(memtrace("heatmap", "-i", tmp_path / "a").stdout)
    said = memtrace("heatmap", "--phys-data", "-i", tmp_path / "a", status=1).stderr
    assert "record with --phys-data" in said


def test_physical_rows_are_those_of_pagemap(tmp_path):
    options = (*IN_REGION, "--phys-data", "-o", tmp_path / "map", "--rows", 200)
    pages = pages_in(memtrace("heatmap", *options, "--", workload("pages"), input="").stdout)
    text = (tmp_path / "map").read_text()
    rows = rows_of(text)
    assert re.search(r"^node \d+: ", text, re.M) and len(pages) == 1022
    starts = np.array([address for address, _ in rows])
    expected = np.searchsorted(starts, [page.physical for page in pages], side="right") - 1
    shaded = {at for at, (_, cells) in enumerate(rows) if cells.strip()}
    assert shaded == {*expected.tolist()} or "(other)" in text


def test_the_page(tmp_path, browser):
    program = shutil.copy(workload("moving"), tmp_path / "<b>'\"&")
    subprocess.run(["objcopy", "--redefine-sym", f"work_on={SYMBOL}", program], check=True)
    page = tmp_path / "heat.html"
    memtrace("heatmap", "-e", "timer", "--freq", 4999, "--html", page, "--", program, input="")
    browser.open(page)

    text = browser.value("document.body.innerText")
    for words in (SYMBOL, "<b>'\"&", "Page sizes", "2M", "Hot data", "Findings"):
        assert words in text
    assert re.search(r"Working set\n+90% of the time at accesses goes to [0-9]+M", text)
    assert browser.value("document.querySelectorAll('.curve.wide circle').length") == 11
    assert browser.value("document.documentElement.scrollWidth <= innerWidth")
    assert (
        browser.value("document.querySelectorAll('img, b').length + document.scripts.length") == 1
    )

    browser.value("document.querySelector('canvas').scrollIntoView({block: 'center'})")
    box = browser.box("document.querySelector('canvas')")
    left, top, width, height = box["x"] + 150, box["y"], box["width"] - 150, box["height"] - 22

    def hovered(across, down):
        browser.mouse("Moved", left + across * width, top + down * height)
        return browser.value("document.querySelector('output').textContent")

    def hottest(down):
        counts = [int(hovered(x / 80, down).split()[-2]) for x in range(1, 80)]
        return counts.index(max(counts))

    assert hottest(0.1) + 8 < hottest(0.53) < hottest(0.9) - 8
    assert "(<b>'\"&)\n0x1000" in hovered(0.5, 0.5)

    def in_view():
        return int(
            browser.value("document.querySelector('.map figcaption').innerText")
            .split()[0]
            .replace(",", "")
        )

    whole = in_view()
    for kind, part in (("Pressed", 0.01), ("Moved", 0.5), ("Released", 0.5)):
        browser.mouse(kind, left + width * (0.99 if part == 0.5 else part), top + part * height)
    assert 0.35 * whole < in_view() < 0.65 * whole
    for kind in ("Pressed", "Released"):
        browser.mouse(kind, left + 9, top + 9, clicks=2)
    assert in_view() == whole

    urls = {told["request"]["url"] for told in browser.told("Network.requestWillBeSent")}
    assert urls - {"data:,"} == {page.as_uri()}
    assert browser.told("Runtime.exceptionThrown") == browser.told("Log.entryAdded") == []


def test_the_page_has_latencies_and_findings(tmp_path, browser):
    memtrace("heatmap", "-e", "faults", "--html", tmp_path / "a.html", "--", workload("churn"), 53)
    browser.open(tmp_path / "a.html")
    text = browser.value("document.body.innerText")
    assert re.search(r"%\t[0-9.]+[nu]s to [0-9.]+us\t", text) and "fault_churn: " in text

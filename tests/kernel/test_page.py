"""The page of `--html` in a real browser, at a laptop's size and a phone's."""

import re
import shutil
import subprocess

import pytest

from tests.support.harness import memtrace, memtrace_json, workload

HOSTILE = '<img src=//x.invalid/a onerror=alert(1)></script>"&$x'
SIZES = {"laptop": (1280, 650), "phone": (375, 600)}
HEADINGS = ["Findings", "Hot lines", "Flame graph", "Hot data and types", "Working set", "Heat map"]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    program = shutil.copy(workload("ledger"), folder / "<b>'\"&")
    subprocess.run(["objcopy", "--redefine-sym", f"audit={HOSTILE}", program], check=True)
    # Page faults can take a guest so long that the headline would be about time in the kernel.
    options = ("-N", "-g", "-e", "timer", "--all-user", "-o", folder / "perf.data")
    memtrace("record", *options, "--", program, 1.5)
    return folder / "perf.data"


@pytest.fixture(scope="module")
def page(recording):
    path = recording.with_name("page.html")
    printed = memtrace("report", "-i", recording, "--html", path).stdout
    assert printed.startswith("Waits for memory"), "the terminal still gets its answer"
    return path


def flame_box(name):
    buttons = "[...document.querySelectorAll('.boxes button')]"
    return f"{buttons}.find(box => box.title.startsWith('{name}'))"


def text_of(browser, selector):
    return browser.value(f"document.querySelector('{selector}').innerText")


@pytest.mark.parametrize("device", SIZES)
def test_the_answer_needs_no_scrolling_and_the_flame_graph_zooms(page, browser, device):
    width, height = SIZES[device]
    browser.resize(width, height)
    browser.open(page)
    assert text_of(browser, "h1").startswith("Waits for memory ")
    assert re.match(r"\w+.*: would gain ", text_of(browser, ".finding h3"))
    for selector in ("h1", ".finding h3", ".finding dd"):
        box = browser.box(f"document.querySelector('{selector}')")
        assert box["top"] >= 0 and box["bottom"] <= height and box["right"] <= width, selector
    assert browser.value("document.documentElement.scrollWidth") <= width

    whole, before = (browser.box(flame_box(name))["width"] for name in ("all", "settle"))
    assert 0.3 * whole < before < 0.95 * whole and browser.value(f"!!{flame_box('<img')}")
    browser.click(flame_box("settle"))
    assert browser.box(flame_box("settle"))["width"] == pytest.approx(whole, abs=1)
    assert not browser.value(f"!!{flame_box('<img')}")
    browser.click("document.querySelector('.reset')")
    assert browser.box(flame_box("settle"))["width"] == pytest.approx(before, abs=1)
    assert browser.told("Runtime.exceptionThrown") == browser.told("Log.entryAdded") == []


def test_it_says_what_the_report_says_and_names_stay_text(recording, page, browser):
    browser.open(page)
    headings = browser.value("[...document.querySelectorAll('h2')].map(each => each.innerText)")
    assert headings == [*HEADINGS, "About this run"]
    first = text_of(browser, ".lines tbody tr")
    for words in ("next_order", "ledger.c:25", "return order->next;", "order.next in "):
        assert words in first
    assert "struct order {" in text_of(browser, "#hot-data-and-types")

    rows = memtrace_json("report", "-i", recording, "--sort", "stack")["rows"]
    waits = sum(row["wait_ns"] for row in rows if HOSTILE in (row["stack"] or ()))
    share = 100 * waits / sum(row["wait_ns"] for row in rows)
    browser.value("document.querySelector('input').focus()")
    browser.call("Input.insertText", text="ONERROR")
    matches = re.match(r"Matches: ([\d.]+)% of the waiting", text_of(browser, ".flame figcaption"))
    assert float(matches[1]) == pytest.approx(share, abs=0.06)
    browser.click(flame_box("<img"))
    assert browser.value(f"{flame_box('<img')}.textContent") == HOSTILE
    assert "<b>'\"&" in browser.value("document.title") and "<b>'\"&" in text_of(browser, "header")
    assert browser.value("document.querySelectorAll('img, b, script').length") == 1
    urls = {told["request"]["url"] for told in browser.told("Network.requestWillBeSent")}
    assert urls - {"data:,"} == {page.as_uri()}
    assert browser.told("Runtime.exceptionThrown") == browser.told("Log.entryAdded") == []


def test_advise_writes_the_same_page_and_prints_what_it_would_without(recording, page, tmp_path):
    with_page = memtrace("advise", "-i", recording, "--html", tmp_path / "page.html").stdout
    assert with_page == memtrace("advise", "-i", recording).stdout
    assert (tmp_path / "page.html").read_text() == page.read_text()


@pytest.mark.parametrize("command", ["advise", "heatmap"])
def test_every_commands_page_has_the_lines_of_the_c_library(command, tmp_path):
    path = tmp_path / "perf.data"
    options = ("-N", "-e", "timer", "--all-user", "-o", path)
    memtrace("record", *options, "--", workload("alloc_free"), 1, 300_000)
    expected = memtrace("report", "-i", path, "--html", "-").stdout
    assert re.search(r"malloc\.c:\d+", expected)
    assert memtrace(command, "-i", path, "--html", "-").stdout == expected


def test_a_live_run_has_a_flame_graph_and_keeps_stdout_for_the_page():
    said = memtrace("--html", "-", "--", workload("ledger"), 0.5).stdout
    assert said.startswith("<!doctype html>") and said.endswith("</html>\n")
    assert "data-flame=" in said and "data-map=" in said and "order.next in " in said

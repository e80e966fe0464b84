"""memtop in a real terminal."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.support.busy import HOSTILE, HOT_PAGE, ON_HUGE, busy
from tests.support.harness import MEMTRACE
from tests.support.memtop_frames import rows_in
from tests.support.tmux import Tmux


@pytest.fixture
def tmux(tmp_path):
    with contextlib.closing(Tmux(tmp_path)) as terminal:
        yield terminal


@pytest.fixture(scope="module")
def pair():
    with busy("light", "light") as light, busy("heavy") as heavy:
        yield f"{light.pid},{heavy.pid}"


def start(tmux, pids, *before):
    tmux.run(*before, *MEMTRACE, "top", "-e", "timer", "-d", 0.25, "-p", pids)
    return tmux.wait_for(lambda lines: len(rows_in(lines)) == pids.count(",") + 1)


def cpu_seconds(pids):
    files = (Path(f"/proc/{pid}/schedstat") for pid in pids.split(","))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def names(lines):
    return [row["COMMAND"] for row in rows_in(lines)]


def total(lines):
    found = re.search(r"samples/s \(([0-9,]+) in all", lines[1])
    return int(found[1].replace(",", "")) if found else 0


def test_from_the_busiest_process_to_its_hot_page_and_function(tmux, pair):
    start(tmux, pair)
    lines = tmux.wait_for(lambda lines: total(lines) > 2000)
    assert "source timer" in lines[0] and re.search(r"lost 0 .*own CPU [0-9.]+%", lines[1])
    assert lines[2].startswith("Waits for memory") and "." in (lines[2][-1], lines[3][-1])
    heavy, light = rows_in(lines)
    assert (heavy["COMMAND"], light["COMMAND"]) == ("heavy", "light")
    assert 68 <= int(heavy["HUGE"].strip("%")) <= 82
    assert 64 <= float(heavy["RSS"].strip("M")) < 70
    assert ("REMOTE" in heavy) == Path("/sys/devices/system/node/node1").exists()

    tmux.press("Enter")
    mapping = rows_in(tmux.wait_for("MAPPING")[5:])[0]
    assert (mapping["START"], mapping["SIZE"], mapping["HUGE"]) == (hex(ON_HUGE), "32M", "100%")

    tmux.press("Enter")
    lines = tmux.wait_for("OBJECT")
    page = rows_in(lines)[0]
    assert (page["PAGE"], page["SIZE"], page["FUNCTION"]) == (hex(HOT_PAGE), "2M", "hammer")
    assert [row["FUNCTION"] for row in rows_in(lines[lines.index("") :])] == ["hammer", "roam"]

    tmux.press("Escape", "BSpace")
    tmux.wait_for("[1 processes]")


def test_views(tmux, pair):
    start(tmux, pair)
    tmux.wait_for(lambda lines: total(lines) > 1000)  # so that the first, deferred ones are few
    tmux.press("2")
    assert [row["SIZE"] for row in rows_in(tmux.wait_for("[2 sizes]"))][:2] == ["2M", "4K"]
    tmux.press("3")
    functions = [row["FUNCTION"] for row in rows_in(tmux.wait_for("[3 functions]"))]
    assert {*functions[:2]} == {"hammer", "roam"}
    tmux.press("Tab")
    lines = tmux.wait_for("[4 physical]")
    node, strip = lines[next(at for at, line in enumerate(lines) if "[4 " in line) + 1 :][:2]
    assert node.startswith("node 0: ") and len(strip) == 80 and "█" in strip
    assert names(lines)[0] == "heavy"
    tmux.press("5")
    # The function is the program's innermost one, although it was inlined into `hammer`.
    tmux.wait_for(lambda lines: any(r.get("FUNCTION") == "add_at_random" for r in rows_in(lines)))
    tmux.wait_for("| __atomic_fetch_add(")
    assert "[5 lines]" in "".join(tmux.lines())


def test_sort_filter_and_moving(tmux, pair):
    start(tmux, pair)
    tmux.press("<", "<")
    assert names(tmux.wait_for("PID*")) == ["light", "heavy"]
    tmux.press("s")
    assert names(tmux.wait_for("COMMAND*")) == ["heavy", "light"]
    tmux.press("Down")
    tmux.wait_for(lambda lines: [row["chosen"] for row in rows_in(lines)] == [False, True])
    tmux.press("Home")
    tmux.wait_for(lambda lines: [row["chosen"] for row in rows_in(lines)] == [True, False])
    tmux.press("/", "LIGx", "BSpace", "Enter")
    tmux.wait_for(lambda lines: names(lines) == ["light"] and "filter: LIG" in lines[3])
    tmux.press("Escape")
    tmux.wait_for(lambda lines: len(names(lines)) == 2)


def test_pause_reset_interval_and_help(tmux, pair):
    start(tmux, pair)
    tmux.press("p")
    paused = tmux.wait_for("PAUSED")
    began = cpu_seconds(pair)
    tmux.wait_for(lambda _: cpu_seconds(pair) > began + 2)
    assert tmux.lines() == paused
    tmux.press("p")
    counted = total(tmux.wait_for("every 0.25s"))
    assert counted > total(paused) + 400  # counting went on
    tmux.press("r")
    tmux.wait_for(lambda lines: 0 < total(lines) < counted)
    tmux.press("d", "abc", "Enter")
    tmux.wait_for("the interval is from")
    tmux.press("d", "30", "Enter", "+")
    tmux.wait_for("every 60s")
    tmux.wait_for(lambda lines: time.sleep(2) or tmux.lines() == lines)  # no more frames come
    tmux.press("h")
    said = "\n".join(tmux.wait_for("any key returns"))
    assert all(word in said for word in ("physical memory", "counting goes on", "summed"))
    assert "LATENCY are probed" in said and "source has none" not in said
    is_off = Path("/proc/sys/kernel/task_delayacct").read_text() == "0\n"
    assert ("delay accounting is off" in said) == is_off


def test_it_follows_the_size_of_the_window(tmux, pair):
    assert "SWAPIN" not in start(tmux, pair)[3]
    tmux.do("resize-window", "-x", 160, "-y", 50)
    assert "q quit" in tmux.wait_for("SWAPIN")[49]
    tmux.do("resize-window", "-x", 12, "-y", 3)
    time.sleep(0.3)
    tmux.do("resize-window", "-x", 80, "-y", 24)
    tmux.wait_for(lambda lines: len(names(lines)) == 2 and "q quit" in lines[23])


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour(tmux, pair, no_color):
    start(tmux, pair, "env", *["NO_COLOR=1"] * bool(no_color))
    coloured = re.search(r"\x1b\[([0-9]+;)*(3[0-8]|4[0-8])[;m]", "".join(tmux.lines("-e")))
    assert bool(coloured) != bool(no_color)


@pytest.mark.parametrize("ending", ["q", "C-c", "SIGTERM", "SIGQUIT", "SIGHUP", "C-z", "exit"])
def test_the_terminal_is_restored(tmux, tmp_path, ending):
    """bash would mend the modes by itself, so a plain script looks at them."""
    modes = f'trap : INT; stty -g > {tmp_path}/before; "$@"; stty -g > {tmp_path}/after; echo over'
    with busy("heavy") as heavy:
        start(tmux, str(heavy.pid), "sh", "-c", modes, "sh")
        assert (tmux.state("alternate_on"), tmux.state("cursor_flag")) == ("1", "0")
        pid = tmux.state("pane_pid")
        for _ in range(2):
            pid = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        if ending == "exit":
            heavy.kill()
        elif ending.startswith("SIG"):
            os.kill(int(pid), getattr(signal, ending))
        else:
            tmux.press(ending)
        if ending == "C-z":
            tmux.wait_for(lambda _: tmux.state("alternate_on") == "0")
            tmux.press("fg", "Enter")
            tmux.wait_for("q quit")
            tmux.press("q")
        lines = tmux.wait_for(lambda lines: "over" in lines)
    assert (tmux.state("alternate_on"), tmux.state("cursor_flag")) == ("0", "1")
    assert (tmp_path / "before").read_text() == (tmp_path / "after").read_text()
    assert not any("Traceback" in line for line in lines)


def test_hostile_names_are_text(tmux):
    tmux.do("resize-window", "-x", 160, "-y", 50)
    title = tmux.state("pane_title")
    with contextlib.ExitStack() as stack:
        pids = [stack.enter_context(busy(name)).pid for name in HOSTILE]
        assert {*names(start(tmux, ",".join(map(str, pids))))} == {*HOSTILE.values()}
        tmux.press("p", "Enter")
        assert tmux.wait_for("MAPPING")[3].split(maxsplit=1)[1] in HOSTILE.values()
        tmux.press("4")
        assert {*names(tmux.wait_for("[4 physical]"))} <= {*HOSTILE.values()}
    assert tmux.state("pane_title") == title


def test_a_commands_output_waits_until_the_screen_is_given_back(tmux):
    tmux.run(
        *MEMTRACE, "top", "-e", "faults", "-d", 0.2, "--", "sh", "-c", "echo he''llo; sleep 60"
    )
    assert "hello" not in tmux.wait_for("own CPU")
    tmux.press("q")
    tmux.wait_for(lambda lines: "hello" in lines)

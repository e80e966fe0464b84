"""The default report in a real terminal: what is still in sight once the command has ended."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.harness import MEMTRACE, ROOT, memtrace, running, workload
from tests.support.programs import redis
from tests.support.tmux import Tmux

FAULTS = ("-e", "faults", "-c", 1, "--no-weight")
SOURCE = (ROOT / "tests" / "workloads" / "orders.c").read_text().splitlines()
FIRST, SECOND = (number for number, line in enumerate(SOURCE, 1) if line.endswith(" line */"))
HEADLINE = r"(?m)^(Spends \d+%|Waits for|Does not wait|(Cannot|Too few samples to) tell whether)"


@pytest.fixture
def terminal(tmp_path):
    with contextlib.closing(Tmux(tmp_path)) as terminal:
        yield terminal


def screen_after(terminal, *args, size=(80, 24), typed=None):
    """What is in sight when the prompt is back, with the lines that the terminal wrapped joined."""
    terminal.do("resize-window", "-x", size[0], "-y", size[1])
    mark = f"{os.urandom(4).hex()}:"
    line = typed or shlex.join(map(str, (*MEMTRACE, *args)))
    terminal.do("send-keys", "-l", f"clear; {line}; PS1={mark}$?")
    terminal.press("Enter")
    lines = terminal.wait_for(lambda lines: any(re.match(rf"{mark}\d", it) for it in lines), 180)
    assert f"{mark}0" in lines, "\n".join(lines)
    return "\n".join(line.rstrip() for line in terminal.lines("-J"))


def next_of(screen):
    return re.search(r"(?m)^Next: (.*)", screen)[1]


def thrice(program):
    """Each run has the program at another address, and has long gone by the end."""
    return "--", "sh", "-c", 'for n in 1 2 3; do "$0"; done', program


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    path = tmp_path_factory.mktemp("orders") / "perf.data"
    memtrace("record", *FAULTS, "--data-page-size", "-o", path, *thrice(workload("orders")))
    return path


def test_redis_under_load(terminal, tmp_path):
    with redis(tmp_path, keys=500_000) as pid:
        screen = screen_after(terminal, "-e", "timer", "-p", pid, "--duration", 3)
    assert re.search(HEADLINE, screen), screen
    assert re.search(r"(?m)^ +\d+%  dictFind(ByHash)? +redis-server +anon", screen), screen
    assert re.search(r"(?m)^Page sizes: (4K|2M) \d+%", screen)
    assert f" -p {pid} -e timer --duration " in next_of(screen)
    assert "redis-check-rdb" not in screen[re.search(HEADLINE, screen).start() :], screen
    assert all(float(share) >= 2 for share in re.findall(r"(?m)^ +(\d+\.\d\d)% ", screen)), screen


@pytest.mark.parametrize("way", ["live", "file"])
def test_lines_and_members(terminal, orders, way):
    target = ("-i", orders) if way == "file" else (*FAULTS, *thrice(workload("orders")))
    screen = screen_after(terminal, *target)
    total = int(re.search(r"([\d,]+) samples of faults", screen)[1].replace(",", ""))
    rows = [line.split() for line in screen.splitlines()]
    for faults, code, data in (
        (1009, f"set_prices orders.c:{FIRST}", "order.price in anon"),
        (503, f"fill_shelves orders.c:{SECOND}", "shelf.stock in shelves"),
    ):
        share = f"{3 * faults / total:.0%}"
        assert f"{share} {code} {data}".split() in rows, screen
        assert f"{share} {data}".split() in rows, screen
    assert "Page sizes: 4K " in screen
    assert f"| {SOURCE[FIRST - 1].strip()}" in screen


def test_the_code_is_ranked_by_its_waiting(terminal):
    screen = screen_after(terminal, "-e", "timer", "--", workload("halves"), 2)
    share, name = re.search(
        r"(?m)^Of wait +Function.*\n +(\d+)% +(\w+) +halves.c:", screen
    ).groups()
    assert name == "far" and int(share) > 70, screen


def test_without_debug_information_none_is_read(terminal, tmp_path):
    trace = ("strace", "-f", "-e", "trace=execve", "-o", tmp_path / "trace")
    script = ("sh", "-c", 'for n in 1 2 3 4 5; do /bin/true; done; "$0"')  # much of it is glibc's
    memtrace("record", *FAULTS, "-o", tmp_path / "perf.data", *script, workload("orders", "-g0"))
    typed = shlex.join(map(str, (*trace, *MEMTRACE, "-i", tmp_path / "perf.data")))
    screen = screen_after(terminal, typed=typed)
    assert re.search(r"%  set_prices +orders +anon\n.*%  fill_shelves +orders +shelves", screen)
    assert "Lines need debug information for orders." in screen.replace("\n# ", " ")
    assert (tmp_path / "trace").read_text().count(f'execve("{sys.executable}"') == 1


@pytest.mark.parametrize("size", [(40, 24), (60, 14), (34, 12), (200, 60)])
def test_other_sizes(terminal, orders, size):
    screen = screen_after(terminal, "-i", orders, size=size)
    assert re.search(r"(?s)samples of faults.*% +set_prices.*order\.price.*Next: ", screen), screen
    own = screen[screen.index("samples of faults") :].splitlines()
    assert all(len(line) <= size[0] or "Next: " in line for line in own), screen


@pytest.mark.parametrize("options", [["--phys-data"], ["--sort", "sym"], ["--csv", "-g"], ["-x,"]])
def test_other_forms_are_as_in_a_pipe(orders, options):
    environment = os.environ | {"COLUMNS": "100"}
    piped = memtrace("-i", orders, *options, env=environment).stdout
    ours, theirs = os.openpty()
    command = (*MEMTRACE, "-i", orders, *options)
    with running(*command, stdout=theirs, env=environment), open(ours, "rb", 0) as stream:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while piece := stream.read(4096):
                shown += piece
    assert shown.decode().replace("\r\n", "\n") == piped and "Next: " not in piped


def test_a_stated_number_of_rows_gets_the_usual_table(terminal, orders):
    screen = screen_after(terminal, "-i", orders, "--top", 20, size=(120, 70))
    piped = memtrace("-i", orders, env=os.environ | {"COLUMNS": "120"}).stdout
    table = piped[piped.rindex("\nOverhead") :]
    assert piped.index(" samples of faults") < piped.index("Next: ") < piped.index(table)
    assert screen.index("Next: ") < screen.index(table.rstrip()) and table.count("%  ") == 20


def test_the_next_command_runs_as_printed(terminal, tmp_path):
    program = tmp_path / "it's $(odd) !! \x1b[2J é"
    shutil.copy(workload("orders"), program)
    script = tmp_path / "first"
    command = (*MEMTRACE, *FAULTS, "--filter", "sym == set_prices", "--", program, "-x")
    script.write_text(shlex.join(map(str, command)))
    printed = next_of(screen_after(terminal, typed=f"sh {script}"))
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {printed}"], text=True)
    selection = ["-e", "faults", "--filter", "sym == set_prices"]
    wanted = [*MEMTRACE, "advise", "-c", "1", *selection, "--", str(program), "-x"]
    assert words.split("\0")[:-1] == wanted
    assert "= 1,009 counted" in screen_after(terminal, typed=printed, size=(100, 100))


def test_too_few_samples_lead_to_a_longer_run(terminal):
    with running("sh", "-c", "while :; do :; done") as busy:
        screen = screen_after(terminal, "-e", "timer", "-p", busy.pid, "--duration", 0.05)
    if "no samples" not in screen:  # as on a machine that is too busy to run it meanwhile
        assert "Too few samples to tell" in screen
        assert next_of(screen).endswith(f"memtrace -p {busy.pid} -e timer --duration 10")


@pytest.mark.parametrize("name", ["watchpoint", "made-up", "timer", "lossy"])
def test_every_source_has_an_answer_and_a_next_command(terminal, name):
    screen = screen_after(terminal, "-i", ROOT / "tests" / "compat" / "recordings" / f"{name}.data")
    assert re.search(r"(?s)\d samples of .*Overhead +Function.*Source: ", screen), screen
    subprocess.run(["bash", "-c", next_of(screen)], check=True, capture_output=True)


def test_a_long_name_gives_way_to_its_line_and_data(terminal):
    program = workload("orders", f"-Dset_prices=set_{'many_' * 30}prices")
    screen = screen_after(terminal, *FAULTS, "--", program)
    row = rf"%  set_many\w+…  orders\.c:{FIRST}  order\.price in anon\n"
    assert re.search(rf"Overhead +Function +Where +Mostly on\n +\d+{row}", screen), screen

"""Every released command, option, key, filter and member, on recordings."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import memtrace
from tests.compat.comparing import CHECKS
from tests.compat.running import RECORDINGS, counted, frozen, output_of, run, status_with
from tests.support.harness import ROOT

OPTIONS = frozen("options")
COMMANDS = sorted({command for command, _, _ in OPTIONS})
MADE_UP = "-i @made-up --symfs @symfs"
MADE_UP_SAMPLES = 196
USAGE = 2


@pytest.mark.parametrize("entry", frozen("answers"), ids=lambda entry: entry["lines"][0])
def test_the_answer_is_the_released_one(entry):
    for line in entry["lines"]:
        print("memtrace", line)
        CHECKS[entry["form"]](output_of(line), entry["answer"])


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "doctor"])
def test_every_spelling_of_every_option_is_accepted(command):
    assert status_with(command, "--no-such-option") == USAGE
    options = [
        shlex.join([spelling, *value])
        for name, spellings, value in OPTIONS
        if name == command
        for spelling in spellings
    ]
    assert [option for option in options if status_with(command, option) == USAGE] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command):
    for option in ("-h", "--help"):
        assert "--help" in output_of(f"{command} {option}")


def test_version():
    assert re.match(r"memtrace \d+\.\d+", output_of("--version"))


def test_both_programs_are_installed():
    scripts = (ROOT / "pyproject.toml").read_text().partition("[project.scripts]")[2]
    assert {"memtrace", "memtop"} <= set(re.findall(r"^(\w+) =", scripts.split("\n[")[0], re.M))


def samples_taken(command, selection):
    line = f"{command} {MADE_UP} {selection}"
    if command == "record":
        output_of(f"{line} -o copy.data")
        return len(memtrace.read("copy.data", "pid")["pid"])
    if command == "script":
        return len(output_of(f"{line} -F tid").splitlines())
    if command == "dump":
        return output_of(line).count("PERF_RECORD_SAMPLE")
    return counted(line)


@pytest.mark.parametrize(
    "command", ["", "report", "hist --by pid", "advise", "record", "script", "dump"]
)
def test_targets_select_the_same_samples(command):
    then = frozen("selections")
    assert {selection: samples_taken(command, selection) for selection in then} == then


def test_every_filter_term_and_value():
    wrong = []
    for expression, name, then in frozen("filters"):
        status, output = run(f"hist --by event -i @{name} --filter '{expression}' --json")
        now = json.loads(output)["accounting"]["counted"] if status == 0 else None
        if then is None:  # no recording has the field, and the live tests use it
            holds = status != USAGE
        elif re.match(r"(mem_d)?tlb ==", expression):
            # A TLB result is a set of flags, which a word may come to match in part.
            holds = now is not None and then <= now < MADE_UP_SAMPLES
        else:
            holds = now == then
        if not holds:
            wrong.append((expression, status, now, then))
    assert wrong == []


@pytest.mark.parametrize("option", ["-o", "--output"])
@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} {MADE_UP} --json" for command in ("", "report", "hist --by sym", "advise")),
        *(f"{command} {MADE_UP}" for command in ("script", "dump", "heatmap")),
        "diff @faults @pipe --csv",
    ],
)
def test_output_goes_to_a_file(line, option):
    assert output_of(f"{line} {option} out") == ""
    assert Path("out").read_text() == output_of(line) == output_of(f"{line} {option} -") != ""


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} {MADE_UP}" for command in ("report -s mem", "hist --by mem", "advise")),
        "diff @made-up @made-up --by mem",
    ],
)
def test_top_limits_a_table_but_not_json(line):
    assert len(output_of(f"{line} --top 1")) < len(output_of(f"{line} --top 0"))
    assert output_of(f"{line} --top 1 --json") == output_of(f"{line} --json")


def test_the_default_file_is_perf_data():
    shutil.copy(RECORDINGS["made-up"], "perf.data")
    assert counted("report") == len(output_of("script").splitlines()) == MADE_UP_SAMPLES
    assert output_of("dump") == output_of("dump -i perf.data")
    output_of("record -i @faults")
    assert counted("report") == counted("report -i @faults")
    assert Path("perf.data.old").read_bytes() == RECORDINGS["made-up"].read_bytes()
    assert Path("perf.data").stat().st_mode & 0o777 == 0o600


def test_options_may_come_before_the_command_as_in_perf_mem():
    assert counted(f"-t store report {MADE_UP}") == frozen("selections")["-t store"]


@pytest.mark.parametrize("time", ["0.5", "5e-1", "500ms", "0.5s", "1m", "1min", "1h"])
def test_ways_to_give_a_time(time):
    lines = output_of(f"hist --by pid --interval {time} --json {MADE_UP}").splitlines()
    assert len(lines) == (1 if time.startswith("1") else 2)


@pytest.mark.parametrize(
    "option", ["--phys-data", "--interval 0.2", "--bucket 1G", "--rows 4", "-p 200"]
)
def test_heatmap_options_change_the_map(option):
    assert output_of(f"heatmap {MADE_UP} {option}") != output_of(f"heatmap {MADE_UP}")


def test_heatmap_writes_a_page():
    output_of(f"heatmap {MADE_UP} --html page.html")
    page = Path("page.html").read_text()
    assert "<html" in page and "wander" in page


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("hist --by pid -i @faults --filter 'pid == 0'", 0),
        ("report -i missing.data", 1),
        ("report", 1),
        ("script -F phys_addr -i @pipe", 1),
        ("hist -i @faults", 2),
        ("hist --by no_such_key -i @faults", 2),
        ("report -i @faults --filter 'pid =='", 2),
        ("report -i @faults --json --csv", 2),
        ("diff @faults", 2),
        ("doctor --no-such-option", 2),
    ],
)
def test_exit_status(line, status, capfd):
    now, output = run(line)
    assert now == status
    if status:
        assert output == ""
        assert capfd.readouterr().err.count("memtrace: error:") == 1

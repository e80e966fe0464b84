"""A command line as people type it means the same as its clean form."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.cli import options
from memtrace.cli.main import COMMANDS, _parse, main
from memtrace.model.errors import UsageError
from memtrace.model.fields import parse_keys
from memtrace.model.units import format_size, parse_size


def meaning(line):
    args = _parse(shlex.split(line))
    if getattr(args, "filter", None):
        args.filter = options.filter_of(args)
    for name in ("by", "sort"):
        if isinstance(getattr(args, name, None), list):
            setattr(args, name, parse_keys(",".join(getattr(args, name))))
    return vars(args)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("REPORT --Order WAIT --JSON", "report --order wait --json"),
        ("types --order ' Wait,'", "types --order wait"),
        ("top --view Functions -d '500 ms'", "top --view functions -d 0.5"),
        ("-e 'TIMER ' -t Loads,", "-e timer -t load"),
        ("-e MEM:0xAB00/8:RW", "-e mem:0xab00/8:rw"),
        ("--allocations=1.5MB", "--allocations=1572864"),
        ("--allocations 1.5 MB ls", "--allocations=1572864 -- ls"),
        ("--allocations ls --allocations", "--allocations=0 -- ls --allocations"),
        ("-gp 1 --allocations ls", "-g -p 1 --allocations=0 -- ls"),
        ("--allocations=64B", "--allocations=64"),
        ("--bucket 0.5M --ring-size 2 MiB", "--bucket 524288 --ring-size 2097152"),
        ("--bucket '4,096 bytes'", "--bucket 4096"),
        ("--duration 1m30s", "--duration 90"),
        ("--duration 2 Minutes ls", "--duration 120 -- ls"),
        ("--duration=10sec,", "--duration 10"),
        ("-F 1.5kHz --ldlat 30 cycles", "-F 1500 --ldlat 30"),
        ("-F 997 Hz", "-F 997"),
        ("-c 1e6 --top +5 --max-rows 10,000", "-c 1000000 --top 5 --max-rows 10000"),
        ("--map-entries 64Ki --max-blocks 1_000", "--map-entries 65536 --max-blocks 1000"),
        ("-C '0 - 2, 4,'", "-C 0,1,2,4"),
        ("hist -p 12, 34 , 56, --by PID, comm", "hist -p 12,34,56 --by pid,comm"),
        ("hist -gp12, 34 --by=pid, sym, ./run", "hist -g -p 12,34 --by pid,sym -- ./run"),
        ("diff a b --by sym, dso", "diff a b --by sym,dso"),
        ("--filter 'PAGE_SIZE == 2 MB, '", "--filter page_size==2097152"),
        ("--filter 'addr > 1.5g'", "--filter addr>0x60000000"),
        ("-x , ls", "-x, -- ls"),
        ("ls --JSON -p 1, 2", "-- ls --JSON -p 1, 2"),
    ],
)
def test_it_means_the_same(typed, clean):
    assert meaning(typed) == meaning(clean)


@pytest.mark.parametrize(
    "line",
    [
        "--allocations=1.5",
        "--bucket 1.5M",
        "--duration 1,5",
        "--duration 5parsecs",
        "--duration 1m30",
        "--top 1.5",
        "--top 1,00",
        "-c 1ms",
        "--order wai",
        "-e ,",
        "-C 3-",
    ],
)
def test_what_is_unclear_is_refused(line):
    with pytest.raises(UsageError, match="argument"):
        meaning(line)


@given(st.integers(0, 1 << 50))
def test_a_printed_size_is_accepted(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@given(st.sampled_from(["--duration", "--top", "--bucket", "-F", "-C", "-e"]), st.text(max_size=8))
def test_any_value_is_accepted_or_refused_with_a_message(option, text):
    try:
        assert _parse(["report", option, f" {text}"]).subcommand == "report"
    except UsageError as error:
        assert "argument" in str(error)


def printed(capsys, *words):
    assert main(list(words)) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_a_command(command, capsys):
    assert printed(capsys, "help", command.upper()) == printed(capsys, command, "--help")


def test_the_other_ways_to_ask_for_help(capsys):
    assert printed(capsys, "help") == printed(capsys, "--help")
    assert printed(capsys, "advise", "help") == printed(capsys, "advise", "--help")
    assert printed(capsys, "help", "keys") == options.keys_help() + "\n"
    assert main(["help", "advice"]) == 2
    assert "did you mean 'advise'" in capsys.readouterr().err

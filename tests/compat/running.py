"""memtrace from the outside. Only `main` is imported, since a process for each call is slow."""

import contextlib
import json
import os
import shlex
import tempfile
from pathlib import Path

from memtrace.cli.main import main

HERE = Path(__file__).resolve().parent
SYMFS = HERE / "symfs"
RECORDINGS = {path.stem: path for path in sorted(HERE.glob("recordings/*.data"))}
RECORDINGS_0_2 = {path.stem: path for path in sorted(HERE.glob("recordings/0.2.0/*.data"))}


def frozen(name):
    """What the release gave, from a file in released/."""
    return json.loads((HERE / "released" / f"{name}.json").read_text())


def words_of(line):
    """A command line's words. @NAME stands for that recording, and @symfs for its binaries."""
    paths = RECORDINGS | RECORDINGS_0_2 | {"symfs": SYMFS}
    places = {f"@{name}": str(path) for name, path in paths.items()}
    return [places.get(word, word) for word in shlex.split(line)]


def run(line):
    """The exit status of `memtrace LINE`, and its stdout, however that was written."""
    saved = os.dup(1)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 1)
        try:
            with open(1, "w", closefd=False) as stdout, contextlib.redirect_stdout(stdout):
                status = main(words_of(line))
        finally:
            os.dup2(saved, 1)
            os.close(saved)
        file.seek(0)
        return status, file.read()


def output_of(line):
    """The stdout of a command that must succeed."""
    status, output = run(line)
    assert status == 0, f"memtrace {line}"
    return output


def counted(line):
    """How many samples a command with --json counts."""
    return json.loads(output_of(f"{line} --json"))["accounting"]["counted"]


def status_with(command, option):
    """Nothing is sampled: a live command stops at a program that does not exist."""
    if command == "diff":
        return run(f"diff @faults @pipe {option}")[0]
    required = "--by pid" if command == "hist" else ""
    if option.split()[0] in ("-i", "--input", "--symfs"):
        return run(f"{command} {required} -i @faults {option}")[0]
    source = "hardware" if option.startswith("--ldlat") else "faults"
    return run(f"{command} {required} -e {source} {option} -- /no/such/program")[0]


def plain(columns):
    """The result of memtrace.read, in JSON's types."""
    members = ("source", "weight_units", "accounting", "exit_status")
    result = {name: getattr(columns, name) for name in members}
    result["columns"] = {name: column.tolist() for name, column in columns.items()}
    return json.loads(json.dumps(result))

"""Sampling the faults of many small programs in one run: live, or in either tool's recording."""

import json
import os
import re
import shlex
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.faults import REGION
from tests.support.harness import checked, memtrace

WAYS = ("live", "memtrace record", "perf record")
KEYS = ("--by", "comm,page,sym,dso,mapping,data_sym", "--json")
FAULTS = ("-e", "faults", "--all-user")
PERF_RECORD = ("perf", "record", "-q", "-e", "page-faults:u", "-c", "1", "-d", "-o", "perf.data")


@dataclass
class Named:
    """The rows of a report by KEYS, and the messages that came with it."""

    rows: list
    said: str  # on stderr

    def count(self, comm, *keys, in_region=True):
        """A program's samples by these keys."""
        counts = Counter()
        for row in self.rows:
            if row["comm"] == comm and in_region == (0 <= int(row["page"], 16) - REGION < REGION):
                key = tuple(row[key] for key in keys)
                counts[key if len(keys) > 1 else key[0]] += row["samples"]
        return dict(counts)


def at_home(folder):
    """Options for a command that is to have its build-id cache in `folder`."""
    variables = os.environ | {"HOME": str(folder), "PERF_BUILDID_DIR": ""}
    return {"cwd": folder, "env": variables, "stdin": subprocess.DEVNULL}


def named(done):
    return Named(checked(json.loads(done.stdout))["rows"], done.stderr)


def read_names(folder, *options, **settings):
    """Report on the perf.data in `folder`."""
    return named(memtrace("hist", *KEYS, "-i", "perf.data", *options, **at_home(folder) | settings))


def remove_maps(said):
    """Delete the perf maps that workloads/compiler.c announced on stderr."""
    for path in re.findall(r"map (/tmp/perf-\d+\.map)", said):
        Path(path).unlink(missing_ok=True)


def sampled(way, folder, script):
    """Run a shell script in `folder`. memtrace's recording is read without its perf maps."""
    command, options = ("--", "sh", "-c", script), at_home(folder)
    if way == "live":
        done = memtrace("hist", *KEYS, *FAULTS, *command, **options)
    elif way == "perf record":
        record = (*PERF_RECORD, "-N", *command)
        done = subprocess.run(record, capture_output=True, text=True, check=True, **options)
    else:
        done = memtrace("record", *FAULTS, *command, **options)
        remove_maps(done.stderr)
        for dump in folder.glob("jit-*.dump"):
            dump.unlink()
    try:
        return named(done) if way == "live" else read_names(folder)
    finally:
        remove_maps(done.stderr)


def side_by_side(commands):
    """A script that runs them all at once."""
    return "".join(f"{shlex.join(map(str, command))} & " for command in commands) + "wait"

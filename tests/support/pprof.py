"""Reads a profile with `go tool pprof`, which is the format's reference reader."""

import re
import subprocess


def _pprof(path, *options):
    command = ["go", "tool", "pprof", *options, path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return done.stdout


def top_lines(path, *options):
    """The total, and the flat and cumulative values for each "function file:line"."""
    text = _pprof(path, "-top", "-lines", "-unit=ns", "-nodefraction=0", *options)
    rows = re.findall(
        r"^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+% +(.*?)(?: \(inline\))?$", text, re.M
    )
    values = {re.sub(r" /\S*/", " ", name): (int(flat), int(cum)) for flat, cum, name in rows}
    return int(re.search(r"of (\d+)\w* total", text)[1]), values


def sample_types(path):
    """The "name/unit" of each sample type. The default ends in "[dflt]"."""
    return re.search(r"^Samples:\n(.*)", _pprof(path, "-raw"), re.M)[1].split()

"""How often advise finds a line that two CPUs share, and how often it invents one."""

import itertools
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MEMTRACE, Result
from tests.support.harness import workload

_RUNS = 20
_VERDICTS = {8: "false", 0: "true", 128: None}  # by the distance between the two counters
_KINDS = tuple(itertools.product(("atomic", "plain"), ("threads", "processes")))


def _verdicts(stride: int, how: str, who: str) -> list[str | None]:
    target = ("--", workload("sharing"), stride, how, who)
    command = [*MEMTRACE, "advise", "-e", "timer", "--json", *map(str, target)]
    advice = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [each["sharing"] for each in advice["findings"] if each["kind"] == "contended_line"]


def run(_scratch: Path) -> Iterator[Result]:
    """Each run samples two counters on two CPUs for a second."""
    for (how, who), (stride, truth) in itertools.product(_KINDS, _VERDICTS.items()):
        runs = [_verdicts(stride, how, who) for _ in range(_RUNS)]
        if truth:
            what = f"runs of {_RUNS} that find {truth} sharing: {how}, {who}"
            yield Result(what, runs.count([truth]), at_least=_RUNS - 1)
        else:
            what = f"runs of {_RUNS} with a finding on the padded twin: {how}, {who}"
            yield Result(what, _RUNS - runs.count([]), at_most=0)

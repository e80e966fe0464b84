"""Running workloads/phases.c, whose phases time themselves."""

from collections import namedtuple

from tests.support.faults import attached
from tests.support.harness import workload

Phase = namedtuple("Phase", "start end nanoseconds rounds")


def phases_in(output):
    lines = (line.split() for line in output.splitlines())
    return {
        words[0]: Phase(*(int(word, 0) for word in words[1:]))
        for words in lines
        if len(words) == 5 and words[1].startswith("0x")
    }


def timed(options, seconds, *names, compiler="gcc"):
    """The JSON of `memtrace hist -e timer -W` for some phases, and each phase's own figures."""
    program = workload("phases", compiler=compiler)
    report, output = attached(("hist", "-e", "timer", "-W", *options), program, seconds, *names)
    return report, phases_in(output)


def rows_in(report, phase, key="page"):
    return [r for r in report["rows"] if r[key] and phase.start <= int(r[key], 16) < phase.end]

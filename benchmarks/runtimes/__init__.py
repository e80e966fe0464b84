"""Lines and classes in Python and Java: their accuracy and their cost.

MEMTRACE_PYTHONS and MEMTRACE_JAVAS list the commands to measure, with spaces between them. The
defaults are Debian's. MEMTRACE_PARTS chooses among accuracy, pandas, remedies and cost for Python,
and java_accuracy, java_remedies and java_cost. The programs named shop serve the suite `names`.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.runtimes import java, python

_PARTS = "accuracy pandas remedies cost java_accuracy java_remedies java_cost"


def run(scratch: Path) -> Iterator[Result]:
    """The parts that were asked for."""
    interpreters = os.environ.get("MEMTRACE_PYTHONS", "/usr/bin/python3").split()
    javas = os.environ.get("MEMTRACE_JAVAS", "java").split()
    parts = os.environ.get("MEMTRACE_PARTS", _PARTS).split()
    for interpreter in interpreters if "accuracy" in parts else ():
        yield from python.accuracy(interpreter, scratch)
    if "pandas" in parts:
        yield from python.pandas_lines()
    for interpreter in interpreters if "remedies" in parts else ():
        yield from python.remedies(interpreter)
    if "cost" in parts:
        yield from python.cost(interpreters[0])
    for command in javas if "java_accuracy" in parts else ():
        yield from java.accuracy(command, scratch)
    for command in javas if "java_remedies" in parts else ():
        yield from java.remedies(command, scratch)
    if "java_cost" in parts:
        yield from java.cost(javas[0])

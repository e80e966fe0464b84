"""Lines and classes in Python: their accuracy and their cost. The other files here serve `names`.

MEMTRACE_PYTHONS lists the interpreters to measure, with spaces between them. The default is
Debian's. MEMTRACE_PARTS chooses among accuracy, pandas, remedies and cost.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.runtimes import python


def run(scratch: Path) -> Iterator[Result]:
    """The parts that were asked for."""
    interpreters = os.environ.get("MEMTRACE_PYTHONS", "/usr/bin/python3").split()
    parts = os.environ.get("MEMTRACE_PARTS", "accuracy pandas remedies cost").split()
    for interpreter in interpreters if "accuracy" in parts else ():
        yield from python.accuracy(interpreter, scratch)
    if "pandas" in parts:
        yield from python.pandas_lines()
    for interpreter in interpreters if "remedies" in parts else ():
        yield from python.remedies(interpreter)
    if "cost" in parts:
        yield from python.cost(interpreters[0])

"""The long way to the figures of `cpu`: one target and one command at a time."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost.cpu import LIMITS, TARGETS, measure
from benchmarks.harness import Result


def run(scratch: Path) -> Iterator[Result]:
    """A minute for each pair."""
    for label in TARGETS:
        yield from measure([label], [[name] for name in LIMITS], scratch)

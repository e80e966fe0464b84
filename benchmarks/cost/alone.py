"""Measures the same figures as `cpu`, but with one target and one command at a time."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost.cpu import LIMITS, TARGETS, measure
from benchmarks.harness import Result


def run(scratch: Path) -> Iterator[Result]:
    """Run each pair of a target and a command for a minute."""
    for label in TARGETS:
        yield from measure([label], [[name] for name in LIMITS], scratch)

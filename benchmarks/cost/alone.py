"""Measures the same figures as `cpu`, but with one command at a time for each target."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost.cpu import LIMITS, TARGETS, measure
from benchmarks.harness import Result


def run(scratch: Path) -> Iterator[Result]:
    """Run each pair of a target and a command for a minute."""
    first, *others = TARGETS
    one_at_a_time = [[name] for name, limit in LIMITS.items() if limit]
    yield from measure([first], one_at_a_time, scratch, with_unit=True)
    yield from measure(others, one_at_a_time, scratch)

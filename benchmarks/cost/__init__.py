"""What memtrace itself costs: CPU time, the target's slow-down, memory, and the time to end.

Each part can be run alone, as `tools/bench cost.cpu`. Three slow ones run only when they are
named: `cost.alone` (12 minutes), `cost.large` (6 minutes) and `cost.hour`.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost import cpu, ending, memory, starting
from benchmarks.harness import Result


def run(scratch: Path) -> Iterator[Result]:
    """Run the parts `cpu`, `memory`, `ending` and `starting`."""
    for part in (cpu, memory, ending, starting):
        yield from part.run(scratch)

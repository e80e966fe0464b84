"""The CPU time of each command on a large program, in which most samples land in new code."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost.cpu import LIMITS, Minute, kept_busy, watch_for_a_minute
from benchmarks.cost.observers import observing
from benchmarks.harness import Result
from tests.support import on_demand

_WARM_UP_SECONDS = 20  # for the JIT compilers


def run(scratch: Path) -> Iterator[Result]:
    """Give three commands a minute each with a JVM that runs the JDK's compiler."""
    with on_demand.jvm(scratch, 0, main="Compiling") as target:
        target.work(_WARM_UP_SECONDS)
        for name in ("report", "serve", "advise"):
            with kept_busy(target, 0), observing(name, scratch, "-p", target.pid) as observer:
                observer.wait_until_sampling()
                watch_for_a_minute([minute := Minute(observer, target.pid)])
                seconds_to_end = observer.terminate()
            what, detail = f"javac, {name}", f"{observer.total_cpu:.2f} s in all"
            share = 100 * minute.settled_share
            yield Result(
                f"{what}: own CPU after 15 s", share, "%", at_most=LIMITS[name], detail=detail
            )
            yield Result(f"{what}: from SIGTERM to the end", seconds_to_end, "s", at_most=3)

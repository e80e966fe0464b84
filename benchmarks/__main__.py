"""Run the suites, and print each target as met or missed."""

import argparse
import importlib
import os
import platform
import re
import tempfile
from pathlib import Path

SUITES = (
    "start",
    "faults",
    "timer",
    "files",
    "live",
    "waiting",
    "sharing",
    "stacks",
    "allocations",
    "names",
    "advice",
    "advice_fixes",
    "diff",
    "wss",
    "types",
    "runtimes",
    "cost",
)


def main() -> None:
    """Each suite is a module whose run(scratch folder) yields Results."""
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    choices = f"some of {', '.join(SUITES)}, or a part such as cost.cpu (default: all)"
    parser.add_argument("suites", nargs="*", help=choices)
    suites = parser.parse_args().suites or SUITES
    if unknown := {suite.partition(".")[0] for suite in suites} - set(SUITES):
        parser.error(f"no such suite: {min(unknown)}")
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{os.cpu_count()} x {(models or [platform.machine()])[0]}, Linux {platform.release()}")
    verdicts = []
    for suite in suites:
        print(f"\n{suite}")
        with tempfile.TemporaryDirectory(prefix="memtrace-bench-") as scratch:
            for result in importlib.import_module(f"benchmarks.{suite}").run(Path(scratch)):
                print(result, flush=True)
                verdicts.append(result.met)
    print(f"\n{verdicts.count(True)} targets met, {verdicts.count(False)} missed")


main()

"""Try to hang guests' kernels: every source at its highest rate, four memtraces at once.

The targets are a C program that churns its mappings and threads, a Python program and a JVM.
"""

import shlex
import subprocess
import sys
from dataclasses import replace

from tests.guests import compiling, qemu
from tests.guests.boot import in_each_guest, parser_for
from tests.guests.qemu import GUESTS
from tests.support.harness import workload
from tests.support.on_demand import WORKLOADS

SILENCE = 420  # seconds; the kernel's own detectors speak first
SPARE_MINUTES = 40  # for the first runs to start, and the last to end


def main():
    parser = parser_for("--soak", __doc__, tuple(GUESTS))
    parser.add_argument("--minutes", type=float, default=30, help="for each guest (default: 30)")
    parser.add_argument("--seed", default="1", help="of the runs and their ends (default: 1)")
    parser.add_argument("--source", action="append", default=[], help="only this one; repeatable")
    args = parser.parse_args()
    program = workload("upheaval", "-static")
    classes = program.parent
    subprocess.run(["javac", "-d", classes, WORKLOADS / "Ledger.java"], check=True)
    args.cache.mkdir(parents=True, exist_ok=True)
    consoles = {name: args.cache.resolve() / f"soak-{name}.log" for name in args.kernels}

    def soak(name):
        words = (program, classes, args.minutes, f"{args.seed}-{name}", *args.source)
        command = shlex.join(map(str, (sys.executable, "-m", "tests.guests.stress", *words)))
        script = qemu.in_checkout(command, MEMTRACE_GUEST=name, OPENBLAS_NUM_THREADS=1)
        limits = {"minutes": args.minutes + SPARE_MINUTES, "silence": SILENCE}
        guest = replace(GUESTS[name], devices=shared_folder)
        return qemu.run(name, guest, script, args.cache, **limits, console=consoles[name])

    with compiling.for_guests() as shared_folder:
        statuses = in_each_guest(args, soak)
    for name, status in statuses.items():
        verdict = "FAILED" if status else "passed"
        print(f"Linux {name}: {verdict}; its console is in {consoles[name]}")
    return max(statuses.values())


if __name__ == "__main__":
    sys.exit(main())

"""Boot Debian's kernels under QEMU over this machine's own files, and run checks.py in each."""

import argparse
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.guests import compiling, qemu
from tests.guests.qemu import GUESTS

CHECKED = ("6.1", "6.12")
TESTS = (
    "tests/guests/checks.py",
    "tests/kernel/test_loading.py",
    "tests/kernel/test_hardware_replay.py::test_the_totals_that_perf_c2c_gave[counted]",
)
OF_NEWEST = ("tests/guests/newest.py",)


def kernel_name(word):
    if word not in GUESTS:
        raise argparse.ArgumentTypeError(f"no guest for {word}; choose from {', '.join(GUESTS)}")
    return word


def parser_for(option, description, kernels):
    parser = argparse.ArgumentParser(prog=f"tools/test {option}", description=description)
    parser.add_argument("--cache", type=Path, required=True, help="where the kernels are kept")
    if kernels:
        choices = f"some of {', '.join(GUESTS)} (default: {', '.join(kernels)})"
        parser.add_argument("kernels", nargs="*", type=kernel_name, default=kernels, help=choices)
        parser.add_argument("--together", action="store_true", help="run the guests at once")
    return parser


def in_each_guest(args, work):
    """What `work` returns for the name of each kernel that was chosen."""
    if not args.together:
        return {name: work(name) for name in args.kernels}
    with ThreadPoolExecutor(len(args.kernels)) as pool:
        return dict(zip(args.kernels, pool.map(work, args.kernels), strict=True))


def main():
    own = sys.argv[1:]
    split = own.index("--") if "--" in own else len(own)
    parser = parser_for("--guests", __doc__, CHECKED)
    parser.add_argument("--minutes", type=float, default=30, help="limit for each guest")
    parser.add_argument("--run", metavar="COMMAND", help="a shell command, in place of the checks")
    args = parser.parse_args(own[:split])

    def check(name):
        began = time.monotonic()
        tests = TESTS if name in CHECKED else TESTS + OF_NEWEST
        pytest = [sys.executable, "-m", "pytest", "-v", *tests, *own[split + 1 :]]
        command = args.run or shlex.join(pytest)
        script = qemu.in_checkout(command, MEMTRACE_GUEST=name, MEMTRACE_NO_SKIPS=1)
        guest = replace(GUESTS[name], devices=shared_folder)
        status = qemu.run(name, guest, script, args.cache, args.minutes)
        return status, time.monotonic() - began

    with compiling.for_guests() as shared_folder:
        results = in_each_guest(args, check)
    for name, (status, seconds) in results.items():
        print(f"Linux {name}: {'FAILED' if status else 'passed'} in {seconds:.0f} s")
    return max(status for status, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())

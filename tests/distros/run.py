"""Install memtrace in chroots of other Debian releases, and run checks.py and programs.py there."""

import argparse
import fcntl
import os
import shutil
import sys
import time
from pathlib import Path

from tests.distros.chroot import CONDA, RECORDINGS, Chroot, NotFetched
from tests.support import harness

RELEASES = ("bullseye", "trixie", "sid")
OLDEST = "bullseye"  # It has Ubuntu 22.04's bcc, 0.18, but its Python is too old: conda's serves.
OLDEST_PYTHON = "3.10"
WHOLE = "trixie"
CHECKS = ("tests/distros/checks.py", "tests/distros/programs.py")
CHECKOUT, PYTHON = "/srv/memtrace", "/opt/memtrace/bin/python"

# Each is a shell command, run in the copy of the checkout.
_INSTALL_BY_HAND = f"""
apt-get -qq update
apt-get -qq install --no-install-recommends python3-bpfcc binutils libdw1 gcc libc6-dev >/dev/null
{CONDA}/bin/python -m venv /opt/memtrace
{PYTHON} -m pip install --quiet .
"""
# Without the sources, the checks can only find the installed copy.
_CHECK = f"""
{PYTHON} -m pip install --quiet hypothesis pytest pytest-timeout
rm -r memtrace bpf
dpkg-query --show python3-bpfcc
exec {PYTHON} -m pytest {" ".join(CHECKS)} "$@"
"""


def fetch(chroot):
    chroot.fetch()
    if chroot.release == OLDEST:
        chroot.fetch_conda(OLDEST_PYTHON)


def steps(release, whole):
    """The name and the command of each step."""
    if whole:
        return {"tools/demo": "tools/demo", "tools/test": 'tools/test "$@"'}
    install = _INSTALL_BY_HAND if release == OLDEST else "tools/setup --demo"
    return {"installing": install, "the checks": _CHECK}


def outcome(chroot, args, pytest_arguments):
    try:
        fetch(chroot)
    except NotFetched as reason:
        return f"NOT FETCHED ({reason})"
    if args.fetch:
        return "fetched"
    shutil.rmtree(chroot.path(CHECKOUT), ignore_errors=True)
    harness.copy_checkout(chroot.path(CHECKOUT))
    settings = {"MEMTRACE_NO_SKIPS": "1", "MEMTRACE_RECORDINGS": RECORDINGS}
    for name, script in steps(chroot.release, args.whole).items():
        print(f"[{chroot.release}] {name}", flush=True)
        command = ("sh", "-euc", f"cd {CHECKOUT}\n{script}", name, *pytest_arguments)
        if not chroot.run(*command, recordings=harness.RECORDINGS.resolve(), **settings):
            return f"FAILED at {name}"
    return "passed"


def main():
    own = sys.argv[1:]
    split = own.index("--") if "--" in own else len(own)
    parser = argparse.ArgumentParser(prog="tools/test --distros", description=__doc__)
    parser.add_argument("releases", nargs="*", help=f"some of {', '.join(RELEASES)} (default: all)")
    parser.add_argument("--cache", type=Path, required=True, help="where the chroots are kept")
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--fetch", action="store_true", help="only build the chroots")
    job.add_argument("--whole", action="store_true", help=f"tools/demo and tools/test, on {WHOLE}")
    args = parser.parse_args(own[:split])
    if unknown := set(args.releases) - set(RELEASES):
        parser.error(f"no chroot for {min(unknown)}; choose from {', '.join(RELEASES)}")
    if args.whole and OLDEST in args.releases:
        parser.error(f"tools/setup needs a newer Python than {OLDEST} has; leave it out of --whole")
    os.umask(0o022)  # Users other than root work in the chroots too.
    args.cache.mkdir(parents=True, exist_ok=True)
    results = {}
    for release in args.releases or ([WHOLE] if args.whole else RELEASES):
        began, chroot = time.monotonic(), Chroot(release, args.cache.resolve() / release)
        with open(args.cache / f"{release}.in-use", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            results[release] = outcome(chroot, args, own[split + 1 :]), time.monotonic() - began
    for release, (result, seconds) in results.items():
        print(f"Debian {release}: {result} in {seconds:.0f} s")
    return int(any(result not in ("passed", "fetched") for result, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())

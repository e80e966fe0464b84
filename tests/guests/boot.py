"""Boot Debian's kernels under QEMU over this machine's own files, and run checks.py in each."""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support import RECORDINGS, ROOT

# For each kernel: Debian 12's package that depends on its latest build, and the paging levels.
# Only 6.1 walks page tables for every source, so it gets the rarer kind.
GUESTS = {"6.1": ("linux-image-amd64", 5), "6.12": ("linux-image-6.12-amd64", 4)}
TESTS = (
    "tests/guests/checks.py",
    "tests/kernel/test_hardware_replay.py::test_the_totals_that_perf_c2c_gave[counted]",
)
PASSED = "every check passed in the guest"


def download(series, cache):
    depends = ["apt-cache", "depends", GUESTS[series][0]]
    said = subprocess.run(depends, capture_output=True, text=True, env={"LC_ALL": "C"}).stdout
    packages = re.findall(rf"Depends: (linux-image-{re.escape(series)}\.\S+)", said)
    if not packages:
        sys.exit(
            f"apt offers no Debian {series} kernel here; run apt-get update on Debian 12, or put "
            f"Debian's linux-image-{series}.*-amd64 package in {cache}"
        )
    as_root = ["-o", "APT::Sandbox::User=root"]  # apt's own user cannot write here
    if subprocess.run(["apt-get", "-qq", *as_root, "download", packages[0]], cwd=cache).returncode:
        sys.exit(f"cannot download {packages[0]}; run apt-get update, and try again")


def unpacked(series, cache):
    """The folder with the kernel's boot/ and lib/modules/. Nothing is installed."""
    folder, pattern = cache / series, f"linux-image-{series}.*.deb"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        if not any(cache.glob(pattern)):
            download(series, cache)
        with tempfile.TemporaryDirectory(dir=cache) as partial:
            root = Path(partial, "root")
            subprocess.run(["dpkg-deb", "-x", max(cache.glob(pattern)), root], check=True)
            (modules,) = root.glob("lib/modules/*")
            subprocess.run(["depmod", "-b", root, modules.name], check=True)
            root.rename(folder)
    return folder


def guest_script(series, kernel, arguments):
    """virtme's root is not cached, which makes each import a crawl; so we mount it once more."""
    folders = [path for path in ("/usr", sys.prefix, ROOT, RECORDINGS) if os.path.exists(path)]
    options = "ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose"
    pytest = [sys.executable, "-m", "pytest", "-v", "--color=no", "-p", "no:cacheprovider"]
    settings = {
        "MEMTRACE_GUEST": series,
        "MEMTRACE_NO_SKIPS": "1",
        "MEMTRACE_RECORDINGS": RECORDINGS,
        "HYPOTHESIS_STORAGE_DIRECTORY": "/var/tmp/hypothesis",
        "PYTHONDONTWRITEBYTECODE": "1",
        "TMPDIR": "/var/tmp",
    }
    commands = [
        ["modprobe", "-d", kernel, "brd", "rd_nr=1", "rd_size=32768"],  # a RAM disk to swap to
        ["mkdir", "/run/cached"],
        ["mount", "-t", "9p", "-o", options, "cached", "/run/cached"],
        *(["mount", "--bind", f"/run/cached{folder}", folder] for folder in folders),
        ["cd", ROOT],
        ["env", *(f"{name}={value}" for name, value in settings.items()), *pytest, *arguments],
        ["echo", PASSED],
    ]
    return " && ".join(shlex.join(map(str, command)) for command in commands)


def boot(series, kernel, arguments, minutes):
    """Whether the checks pass. There is no KVM, so the paging and the result suit any host."""
    with tempfile.TemporaryDirectory(prefix="memtrace-guest-") as scratch:
        script = Path(scratch, "script")
        script.write_text(guest_script(series, kernel, arguments))
        (image,) = kernel.glob("boot/vmlinuz-*")
        five_levels = "on" if GUESTS[series][1] == 5 else "off"
        command = [
            *(Path(sys.executable).with_name("virtme-run"), "--kimg", image, "--mods", "auto"),
            *("--disable-kvm", "--force-9p", "--show-boot-console", "--kopt", "loglevel=3"),
            *("--cpus", "2", "--memory", "3G", "--numa", "1536M,cpus=0", "--numa", "1536M,cpus=1"),
            *("--script-sh", f"sh {shlex.quote(str(script))}"),
            # QEMU 7.2 emulates AVX2 wrongly, so that numpy's argsort does not sort.
            *("--qemu-opts", "-cpu", f"max,avx2=off,la57={five_levels}"),
            *("-smp", "2,sockets=2", "-virtfs"),
            "local,path=/,mount_tag=cached,security_model=none,readonly=on,multidevs=remap",
        ]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            command, **streams, stderr=subprocess.STDOUT, start_new_session=True
        ) as guest:
            deadline = threading.Timer(60 * minutes, os.killpg, (guest.pid, signal.SIGKILL))
            deadline.start()
            passed = False
            try:
                for raw in guest.stdout:
                    line = raw.decode(errors="replace").rstrip()
                    passed |= line == PASSED
                    print(f"[{series}] {line}", flush=True)
                guest.wait()
            finally:
                deadline.cancel()
                if guest.poll() is None:
                    os.killpg(guest.pid, signal.SIGKILL)
    if guest.returncode == -signal.SIGKILL:
        print(f"[{series}] stopped after {minutes} minutes")
    return passed


def main():
    own = sys.argv[1:]
    split = own.index("--") if "--" in own else len(own)
    parser = argparse.ArgumentParser(prog="tools/test --guests", description=__doc__)
    parser.add_argument("kernels", nargs="*", help=f"some of {', '.join(GUESTS)} (default: all)")
    parser.add_argument("--cache", type=Path, required=True, help="where the kernels are kept")
    parser.add_argument("--minutes", type=float, default=20, help="limit for each guest")
    args = parser.parse_args(own[:split])
    if unknown := set(args.kernels) - set(GUESTS):
        parser.error(f"no guest for {min(unknown)}; choose from {', '.join(GUESTS)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    results = {}
    for series in args.kernels or GUESTS:
        began, kernel = time.monotonic(), unpacked(series, args.cache.resolve())
        passed = boot(series, kernel, [*TESTS, *own[split + 1 :]], args.minutes)
        results[series] = passed, time.monotonic() - began
    for series, (passed, seconds) in results.items():
        print(f"Linux {series}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    return int(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())

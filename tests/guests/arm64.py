"""Install memtrace in an arm64 guest, count faults there, and read the shared recordings."""

import compileall
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement

from tests.guests import arm64_checks, debian, qemu
from tests.guests.boot import parser_for
from tests.support.harness import RECORDINGS, copy_checkout

# Physical addresses need Linux 6.3 here, as memtrace's own page walk is for x86-64.
GUEST = qemu.Guest("bookworm", "linux-image-6.12-arm64", architecture="arm64")
PYTHON = "3.11"  # that release's
PACKAGES = ("bash", "dash", "coreutils", "binutils", "python3-pip", "python3-venv", "python3-bpfcc")
SOURCE_ONLY = ("argparse-manpage",)  # pure Python, but published without a wheel
SCRIPT = """
set -e
export PATH=/var/tmp/venv/bin:/usr/bin:/bin HOME=/var/tmp TMPDIR=/var/tmp LANG=C.UTF-8
cd {folder}
uname -srm
python3 -m venv --without-pip /var/tmp/venv
/usr/bin/python3 -m pip --python /var/tmp/venv install --no-compile --no-index -f wheels memtrace
python3 -u arm64_checks.py
"""


def unpack_debian(root, scratch):
    """The packages are not configured, which would take an emulator long and is not needed."""
    debian.Archive(scratch / "apt", GUEST.release, "arm64").unpack(
        PACKAGES, root, dependencies=True
    )
    for folder in ("dev", "opt", "proc", "run", "sys", "tmp", "var/tmp"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for folder in ("python3", f"python{PYTHON}"):  # Bytecode is the same on every architecture.
        compileall.compile_dir(root / "usr/lib" / folder, quiet=2, stripdir=str(root))


def pip(*arguments):
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode:
        sys.exit(f"pip {arguments[0]} failed; see its words above")


def fetch_wheels(wheels):
    """memtrace's own, and those that it requires on arm64."""
    with tempfile.TemporaryDirectory() as copy:  # pip builds in the folder that it is given
        copy_checkout(Path(copy, "checkout"))
        pip("wheel", "--no-deps", "--wheel-dir", wheels, Path(copy, "checkout"))
    with zipfile.ZipFile(next(wheels.iterdir())) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        metadata = message_from_bytes(wheel.read(name))
    # pip would judge the markers by this machine, whatever --platform says.
    there = {"platform_machine": "aarch64", "python_version": PYTHON, "extra": ""}
    wanted = [
        f"{each.name}{each.specifier}"
        for each in map(Requirement, metadata.get_all("Requires-Dist"))
        if not each.marker or each.marker.evaluate(there)
    ]
    platforms = ("--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64")
    options = ("--only-binary=:all:", f"--python-version={PYTHON}", *platforms)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, *SOURCE_ONLY)
    pip("download", *options, "--find-links", wheels, "--dest", wheels, *wanted)


def main():
    parser = parser_for("--arm64", __doc__, kernels=())
    parser.add_argument("--minutes", type=float, default=45, help="limit for the guest")
    args = parser.parse_args()
    if not any(RECORDINGS.glob("*.data")):
        sys.exit("no shared recordings: set MEMTRACE_RECORDINGS to their folder")
    root = debian.cached(args.cache.resolve() / f"{GUEST.release}-arm64", unpack_debian)
    with tempfile.TemporaryDirectory(dir=root / "opt") as name:
        folder = Path(name)
        fetch_wheels(folder / "wheels")
        shutil.copy(arm64_checks.__file__, folder)
        (folder / "recordings").mkdir()
        for recording in RECORDINGS.glob("*.data"):
            shutil.copy(recording, folder / "recordings")
        (folder / "host.json").write_text(json.dumps(arm64_checks.readings(folder / "recordings")))
        script = SCRIPT.format(folder=f"/opt/{folder.name}")
        status = qemu.run("arm64", GUEST, script, args.cache, args.minutes, root=root)
    print(f"arm64: {'FAILED' if status else 'passed'}")
    return status


if __name__ == "__main__":
    sys.exit(main())

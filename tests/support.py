"""What tests and benchmarks share: the checkout, its workloads and the shared recordings."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
RECORDINGS = Path(os.environ.get("MEMTRACE_RECORDINGS", ROOT.parent / "shared" / "recordings"))


def recording(name):
    """The path of a public perf.data file, which is not part of the project."""
    if not (RECORDINGS / name).exists():
        pytest.skip("no shared recordings: set MEMTRACE_RECORDINGS to their folder")
    return RECORDINGS / name


@functools.cache
def _build_folder():
    folder = Path(tempfile.mkdtemp(prefix="memtrace-workloads-"))
    folder.chmod(0o755)
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def workload(name, *flags, compiler="gcc"):
    """Build tests/workloads/NAME.c, once, and return the program's path."""
    program = Path(tempfile.mkdtemp(dir=_build_folder())) / name
    program.parent.chmod(0o755)
    source = ROOT / "tests" / "workloads" / f"{name}.c"
    common = ["-O2", "-g", "-Wall", "-D_GNU_SOURCE", "-pthread"]
    subprocess.run([compiler, *common, source, "-o", program, *flags], check=True)
    return program

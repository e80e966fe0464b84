"""The sdist, the wheel and a git URL, each from outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from memtrace.kernel.bpf.bcc import load_bcc
from tests.support.harness import checked
from tests.support.sysfs import hiding

pytestmark = pytest.mark.timeout(900)


def output(*command, status=0):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout if status == 0 else done.stderr


def interpreters():
    """The CPythons here that memtrace supports, oldest first."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = {sys.version_info.minor: Path(sys.executable)}
    for path in [
        *pyenv.glob("versions/*/bin/python3.*"),
        *Path("/usr/local/bin").glob("python3.*"),
    ]:
        if (match := re.fullmatch(r"python3\.(\d\d)", path.name)) and path.exists():
            found[int(match[1])] = path
    return [found[minor] for minor in sorted(found)]


def installed(python, folder, requirement):
    output(python, "-m", "venv", folder)
    output(folder / "bin/pip", "install", "--quiet", requirement)
    return folder


def assert_samples(venv):
    hist = ("hist", "--json", "-e", "faults", "--by", "page_size,sym", "--", "true")
    assert checked(json.loads(output(venv / "bin/memtrace", *hist)))["accounting"]["counted"] > 10


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """The sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    output(sys.executable, "-m", "build", "--outdir", folder, clone)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def venv(dist, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        return installed(interpreters()[0], tmp_path_factory.mktemp("venv"), dist[1])


def test_both_archives_hold_every_file_of_the_package(clone, dist):
    files = {path for folder in ("memtrace", "bpf") for path in (clone / folder).rglob("*")}
    names = {str(path.relative_to(clone)) for path in files if path.is_file()}
    expected = {re.sub("^bpf/", "memtrace/bpf/", name) for name in names if ".pyc" not in name}
    assert {"memtrace/bpf/main.c", "memtrace/bpf/headers/include/linux/types.h"} < expected
    with tarfile.open(dist[0]) as sdist, zipfile.ZipFile(dist[1]) as wheel:
        assert expected <= {entry.name.split("/", 1)[1] for entry in sdist if entry.isfile()}
        assert expected == {name for name in wheel.namelist() if ".dist-info/" not in name}


def test_the_wheel_samples_under_the_oldest_python(venv):
    assert_samples(venv)
    assert "Passed: " in output(venv / "bin/memtrace", "doctor", "--self-test")
    assert "usage:" in output(venv / "bin/memtop", "--help")
    assert not re.search(r"^bcc\b", output(venv / "bin/pip", "freeze"), re.M)


def test_every_module_imports_with_only_the_declared_dependencies(venv):
    script = (
        "import importlib, pkgutil, memtrace\n"
        "for module in pkgutil.walk_packages(memtrace.__path__, 'memtrace.'):\n"
        "    if '__main__' not in module.name: print(importlib.import_module(module.name).__file__)"
    )
    paths = output(venv / "bin/python", "-c", script).splitlines()
    assert len(paths) > 50
    assert all(path.startswith(str(venv)) for path in paths)


def test_a_git_url_samples_under_the_newest_python(clone, tmp_path):
    assert_samples(installed(interpreters()[-1], tmp_path / "venv", f"git+{clone.as_uri()}"))


def test_pypis_bcc_is_passed_over_and_named(venv, tmp_path, monkeypatch):
    (tmp_path / "site/bcc").mkdir(parents=True)
    (tmp_path / "site/bcc/__init__.py").write_text("raise SystemExit('the wrong bcc ran')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert_samples(venv)
    without_real = hiding(Path(load_bcc().__file__).parent)
    said = output(*without_real, venv / "bin/memtrace", "-e", "faults", "--", "true", status=1)
    assert re.fullmatch(r"memtrace: error: .*PyPI's unrelated.*apt install python3-bpfcc\n", said)

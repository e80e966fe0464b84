"""The tests in this folder install memtrace as a user would, so they need a package index."""

import os
import subprocess

import pytest

from tests.support.harness import copy_checkout


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    if os.geteuid():
        pytest.skip("needs root: run sudo tools/test")
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A repository of the checkout as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("clone") / "a clone"
    copy_checkout(folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in ("init -q", "add .", "commit -q --no-gpg-sign -m copy"):
        subprocess.run([*git, *words.split()], check=True)
    return folder

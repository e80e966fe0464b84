"""The tests in this folder load real BPF programs."""

import contextlib
import os

import pytest

from tests.support.browser import Browser


@pytest.fixture(autouse=True, scope="session")
def _root():
    if os.geteuid():
        pytest.skip("needs root: run sudo tools/test")


@pytest.fixture
def browser(tmp_path):
    with contextlib.closing(Browser(tmp_path)) as chromium:
        yield chromium

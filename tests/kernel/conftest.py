"""The tests in this folder load real BPF programs."""

import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def _root():
    if os.geteuid():
        pytest.skip("needs root: run sudo tools/test")

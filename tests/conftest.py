"""Settings for every test: seeded properties, and skips that CI does not forgive."""

import os
import signal
import tempfile
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from memtrace.kernel.caller import STOP_SIGNALS
from tests.support.harness import ROOT

os.environ["PYTHONPATH"] = str(ROOT)  # so that `python -m memtrace` is this checkout
for variable in ("SUDO_UID", "SUDO_GID", "COLUMNS", "DEBUGINFOD_URLS"):
    os.environ.pop(variable, None)
# A background job and nohup ignore these, which every process that a test starts would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
SIGNAL_HANDLERS = {n: signal.getsignal(n) for n in STOP_SIGNALS}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

FORGIVEN_SKIPS = ("no PMU", "no shared recordings")


@pytest.fixture(autouse=True, scope="module")
def _own_build_id_cache():
    """Recordings leave nothing in ~/.debug, nor binaries that another module's tests would find."""
    with (
        tempfile.TemporaryDirectory(prefix="memtrace-cache-") as folder,
        mock.patch.dict(os.environ, PERF_BUILDID_DIR=folder),
    ):
        yield


@pytest.fixture(autouse=True)
def _own_signal_handlers():
    """A command that runs in this process leaves its handlers in place, as it expects to exit."""
    yield
    for number, handler in SIGNAL_HANDLERS.items():
        signal.signal(number, handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("MEMTRACE_NO_SKIPS"):
        reason = str(report.longrepr)
        if not any(forgiven in reason for forgiven in FORGIVEN_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"skipped while MEMTRACE_NO_SKIPS is set: {reason}"
    return report

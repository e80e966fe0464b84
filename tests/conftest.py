"""Settings for every test: seeded properties, and skips that CI does not forgive."""

import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

FORGIVEN_SKIPS = ("no PMU", "no shared recordings")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("MEMTRACE_NO_SKIPS"):
        reason = str(report.longrepr)
        if not any(forgiven in reason for forgiven in FORGIVEN_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"skipped while MEMTRACE_NO_SKIPS is set: {reason}"
    return report

"""When the descriptors of probes are closed. Pipes stand in for them."""

import os
import select

import pytest

from memtrace.allocations import reaper as module
from memtrace.allocations.reaper import ProbeReaper


@pytest.fixture
def pipes(monkeypatch):
    """Five descriptors, and a function that tells which of them have been closed."""
    monkeypatch.setattr(module.uprobes, "remove", os.close)
    monkeypatch.setattr(module, "MAX_DEFERRED", 3)
    readers, writers = zip(*(os.pipe() for _ in range(5)), strict=True)
    yield list(writers), lambda: sorted(map(readers.index, select.select(readers, [], [], 0)[0]))
    for fd in readers:
        os.close(fd)


def test_deferred_probes_close_past_the_cap_then_singly_then_at_the_end(pipes):
    fds, closed = pipes
    reaper = ProbeReaper()
    reaper.defer(fds[:3])
    reaper.wait()
    assert closed() == []
    reaper.defer(fds[3:])
    reaper.wait()
    assert closed() == [0, 1]
    reaper.close_when_idle()
    reaper.wait()
    assert closed() == [0, 1, 2]
    reaper.close()
    assert closed() == [0, 1, 2, 3, 4]

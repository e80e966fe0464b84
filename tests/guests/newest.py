"""What only the newest kernel's guest runs, as the faults that it looks for are that kernel's."""

import contextlib
import signal
from pathlib import Path

from tests.support.harness import running, sampling, workload


def test_a_target_may_fork_after_the_first_of_two_memtraces_has_left():
    """With return probes on fork, parent and child would free the same kernel memory."""
    with running(workload("guest")) as target, contextlib.ExitStack() as stack:
        assert target.stdout.readline()
        options = ("hist", "-e", "faults", "--by", "alloc_site", "-p", target.pid)
        for run in [stack.enter_context(sampling(*options)) for _ in range(2)]:
            for _ in range(5):
                print("child 0 1", file=target.stdin)
                assert target.stdout.readline()
            run.send_signal(signal.SIGINT)
            errors = run.communicate()[1]
            assert run.returncode == 0, errors
    assert Path("/proc/sys/kernel/tainted").read_text() == "0\n"

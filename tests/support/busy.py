"""Running workloads/busy.c, under names that may be hostile."""

import contextlib
import os

from tests.support.faults import REGION
from tests.support.harness import running, workload

ON_HUGE = REGION + (1 << 30)
HOT_PAGE = ON_HUGE + (10 << 20)
HOSTILE = {  # each name, and the text that must stand for it
    "\x1b[2J\x1b]0;x\x07": r"\x1b[2J\x1b]0;x\x07",
    "[/b][red]x": "[/b][red]x",
    os.fsdecode(b'a\xff"\n\\b'): r'a\xff"\n\b',
}


@contextlib.contextmanager
def busy(name, *arguments, flags=()):
    """Yields the process once it is at work."""
    with running(workload("busy", *flags), name, *arguments) as process:
        assert process.stdout.readline() == "ready\n"
        yield process

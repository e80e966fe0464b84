"""Running the workloads that fault in the fixed region of workloads/region.h."""

import json
import subprocess
import tempfile
from collections import namedtuple

from tests.support.harness import checked, memtrace, running, sampling

REGION = 0x1000_0000_0000
IN_REGION = ("-e", "faults", "--filter", f"addr >= {REGION:#x}, addr < {2 * REGION:#x}")
OWN_NAMESPACE = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
PAGE_COUNTS = {4096: 1009, 2 << 20: 13}  # of workloads/pages.c

Page = namedtuple("Page", "pid tid address size physical")


def pages_in(output):
    """What workloads/pages.c printed."""
    lines = (line.split() for line in output.splitlines())
    return [Page(*(int(word, 0) for word in words)) for words in lines if len(words) == 5]


def launched(options, *command, **settings):
    """Profile a command that memtrace launches. Returns the JSON report, and stderr."""
    done = memtrace(*options, "--json", "--", *command, stdin=subprocess.DEVNULL, **settings)
    return checked(json.loads(done.stdout)), done.stderr


def attached(options, *command, target=lambda pid: ("-p", pid), meanwhile=None, before=()):
    """Like `launched`, but attaches to a command that waits on stdin until sampling starts."""
    with running(*command) as process, tempfile.NamedTemporaryFile("r") as result:
        assert process.stdout.readline() == "ready\n"
        arguments = (*options, "--json", *target(process.pid))
        with sampling(*arguments, stdout=result, before=before) as tracer:
            if meanwhile:
                meanwhile(process, tracer)
            output, _ = process.communicate("\n")
            assert process.returncode == 0
            tracer.terminate()
            warnings = tracer.stderr.read()
            assert tracer.wait() == 0, warnings
        result.seek(0)
        return checked(json.load(result)), output + warnings

"""memtrace top, also installed as memtop: a live view of processes, mappings and pages."""

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace

from memtrace.cli import options, values
from memtrace.cli.output import Output
from memtrace.cli.session import COMPILING, on_first_compilation, session
from memtrace.live import intervals
from memtrace.live.keys import MAX_DELAY, MIN_DELAY, Controls
from memtrace.live.processes import Processes
from memtrace.live.screen import VIEWS, MemtopScreen
from memtrace.live.terminal import Terminal
from memtrace.live.watch import watch
from memtrace.model.errors import UsageError
from memtrace.model.query import HALVING_TIMES, Query
from memtrace.symbolize.source_text import SourceFiles

# At 62 Hz, the screen's window still has 100 samples of a process that uses a tenth of a CPU.
_HALVE_AT = HALVING_TIMES[:4]
_EXAMPLES = """Press h on the screen for the keys.

examples:
  sudo memtop
  sudo memtop -e faults -p 1234 -d 0.5
  sudo memtop -b -n 5 -d 1 --view functions > functions.txt
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    # fmt: off
    add("-d", "--delay", type=values.seconds, default=2.0, metavar="SECONDS",
        help="time between frames (default: 2)")
    add("-b", "--batch", action="store_true", help="print plain frames; the default when piped")
    add("-n", "--frames", type=values.number(1), metavar="COUNT", help="stop after this many")
    add("--view", type=values.one_of("view", VIEWS), default="processes",
        metavar=f"{{{','.join(VIEWS)}}}", help="the view to start in, or to print")
    add("--top", type=values.number(0), default=0, metavar="N",
        help="rows in a plain frame (default: all)")
    # fmt: on
    options.add_target(parser, files=False)
    options.add_sampling(parser)


@contextlib.contextmanager
def _deferred_output() -> Iterator[None]:
    """Keep a launched command and our warnings away from the screen and the keyboard.

    Their output goes to a temporary file, which is printed afterwards.
    """
    saved = [os.dup(fd) for fd in range(3)]
    with open(os.devnull) as null, tempfile.TemporaryFile() as buffer_file:
        for fd, file in enumerate((null, buffer_file, buffer_file)):
            os.dup2(file.fileno(), fd)
        try:
            yield
        finally:
            for fd, copy in enumerate(saved):
                os.dup2(copy, fd)
            buffer_file.seek(0)
            shutil.copyfileobj(buffer_file, sys.stderr.buffer)
            sys.stderr.flush()


def run(args: Namespace) -> int:
    """Show frames until the user quits, a signal arrives or the target exits."""
    if not MIN_DELAY <= args.delay <= MAX_DELAY:
        raise UsageError(f"-d is the seconds between frames, from {MIN_DELAY:g} to {MAX_DELAY:g}")
    is_interactive = os.isatty(0) and os.isatty(1) and os.environ.get("TERM", "dumb") != "dumb"
    terminal = Terminal() if is_interactive and not args.batch else None
    target = options.target_of(args, claims_stdout=True)
    fields, selection = intervals.FIELDS, options.filter_of(args)
    query = Query(fields, selection, True, interval=args.delay, places=True, probe=args.probe)
    query = replace(query, halve_at=_HALVE_AT)
    output = Output(sys.stdout)
    with (
        _deferred_output() if terminal else contextlib.nullcontext(),
        session(args, target, status=False, quiet=bool(terminal)) as current,
        contextlib.closing(Processes()) as processes,
    ):
        with on_first_compilation(lambda: terminal.say(COMPILING) if terminal else None):
            info = current.start(query)
        screen = MemtopScreen(info, target.describe(), args.view, lambda: processes.obstacles)
        screen.warnings = lambda: current.run.notes
        screen.estimate = current.run.waiting
        screen.source_text = SourceFiles.of(current.run.origin.symbolizer).text
        batches = intervals.with_lines(current, current.run.resolve, lambda: screen.shows_lines)
        stream = itertools.islice(intervals.intervals(batches, info.topology), args.frames)
        controls = Controls(screen, args.delay, current.run.origin.set_interval)
        if terminal:
            watch(terminal, controls, stream, processes, current.run.stop)
        for interval in () if terminal else stream:
            screen.frame = screen.frame.then(interval, processes)
            output.write_lines(screen.plain(args.top))
    if terminal and not controls.has_quit:
        screen.frame = controls.frame
        output.write_lines(screen.plain(args.top or 20))
    return current.run.exit_status

"""`Session` wraps a `Run` for the command line.

It stops the run on a signal, draws the status line, and prints warnings about unavailable fields
and lost samples. Every command that reads samples goes through it.
"""

import contextlib
import functools
import signal
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from memtrace.cli import options
from memtrace.cli.companion import may_add_source
from memtrace.cli.signals import stopped_by_signals
from memtrace.cli.status import StatusLine, say, warn
from memtrace.cli.streams import OutputWatchdog
from memtrace.kernel.bpf import compile_listeners
from memtrace.model.query import Query, Target
from memtrace.model.stream import Accounting, Batch, Info
from memtrace.render.heading import loss_warnings, why_no_samples
from memtrace.run import Run

COMPILING = "compiling the BPF program for this kernel; later runs with these options reuse it"


@contextlib.contextmanager
def on_first_compilation(announce: Callable[[], None]) -> Iterator[None]:
    """Call `announce` once, if a BPF program has to be compiled within the block."""
    compile_listeners.append(once := functools.cache(announce))
    try:
        yield
    finally:
        compile_listeners.remove(once)


class Session:
    """Iterate over it to get the run's batches. It sums their accounting as they pass."""

    def __init__(self, run: Run, verbose: bool, status: bool, quiet: bool) -> None:
        self.run = run
        self.accounting = Accounting()
        self.was_stopped = False  # A signal ended the run.
        self.status = StatusLine(status)
        self.info: Info | None = None
        self.watchdog = OutputWatchdog()
        self.was_terminated = False  # That signal was not SIGINT.
        # A second source may then have to be compiled first, which must not use up the duration.
        self.may_add_source = False
        self._verbose, self._quiet = verbose, quiet
        self._warned: set[str] = set()

    def warn_of_notes(self) -> None:
        """Print the run's warnings that have not been printed yet."""
        for note in self.run.notes:
            if note not in self._warned:
                self._warned.add(note)
                self.status.clear()
                warn(note)

    def start(self, query: Query, requested: Iterable[str] = ()) -> Info:
        """Start the run, and warn about each field that the user `requested` but that is N/A."""
        if not (query.each or query.interval):  # Nothing is shown until the run has ended.
            query = query.with_backoff()
        self.info = info = self.run.start(replace(query, is_held=self.may_add_source))
        reasons: dict[str, list[str]] = {}
        for name in dict.fromkeys(requested):
            if reason := info.why_not(name):
                reasons.setdefault(reason, []).append(name)
        for reason, names in reasons.items():
            warn(f"{', '.join(names)} will be N/A: {reason}")
        for attr in self.run.origin.attrs if self._verbose else ():
            say(f"attr: {attr.describe()}")
        return info

    def __iter__(self) -> Iterator[Batch]:
        target = self.run.target
        if not (target.file or target.command):
            self.run.begin()  # Whoever reads the notice below may rely on it.
        description = f"sampling {target.describe()} ({self.run.source.name})"
        if target.is_endless_and_system_wide and not self._quiet:
            say(f"{description} until Ctrl-C; -p PID, a command or --duration would limit that")
        elif not (target.file or self.status.is_shown or self._quiet):
            say(description)
        if not target.file:
            self.warn_of_notes()
            if not target.command:  # A command's output would land in the middle of the line.
                self.status.sampling(description, self.accounting)
        try:
            for batch in self.run:
                self.accounting.add(batch.accounting)
                yield batch
                if target.file:
                    self.status.reading(*self.run.origin.progress)
                elif batch.time or batch.accounting.seen:
                    self.warn_of_notes()
                    self.status.sampling(description, self.accounting)
        finally:
            self.status.clear()
        if not self.was_terminated:
            self.watchdog.disarm()  # The report that follows Ctrl-C may be read in a pager.

    def conclude(self) -> None:
        """Print the final warnings, and explain an empty result."""
        self.warn_of_notes()
        for message in loss_warnings(self.accounting):
            warn(message)
        if self.info and not self.accounting.counted:
            is_file = bool(self.run.target.file)
            say(f"no samples: {why_no_samples(self.info, self.accounting, is_file)}")


@contextlib.contextmanager
def session(
    args: Namespace, target: Target, status: bool = True, quiet: bool = False, is_last: bool = True
) -> Iterator[Session]:
    """Open a Session for the options of `options.add_sampling`.

    `status` enables the status line, and `quiet` suppresses the notice that replaces it in a pipe.
    After the block of its last session, a command should soon return that `run.exit_status`.
    """
    run = Run(target, options.sampling_of(args), options.limits_of(args))
    current = Session(run, args.verbose, status, quiet)
    current.may_add_source = may_add_source(args, run)

    def stop(number: int) -> None:
        # Ctrl-C also reaches whoever writes our stdin, and their last samples are worth the wait.
        if target.file != "-" or number != signal.SIGINT:
            run.stop(number == signal.SIGTERM)
            current.was_stopped = True
            current.was_terminated |= number != signal.SIGINT
            current.watchdog.arm()

    def announce_compilation() -> None:
        if not quiet:
            current.status.clear()
            say(COMPILING)

    try:
        with stopped_by_signals(stop, is_last), on_first_compilation(announce_compilation), run:
            yield current
            current.conclude()
        current.warn_of_notes()  # Closing the run adds a note of how the command ended.
    finally:
        current.watchdog.disarm()

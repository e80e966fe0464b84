"""Makes Ctrl-C, SIGTERM and SIGHUP end a run without losing its result."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

from memtrace.kernel.caller import STOP_SIGNALS

_DUPLICATE_SECONDS = 1.0  # timeout(1) and sudo can deliver the same signal twice.
_EXIT_SECONDS = 2  # for a command to finish its output, if a signal comes after its run has ended


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _allow_time_to_exit(number: int) -> None:
    signal.signal(signal.SIGALRM, lambda *_: _die_of(number))
    signal.alarm(_EXIT_SECONDS)


@contextlib.contextmanager
def stopped_by_signals(stop: Callable[[int], None], is_last: bool) -> Iterator[None]:
    """The first signal calls `stop`, so that the run still reports. A later one kills the process.

    After a command's last run, the handlers stay until the process exits. A script that ends the
    target often signals memtrace next, just as it is finishing by itself.
    """
    arrivals: list[float] = []
    respond = stop

    def handle(number: int, _: object) -> None:
        arrivals.append(time.monotonic())
        respond(number)
        if arrivals[-1] - arrivals[0] > _DUPLICATE_SECONDS:
            _die_of(number)

    # Respect nohup. An ignored SIGINT is overridden, as shells set that for all background jobs.
    ignored = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else []
    previous_handlers = {
        number: signal.signal(number, handle) for number in STOP_SIGNALS if number not in ignored
    }
    try:
        yield
    finally:
        respond = _allow_time_to_exit
        if not is_last:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

"""memtop's event loop. It draws the screen, and waits for an interval, a key or a signal."""

import contextlib
import os
import queue
import select
import signal
import threading
from collections.abc import Callable, Iterator

from memtrace.live.intervals import IntervalSummary
from memtrace.live.keys import Controls
from memtrace.live.processes import Processes
from memtrace.live.terminal import Terminal

# By default these would end the process without restoring the terminal. SIGINT, SIGTERM and SIGHUP
# are handled by the session.
_FATAL_SIGNALS = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_TERMINAL_SIGNALS = (signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT)


@contextlib.contextmanager
def _signals_written_to(pipe: int) -> Iterator[None]:
    """Deliver signals as bytes on a pipe, so that `select` can wait for them."""
    handlers = {n: signal.signal(n, lambda *_: None) for n in (*_FATAL_SIGNALS, *_TERMINAL_SIGNALS)}
    before = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _IntervalThread:
    """Produces intervals in a background thread, so that keys respond at once.

    A zero byte on the pipe announces each interval. Signals share the pipe, as their numbers.
    """

    def __init__(self, intervals: Iterator[IntervalSummary]) -> None:
        self.read_end, self.write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._queue: queue.Queue[IntervalSummary | BaseException | None] = queue.Queue(2)
        self.has_ended = False
        threading.Thread(target=self._run, args=(intervals,), daemon=True).start()

    def _put(self, item: IntervalSummary | BaseException | None) -> None:
        self._queue.put(item)
        os.write(self.write_end, b"\0")

    def _run(self, intervals: Iterator[IntervalSummary]) -> None:
        try:
            for interval in intervals:
                self._put(interval)
            self._put(None)
        except BaseException as error:
            self._put(error)

    def get(self) -> IntervalSummary | None:
        """Wait for the next interval. Returns None at the end, and re-raises the thread's error."""
        item = self._queue.get()
        self.has_ended = not isinstance(item, IntervalSummary)
        if isinstance(item, BaseException):
            raise item
        return item


def watch(
    terminal: Terminal,
    controls: Controls,
    intervals: Iterator[IntervalSummary],
    processes: Processes,
    stop: Callable[[], None],
) -> None:
    """Run the interactive screen until the user quits or the run ends. `stop` ends the run."""
    thread = _IntervalThread(intervals)
    with _signals_written_to(thread.write_end):
        terminal.enter_full_screen()
        try:
            while _step(terminal, controls, thread, processes):
                pass
        finally:
            terminal.restore()
            stop()
        while not thread.has_ended and (interval := thread.get()):
            controls.show(controls.frame.then(interval, processes))


def _step(
    terminal: Terminal, controls: Controls, thread: _IntervalThread, processes: Processes
) -> bool:
    """Draw once, and handle the next events. Returns whether to continue."""
    width, height = terminal.size
    terminal.draw(controls.screen.lines(width, height, controls.state, controls.prompt))
    readable = select.select([terminal.keyboard, thread.read_end], [], [])[0]
    if thread.read_end in readable:
        for number in os.read(thread.read_end, 1024):
            if not number and (interval := thread.get()):
                controls.show(controls.frame.then(interval, processes))
            elif number == signal.SIGTSTP:
                terminal.suspend()
            elif number == signal.SIGCONT:
                terminal.enter_full_screen()
            elif number != signal.SIGWINCH:
                return False
    if terminal.keyboard in readable:
        for key in terminal.keys() or ["q"]:
            if key == "suspend":
                terminal.suspend()
            else:
                controls.press(key, width)
    return not controls.has_quit

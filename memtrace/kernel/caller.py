"""The process state that memtrace inherits: environment, signals, limits and priority.

memtrace has to change some of this state to work. It saves the original first, so that a launched
command starts exactly as it would have without memtrace.
"""

import contextlib
import os
import resource
import signal
from dataclasses import dataclass
from pathlib import Path

# Python ignores these two at start-up, so their inherited disposition cannot be known.
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
# These stop memtrace, and a terminal or `timeout` sends them to the target at the same time.
STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
_HANDLED_SIGNALS = STOP_SIGNALS | {signal.SIGALRM, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT}
# Each thread of a target needs a few descriptors, and perf ring buffers are locked memory.
_NEEDED_LIMITS = {
    resource.RLIMIT_NOFILE: 1 << 20,
    resource.RLIMIT_MEMLOCK: 1 << 30,
    resource.RLIMIT_STACK: 8 << 20,
}
# Beside eight busy threads, this niceness gets half of a CPU instead of a ninth.
_RAISED_NICENESS = -10


def _get_limits() -> dict[int, tuple[int, int]]:
    return {kind: resource.getrlimit(kind) for kind in _NEEDED_LIMITS}


def _set_limits(limits: dict[int, tuple[int, int]]) -> None:
    for kind, limit in limits.items():
        resource.setrlimit(kind, limit)


def _at_least(limit: int, needed: int) -> int:
    return limit if limit == resource.RLIM_INFINITY else max(limit, needed)


def raise_limits(stack: contextlib.ExitStack) -> None:
    """Raise the resource limits that sampling needs, as far as allowed, until `stack` closes."""
    before = _get_limits()
    stack.callback(_set_limits, before)
    for kind, (soft, hard) in before.items():
        needed = _NEEDED_LIMITS[kind]
        try:
            resource.setrlimit(kind, (_at_least(soft, needed), _at_least(hard, needed)))
        except (ValueError, OSError):  # Raising a hard limit takes CAP_SYS_RESOURCE.
            resource.setrlimit(kind, (hard, hard))


@dataclass
class InheritedState:
    """The inheritable process state that Python or memtrace may change."""

    environment: list[bytes]  # NAME=value
    ignored: set[signal.Signals]
    blocked: set[int]
    limits: dict[int, tuple[int, int]]
    niceness: int

    @classmethod
    def now(cls) -> "InheritedState":
        """Capture the current state of this process."""
        ignored = {number for number in _CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
        return cls(
            [b"=".join(variable) for variable in os.environb.items()],
            ignored - _IGNORED_BY_PYTHON,
            set(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
            _get_limits(),
            os.getpriority(os.PRIO_PROCESS, 0),
        )

    def restore(self) -> None:
        """Restore the priority, limits and signal dispositions, in a child that will exec."""
        os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        _set_limits(self.limits)
        for number in _CATCHABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)


_saved_state: InheritedState | None = None


def caller() -> InheritedState:
    """The state that a launched command should inherit.

    On the command line that is the state that was saved at start-up. Under the Python API it is the
    current state of the importing program.
    """
    return _saved_state or InheritedState.now()


def restore_priority() -> None:
    """Give up the higher priority that `take_over` took. Call it before any thread is started."""
    os.setpriority(os.PRIO_PROCESS, 0, caller().niceness)


def take_over() -> None:
    """Save the inherited state, then change what memtrace needs. The CLI calls this first."""
    global _saved_state
    _saved_state = InheritedState.now()
    if not _saved_state.niceness:  # Otherwise the user has chosen a priority.
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, _RAISED_NICENESS)
    raise_limits(contextlib.ExitStack())
    # Fill any closed standard stream with /dev/null, so that a file that we open later cannot
    # become fd 0, 1 or 2. The placeholders are close-on-exec, so a command finds them closed again.
    while (placeholder := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(placeholder)
    with contextlib.suppress(OSError):  # os.environ has Python's own additions, such as LC_CTYPE.
        _saved_state.environment = Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
    # A shell makes a script's background jobs ignore SIGINT, so an early one would be lost.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are dropped.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)

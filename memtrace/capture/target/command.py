"""Launches the command to be profiled, and holds it before its exec until its events are ready.

The forked child blocks on one pipe until memtrace releases it. If its exec fails, it reports errno
through a second pipe, which a successful exec closes.
"""

import contextlib
import ctypes
import os
import pwd
import shutil
import signal
import time
from collections.abc import Sequence
from typing import NoReturn

from memtrace.capture.target.fatal_signals import describe_death
from memtrace.kernel.caller import STOP_SIGNALS, InheritedState, caller
from memtrace.kernel.privilege import sudo_user
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Target

_KILL_TIMEOUT = 5  # seconds from SIGTERM to SIGKILL
_URGENT_KILL_TIMEOUT = 2  # the same, once memtrace has had a SIGTERM itself
_EXEC_FAILED = 127

_libc = ctypes.CDLL(None, use_errno=True)


def _switch_user(uid: int, gid: int, environment: list[bytes]) -> list[bytes]:
    """Change to a user, and return the environment with that user's HOME, USER and LOGNAME."""
    os.setgroups([])
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(uid)
        os.initgroups(user.pw_name, gid)
        overrides = {b"HOME": user.pw_dir, b"USER": user.pw_name, b"LOGNAME": user.pw_name}
        environment = [entry for entry in environment if entry.partition(b"=")[0] not in overrides]
        environment += [name + b"=" + os.fsencode(value) for name, value in overrides.items()]
    os.setgid(gid)
    os.setuid(uid)
    return environment


def _c_strings(words: Sequence[str | bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words))


def _run_child(
    program: str, target: Target, state: InheritedState, release_fd: int, errno_fd: int
) -> NoReturn:
    """The child's side of the fork. Signals stay blocked while it waits for its release."""
    try:
        environment = state.environment
        if target.command_output_to_stderr:
            os.dup2(2, 1)
        if (user := sudo_user()) and not target.as_root:
            environment = _switch_user(*user, environment)
        state.restore()
        arguments = os.fsencode(program), _c_strings(target.command), _c_strings(environment)
        if os.read(release_fd, 1):  # This reads EOF if memtrace fails or dies first.
            signal.pthread_sigmask(signal.SIG_SETMASK, state.blocked)
            # Unlike os.execve, this passes any environment, and runs a script with no #! line.
            _libc.execvpe(*arguments)
            os.write(errno_fd, bytes([ctypes.get_errno()]))
    except OSError as error:
        os.write(errno_fd, bytes([error.errno or 0]))
    finally:
        os._exit(_EXEC_FAILED)


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return os.path.join(".", program)
    if os.path.lexists(name):
        hint = "it is not an executable file" if "/" in name else f"try ./{name}"
        raise MemtraceError(f"cannot run {name}: {hint}")
    raise MemtraceError(f"no such command: {name}; sudo has its own PATH, so give a path")


class LaunchedCommand:
    """The child process. It is forked at once, and calls exec when `release` is called."""

    def __init__(self, target: Target) -> None:
        if any("\0" in os.fspath(word) for word in target.command):
            raise MemtraceError("a word of the command holds a null character")
        self._name = target.command[0]
        self._drops_root = bool(sudo_user()) and not target.as_root
        program, state = _find_program(self._name), caller()
        release_fd, self._release_fd = os.pipe()
        self._errno_fd, errno_fd = os.pipe()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork()
            if not self.pid:
                os.close(self._release_fd)
                _run_child(program, target, state, release_fd, errno_fd)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.close(release_fd)
        os.close(errno_fd)
        self._is_released, self._kill_timeout = False, _KILL_TIMEOUT
        self._terminated_at: float | None = None
        self.notes: list[str] = []

    def release(self) -> None:
        """Let the child call exec. Raises MemtraceError if that fails."""
        with contextlib.suppress(BrokenPipeError):  # The child has been killed.
            os.write(self._release_fd, b"!")
        self._is_released = True
        if code := os.read(self._errno_fd, 1):
            hint = "; it runs as you unless you pass --as-root" if self._drops_root else ""
            raise MemtraceError(f"cannot run {self._name}: {os.strerror(code[0])}{hint}")

    def _has_exited(self) -> bool:
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:  # The program that imported us ignores SIGCHLD, or reaped it.
            return True

    def _exits_by(self, deadline: float) -> bool:
        while not (exited := self._has_exited()) and time.monotonic() < deadline:
            time.sleep(0.005)
        return exited

    def _send(self, number: int) -> None:
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.kill(self.pid, number)

    def shorten_kill_timeout(self) -> None:
        """Shorten the time from SIGTERM to SIGKILL."""
        self._kill_timeout = _URGENT_KILL_TIMEOUT

    def terminate(self, grace: float = 0) -> None:
        """Send SIGTERM, unless the command exits by itself within `grace` seconds."""
        if self._terminated_at is None and not self._exits_by(time.monotonic() + grace):
            self._terminated_at = time.monotonic()
            self._send(signal.SIGTERM if self._is_released else signal.SIGKILL)
            self._send(signal.SIGCONT)  # A stopped process does not act on SIGTERM.

    def wait(self, was_stopped: bool) -> int:
        """End the command if it still runs, and return its exit status as a shell reports it.

        The status is 0 if it died of a signal that memtrace sent. Any other fatal signal gets a
        warning, unless it is the one that also stopped memtrace (`was_stopped`).
        """
        self.terminate()
        os.close(self._release_fd)
        os.close(self._errno_fd)
        own_signals = [] if self._terminated_at is None else [-signal.SIGTERM]
        timeout = self._kill_timeout
        if self._terminated_at is not None and not self._exits_by(self._terminated_at + timeout):
            self._send(signal.SIGKILL)
            own_signals.append(-signal.SIGKILL)
            if not self._exits_by(time.monotonic() + _KILL_TIMEOUT):
                self.notes.append(f"{self._name} cannot be ended, and runs on as pid {self.pid}")
                return 0
            self.notes.append(f"{self._name} outlasted SIGTERM by {timeout} s, and was killed")
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            self.notes.append(f"the exit status of {self._name} is lost; is SIGCHLD ignored?")
            return 0
        if status in own_signals or not self._is_released:
            return 0
        if status < 0 and not (was_stopped and -status in STOP_SIGNALS):
            self.notes.append(describe_death(self._name, self.pid, -status))
        return 128 - status if status < 0 else status

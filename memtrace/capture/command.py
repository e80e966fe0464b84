"""A command that we launch, held before its exec until its events are in place."""

import contextlib
import ctypes
import os
import pwd
import shutil
import signal
import time
from collections.abc import Sequence
from typing import NoReturn

from memtrace.capture.fatal_signals import STOP_SIGNALS, describe_death
from memtrace.kernel.caller import Caller, caller
from memtrace.kernel.privilege import sudo_user
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Target

_GRACE = 5  # seconds from SIGTERM to SIGKILL
_NEVER_RAN = 127

_libc = ctypes.CDLL(None, use_errno=True)


def _become(uid: int, gid: int, environment: list[bytes]) -> list[bytes]:
    """Change to a user, and return the environment as that user should have it."""
    os.setgroups([])
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(uid)
        os.initgroups(user.pw_name, gid)
        own = {b"HOME": user.pw_dir, b"USER": user.pw_name, b"LOGNAME": user.pw_name}
        environment = [entry for entry in environment if entry.partition(b"=")[0] not in own]
        environment += [name + b"=" + os.fsencode(value) for name, value in own.items()]
    os.setgid(gid)
    os.setuid(uid)
    return environment


def _c_strings(words: Sequence[str | bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words))


def _child(program: str, target: Target, state: Caller, go: int, failure: int) -> NoReturn:
    """Every signal is blocked while it waits, so it is still there for its events."""
    try:
        environment = state.environment
        if target.command_output_to_stderr:
            os.dup2(2, 1)
        if (user := sudo_user()) and not target.as_root:
            environment = _become(*user, environment)
        state.restore()
        arguments = os.fsencode(program), _c_strings(target.command), _c_strings(environment)
        if os.read(go, 1):  # nothing comes if memtrace fails or dies first
            signal.pthread_sigmask(signal.SIG_SETMASK, state.blocked)
            # Unlike os.execve, this passes any environment, and runs a script with no #! line.
            _libc.execvpe(*arguments)
            os.write(failure, bytes([ctypes.get_errno()]))
    except OSError as error:
        os.write(failure, bytes([error.errno or 0]))
    finally:
        os._exit(_NEVER_RAN)


def _find(name: str) -> str:
    if program := shutil.which(name):
        return os.path.join(".", program)
    if os.path.lexists(name):
        cure = "it is not an executable file" if "/" in name else f"try ./{name}"
        raise MemtraceError(f"cannot run {name}: {cure}")
    raise MemtraceError(f"no such command: {name}; sudo has its own PATH, so give a path")


class Command:
    """The child process."""

    def __init__(self, target: Target) -> None:
        if any("\0" in os.fspath(word) for word in target.command):
            raise MemtraceError("a word of the command holds a null character")
        self._name = target.command[0]
        self._drops_root = bool(sudo_user()) and not target.as_root
        program, state = _find(self._name), caller()
        go, self._go = os.pipe()
        self._failure, failure = os.pipe()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork()
            if not self.pid:
                os.close(self._go)
                _child(program, target, state, go, failure)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.close(go)
        os.close(failure)
        self._is_released = False
        self._asked_to_end: float | None = None
        self.notes: list[str] = []

    def release(self) -> None:
        """Let it exec."""
        with contextlib.suppress(BrokenPipeError):  # It has been killed.
            os.write(self._go, b"!")
        self._is_released = True
        if code := os.read(self._failure, 1):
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

    def terminate(self, grace: float = 0) -> None:
        """Ask it to end, unless it does so by itself within `grace` seconds."""
        if self._asked_to_end is None and not self._exits_by(time.monotonic() + grace):
            self._asked_to_end = time.monotonic()
            self._send(signal.SIGTERM if self._is_released else signal.SIGKILL)
            self._send(signal.SIGCONT)  # A stopped process does not act on SIGTERM.

    def wait(self, was_stopped: bool) -> int:
        """End it, and return its status as a shell gives it; 0 if it died of our own signal."""
        self.terminate()
        os.close(self._go)
        os.close(self._failure)
        ours = [] if self._asked_to_end is None else [-signal.SIGTERM]
        if self._asked_to_end is not None and not self._exits_by(self._asked_to_end + _GRACE):
            self._send(signal.SIGKILL)
            ours.append(-signal.SIGKILL)
            if not self._exits_by(time.monotonic() + _GRACE):
                self.notes.append(f"{self._name} cannot be ended, and runs on as pid {self.pid}")
                return 0
            self.notes.append(f"{self._name} outlasted SIGTERM by {_GRACE} s, and was killed")
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            self.notes.append(f"the exit status of {self._name} is lost; is SIGCHLD ignored?")
            return 0
        if status in ours or not self._is_released:
            return 0
        if status < 0 and not (was_stopped and -status in STOP_SIGNALS):
            self.notes.append(describe_death(self._name, self.pid, -status))
        return 128 - status if status < 0 else status

"""A command that we launch, held before its exec until its events are in place."""

import contextlib
import os
import pwd
import shutil
import signal
import time
from typing import NoReturn

from memtrace.kernel.privilege import sudo_user
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Target


def _become(uid: int, gid: int) -> None:
    os.setgroups([])
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(uid)
        os.initgroups(user.pw_name, gid)
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    os.setgid(gid)
    os.setuid(uid)


def _child(program: str, target: Target, go: int, failure: int) -> NoReturn:
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if target.command_output_to_stderr:
            os.dup2(2, 1)
        if (user := sudo_user()) and not target.as_root:
            _become(*user)
        if os.read(go, 1):  # nothing comes if memtrace fails or dies first
            os.execve(program, target.command, os.environ)
    except OSError as error:
        os.write(failure, bytes([error.errno or 0]))
    finally:
        os._exit(127)


class Command:
    """The child process."""

    def __init__(self, target: Target) -> None:
        self._name = name = target.command[0]
        self._drops_root = bool(sudo_user()) and not target.as_root
        program = shutil.which(name)
        if not program:
            if os.path.lexists(name):
                cure = "it is not an executable file" if "/" in name else f"try ./{name}"
                raise MemtraceError(f"cannot run {name}: {cure}")
            raise MemtraceError(f"no such command: {name}; sudo has its own PATH, so give a path")
        go, self._go = os.pipe()
        self._failure, failure = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(self._go)
            _child(program, target, go, failure)
        os.close(go)
        os.close(failure)
        self._ended_by_us = True

    def release(self) -> None:
        """Let it exec."""
        with contextlib.suppress(BrokenPipeError):  # Ctrl-C has reached it already
            os.write(self._go, b"!")
        self._ended_by_us = False
        if code := os.read(self._failure, 1):
            hint = "; it runs as you unless you pass --as-root" if self._drops_root else ""
            raise MemtraceError(f"cannot run {self._name}: {os.strerror(code[0])}{hint}")

    def _has_exited(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def terminate(self, grace: float = 0) -> None:
        """Ask it to end, unless it does so by itself within `grace` seconds."""
        deadline = time.monotonic() + grace
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.01)
        if not (self._ended_by_us or self._has_exited()):
            self._ended_by_us = True
            os.kill(self.pid, signal.SIGTERM)

    def wait(self) -> int:
        """Its exit status as a shell gives it; 0 if it never ran or died of our own signal."""
        os.close(self._go)
        os.close(self._failure)
        self.terminate()
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self._ended_by_us and status in (127, -signal.SIGTERM):
            return 0
        return 128 - status if status < 0 else status

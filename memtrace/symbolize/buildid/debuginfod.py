"""Downloads files by build id from the servers in DEBUGINFOD_URLS, with elfutils' libdebuginfod.

The library handles the protocol and the cache. This module decides when to abandon a download, and
replaces a cached file that turns out to be damaged, which the library would return for ever.
"""

import contextlib
import ctypes
import functools
import os
import pwd
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from memtrace.elf.headers import ElfError, ElfHeaders
from memtrace.files.untrusted import File, open_regular
from memtrace.symbolize.buildid.verify import find_defect

LIBRARY = "libdebuginfod.so.1"
MAX_SIZE, MAX_SECONDS = 2 << 30, 900  # for one download
STALL_SECONDS, STALL_BYTES = 10, 512  # A download that gains less in that time has stalled.
_HEADER_BYTES = 16 << 10  # This is enough for the ELF header and any table of segments.

_ProgressCallback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_long, ctypes.c_long)
_lock = threading.Lock()  # The symbolizer and the unwinder run in different threads.


class Download(NamedTuple):
    """The outcome of a request. With a `problem`, the file is missing or cannot be trusted."""

    file: File | None = None
    problem: str = ""


def is_enabled() -> bool:
    """Whether the user has named a server."""
    return bool(os.environ.get("DEBUGINFOD_URLS", "").strip())


def _use_roots_own_cache() -> None:
    """`sudo -E` leaves root with the user's HOME, where root must not write."""
    for variable in ("HOME", "XDG_CACHE_HOME"):
        directory = os.environ.get(variable, "")
        if os.geteuid() == 0 and os.path.isdir(directory) and os.stat(directory).st_uid != 0:
            own = os.path.join(pwd.getpwuid(0).pw_dir, ".cache", "debuginfod_client")
            os.makedirs(own, mode=0o700, exist_ok=True)
            os.environ.setdefault("DEBUGINFOD_CACHE_PATH", own)


class _DownloadWatchdog:
    """Watches one download, and aborts it if it stalls or does not end.

    A proxy that streams or compresses sends no Content-Length. An ELF file's headers tell its size,
    though, so the watchdog looks at the temporary file that the library is writing.
    """

    def __init__(self, kind: str, build_id: bytes, has_response: Callable[[], bool]) -> None:
        self.abort_reason = ""  # Why the download was aborted, as in "the download ...".
        self.partial: File | None = None
        self._partial_name = f"/{build_id.hex()}/{kind}."
        self._has_response = has_response
        self._started = self._progressed = time.monotonic()
        self._received = 0

    def _open_partial_file(self) -> File | None:
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if self._partial_name in os.readlink(f"/proc/self/fd/{fd}"):
                    return open_regular(f"/proc/self/fd/{fd}")
        return None

    def _has_overrun(self) -> bool:
        """Whether far more has arrived than the ELF headers account for, or it is not ELF."""
        if not self.partial or self.partial.size < _HEADER_BYTES:
            return False
        try:
            return self.partial.size > min(2 * ElfHeaders(self.partial.read).size, MAX_SIZE)
        except ElfError:
            return True

    def should_abort(self, _client: int, received: int, total: int) -> bool:
        """The progress callback. Until a server responds, `received` only counts its calls."""
        now = time.monotonic()
        self.partial = self.partial or self._open_partial_file()
        # The count starts again from zero when the library retries.
        if self._has_response() and abs(received - self._received) >= STALL_BYTES:
            self._received, self._progressed = received, now
        if max(received, total) > MAX_SIZE:
            self.abort_reason = f"is larger than {MAX_SIZE >> 30} GiB"
        elif self._has_overrun():
            self.abort_reason = "is not an ELF file of the size that its headers state"
        elif now - self._progressed > STALL_SECONDS:
            self.abort_reason = f"stalled for {STALL_SECONDS} seconds"
        elif now - self._started > MAX_SECONDS:
            self.abort_reason = f"took more than {MAX_SECONDS} seconds"
        return bool(self.abort_reason)


class _DebuginfodClient:
    """A debuginfod_client of the library."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)
        self._library.debuginfod_begin.restype = ctypes.c_void_p
        self._library.debuginfod_get_url.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(self._library.debuginfod_begin())
        if not self._handle:
            raise OSError
        self._failure = ""  # Once this is set, the servers are not asked again in this run.
        _use_roots_own_cache()

    def _has_response(self) -> bool:
        """Whether a server has begun to send the file that was last asked for."""
        return bool(self._library.debuginfod_get_url(self._handle))

    def _find(self, kind: str, build_id: bytes) -> Download:
        if self._failure:
            return Download(problem=self._failure)
        watchdog = _DownloadWatchdog(kind, build_id, self._has_response)
        callback = _ProgressCallback(watchdog.should_abort)
        self._library.debuginfod_set_progressfn(self._handle, callback)
        find = getattr(self._library, f"debuginfod_find_{kind}")
        if (fd := find(self._handle, build_id, len(build_id), None)) >= 0:
            return Download(File(fd))
        if not watchdog.abort_reason:
            return Download()
        # Some versions cache an aborted download as an empty file, which means "not found".
        with contextlib.suppress(OSError):
            marker = watchdog.partial.path.rpartition(".")[0] if watchdog.partial else ""
            if not os.path.getsize(marker):
                os.unlink(marker)
        problem = f"a download {watchdog.abort_reason}; check the servers in DEBUGINFOD_URLS"
        if not watchdog.abort_reason.startswith("is larger"):
            self._failure = problem
        return Download(problem=problem)

    def fetch(self, kind: str, build_id: bytes) -> Download:
        """Fetch a file. A bad copy in the cache is deleted and downloaded again."""
        bad = Download()
        for _ in range(2):
            found = self._find(kind, build_id)
            if not (found.file and (defect := find_defect(found.file, build_id))):
                return found if found.file or not bad.file else bad
            path = found.file.path
            with contextlib.suppress(OSError):
                os.unlink(path)
            if self._has_response():
                remedy = "check the servers in DEBUGINFOD_URLS"
                return Download(found.file, f"the file that debuginfod sent {defect}; {remedy}")
            remedy = "no server in DEBUGINFOD_URLS sent another"
            bad = Download(found.file, f"debuginfod's cached copy {path} {defect}, and {remedy}")
        return bad


@functools.cache
def _client() -> _DebuginfodClient | None:
    try:
        return _DebuginfodClient()
    except OSError:
        return None


def fetch(kind: str, build_id: bytes) -> Download:
    """Fetch the "debuginfo" or the "executable" of a build, if the user has named a server."""
    with _lock:
        client = _client() if build_id and is_enabled() else None
        return client.fetch(kind, build_id) if client else Download()


def advice() -> str:
    """Say what the user can do about a file that no server was found to have."""
    if not is_enabled():
        return "set DEBUGINFOD_URLS"
    if not _client():
        return f"install {LIBRARY}, which DEBUGINFOD_URLS needs"
    return "add a server that has it to DEBUGINFOD_URLS"

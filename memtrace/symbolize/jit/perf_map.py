"""Parses a perf map: lines of "START SIZE NAME", in which a JIT compiler names its code.

The format has no timestamps. When an entry was written is bounded by the file's modification time,
and by the number of entries that it had at each poll.
"""

import bisect
import contextlib
import json
import os
import re
from collections.abc import Iterator

import numpy as np
import zstandard

from memtrace.files.untrusted import File
from memtrace.model.samples import NA, Column, Index
from memtrace.symbolize.jit.code_index import MAX_ENTRIES, JitCodeIndex

MAX_SIZE = 256 << 20
_CHUNK = 64 << 10
_FINGERPRINT_SIZE = 4096  # bytes kept from each end of the parsed text, to detect a rewrite
_STDIO_BLOCK = 512  # stdio flushes in multiples of this, without regard to lines
_TIMES = b"# times "  # starts the last line of an archived copy
_MAX_TIMES = 16 << 20
_NUMBER = rb"(?:0x)?([0-9a-f]{1,16})[ \t]+"
_LINE = re.compile(rb"^[\0 \t]*" + 2 * _NUMBER + rb"([^\s\0][^\r\n\0]{0,4095})", re.I | re.M)


class PerfMap(JitCodeIndex):
    """Every entry that a perf map has had, even before a rewrite. The text is kept compressed."""

    def __init__(self) -> None:
        super().__init__()
        self.is_too_large = False
        self.size = 0  # the bytes of text parsed so far
        self._chunks: list[bytes] = []
        self._first_entries: list[int] = []  # the number of each chunk's first entry
        self._polls: list[tuple[int, int]] = []  # (time, number of entries) for each poll
        self._last_status: tuple[int, ...] = ()
        self._offset = 0
        self._head = self._tail = self._unfinished = b""

    def _names(self, numbers: list[int]) -> list[str]:
        names, current, lines = [], -1, []
        for number in numbers:
            if (at := bisect.bisect(self._first_entries, number) - 1) != current:
                current, lines = at, _LINE.findall(zstandard.decompress(self._chunks[at]))
            names.append(os.fsdecode(lines[number - self._first_entries[at]][2].rstrip()))
        return names

    def _possibly_written(self, times: Column) -> Index:
        polls = np.array([*self._polls, (NA, self.count)], np.uint64)
        counts: Index = polls[polls[:, 0].searchsorted(times), 1].astype(np.intp)
        return counts

    def _was_appended_to(self, file: File, size: int) -> bool:
        head = file.read(0, len(self._head))
        tail = file.read(self._offset - len(self._tail), len(self._tail))
        has_grown = size > self._last_status[1]
        return has_grown and (head, tail) == (self._head, self._tail)

    def _new_text(self, file: File, size: int) -> Iterator[bytes]:
        """Yield whole lines in chunks, from where the last poll ended."""
        while text := file.read(self._offset, max(min(_CHUNK, size - self._offset), 0)):
            end = text.rfind(b"\n") + 1
            if not end and len(text) < _CHUNK:
                # The last line has no newline, so it is read again if the file grows. A size that
                # is a multiple of the block suggests a partial flush, and then the line is not
                # used.
                if size % _STDIO_BLOCK:
                    self._unfinished = text + b"\n"
                    yield self._unfinished
                return
            whole = text[:end] if end else text
            self._offset += len(whole)
            self._head += whole[: _FINGERPRINT_SIZE - len(self._head)]
            self._tail = whole[-_FINGERPRINT_SIZE:]
            yield whole.removeprefix(self._unfinished) if end else b""
            self._unfinished = b""

    def _parse_new_text(self, file: File, size: int) -> None:
        for text in self._new_text(file, size):
            lines = _LINE.findall(text)
            self.size += len(text)
            if self.size > MAX_SIZE or self.count + len(lines) >= MAX_ENTRIES:
                self.is_too_large = True
                return
            if lines:
                self._first_entries.append(self.count)
                # Copying frees the worst-case buffer that zstandard allocated.
                self._chunks.append(bytes(memoryview(zstandard.compress(text, 1))))
                starts = np.array([int(line[0], 16) for line in lines], np.uint64)
                self._add(starts, np.array([int(line[1], 16) for line in lines], np.uint64))

    def update(self, file: File, wall_offset: int | None, now: int | None = None) -> None:
        """Parse what is new in `file`, which may have been rewritten or replaced.

        Add `wall_offset` to a time of day to get a sample time. `now` is the time in a live run.
        """
        status = os.fstat(file.fd)
        current = (status.st_ino, status.st_size, status.st_mtime_ns)
        self.is_too_large |= status.st_size > MAX_SIZE
        if current != self._last_status and not self.is_too_large:
            changed = NA if wall_offset is None else min(max(current[2] + wall_offset, 0), NA)
            if self._last_status and not (
                current[0] == self._last_status[0] and self._was_appended_to(file, current[1])
            ):
                self.dropped.add([changed], [self.count])
                self._offset, self._head, self._tail, self._unfinished = 0, b"", b"", b""
            self._last_status = current
            self._parse_new_text(file, status.st_size)
            self.written.add([changed], [self.count])
        if now is not None:
            if self._polls and self._polls[-1][1] == self.count:
                self._polls.pop()
            self._polls.append((now, self.count))

    def copy(self) -> Iterator[bytes]:
        """The text to archive: every entry, and a last line that says when they were written."""
        yield from map(zstandard.decompress, self._chunks)
        steps = [(s.times.tolist(), s.counts.tolist()) for s in (self.written, self.dropped)]
        yield b"\n" + _TIMES + json.dumps([*steps, self._polls]).encode() + b"\n"

    @classmethod
    def from_copy(cls, file: File) -> "PerfMap":
        """Restore a map from the text that `copy` produced."""
        restored = cls()
        restored.update(file, None)
        _, _, line = file.read(max(file.size - _MAX_TIMES, 0), _MAX_TIMES).rpartition(_TIMES)
        with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError, RecursionError):
            written, dropped, polls = json.loads(line)
            for steps, (times, counts) in (
                (restored.written, written),
                (restored.dropped, dropped),
            ):
                steps.add(times, np.minimum(counts, restored.count))
            restored._polls = [
                (time & NA, min(count & NA, restored.count)) for time, count in polls
            ]
        return restored

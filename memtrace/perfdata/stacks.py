"""Interns the call chains of samples in RAW_STACKS, with one Python step for each distinct chain.

Newer kernels can defer the user half of a chain. The sample then ends in a cookie, and the frames
come in a record of their own when the thread returns to user mode.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from memtrace.model.samples import NA, Column, Index, Mask
from memtrace.model.text import RAW_STACKS
from memtrace.perfdata.format import (
    CALLCHAIN_DEFERRED,
    CONTEXT_LOWEST,
    CONTEXT_USER_DEFERRED,
    CorruptRecording,
)
from memtrace.perfdata.framing import RecordBlock
from memtrace.perfdata.stackcopies import PendingStackCopies

MAX_STACKS = 1_000_000  # past this many distinct ones, new stacks are N/A and counted as lost
MAX_DEFERRAL = 32 << 20  # bytes of records after a sample in which its user frames are looked for
_MAX_COOKIES = 1 << 19  # at least this many recent ones are kept, and at most twice as many


def _mix(words: Column) -> Column:
    """The finalizer of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def _buffered_size(block: RecordBlock) -> int:
    """Roughly how many bytes it takes to keep a block in memory."""
    return len(block.data) + 1024


class CallChains:
    """The call chains of one recording, which are recognised by a hash that numpy computes."""

    def __init__(self, copies: PendingStackCopies | None = None) -> None:
        self._codes: dict[int, int] = {}
        self._joined: dict[tuple[int, int], int] = {}  # by the codes of a kernel and a user half
        self._user_halves: dict[int, int] = {}  # the code of each deferred user half, by its cookie
        self._older_user_halves: dict[int, int] = {}
        self.lost = 0
        self.copies = copies  # takes the samples' stack copies, if those are to be unwound

    def with_deferred_frames(self, blocks: Iterator[RecordBlock]) -> Iterator[RecordBlock]:
        """Delay each block until the user frames that its samples deferred have been read."""
        held: deque[RecordBlock] = deque()
        size = 0
        for block in blocks:
            self._add_user_halves(block)
            held.append(block)
            size += _buffered_size(block)
            while size - _buffered_size(held[0]) > MAX_DEFERRAL:
                size -= _buffered_size(held[0])
                yield held.popleft()
        yield from held

    def _add_user_halves(self, block: RecordBlock) -> None:
        """Parse the deferred records: a header, the cookie, a count, and that many frames."""
        rows = np.flatnonzero(block.kinds == CALLCHAIN_DEFERRED)
        starts = block.starts[rows]
        lengths = np.minimum(block.words.take(starts + 2, mode="clip"), 1 << 16).astype(np.intp)
        if (3 + lengths > block.sizes[rows] >> 3).any():
            raise CorruptRecording("a deferred call chain would end outside its record")
        if len(self._user_halves) > _MAX_COOKIES:
            self._older_user_halves, self._user_halves = self._user_halves, {}
        codes, over_limit = self._intern(block.words, starts + 3, lengths)
        cookies = block.words[starts + 1]
        self._user_halves.update(
            zip(cookies[~over_limit].tolist(), codes[~over_limit].tolist(), strict=True)
        )

    def codes(self, words: Column, starts: Index, lengths: Index) -> Column:
        """The `frames` column for the chains in `words`. A chain without any address is N/A."""
        ends = starts + lengths
        deferred = (lengths >= 2) & (words.take(ends - 2, mode="clip") == CONTEXT_USER_DEFERRED)
        codes, over_limit = self._intern(words, starts, np.where(deferred, lengths - 2, lengths))
        self.lost += int(over_limit.sum())
        rows = np.flatnonzero(deferred & ~over_limit)
        halves = zip(codes[rows].tolist(), words[ends[rows] - 1].tolist(), strict=True)
        codes[rows] = np.array([self._join(kernel, cookie) for kernel, cookie in halves], np.uint64)
        return codes

    def _join(self, kernel: int, cookie: int) -> int:
        """The code of a kernel half with its user half. Half a chain would mislead, so is lost."""
        user = self._user_halves.get(cookie, self._older_user_halves.get(cookie))
        if user is None or ((kernel, user) not in self._joined and len(self._joined) >= MAX_STACKS):
            self.lost += 1
            return NA
        if (kernel, user) not in self._joined:
            frames = tuple(
                frame for half in (kernel, user) if half != NA for frame in RAW_STACKS[half]
            )
            self._joined[kernel, user] = RAW_STACKS.code(frames) if frames else NA
        return self._joined[kernel, user]

    def _intern(self, words: Column, starts: Index, lengths: Index) -> tuple[Column, Mask]:
        """The codes of chains without a cookie, and which chains were dropped for MAX_STACKS."""
        ends = np.cumsum(lengths)
        depths = np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)
        salts = _mix(np.arange(1, lengths.max(initial=0) + 1, dtype=np.uint64))
        sums = np.zeros(len(depths) + 1, np.uint64)
        np.cumsum(_mix(words[np.repeat(starts, lengths) + depths] + salts[depths]), out=sums[1:])
        hashes, first_rows, inverse = np.unique(
            sums[ends] - sums[ends - lengths], return_index=True, return_inverse=True
        )
        codes, over_limit = [], []
        for at, digest in enumerate(hashes.tolist()):
            if digest not in self._codes and len(self._codes) < MAX_STACKS:
                start = starts[first_rows[at]]
                chain = words[start : start + lengths[first_rows[at]]].tolist()
                frames = tuple(address for address in chain if address < CONTEXT_LOWEST)
                self._codes[digest] = RAW_STACKS.code(frames) if frames else NA
            over_limit.append(digest not in self._codes)
            codes.append(self._codes.get(digest, NA))
        return np.array(codes, np.uint64)[inverse], np.array(over_limit, np.bool_)[inverse]

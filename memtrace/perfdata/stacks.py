"""Call chains as codes in text.FRAMES, with one Python step for each distinct chain."""

import numpy as np

from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import FRAMES
from memtrace.perfdata.format import CONTEXT_LOWEST

MAX_STACKS = 1_000_000  # past this many distinct ones, new stacks are N/A and counted as lost


def _mix(words: Column) -> Column:
    """The finalizer of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


class Stacks:
    """Chains by their hash."""

    def __init__(self) -> None:
        self._codes: dict[int, int] = {}
        self.lost = 0

    def codes(self, words: Column, starts: Index, lengths: Index) -> Column:
        """The `frames` column for chains in `words`. One without an address is N/A."""
        ends = np.cumsum(lengths)
        depths = np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)
        salts = _mix(np.arange(1, lengths.max(initial=0) + 1, dtype=np.uint64))
        sums = np.zeros(len(depths) + 1, np.uint64)
        np.cumsum(_mix(words[np.repeat(starts, lengths) + depths] + salts[depths]), out=sums[1:])
        hashes, firsts, inverse, counts = np.unique(
            sums[ends] - sums[ends - lengths],
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        codes = []
        for at, digest in enumerate(hashes.tolist()):
            if digest not in self._codes and len(self._codes) < MAX_STACKS:
                start = starts[firsts[at]]
                chain = words[start : start + lengths[firsts[at]]].tolist()
                frames = tuple(address for address in chain if address < CONTEXT_LOWEST)
                self._codes[digest] = FRAMES.code(frames) if frames else NA
            elif digest not in self._codes:
                self.lost += int(counts[at])
            codes.append(self._codes.get(digest, NA))
        return np.array(codes, np.uint64)[inverse]

"""Which bytes of an object the code around an access uses, packed into one word of each sample.

The timer derives this from the machine code, and `advise` uses it to find poorly used cache lines.
"""

from typing import NamedTuple

LINE = 64
IRREGULAR = 0  # the stride of an address that does not advance by a constant
SOME_STRIDE = (1 << 17) - 1  # the stride is constant, but the code does not reveal it
MAX_RANGES = 3
REACH = 1024  # how far from the access a range may start, in bytes
# The widths in bits of each range's start and length. Recordings store this layout.
_RUN_BITS = ((6, 6), (11, 6), (11, 6))


class Footprint(NamedTuple):
    """The bytes that are used of one array element or object."""

    stride: int  # bytes from one element to the next, if a loop steps through them
    is_whole: bool  # The loop makes no calls, so no other code can use the element.
    # Up to MAX_RANGES byte ranges, relative to the access and each at most a cache line long. The
    # first contains the access itself.
    runs: tuple[range, ...]

    def pack(self) -> int:
        """Encode it in 64 bits. Unused places are filled by repeating the first range."""
        word = self.stride << 1 | self.is_whole
        padded = (*self.runs, *self.runs[:1] * MAX_RANGES)
        for position, (start_bits, length_bits) in enumerate(_RUN_BITS):
            run = padded[position]
            start = run.start + REACH if position else -run.start
            word = (word << start_bits | start) << length_bits | len(run) - 1
        return word

    @classmethod
    def unpack(cls, word: int) -> "Footprint":
        """The inverse of `pack`."""
        runs = []
        for position, (start_bits, length_bits) in reversed(list(enumerate(_RUN_BITS))):
            word, last = divmod(word, 1 << length_bits)
            word, start = divmod(word, 1 << start_bits)
            start = start - REACH if position else -start
            runs.append(range(start, start + last + 1))
        return cls(word >> 1, bool(word & 1), tuple(dict.fromkeys(reversed(runs))))

    @property
    def offsets(self) -> list[int]:
        """The offset of every byte that is used."""
        return [offset for run in self.runs for offset in run]

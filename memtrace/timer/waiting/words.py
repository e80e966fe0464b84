"""The 64-bit words in which a sample carries what only a live run can find out.

The estimate of waiting is computed from the samples' columns alone, so that a recording gives the
same answer on any machine. These columns describe the code around an access (`LoopShape` and
`AddressOrigin`), a microbenchmark of its loop (`Slowdowns`) and the machine (`Calibration`). Their
bit layouts are part of the recording format. In each word, the first member has the lowest bits.
"""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from memtrace.model.samples import NA, Column

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
_Packed = TypeVar("_Packed", int, Integers)

IRREGULAR = 0  # the stride of an address that does not advance by a constant amount
UNKNOWN_STRIDE = 1 << 19  # the stride is constant, but its value is not known
_STEPS_PER_OCTAVE = 32  # Measurements are stored as logarithms, which are good to about 1%.


def _pack(values: Iterable[int], widths: Iterable[int]) -> int:
    """Pack bit fields. A value that is too large becomes the largest that fits."""
    word = shift = 0
    for value, width in zip(values, widths, strict=True):
        word |= min(value, (1 << width) - 1) << shift
        shift += width
    return word


def _unpack(word: _Packed, widths: Iterable[int]) -> Iterator[_Packed]:
    for width in widths:
        yield word % (1 << width)
        word = word >> width


def _unpack_column(words: Column, widths: Iterable[int]) -> Iterator[Integers]:
    """A column for each bit field. All fields of a missing word are 0."""
    return _unpack(np.where(words == NA, 0, words).astype(np.int64), widths)


def _logarithm(ratio: float) -> int:
    return round(_STEPS_PER_OCTAVE * math.log2(max(ratio, 1)))


class LoopKind(IntEnum):
    """What limits how far the CPU can run ahead of a load in its innermost loop."""

    BRANCHING = 0  # There is no call-free loop, or the loop branches on the data that it loads.
    INDEPENDENT = 1  # The next iterations need nothing from this load.
    CHAIN = 2  # The next address comes from a load.
    SEARCH = 3  # The same, but the loop also ends when the data say so.


class LoopShape(NamedTuple):
    """The column `loop_shape`: an access in its innermost loop. Counts are per iteration."""

    kind: int = LoopKind.BRANCHING
    names_next_node: int = 0  # 1 if the load overwrites its address, so samples have the next one
    instructions: int = 0
    free_cycles: int = 0  # the longest loop-carried dependency chain that needs no loaded value
    fed_cycles: int = 0  # the longest one that does, if every load hits the L1 cache
    lines: int = 0  # new cache lines, among the accesses that are regular or irregular like it
    stride: int = IRREGULAR  # in bytes, upwards or downwards

    def pack(self) -> int:
        """The word."""
        return _pack(self, _SHAPE_BITS)


_SHAPE_BITS = (2, 1, 12, 11, 11, 5, 20)


class LoopShapes:
    """A column for each member of `LoopShape` that the estimate uses."""

    def __init__(self, words: Column) -> None:
        members = _unpack_column(words, _SHAPE_BITS)
        self.kind, self.names_next_node, self.instructions, *rest = members
        self.free_cycles, self.fed_cycles, self.lines, self.stride = rest


class OriginKind(IntEnum):
    """Where the address of an access comes from."""

    UNKNOWN = 0  # from code that was not seen, as with an argument of a callback
    COMPUTED = 1  # from arithmetic on variables, with no load through a pointer
    LOADED = 2  # from other loads, which may or may not miss the cache
    LINKED = 3  # from a link of a data structure that the code walks, such as `node->next`


class AddressOrigin(NamedTuple):
    """The column `address_origin`."""

    kind: int = OriginKind.UNKNOWN
    loads_pointer: int = 0  # 1 if the access loads a whole register, which could be a link
    # The distances to the instructions that would miss the cache if the address waits for a load.
    feeders: tuple[int, ...] = ()

    def pack(self) -> int:
        """The word. It has room for three feeders within 512 KB, and leaves the others out."""
        near = [each + _FEEDER_BIAS for each in self.feeders if abs(each) < _FEEDER_BIAS]
        return _pack([self.kind, self.loads_pointer, *[*near, 0, 0, 0][:3]], _ORIGIN_BITS)


_ORIGIN_BITS = (2, 1, 20, 20, 20)
_FEEDER_BIAS = 1 << 19


class AddressOrigins:
    """A column for each member of `AddressOrigin`. An absent feeder has the distance 0."""

    def __init__(self, words: Column) -> None:
        self.kind, self.loads_pointer, *feeders = _unpack_column(words, _ORIGIN_BITS)
        self.feeders = [np.where(each, each - _FEEDER_BIAS, 0) for each in feeders]


class Slowdowns(NamedTuple):
    """The column `slowdowns`: a microbenchmark's time at each level, over its time in L1."""

    l2: float
    l3: float
    ram: float
    ram_on_huge_pages: float
    # Whether it had the loop's real footprint. `l2` and `l3` are then both for that footprint.
    is_exact: bool = False

    def pack(self) -> int:
        """The word."""
        return _pack([*map(_logarithm, self[:-1]), int(self.is_exact)], _SLOWDOWN_BITS)


_SLOWDOWN_BITS = (10, 10, 10, 10, 1)


class SlowdownColumns:
    """A column for each member of `Slowdowns`, and whether there was a microbenchmark at all."""

    def __init__(self, words: Column) -> None:
        *logarithms, is_exact = _unpack_column(words, _SLOWDOWN_BITS)
        self.l2, self.l3, self.ram, self.ram_on_huge_pages = (
            2 ** (each / _STEPS_PER_OCTAVE) for each in logarithms
        )
        self.is_exact, self.exists = is_exact == 1, words != NA


class Calibration(NamedTuple):
    """The columns `calibration_low` and `calibration_high`: measurements of the machine."""

    cycle_ns: float
    l1_ns: float  # the latency of a load from each level, without address translation
    l2_ns: float
    ram_ns: float
    huge_walk_ns: float  # what address translation still costs on 2M pages
    l1_lines: float
    l2_lines: float

    @property
    def host_has_small_pages(self) -> bool:
        """Whether this is a guest whose 2M pages the host maps as 4K, so the TLB holds 4K ones."""
        return self.huge_walk_ns > 2 * self.l1_ns

    def pack(self) -> tuple[int, int]:
        """The low and the high word."""
        bits = 0
        for value, (least, shift, width) in zip(self, _CALIBRATION_FIELDS, strict=True):
            bits |= _pack([_logarithm(value / least)], [width]) << shift
        return bits % (1 << _WORD_BITS), bits >> _WORD_BITS

    @classmethod
    def unpack(cls, low: int, high: int) -> "Calibration":
        """The inverse of `pack`."""
        bits = high << _WORD_BITS | low
        return cls(
            *(
                least * 2 ** ((bits >> shift) % (1 << width) / _STEPS_PER_OCTAVE)
                for least, shift, width in _CALIBRATION_FIELDS
            )
        )


_WORD_BITS = 63  # so that neither word can be NA
# The smallest value, the first bit and the width of each member. Recordings of release 0.2.0 have
# more measurements in the other bits, which the estimate does not need.
_CALIBRATION_FIELDS = (
    *((1 / 8, 0, 7), (1 / 2, 7, 7), (3 / 2, 14, 7), (32, 21, 8)),
    *((1, 50, 7), (256, 57, 6), (4096, 63, 7)),
)

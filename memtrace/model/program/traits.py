"""What the code around an access shows about its possible fixes, packed into one word.

The timer derives this from the machine code, and each sample carries it in the column
`access_traits`, so that `advise` can use it on a recording too. The bit layout is part of the
recording format: the first member has the lowest bits.
"""

from enum import IntEnum
from typing import NamedTuple

UNKNOWN_STRIDE = (1 << 26) - 1  # The stride is constant, but its value is not known.
_WIDTHS = (3, 26, 12, 1, 1, 1, 1, 1, 5, 7, 1)
FORM_MASK = (1 << _WIDTHS[0]) - 1  # the bits of a word that hold its `AddressForm`


class AddressForm(IntEnum):
    """How the code computes an address."""

    OTHER = 0
    POINTER = 1  # from a pointer that was just loaded, as in `node->next`
    POINTER_ARRAY = 2  # the same, where the loop steps through the pointers: `objects[i]->member`
    ROW_TABLE = 3  # the same, with an index that this loop does not change: `rows[i][j]`
    BISECTION = 4  # by halving or doubling an index, as in a binary search or a heap
    HASH = 5  # by multiplying, dividing or mixing bits
    CHOSEN_POINTER = 6  # from one of several pointers in a node, as in a tree
    BUCKET_CHAIN = 7  # as POINTER, in a chain whose first pointer a hash took from a table


class AccessTraits(NamedTuple):
    """The traits of one instruction. Strides and counts are those from before any unrolling."""

    form: int = AddressForm.OTHER
    stride: int = 0  # in bytes per iteration, or 0 if the address does not advance evenly
    trip_count: int = 0  # an estimate of the loop's iterations, or 0 if there is none
    # The loop stores in order what this loads, or loads in order what this stores.
    is_copy: bool = False
    feeds_branch: bool = False  # A branch in the loop depends on the loaded value.
    has_calls: bool = False  # The loop calls a function.
    has_prefetch: bool = False  # There is a prefetch instruction nearby.
    loads_word: bool = False  # It loads 8 bytes, which could be a pointer.
    same_set_streams: int = 0  # the loop's sequential accesses that share an L1 cache set with it
    hole_bytes: int = 0  # unused bytes of each element, if they all look like alignment holes
    is_outside_loop: bool = False  # Its function has no loop around it, though a caller may.

    def pack(self) -> int:
        """Encode it in a word. A value that is too large becomes the largest that fits."""
        word = 0
        for value, width in reversed(list(zip(self, _WIDTHS, strict=True))):
            word = word << width | min(value, (1 << width) - 1)
        return word

    @classmethod
    def unpack(cls, word: int) -> "AccessTraits":
        """The inverse of `pack`."""
        members = []
        for width, default in zip(_WIDTHS, cls(), strict=True):
            word, value = divmod(word, 1 << width)
            members.append(type(default)(value))
        return cls._make(members)

"""What memtrace and its worker say to each other, as a line of JSON for each message.

A request is [question, number of the binary, items]. The first one about a binary brings its open
files. The worker replies to each item in turn with [answer, null], or with [null, what is damaged].
"""

from enum import IntEnum

MAX_MESSAGE = 64 << 20  # bytes


class Question(IntEnum):
    """Each with its item, and the answer to that."""

    OPEN = 0  # null: null
    LINE = 1  # an address: "path:line"
    FRAMES = 2  # an address: [function, line] for each that it is in, innermost first
    ACCESS = 3  # [address, Arrival]: [type's fingerprint, type, offset, member, is_record]
    STATICS = 4  # many addresses: a list of [rows, offsets, is_byte, what ACCESS gives]
    ACCESS_LAYOUT = 5  # as for ACCESS: the Layout of that type
    STATIC_LAYOUT = 6  # one address: the Layout of the type that STATICS gives for it
    RULES = 7  # [start, end]: the unwinding rules of that code, from unwind/cfi.py
    SIGNATURES = 8  # an address: a described.Signature for each function that FRAMES gives


class Arrival(IntEnum):
    """How a sample's `ip` relates to its access."""

    AT = 0  # it is the instruction that makes it
    TRAPPED = 1  # it follows that instruction
    INTERRUPTED = 2  # it follows whichever instruction ran last

"""The messages between memtrace and a libdw worker process. Each is one line of JSON.

A request is [query, number of the binary, items]. The first request about a binary is OPEN, and
carries its file descriptors. The worker replies to each item in turn, with [answer, null] or with
[null, problem]. A problem completes the sentence "The debug information of FILE ...".
"""

from enum import IntEnum

MAX_MESSAGE = 64 << 20  # bytes


class DwarfError(Exception):
    """The debug information is malformed. The worker reports this as a problem, and carries on."""


class DwarfQuery(IntEnum):
    """The kinds of request. Each comment gives the form of an item, and then of its answer."""

    OPEN = 0  # null -> null
    LINE = 1  # address -> "path:line"
    FRAMES = 2  # address -> [function, line, its file] for each frame, innermost first
    ACCESS = 3  # [address, SampleSkid] -> [type's fingerprint, type, offset, member, is_record]
    STATICS = 4  # [address, ...] -> a list of [rows, offsets, is_byte, answer as for ACCESS]
    ACCESS_LAYOUT = 5  # as for ACCESS -> the Layout of that type
    STATIC_LAYOUT = 6  # address -> the Layout of the type that STATICS gives for it
    RULES = 7  # [start, end] -> the unwinding rules of that code, from unwind/cfi.py
    SIGNATURES = 8  # address -> an AllocatorSignature for each function that FRAMES gives
    WHY_NO_LINE = 9  # address -> [what is missing, cause], or null if no cause is known
    WHY_NO_FRAMES = 10  # as for WHY_NO_LINE
    WHY_NO_TYPE = 11  # as for WHY_NO_LINE


class SampleSkid(IntEnum):
    """How a sample's `ip` relates to the instruction that made the access."""

    AT = 0  # It is that instruction.
    TRAPPED = 1  # It is the next instruction in memory, as after a watchpoint.
    INTERRUPTED = 2  # It is the next instruction to run, which may have been reached by a jump.

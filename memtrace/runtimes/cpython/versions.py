"""The layout of CPython's structures in each supported version, on x86-64.

The numbers are those of each version's own headers. CPython keeps them fixed within a minor
version. tests/workloads/cpython_offsets.c prints them from the headers, and the tests compare.
"""

from typing import NamedTuple

# PyObject.
OB_TYPE, OBJECT_HEADER = 8, 16
GC_HEADER = 16  # PyGC_Head, which precedes every object that the cycle collector can track
# PyTypeObject.
TP_NAME, TP_BASICSIZE, TP_ITEMSIZE, TP_FLAGS, TP_WEAKLISTOFFSET = 24, 32, 40, 168, 208
TP_MEMBERS, TP_BASE, TP_DICTOFFSET = 240, 256, 288
# PyDictObject.
MA_KEYS, MA_VALUES = 32, 40
# Bits of tp_flags.
INLINE_VALUES, MANAGED_WEAKREF, MANAGED_DICT, HEAP_TYPE, HAVE_GC = (
    1 << n for n in (2, 3, 4, 9, 14)
)
IS_INT, IS_LIST, IS_TUPLE, IS_BYTES, IS_STR, IS_DICT = (1 << n for n in range(24, 30))
IS_TYPE = 1 << 31


class Version(NamedTuple):
    """Offsets in bytes, named as the members are. A member that a version lacks is 0."""

    minor: int
    interpreters_head: int  # in _PyRuntimeState. From 3.13, _Py_DebugOffsets gives this
    threads_head: int  # in PyInterpreterState; likewise
    thread_id: int  # in PyThreadState
    thread_frame: int  # in PyThreadState: `frame`, `cframe` or `current_frame`
    cframe_frame: int  # _PyCFrame.current_frame, for 3.11 and 3.12
    frame_previous: int
    frame_code: int
    frame_instruction: int  # an index in 3.10, and later a pointer
    frame_kind: int  # `is_entry` in 3.11, and later `owner`
    co_firstlineno: int
    co_filename: int  # `co_name` follows it
    co_qualname: int
    co_linetable: int
    co_code_adaptive: int
    ht_cached_keys: int
    ascii_header: int  # sizeof(PyASCIIObject)
    compact_header: int  # sizeof(PyCompactUnicodeObject)


# fmt: off
VERSIONS = {version.minor: version for version in (
    #       minor  runtime  thread       frame           code                     type str
    Version(10,    32,  8,  176, 24, 0,  24, 32, 96,  0, 40, 104,   0, 120,   0,  872, 48, 72),
    Version(11,    40, 16,  152, 56, 8,  48, 32, 56, 68, 72, 112, 128, 136, 184,  872, 48, 72),
    Version(12,    40, 72,  136, 56, 0,   8,  0, 56, 70, 68, 112, 128, 136, 192,  880, 40, 56),
    Version(13,     0,  0,  152, 72, 0,   8,  0, 56, 70, 68, 112, 128, 136, 200,  880, 40, 56),
    Version(14,     0,  0,  152, 72, 0,   8,  0, 56, 74, 68, 112, 128, 136, 208,  880, 40, 56),
)}
# fmt: on

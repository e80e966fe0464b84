"""Interning strings and stacks so that they fit in integer columns, and escaping them for display.

Symbols, paths and thread names come from the target, so they can hold any bytes and there is no
limit to how many a long run meets. Such values are interned as *evictable*.
"""

import threading
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from memtrace.clock import kernel_time

_MIN_VALUES_TO_SWEEP = 4096
T = TypeVar("T", bound=Hashable)


class Pin:
    """Protects some codes from eviction for as long as this object is alive."""

    def __init__(self, codes: Iterable[int]) -> None:
        self.codes = frozenset(codes)


class Interner(Generic[T]):
    """Gives each distinct value an integer code. Codes are never reused.

    A value is permanent unless it has only ever been interned as evictable.
    """

    def __init__(self) -> None:
        self.sweeps = 0  # When this changes, cached evictable codes must be interned again.
        self._codes: dict[T, int] = {}
        self._values: dict[int, T] = {}
        self._last_used: dict[int, int] = {}  # when each evictable code was last interned
        self._pins: WeakSet[Pin] = WeakSet()
        self._next_code = self._survivors = 0
        self._lock = threading.Lock()

    def code(self, value: T, evictable: bool = False) -> int:
        """Return the code of `value`, assigning one if it is new."""
        with self._lock:
            code = self._codes.setdefault(value, self._next_code)
            if is_new := code == self._next_code:
                self._values[code] = value
                self._next_code += 1
            if not evictable:
                self._last_used.pop(code, None)
            elif is_new or code in self._last_used:
                self._last_used[code] = kernel_time()
            return code

    def __getitem__(self, code: int) -> T:
        return self._values[code]

    def __len__(self) -> int:
        return len(self._values)

    def pin(self, codes: Iterable[int]) -> Pin:
        """Protect codes from eviction. Call this only in the thread that evicts."""
        pin = Pin(codes)
        self._pins.add(pin)
        return pin

    def evict_before(self, time: int) -> None:
        """Evict the values last used before `time`, if their number has doubled since last time."""
        if len(self._last_used) <= 2 * self._survivors + _MIN_VALUES_TO_SWEEP:
            return
        pinned = set[int]().union(*(pin.codes for pin in self._pins))
        with self._lock:
            for code in [code for code, used in self._last_used.items() if used < time]:
                if code not in pinned:
                    del self._last_used[code], self._codes[self._values.pop(code)]
            self._survivors = len(self._last_used)
            self.sweeps += 1


# One table per process, so that codes from different runs and files can be compared.
LABELS: Interner[str] = Interner()
RAW_STACKS: Interner[tuple[int, ...]] = Interner()  # call stacks as addresses, innermost first
SYMBOLIZED_STACKS: Interner[tuple[str, ...]] = Interner()  # call stacks as names, innermost first
EVICTABLE: list[Interner[Any]] = [LABELS, SYMBOLIZED_STACKS]  # the tables that `evict_names` sweeps

AMBIGUOUS = "[ambiguous]"  # Two mappings held the address during the time that the row covers.
ANONYMOUS = "anon"
SHARED_ANONYMOUS = "shared_anon"
KERNEL = "[kernel.kallsyms]"
CUT, CUT_FRAME = "[cut]", (1 << 63) - 1  # the outermost name and address of a truncated stack
UNKNOWN = "[unknown]"  # how a name that is N/A is shown


def _escape_invalid_utf8(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def label(text: str) -> int:
    r"""Intern `text` permanently in LABELS. Bytes that were not valid UTF-8 become \xNN."""
    return LABELS.code(_escape_invalid_utf8(text))


def intern_evictable(text: str) -> int:
    """Intern a name from the target in LABELS, so that `evict_names` may drop it later."""
    return LABELS.code(_escape_invalid_utf8(text), evictable=True)


def evict_names(time: int) -> None:
    """Evict unused names. The caller must be done with every batch up to that of `time`."""
    for interner in EVICTABLE:
        interner.evict_before(time)


def printable(text: str) -> str:
    """Escape every character that a terminal would interpret or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

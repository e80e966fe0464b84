"""Bounded caches for what is read from a JVM, whose addresses can be freed and used again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class LruCache(Generic[_Value]):
    """Keeps the values of the keys that were used most recently."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, _Value] = OrderedDict()

    def get(self, key: Hashable, load: Callable[[], _Value]) -> _Value:
        """The cached value, or else that of `load`. A failure is not cached."""
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key]
        value = self._values[key] = load()
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)
        return value


class MetadataCache(Generic[_Value]):
    """A cache by address, which notices when the address has come to hold something else.

    `identify` reads a little that tells one occupant of an address from the next, such as its name.
    That is checked once between two calls of `expire`.
    """

    def __init__(
        self, identify: Callable[[int], Hashable], load: Callable[[int], _Value], capacity: int
    ) -> None:
        self._identify, self._load = identify, load
        self._by_identity: LruCache[_Value] = LruCache(capacity)
        self._trusted: dict[int, _Value] = {}

    def expire(self) -> None:
        """Check each address again when it is next used."""
        self._trusted = {}

    def __getitem__(self, address: int) -> _Value:
        if address not in self._trusted:
            key = address, self._identify(address)
            self._trusted[address] = self._by_identity.get(key, lambda: self._load(address))
        return self._trusted[address]

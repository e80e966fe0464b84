"""Recipes that earlier runs made, kept on disk beside the compiled BPF programs.

Decoding is the largest cost of sampling a program with much hot code, such as an interpreter, and
the code is usually the same as last time. An entry holds the recipes of one whole block, under a
cryptographic hash of its window, so that one program cannot forge the recipes of another.
"""

import base64
import hashlib
import importlib.util
import struct
import time
import zlib
from pathlib import Path

from memtrace.kernel import disk_cache
from memtrace.timer.recipe import RECIPE

PackedBlock = dict[int, list[bytes]]  # the packed recipes for each offset in a block

_RECORD = struct.Struct(f"B{RECIPE.dtype.itemsize}s")
_MAX_BYTES = disk_cache.MAX_ENTRY_SIZE * 9 // 10
_ENTRY_OVERHEAD = 40  # bytes of JSON, with the hash
# The cache is saved once it has this many new blocks, but at most once in this many seconds.
_SAVE_AFTER_BLOCKS, _SAVE_SECONDS = 32, 3


def _cache_key() -> list[object]:
    """A key for the disk cache, which changes whenever the code that makes recipes does."""
    package, decoder = Path(__file__).parents[1], importlib.util.find_spec("iced_x86")
    patterns = ("timer/recipe*.py", "timer/x86/*.py", "x86/*.py")
    files = [str(path) for pattern in patterns for path in sorted(package.glob(pattern))]
    return ["recipes", *map(disk_cache.identity, [*files, (decoder and decoder.origin) or ""])]


def _name(window: bytes) -> str:
    return hashlib.blake2b(window, digest_size=16).hexdigest()


class RecipeCache:
    """The blocks that were used most recently, up to a size of about 1 MiB."""

    def __init__(self) -> None:
        self._key = _cache_key()
        self._blocks: dict[str, str] = disk_cache.fetch(self._key) or {}  # the oldest first
        self._unsaved, self._saved_at = 0, 0.0

    def get(self, window: bytes) -> PackedBlock | None:
        """The recipes for the central block of a window of code, if they are known."""
        if (stored := self._blocks.pop(name := _name(window), None)) is None:
            return None
        self._blocks[name] = stored
        block: PackedBlock = {}
        for offset, packed in _RECORD.iter_unpack(zlib.decompress(base64.b64decode(stored))):
            block.setdefault(offset, []).append(packed)
        return block

    def add(self, window: bytes, block: PackedBlock) -> None:
        """Remember the recipes of a whole block."""
        records = b"".join(_RECORD.pack(at, each) for at in block for each in block[at])
        self._blocks[_name(window)] = base64.b64encode(zlib.compress(records, 1)).decode()
        self._unsaved += 1

    def save_if_due(self) -> None:
        """Write it to disk, if it has grown enough for that to pay."""
        now = time.monotonic()
        if self._unsaved < _SAVE_AFTER_BLOCKS or now < self._saved_at + _SAVE_SECONDS:
            return
        excess = sum(len(each) + _ENTRY_OVERHEAD for each in self._blocks.values()) - _MAX_BYTES
        while excess > 0:
            excess -= len(self._blocks.pop(next(iter(self._blocks)))) + _ENTRY_OVERHEAD
        disk_cache.keep(self._key, self._blocks)
        self._unsaved, self._saved_at = 0, now

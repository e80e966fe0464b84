"""The output of bcc as plain data, which can be cached and then loaded without bcc.

Bytecode refers to maps by file descriptor. Those differ from run to run, so the stored code holds
each map's index instead, and is relocated when it is loaded.
"""

import struct
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from memtrace.kernel.bpf.syscall import INSTRUCTION_SIZE, MapShape

_LD_IMM64 = 0x18  # BPF_LD | BPF_DW | BPF_IMM
_MAP_SOURCES = (1, 2)  # BPF_PSEUDO_MAP_FD and BPF_PSEUDO_MAP_VALUE, as its source register
_IMMEDIATE, _IMMEDIATE_OFFSET = struct.Struct("=i"), 4


def _map_references(code: bytes) -> Iterator[int]:
    """Yield the byte offset of each immediate that refers to a map.

    A 64-bit load takes two instruction slots. The second has opcode 0, so it never matches.
    """
    for number, opcode in enumerate(code[::INSTRUCTION_SIZE]):
        if opcode == _LD_IMM64:
            registers = code[number * INSTRUCTION_SIZE + 1]
            source = registers >> 4 if sys.byteorder == "little" else registers & 0xF
            if source in _MAP_SOURCES:
                yield number * INSTRUCTION_SIZE + _IMMEDIATE_OFFSET


def with_maps(code: bytes, numbers: Mapping[int, int]) -> bytes:
    """Return `code` with each map reference translated through `numbers`."""
    patched = bytearray(code)
    for offset in _map_references(code):
        _IMMEDIATE.pack_into(patched, offset, numbers[_IMMEDIATE.unpack_from(code, offset)[0]])
    return bytes(patched)


class CompiledObject(NamedTuple):
    """Map definitions and bytecode. The bytecode refers to a map by its index in `maps`."""

    maps: dict[str, MapShape]
    functions: dict[str, bytes]
    license: str

    def as_json(self) -> list[object]:
        """Convert to JSON types for the cache."""
        return [
            self.maps,
            {name: code.hex() for name, code in self.functions.items()},
            self.license,
        ]

    @classmethod
    def from_json(cls, stored: Any) -> "CompiledObject":
        """The inverse of as_json."""
        maps, functions, license_ = stored
        return cls(
            {name: MapShape(*shape) for name, shape in maps.items()},
            {name: bytes.fromhex(code) for name, code in functions.items()},
            license_,
        )

"""Decoders for HotSpot's compact encodings: integers, line tables, field tables and type names.

They work on bytes that were copied from the target, and raise `BadMemory` if those are not valid.
"""

import struct
from typing import NamedTuple

from memtrace.runtimes.memory import BadMemory

_STATIC = 0x8  # an access flag
_INJECTED_17 = 0x400  # the access flag with which JDK 17 marks a field that the JVM added
_HAS_INITIAL_VALUE, _INJECTED, _IS_GENERIC, _IS_CONTENDED = 1, 2, 4, 16  # later releases' flags
_PRIMITIVE_NAMES = ("boolean", "byte", "char", "short", "int", "float", "long", "double")
_PRIMITIVES = dict(zip("ZBCSIFJD", _PRIMITIVE_NAMES, strict=True))
PRIMITIVE_SIZES = dict(zip("ZBCSIFJD", (1, 1, 2, 2, 4, 4, 8, 8), strict=True))


class Unsigned5Stream:
    """Reads integers in the UNSIGNED5 encoding of Pack200.

    An integer has up to five bytes, in base 64 with the least significant first, and ends at a byte
    below 192. From JDK 20 no byte is zero: each one is stored plus one, which is the `bias`.
    """

    def __init__(self, data: bytes, bias: int, position: int = 0) -> None:
        self._data, self._bias, self._position = data, bias, position

    def byte(self) -> int:
        """The next byte, undecoded."""
        if not 0 <= self._position < len(self._data):
            raise BadMemory("a compressed stream ends too early")
        self._position += 1
        return self._data[self._position - 1]

    def unsigned(self) -> int:
        """The next integer."""
        value = 0
        for shift in range(0, 30, 6):
            byte = self.byte()
            if byte < self._bias:
                raise BadMemory("a compressed stream has a null byte")
            value += byte - self._bias << shift
            if byte < 192:
                break
        return value

    def signed(self) -> int:
        """The next integer, whose lowest bit is its sign."""
        value = self.unsigned()
        return value >> 1 ^ -(value & 1)


def decode_line_table(data: bytes, bias: int) -> list[tuple[int, int]]:
    """Pairs of a bytecode index and the source line that starts there, in order of index.

    A byte holds both differences from the previous pair, in 5 and 3 bits. 255 announces two full
    integers instead, and 0 ends the table.
    """
    stream, pairs, bci, line = Unsigned5Stream(data, bias), [], 0, 0
    while byte := stream.byte():
        if byte == 255:
            bci += stream.signed()
            line += stream.signed()
        else:
            bci += byte >> 3
            line += byte & 7
        pairs.append((bci, line))
    return sorted(pairs, key=lambda pair: pair[0])


class FieldRecord(NamedTuple):
    """A field as its class's table has it."""

    name_index: int  # in the constant pool; or if it is injected, among the JVM's own symbols
    signature_index: int
    offset: int
    is_static: bool
    is_injected: bool  # The JVM added it, so it is not in the source.


def decode_field_array(data: bytes) -> list[FieldRecord]:
    """The fields of JDK 17, which have six 16-bit words each.

    One more word for each field with a generic signature follows the last field.
    """
    fields, at, end = [], 0, len(data)
    while at + 12 <= end:
        access, name, signature, _, packed_offset = struct.unpack_from("<4HI", data, at)
        is_static, is_injected = bool(access & _STATIC), bool(access & _INJECTED_17)
        fields.append(FieldRecord(name, signature, packed_offset >> 2, is_static, is_injected))
        at += 12
        end -= 2 if access & 0x800 else 0
    return fields


def decode_field_stream(data: bytes) -> list[FieldRecord]:
    """The fields of JDK 21 and later, which are a stream of integers."""
    stream, fields = Unsigned5Stream(data, bias=1), []
    for _ in range(stream.unsigned() + stream.unsigned()):  # declared, then injected
        name, signature, offset, access, flags = (stream.unsigned() for _ in range(5))
        for optional in (_HAS_INITIAL_VALUE, _IS_GENERIC, _IS_CONTENDED):
            if flags & optional:
                stream.unsigned()
        is_static, is_injected = bool(access & _STATIC), bool(flags & _INJECTED)
        fields.append(FieldRecord(name, signature, offset, is_static, is_injected))
    return fields


def decode_text(data: bytes) -> str:
    """Decode the JVM's modified UTF-8, in which a character beyond 16 bits is two surrogates."""
    if data.isascii():
        return data.decode()
    try:
        units = data.decode("utf-8", "surrogatepass").encode("utf-16-le", "surrogatepass")
    except UnicodeError:
        return data.decode(errors="replace")
    return units.decode("utf-16-le", "replace")


def class_name(internal: str) -> str:
    """`java.util.Map$Entry` for `java/util/Map$Entry`, and `long[]` for `[J`.

    The name of a hidden class, such as a lambda's, ends in an address. That is left out, since it
    differs from run to run.
    """
    if internal.startswith("["):
        return type_name(internal)
    return internal.partition("+0x")[0].replace("/", ".")


def type_name(signature: str) -> str:
    """A field's type as Java writes it, such as `java.lang.String[]` for `[Ljava/lang/String;`."""
    element = signature.lstrip("[")
    name = _PRIMITIVES.get(element) or element[1:-1].partition("+0x")[0].replace("/", ".")
    return name + "[]" * (len(signature) - len(element))

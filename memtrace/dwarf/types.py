"""Data types and their members, converted from DWARF entries.

Types refer to each other in large, cyclic graphs, so a type's name, size and members are each read
only when they are first used.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from memtrace.dwarf.constants import FLOAT_ENCODINGS, DwAt, DwLang, DwOp, DwTag
from memtrace.dwarf.libdw import Die
from memtrace.dwarf.units import UnitIndex
from memtrace.dwarf.worker.protocol import DwarfError

ANONYMOUS = "(anonymous)"
DISCRIMINANT = "discriminant"  # the name that we give to the tag of a Rust enum
_MAX_TYPEDEFS = 64  # in one chain
_MAX_NAME = 1024
_MAX_ELEMENTS = 1 << 48  # A larger count stands for an unknown bound, such as -1.
_CXX_LIBRARY_NAMESPACES = ("std", "__gnu_cxx")
_RUST_LIBRARY_CRATES = ("std", "core", "alloc", "hashbrown")
_INLINE_NAMESPACES = ("__cxx11", "__1")
_UNNAMED_TYPES = {
    DwTag.ENUMERATION_TYPE: "enum",
    DwTag.STRING_TYPE: "character",
    DwTag.SUBROUTINE_TYPE: "function",
}


class TypeKind(Enum):
    """The kinds of type."""

    INTEGER = auto()  # also an enum, and any other scalar that is neither of the next two
    FLOAT = auto()
    POINTER = auto()
    ARRAY = auto()
    RECORD = auto()  # a struct, class or union, or a Rust enum
    OPAQUE = auto()  # void, a function, or a type whose representation is not known


class DataMember(NamedTuple):
    """A member or a base class of a record."""

    name: str  # empty for a base class, and for an anonymous struct or union
    type: "DataType"
    offset: int
    bits: tuple[int, int] | None = None  # for a bit-field: its first bit from `offset`, its width
    is_base: bool = False

    @property
    def size(self) -> int:
        """The number of bytes that it occupies, in whole or in part."""
        return (self.bits[0] + self.bits[1] + 7) // 8 if self.bits else self.type.size


class DataType:
    """A type without its qualifiers and typedefs. Subclasses override what applies to them."""

    keyword = "struct"  # the keyword that declares a record
    is_union = is_rust = False

    def __init__(self, kind: TypeKind = TypeKind.OPAQUE, name: str = "void", size: int = 0) -> None:
        self.kind, self.name, self.size = kind, name, size

    @cached_property
    def key(self) -> tuple[str, int]:
        """A value that is equal for the copies of one type in different units."""
        return self.name, self.size

    @cached_property
    def has_known_size(self) -> bool:
        """Whether `size` is the true size. Otherwise it is 0."""
        return self.kind is not TypeKind.OPAQUE

    @cached_property
    def target(self) -> "DataType":
        """The type that a pointer points to, or the element type of an array."""
        return VOID

    @cached_property
    def members(self) -> list[DataMember]:
        """The members of a record, by offset."""
        return []

    @cached_property
    def has_unplaced_members(self) -> bool:
        """Whether `members` lacks some whose offset varies at run time, such as virtual bases."""
        return False

    @cached_property
    def template_arguments(self) -> list["DataType"]:
        """The types that a template was instantiated with."""
        return []

    @cached_property
    def is_library(self) -> bool:
        """Whether it is a record of the language's standard library."""
        return False

    @cached_property
    def alignment(self) -> int:
        """Its natural alignment, which a packed struct may not keep."""
        if self.kind is TypeKind.ARRAY:
            return self.target.alignment
        if self.kind is TypeKind.RECORD:
            return max((member.type.alignment for member in self.members), default=1)
        return min(self.size & -self.size, 16) or 1

    @cached_property
    def is_integer_class(self) -> bool:
        """Whether the ABI returns it in general-purpose registers, if it is small enough."""
        return self.kind is not TypeKind.FLOAT and all(
            m.type.is_integer_class for m in self.members
        )

    @cached_property
    def template_name(self) -> str:
        """Its name without the template arguments at the end."""
        depth = 0
        for at in reversed(range(len(self.name))) if self.name.endswith(">") else ():
            if self.name[at] == ">" and self.name[at - 1] != "-":
                depth += 1
            elif self.name[at] == "<" and not (depth := depth - 1):
                return self.name[:at]
        return self.name

    @cached_property
    def flexible_array(self) -> DataMember | None:
        """The last member, if it extends past the record's end as `data[]` and `data[1]` do."""
        if not self.members or self.is_union or self.is_rust:
            return None
        last = self.members[-1]
        if last.type.kind is TypeKind.ARRAY:
            return last if last.size <= last.type.target.size and not self.is_library else None
        return last if last.type.flexible_array else None

    def __repr__(self) -> str:
        return self.name


VOID = DataType()


class PointerType(DataType):
    """A pointer or reference. Most are never followed, so the target is read on first use."""

    def __init__(self, read_target: Callable[[], DataType], size: int = 8, name: str = "") -> None:
        self.kind, self.size = TypeKind.POINTER, size
        self._read_target, self._name = read_target, name

    @cached_property
    def target(self) -> DataType:
        return self._read_target()

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        target = self.target.name
        return self._name or (f"{target}*" if target.endswith("*") else f"{target} *")

    @cached_property
    def key(self) -> tuple[str, int]:
        return f"{self.target.key[0]}*", self.size


class ArrayType(DataType):
    """One dimension of an array. Its size is 0 if its length is not fixed."""

    def __init__(self, element: DataType, count: int) -> None:
        self.kind, self.size = TypeKind.ARRAY, element.size * count
        self.target, self.count = element, count

    @cached_property
    def has_known_size(self) -> bool:
        return self.target.has_known_size

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        element: DataType = self
        dimensions = ""
        while isinstance(element, ArrayType):
            dimensions += f"[{element.count or ''}]"
            element = element.target
        return element.name + dimensions


def _member_offset(member: Die) -> int | None:
    """None if the offset is computed at run time, as that of a virtual base class is."""
    offset = member.constant(DwAt.DATA_MEMBER_LOCATION)
    if offset is not None or not member.has_own(DwAt.DATA_MEMBER_LOCATION):
        return offset or 0
    match member.locations(DwAt.DATA_MEMBER_LOCATION):
        case [(_, [(DwOp.PLUS_UCONST, operand)])]:  # how DWARF 2 gives a constant
            return operand
    return None


class RecordType(DataType):
    """A struct, class or union that DWARF describes."""

    def __init__(self, die: Die, typedef: Die | None, reader: "TypeReader") -> None:
        """`typedef` names the record if it has no name of its own."""
        self.kind, self.is_union = TypeKind.RECORD, die.tag == DwTag.UNION_TYPE
        self.keyword = {DwTag.UNION_TYPE: "union", DwTag.CLASS_TYPE: "class"}.get(die.tag, "struct")
        self._declaration, self._naming_die, self._reader = die, typedef or die, reader
        self._language = reader.language(die)
        self.is_rust = self._language == DwLang.RUST

    @cached_property
    def _definition(self) -> Die:
        """The entry that lists its members, or the declaration if none can be found."""
        if not self._declaration.has_own(DwAt.DECLARATION):
            return self._declaration
        return self._reader.find_definition(self._declaration) or self._declaration

    def _children(self, tag: int) -> Iterator[Die]:
        return (die for die in self._reader.units.children(self._definition) if die.tag == tag)

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return self._definition.constant(DwAt.BYTE_SIZE) or 0

    @cached_property
    def has_known_size(self) -> bool:
        return self._definition.constant(DwAt.BYTE_SIZE) is not None

    @cached_property
    def _scopes(self) -> tuple[str, ...]:
        is_c = self._language in DwLang.C_DIALECTS
        return () if is_c else self._reader.units.scope_names(self._naming_die)

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        scopes = (scope for scope in self._scopes if scope not in _INLINE_NAMESPACES)
        return "::".join((*scopes, self._naming_die.name or ANONYMOUS))[:_MAX_NAME]

    @cached_property
    def is_library(self) -> bool:
        if not self._scopes:  # Rust's tuples and slices belong to no crate.
            return self.is_rust
        roots = _RUST_LIBRARY_CRATES if self.is_rust else _CXX_LIBRARY_NAMESPACES
        return self._scopes[0] in roots

    @cached_property
    def alignment(self) -> int:
        return self._definition.constant(DwAt.ALIGNMENT) or super().alignment

    @cached_property
    def is_integer_class(self) -> bool:
        """A class with a destructor is returned in memory."""
        methods = self._children(DwTag.SUBPROGRAM)
        return super().is_integer_class and not any(die.name.startswith("~") for die in methods)

    @cached_property
    def template_arguments(self) -> list[DataType]:
        return list(map(self._reader.type_of, self._children(DwTag.TEMPLATE_TYPE_PARAMETER)))

    @cached_property
    def members(self) -> list[DataMember]:
        placed = filter(None, self._read_members(self._definition))
        return sorted(placed, key=lambda member: member.offset)

    @cached_property
    def has_unplaced_members(self) -> bool:
        members = self._read_members(self._definition)
        return any(
            not each or (each.is_base and each.type.has_unplaced_members) for each in members
        )

    def _read_members(self, parent: Die) -> Iterator[DataMember | None]:
        """Yields None for a member with no fixed offset. A Rust enum's variants become members."""
        for child in self._reader.units.children(parent):
            is_member = child.tag in (DwTag.MEMBER, DwTag.INHERITANCE)
            if child.tag in (DwTag.VARIANT_PART, DwTag.VARIANT):
                yield from self._read_members(child)
            elif is_member and not child.has_own(DwAt.DECLARATION):  # A static member is declared.
                name = DISCRIMINANT if parent.tag == DwTag.VARIANT_PART else child.name
                yield self._read_member(child, name)

    def _read_member(self, die: Die, name: str) -> DataMember | None:
        if (offset := _member_offset(die)) is None:
            return None
        member_type = self._reader.type_of(die)
        if name.startswith("_vptr"):
            name = "_vptr"
        elif self.is_rust and name.startswith("__") and name[2:].isdigit():  # a field of a tuple
            name = name[2:]
        if not (width := die.constant(DwAt.BIT_SIZE)):
            return DataMember(name, member_type, offset, is_base=die.tag == DwTag.INHERITANCE)
        first = die.constant(DwAt.DATA_BIT_OFFSET)
        if first is None:  # Before DWARF 4, a signed offset counts from the storage unit's top bit.
            from_top = ((die.constant(DwAt.BIT_OFFSET) or 0) + (1 << 63)) % (1 << 64) - (1 << 63)
            unit_size = die.constant(DwAt.BYTE_SIZE) or member_type.size
            first = 8 * (offset + unit_size) - from_top - width
        return DataMember(name, member_type, first // 8, (first % 8, width))


def _scalar(kind: TypeKind, name: str, size: int) -> DataType:
    """Scalars of one kind and size share a key, since typedefs give them different names."""
    scalar = DataType(kind, name, size)
    scalar.key = (kind.name, size)
    return scalar


class TypeReader:
    """Converts and caches the types of one binary."""

    def __init__(
        self, units: UnitIndex, find_definition: Callable[[Die], Die | None], address_size: int
    ) -> None:
        self.units, self.find_definition, self._address_size = units, find_definition, address_size
        self._cache: dict[int, DataType] = {}
        self._languages: dict[int, int | None] = {}

    def language(self, die: Die) -> int | None:
        """The DW_LANG_* of an entry's unit."""
        unit = die.unit
        if unit.position not in self._languages:
            self._languages[unit.position] = unit.constant(DwAt.LANGUAGE)
        return self._languages[unit.position]

    def type_of(self, die: Die, attribute: int = DwAt.TYPE) -> DataType:
        """The type of a variable or member, or the return type of a function."""
        if not (entry := die.reference(attribute)):
            return VOID
        if entry.position not in self._cache:
            self._cache[entry.position] = self._resolve_typedefs(entry)
        return self._cache[entry.position]

    def _resolve_typedefs(self, die: Die) -> DataType:
        """Follow typedefs, qualifiers and references to type units, and convert what they name."""
        typedefs: list[Die] = []
        for _ in range(_MAX_TYPEDEFS):
            if die.tag == DwTag.TYPEDEF or die.tag in DwTag.QUALIFIERS:
                typedefs += [die] if die.tag == DwTag.TYPEDEF else []
                underlying = die.reference(DwAt.TYPE)
            elif die.has_own(DwAt.SIGNATURE):
                underlying = die.reference(DwAt.SIGNATURE)
            else:
                return self._convert(die, typedefs)
            if not underlying:
                return VOID
            die = underlying
        raise DwarfError("a typedef names itself")

    def _convert(self, die: Die, typedefs: list[Die]) -> DataType:
        if die.tag in DwTag.RECORDS:
            if not die.name and typedefs:
                return RecordType(die, typedefs[-1], self)
            if die.position not in self._cache:
                self._cache[die.position] = RecordType(die, None, self)
            return self._cache[die.position]
        if die.tag == DwTag.ARRAY_TYPE:
            return self._convert_array(die)
        size = die.constant(DwAt.BYTE_SIZE)
        if die.tag in DwTag.POINTERS:
            return PointerType(lambda: self.type_of(die), size or self._address_size, die.name)
        if die.tag == DwTag.PTR_TO_MEMBER_TYPE:
            return self._convert_member_pointer(die)
        if size is None and die.tag in (DwTag.ENUMERATION_TYPE, DwTag.SUBRANGE_TYPE):
            size = self.type_of(die).size or None
        elif size is None and die.name in ("decltype(nullptr)", "nullptr_t"):
            size = self._address_size
        name = die.name or _UNNAMED_TYPES.get(die.tag, "(unknown type)")
        if size is None:
            return DataType(TypeKind.OPAQUE, name)
        kind = (
            TypeKind.FLOAT if die.constant(DwAt.ENCODING) in FLOAT_ENCODINGS else TypeKind.INTEGER
        )
        return _scalar(kind, self._descriptive_typedef(typedefs) or name, size)

    def _convert_member_pointer(self, die: Die) -> DataType:
        """DWARF gives no size. In the Itanium C++ ABI, one to a function takes two words."""
        target, owner = self.type_of(die), self.type_of(die, DwAt.CONTAINING_TYPE)
        words = 2 if target.kind is TypeKind.OPAQUE else 1
        pointer = _scalar(
            TypeKind.INTEGER, f"{target.name} {owner.name}::*", words * self._address_size
        )
        pointer.alignment = self._address_size
        return pointer

    def _descriptive_typedef(self, typedefs: list[Die]) -> str:
        """The first global typedef. uint32_t says more than `unsigned`; value_type says less."""
        for typedef in typedefs:
            name = typedef.name
            if not name.startswith("_") and (
                self.language(typedef) in DwLang.C_DIALECTS or not self.units.scope_names(typedef)
            ):
                return name
        return ""

    def _convert_array(self, die: Die) -> DataType:
        array = self.type_of(die)
        if die.has_own(DwAt.DATA_LOCATION):  # Fortran's descriptor of an allocatable array
            return DataType(TypeKind.OPAQUE, f"{array.name}[]")
        dimensions = [child for child in die.children() if child.tag == DwTag.SUBRANGE_TYPE]
        # Fortran stores arrays in column-major order, and counts from 1.
        is_fortran = self.language(die) in DwLang.FORTRAN_DIALECTS
        for dimension in dimensions if is_fortran else reversed(dimensions):
            count, last = dimension.constant(DwAt.COUNT), dimension.constant(DwAt.UPPER_BOUND)
            if count is None and last is not None:
                first = dimension.constant(DwAt.LOWER_BOUND)
                count = (last + 1 - (int(is_fortran) if first is None else first)) % (1 << 64)
            array = ArrayType(array, count if count and count < _MAX_ELEMENTS else 0)
        return array if dimensions else ArrayType(array, 0)

"""Types and their members, read from DWARF only as far as they are looked into."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from memtrace.dwarf.constants import C_LANGUAGES, FLOAT_ENCODINGS, RUST, At, Op, Tag
from memtrace.dwarf.libdw import Damaged, Die
from memtrace.dwarf.units import Units

ANONYMOUS = "(anonymous)"
DISCRIMINANT = "discriminant"  # the member of a Rust enum that says which variant it is
_MAX_ALIASES = 64
_MAX_NAME = 1024
_LIBRARIES = {False: ("std", "__gnu_cxx"), True: ("std", "core", "alloc", "hashbrown")}


class Shape(Enum):
    """What kind of type one is."""

    INTEGER = auto()
    FLOAT = auto()
    POINTER = auto()
    ARRAY = auto()
    RECORD = auto()  # a struct, class or union, or a Rust enum
    OPAQUE = auto()  # void, or a function


class Member(NamedTuple):
    """A part of a record. Those of a union overlap."""

    name: str  # empty for a base class and for an anonymous struct or union
    type: "Type"
    offset: int
    bits: tuple[int, int] | None = None  # of a bit-field: its first bit from `offset`, and width
    is_base: bool = False

    @property
    def size(self) -> int:
        """The bytes that it touches."""
        return (self.bits[0] + self.bits[1] + 7) // 8 if self.bits else self.type.size


class Type:
    """A type without its qualifiers and typedefs. Subclasses fill in what applies to them."""

    shape = Shape.OPAQUE
    keyword = "struct"  # of a record
    is_union = is_rust = False

    def __init__(self, shape: Shape = Shape.OPAQUE, name: str = "void", size: int = 0) -> None:
        self.shape, self.name, self.size = shape, name, size

    @cached_property
    def key(self) -> tuple[str, int]:
        """Equal for the copies of a type that different units hold."""
        return self.name, self.size

    @cached_property
    def target(self) -> "Type":
        """What a pointer points to, or an array's element."""
        return VOID

    @cached_property
    def members(self) -> list[Member]:
        """Those of a record."""
        return []

    @cached_property
    def arguments(self) -> list["Type"]:
        """The types that a template was given."""
        return []

    @cached_property
    def is_library(self) -> bool:
        """Whether it is a record of the language's standard library."""
        return False

    @cached_property
    def alignment(self) -> int:
        """What its address is a multiple of, unless it is packed."""
        if self.shape is Shape.ARRAY:
            return self.target.alignment
        if self.shape is Shape.RECORD:
            return max((member.type.alignment for member in self.members), default=1)
        return min(self.size & -self.size, 16) or 1

    @cached_property
    def is_plain_words(self) -> bool:
        """Whether a function returns it in general registers, if it is small enough."""
        return self.shape is not Shape.FLOAT and all(m.type.is_plain_words for m in self.members)

    @cached_property
    def template(self) -> str:
        """Its name without the arguments at the end of it."""
        depth = 0
        for at in reversed(range(len(self.name))) if self.name.endswith(">") else ():
            if self.name[at] == ">" and self.name[at - 1] != "-":
                depth += 1
            elif self.name[at] == "<" and not (depth := depth - 1):
                return self.name[:at]
        return self.name

    @cached_property
    def tail(self) -> Member | None:
        """Its last member, if that goes on past its end, as `char data[]` and `data[1]` do."""
        if not self.members or self.is_union or self.is_rust:
            return None
        last = self.members[-1]
        if last.type.shape is Shape.ARRAY:
            return last if last.size <= last.type.target.size and not self.is_library else None
        return last if last.type.tail else None

    def __repr__(self) -> str:
        return self.name


VOID = Type()


class Pointer(Type):
    """A pointer or reference. Most are never followed, so the target is read when it is."""

    def __init__(self, read_target: Callable[[], Type], size: int = 8, name: str = "") -> None:
        self.shape, self.size = Shape.POINTER, size
        self._read_target, self._name = read_target, name

    @cached_property
    def target(self) -> Type:
        return self._read_target()

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        target = self.target.name
        return self._name or (f"{target}*" if target.endswith("*") else f"{target} *")

    @cached_property
    def key(self) -> tuple[str, int]:
        return f"{self.target.key[0]}*", self.size


class Array(Type):
    """One dimension of an array. Its size is 0 if its length is not fixed."""

    def __init__(self, element: Type, count: int) -> None:
        self.shape, self.size = Shape.ARRAY, element.size * count
        self.target, self.count = element, count

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        element: Type = self
        dimensions = ""
        while isinstance(element, Array):
            dimensions += f"[{element.count or ''}]"
            element = element.target
        return element.name + dimensions


class Record(Type):
    """A struct, class or union that DWARF describes."""

    def __init__(self, die: Die, alias: Die | None, types: "Types") -> None:
        """`alias` is the typedef that names it, if it has no name of its own."""
        self.shape, self.is_union = Shape.RECORD, die.tag == Tag.UNION
        self.keyword = {Tag.UNION: "union", Tag.CLASS: "class"}.get(die.tag, "struct")
        self._declared, self._named, self._types = die, alias or die, types
        self._language = types.language(die)
        self.is_rust = self._language == RUST

    @cached_property
    def _die(self) -> Die:
        if not self._declared.has(At.DECLARATION):
            return self._declared
        return self._types.find_definition(self._declared) or self._declared

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return self._die.number(At.BYTE_SIZE) or 0

    @cached_property
    def _scopes(self) -> tuple[str, ...]:
        return () if self._language in C_LANGUAGES else self._types.units.scope_names(self._named)

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        scopes = (scope for scope in self._scopes if scope not in ("__cxx11", "__1"))
        return "::".join((*scopes, self._named.name or ANONYMOUS))[:_MAX_NAME]

    @cached_property
    def is_library(self) -> bool:
        if not self._scopes:  # Rust's tuples and slices are in no crate
            return self.is_rust
        return self._scopes[0] in _LIBRARIES[self.is_rust]

    @cached_property
    def alignment(self) -> int:
        return self._die.number(At.ALIGNMENT) or super().alignment

    @cached_property
    def is_plain_words(self) -> bool:
        methods = (
            die for die in self._types.units.children(self._die) if die.tag == Tag.SUBPROGRAM
        )
        return super().is_plain_words and not any(die.name.startswith("~") for die in methods)

    @cached_property
    def arguments(self) -> list[Type]:
        children = self._types.units.children(self._die)
        return [self._types.of(child) for child in children if child.tag == Tag.TEMPLATE_TYPE]

    @cached_property
    def members(self) -> list[Member]:
        return sorted(self._members_in(self._die), key=lambda member: member.offset)

    def _members_in(self, die: Die) -> Iterator[Member]:
        for child in self._types.units.children(die):
            if child.tag in (Tag.VARIANT_PART, Tag.VARIANT):
                yield from self._members_in(child)
            elif child.tag in (Tag.MEMBER, Tag.INHERITANCE) and not child.has(At.DECLARATION):
                name = DISCRIMINANT if die.tag == Tag.VARIANT_PART else child.name
                if member := self._member(child, name):
                    yield member

    def _member(self, die: Die, name: str) -> Member | None:
        offset = die.number(At.MEMBER_LOCATION)
        if offset is None and die.has(At.MEMBER_LOCATION):
            expressions = [operations for _, operations in die.locations(At.MEMBER_LOCATION)]
            if [[code for code, _ in each] for each in expressions] != [[Op.PLUS_UCONST]]:
                return None  # a virtual base class, whose place only the running program knows
            offset = expressions[0][0][1]
        offset, member_type = offset or 0, self._types.of(die)
        if name.startswith("_vptr"):
            name = "_vptr"
        elif self.is_rust and name.startswith("__") and name[2:].isdigit():
            name = name[2:]
        if not (width := die.number(At.BIT_SIZE)):
            return Member(name, member_type, offset, is_base=die.tag == Tag.INHERITANCE)
        first = die.number(At.DATA_BIT_OFFSET)
        if first is None:  # before DWARF 4, bits count from the top of the storage unit
            from_top = ((die.number(At.BIT_OFFSET) or 0) + (1 << 63)) % (1 << 64) - (1 << 63)
            first = 8 * (offset + (die.number(At.BYTE_SIZE) or member_type.size)) - from_top - width
        return Member(name, member_type, first // 8, (first % 8, width))


class Types:
    """The types of one binary."""

    def __init__(self, units: Units, find_definition: Callable[[Die], Die | None]) -> None:
        self.units, self.find_definition = units, find_definition
        self._read: dict[int, Type] = {}
        self._languages: dict[int, int | None] = {}

    def language(self, die: Die) -> int | None:
        """That of an entry's unit."""
        unit = die.unit
        if unit.place not in self._languages:
            self._languages[unit.place] = unit.number(At.LANGUAGE)
        return self._languages[unit.place]

    def of(self, die: Die) -> Type:
        """The type of a variable or member, or that which a function returns."""
        if not (described := die.refers(At.TYPE)):
            return VOID
        if described.place not in self._read:
            self._read[described.place] = self._convert(described)
        return self._read[described.place]

    def _convert(self, die: Die) -> Type:
        aliases: list[Die] = []
        for _ in range(_MAX_ALIASES):
            if die.tag == Tag.TYPEDEF or die.tag in Tag.QUALIFIERS:
                aliases += [die] if die.tag == Tag.TYPEDEF else []
                underlying = die.refers(At.TYPE)
            elif die.has(At.SIGNATURE):
                underlying = die.refers(At.SIGNATURE)
            else:
                return self._bare(die, aliases)
            if not underlying:
                return VOID
            die = underlying
        raise Damaged("a typedef names itself")

    def _bare(self, die: Die, aliases: list[Die]) -> Type:
        if die.tag in Tag.RECORDS:
            if not die.name and aliases:
                return Record(die, aliases[-1], self)
            if die.place not in self._read:
                self._read[die.place] = Record(die, None, self)
            return self._read[die.place]
        if die.tag == Tag.ARRAY:
            return self._array(die)
        size = die.number(At.BYTE_SIZE)
        if die.tag in Tag.POINTERS:
            return Pointer(lambda: self.of(die), size or 8, die.name)
        if die.tag not in (Tag.BASE, Tag.ENUMERATION, Tag.MEMBER_POINTER):
            return Type(Shape.OPAQUE, die.name or "function")
        shape = Shape.FLOAT if die.number(At.ENCODING) in FLOAT_ENCODINGS else Shape.INTEGER
        size = 8 if size is None else size
        plain = Type(shape, self._familiar(aliases) or die.name or "enum", size)
        plain.key = (shape.name, plain.size)
        return plain

    def _familiar(self, aliases: list[Die]) -> str:
        """uint32_t says more than `unsigned int`, but a container's value_type says less."""
        for alias in aliases:
            name = alias.name
            if not name.startswith("_") and (
                self.language(alias) in C_LANGUAGES or not self.units.scope_names(alias)
            ):
                return name
        return ""

    def _array(self, die: Die) -> Type:
        array = self.of(die)
        dimensions = [child for child in die.children() if child.tag == Tag.SUBRANGE]
        for dimension in reversed(dimensions):
            count, last = dimension.number(At.COUNT), dimension.number(At.UPPER_BOUND)
            if count is None:
                count = 0 if last is None else last + 1
            array = Array(array, count if count < 1 << 48 else 0)
        return array if dimensions else Array(array, 0)

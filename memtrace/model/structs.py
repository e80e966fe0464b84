"""Structures that BPF and Python share. One declaration gives both the C and the numpy dtype."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from memtrace.model.fields import SAMPLED

Structs = NDArray[np.void]  # a numpy array whose dtype is that of a Struct

_NUMPY_TYPES = {"u8": "u1", "u16": "u2", "s16": "i2", "u32": "u4", "s32": "i4", "u64": "u8"}


class Struct:
    """A C struct. A member's type is a name such as "u64", another struct, or (type, length)."""

    def __init__(self, name: str, /, **members: "str | Struct | tuple[str | Struct, int]") -> None:
        self.name = name
        declarations, layout = [], []
        for member, declared in members.items():
            kind, *shape = declared if isinstance(declared, tuple) else (declared,)
            c_type = f"struct {kind.name}" if isinstance(kind, Struct) else kind
            declarations.append(f"{c_type} {member}{shape or ''};")
            dtype = kind.dtype if isinstance(kind, Struct) else _NUMPY_TYPES[kind]
            layout.append((member, dtype, tuple(shape)))
        self.dtype: np.dtype[np.void] = np.dtype(layout, align=True)
        self.c = f"struct {name} {{ {' '.join(declarations)} }};"


def c_enum(enum: type[IntEnum], prefix: str = "") -> str:
    """The C declaration of an enumeration."""
    members = ", ".join(f"{prefix}{each.name} = {each.value}" for each in enum)
    return f"enum {enum.__name__.lower()} {{ {members} }};"


# `struct sample`, in which the BPF program assembles one sample. A member is NA until it is read.
SAMPLE = Struct(
    "sample",
    **dict.fromkeys(SAMPLED, "u64"),
    comm=("u64", 2),
    process_comm=("u64", 2),
    cpu_node="u64",
)

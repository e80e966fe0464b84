"""What a runtime implements: a row in table.py, bpf/NAME.c, and a RuntimeModule.

The C file defines the three functions that bpf/runtime_main.c declares. They copy words from the
process into the structs of its RuntimeProgram, and its Resolver turns those words into names.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from memtrace.elf.file import Elf
from memtrace.elf.headers import DYNSYM
from memtrace.model.program.layouts import Layout
from memtrace.model.program.runtimes import RuntimeCode
from memtrace.model.structs import Struct
from memtrace.runtimes.memory import ProcessMemory


class NotReady(Exception):
    """The runtime is still starting, so attaching is tried again later."""


class Unsupported(Exception):
    """The version or build is unknown. The message says why, and is shown once."""


class NotARuntime(Exception):
    """The binary has a runtime's name but does not hold it, as a launcher does not."""


@dataclass(frozen=True)
class RuntimeProgram:
    """The declarations of a runtime's C file. The size of each struct is a multiple of 8."""

    settings: Struct  # `struct settings`: the offsets and addresses of one process
    code: Struct  # `struct code_words`: identifies the frames
    # `struct object_words`. It begins with the u64s `start`, which is 0 if there is no object, and
    # `size`, which is 0 for the size of the layout. The other members identify the type.
    object: Struct
    defines: Mapping[str, int | str] = field(default_factory=dict)
    structs: tuple[Struct, ...] = ()  # those that the three above contain


class ObjectType(NamedTuple):
    """The type of an object. `member` is the path of the part of `layout` that was accessed."""

    layout: Layout
    items_at: int = 0  # for an array: the offset of its first item, which `layout` describes
    item_size: int = 0  # 0 if it is not an array


@dataclass(frozen=True)
class Process:
    """A process that has mapped a runtime's binary."""

    pid: int
    path: str
    elf: Elf
    bias: int  # what to add to an address in `elf`
    memory: ProcessMemory
    mark_app_code: Callable[[int], None]  # makes is_app_code() in BPF true for an id

    def symbols(self, names: Iterable[str]) -> dict[str, int]:
        """The addresses in the process of those of `names` that the binary defines and exports."""
        if not (section := self.elf.first(DYNSYM)):
            return {}
        entries, strings = self.elf.symbols(section)
        # A linker may store a name as the tail of a longer one, so every match is a candidate.
        wanted = {
            match.start(): name
            for name in names
            for match in re.finditer(re.escape(os.fsencode(name)) + b"\0", strings)
        }
        found = entries[(entries["section"] != 0) & np.isin(entries["name"], list(wanted))]
        return {wanted[int(each["name"])]: int(each["value"]) + self.bias for each in found}


class Resolver(Protocol):
    """Names the words of one process. A method may raise BadMemory, which gives N/A."""

    @property
    def settings(self) -> Mapping[str, int]:
        """The members of `struct settings`. A forked child uses those of its parent."""

    def begin_messages(self) -> None:
        """Prepare for some messages, whose samples have all been taken by now."""

    def code(self, words: np.void) -> RuntimeCode | None:
        """Resolve a `struct code_words`."""

    def object(self, words: np.void) -> ObjectType | None:
        """Resolve a `struct object_words`, in which `start` and `size` have been cleared."""


@runtime_checkable
class MemberResolver(Protocol):
    """A Resolver that can also tell what the code accesses, for a sample whose address is lost."""

    def accessed_member(self, words: np.void) -> tuple[ObjectType, int] | None:
        """The type and the offset in it, from a `struct code_words`."""


class RuntimeModule(Protocol):
    """The module runtimes/NAME/runtime.py."""

    def program(self, stacks: bool) -> RuntimeProgram:
        """The declarations. With `stacks`, the run wants whole call stacks."""

    def attach(self, process: Process) -> Resolver:
        """Check the process, reading only. Raises NotReady, Unsupported or NotARuntime."""

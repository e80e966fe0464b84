"""From the call stack of an allocation to the function that the user would call its owner.

The functions on the stack are judged from the innermost out, inlined ones included:

- Code of the language's own library is passed over: it allocates for whoever called it.
- So is a wrapper. That is a function that only passes a size down and a block up, by its machine
  code or else its declaration, and that serves several callers, or another wrapper.
- The first that is left is the owner.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from iced_x86 import FlowControl, Instruction
from iced_x86 import Register as Reg

from memtrace.allocations.allocators import ALLOCATING, defined_functions
from memtrace.allocations.flow import Handling, Passing, handling
from memtrace.allocations.machinecode import MachineCode
from memtrace.allocations.tables import Action
from memtrace.dwarf.debug_info import Described, Frame, Signature
from memtrace.model.program.allocations import Site
from memtrace.model.samples import NA
from memtrace.model.text import LABELS
from memtrace.symbolize.binaries.binary import Binary

_LIBRARY_FILES = re.compile(
    r"(ld-|ld\.|lib(c|pthread|dl|stdc\+\+|c\+\+|c\+\+abi|gcc_s)[.-]|libstd-).*"
)
_LIBRARY_SOURCES = re.compile(
    r".*/include/(\S+/)?c\+\+/|/usr/(\S+/)?include/|/rustc/|/rust/deps/|.*/rustlib/src/"
    r"|.*/hashbrown-[0-9]"
)
_LIBRARY_NAMES = re.compile(
    r"<*&?(mut )?(std|__gnu_cxx|__cxxabiv1|alloc|core|hashbrown|__rustc|boost|absl)::"
    r"|<[A-Z]\w? as (std|alloc|core)::|operator new|__(rust|rdl|rg)_(re)?alloc|__cxa_"
    # What a static program has of the C library.
    r"|_*(strn?dup|wcsdup|v?asprintf\w*|getdelim|getline|reallocarray|pthread_create\w*)$|_IO_"
)
_ALLOCATOR_FILES = re.compile(r"lib(je|tc)malloc.*")
_ALLOCATOR_NAMES = re.compile(r"(je|_rjem_je)_(pages|extent|base)_|tcmalloc::|sysmalloc")
# These need no other evidence than that they are called so.
_WELL_KNOWN = re.compile(
    r"(x|z|ztry|g_|g_try_)((m|c|re)alloc(array|0)?(_n|_num|_usable|_internal)*|strn?dup|memdup)"
)
_COPYING = re.compile(r"_*(mem(set|cpy|move)|strn?cpy)")
_CLONE = re.compile(r"( \[clone [^]]*\]|\.(constprop|isra|part|cold|lto_priv|llvm|lto)\b[.\d]*)+$")
_SIZE_REGISTERS = {
    Action.MALLOC: (Reg.RDI,),
    Action.CALLOC: (Reg.RDI, Reg.RSI),
    Action.REALLOCARRAY: (Reg.RSI, Reg.RDX),
    Action.POSIX_MEMALIGN: (Reg.RDX,),
    Action.MREMAP: (Reg.RDX,),
}
_ANY_SIZE = frozenset({Reg.RDI, Reg.RSI, Reg.RDX})
_CALL_LENGTHS = (5, 6, 2, 3, 7, 4, 8)  # the likeliest first
_PEERS = 3  # so many functions that allocate for the very same callers are sites, not wrappers
_MAX_CALLS = 16  # of a function, that are looked at
_MAX_TAIL_CALLS = 4
NOBODY = Site(None, None, None)


class Verdict(Enum):
    """What one function on a stack is."""

    OWNER = auto()
    PASSES = auto()  # a wrapper if its caller is one, and else the owner
    WRAPPER = auto()
    LIBRARY = auto()
    ALLOCATOR = auto()  # The block is an allocator's own supply.


class Step(NamedTuple):
    """One function, and what it would be called as the owner."""

    verdict: Verdict
    site: Site


def _is_library(frame: Frame) -> bool:
    by_source = frame.line and _LIBRARY_SOURCES.match(frame.line)
    return bool(by_source or _LIBRARY_NAMES.match(frame.function))


class Judge:
    """Judges the functions of one binary, by the linker's addresses. May raise Corrupt."""

    def __init__(self, binary: Binary, describe: Callable[[], Described | None]) -> None:
        assert binary.elf
        self._binary, self._describe = binary, describe
        self._name = os.path.basename(binary.path)
        self.code = MachineCode(binary.elf)
        self.steps = cache(self._steps)
        self._is_shared = cache(self._serves_several)

    @cached_property
    def _described(self) -> Described | None:
        return self._describe()

    def _symbol(self, address: int) -> str:
        label = int(self._binary.symbols.find(np.array([address], np.uint64))[0][0])
        return "" if label == NA else LABELS[label]

    def _frames(self, address: int) -> list[Frame]:
        """Innermost first. Symbols are better qualified than some of DWARF's names."""
        frames = list(self._described.frames([address])[0]) if self._described else []
        outer = frames.pop() if frames else Frame("", None)
        return [*frames, Frame(self._symbol(address) or outer.function, outer.line)]

    @cached_property
    def _allocating(self) -> set[int]:
        """The allocator's functions, and their stubs."""
        stubs = {address for address, name in self.code.stubs.items() if name in ALLOCATING}
        tables = filter(None, {self._binary.elf, self._binary.symbol_file})
        return stubs | set(defined_functions(tables, ALLOCATING).values())

    def _copies(self, call: Instruction) -> bool:
        target = call.near_branch_target  # which is 0 for an indirect call
        return bool(
            target and (_COPYING.match(self._symbol(target)) or self.code.is_identity(target))
        )

    def _callers(self, start: int) -> set[int]:
        return {self.code.extent(call).start for call in self.code.calls_of(start)}

    def _has_peers(self, start: int) -> bool:
        callers = self._callers(start)
        if not 0 < len(callers) <= _MAX_CALLS:
            return False
        allocating = self._allocating | {*self.code.callees(self.code.extent(start))}
        peers = [
            callee
            for callee in self.code.callees(self.code.extent(min(callers)))
            if callee not in self.code.stubs
            and self._callers(callee) == callers
            and allocating.intersection(self.code.callees(self.code.extent(callee)))
        ]
        return len(peers) >= _PEERS

    def _serves_several(self, start: int) -> bool:
        name = self._symbol(start)
        if name.endswith(">"):  # A template's other callers have copies of their own.
            return True
        # A library calls its own exported functions through stubs.
        entries = [start, *(stub for stub, leads_to in self.code.stubs.items() if leads_to == name)]
        calls = [call for entry in entries for call in self.code.calls_of(entry)][:_MAX_CALLS]
        callers = {
            _CLONE.sub("", self._frames(call)[0].function) or self.code.extent(call)
            for call in calls
        }
        return len(callers) > 1

    def call_before(self, return_address: int) -> Instruction | None:
        """The call that returns there."""
        for length in _CALL_LENGTHS:
            found = self.code.at(return_address - length)
            is_call = found.flow_control in (FlowControl.CALL, FlowControl.INDIRECT_CALL)
            if is_call and found.next_ip == return_address:
                return found
        return None

    def imports_call(self, return_address: int) -> bool:
        """Whether the call that returns there names a function of another file."""
        call = self.call_before(return_address)
        if not call or call.flow_control != FlowControl.CALL:
            return bool(call and call.is_ip_rel_memory_operand)
        return call.near_branch_target in self.code.stubs

    def tail_calls(self, call: Instruction, inner: int | None) -> list[int]:
        """The jumps by which a call got to the function `inner`, or else to another file or the
        allocator; innermost first. They leave no frame.
        """
        if call.flow_control != FlowControl.CALL:
            return []

        def is_goal(target: int) -> bool:
            if inner is not None:
                return target == inner
            return target in self._allocating or target in self.code.stubs

        def ways(start: int, depth: int) -> Iterator[list[int]]:
            if is_goal(start):
                yield []
            elif depth and start not in self.code.stubs:
                for place, target in self.code.jumps_out(self.code.extent(start))[:_MAX_CALLS]:
                    yield from ([*way, place] for way in ways(target, depth - 1))

        found = list(ways(call.near_branch_target, _MAX_TAIL_CALLS))
        if len({tuple(map(self.code.extent, way)) for way in found}) == 1:
            return found[0]
        # The function that was called took part, whichever way it went on.
        return found[0][-1:] if found else []

    def _site(self, frame: Frame, address: int) -> Site:
        function = _CLONE.sub("", frame.function) or None
        place = f"{self._name}+{self.code.offset_of(address) or address:#x}"
        return Site(function, frame.line, function or place)

    def _by_name(self, frame: Frame) -> Verdict | None:
        if _ALLOCATOR_FILES.match(self._name) or _ALLOCATOR_NAMES.match(frame.function):
            return Verdict.ALLOCATOR
        if _is_library(frame):
            return Verdict.LIBRARY
        return Verdict.WRAPPER if _WELL_KNOWN.fullmatch(_CLONE.sub("", frame.function)) else None

    def _of_inlined(self, signature: Signature | None) -> Verdict:
        if not (signature and signature.is_generic) or signature.peers >= _PEERS:
            return Verdict.OWNER
        return Verdict.WRAPPER if signature.is_shared else Verdict.PASSES

    def _of_function(self, call: int, does: Handling, takes_size: bool, exported: bool) -> Verdict:
        start = self.code.extent(call).start
        if not (does.passes_block and (does.size_arguments or takes_size)):
            return Verdict.OWNER
        if exported:
            return Verdict.WRAPPER
        if self._has_peers(start):
            return Verdict.OWNER
        return Verdict.WRAPPER if self._is_shared(start) else Verdict.PASSES

    def _steps(self, call: int, passing: Passing, exported: bool) -> tuple[list[Step], Passing]:
        """For the functions that hold a call. `exported` says that another file called them."""
        if _LIBRARY_FILES.fullmatch(self._name):
            return [Step(Verdict.LIBRARY, NOBODY)], Passing(_ANY_SIZE)
        *inlined, outer = frames = self._frames(call)
        signatures: list[Signature | None] = [None] * len(frames)
        if self._described and not all(map(self._by_name, frames)):
            told = self._described.signatures(call)
            signatures = list(told) if len(told) == len(frames) else signatures
        steps = [
            Step(self._by_name(frame) or self._of_inlined(signature), self._site(frame, call))
            for frame, signature in zip(inlined, signatures, strict=False)
        ]
        does = handling(self.code, call, passing, self._copies)
        # Where all callers ask for the same size, a compiler moves it into the function.
        takes_size = ".constprop" in outer.function or bool(
            signatures[-1] and signatures[-1].is_generic
        )
        verdict = self._by_name(outer) or self._of_function(call, does, takes_size, exported)
        steps.append(Step(verdict, self._site(outer, call)))
        return steps, Passing(does.size_arguments or _ANY_SIZE)


Caller = tuple[Judge, int] | None  # a return address; None in code that no file describes


def _walk(callers: Sequence[Caller], action: int) -> Iterator[Step]:
    sizes = _SIZE_REGISTERS.get(Action(action), (Reg.RSI,))
    passing = Passing(frozenset(sizes), action == Action.POSIX_MEMALIGN)
    inner: tuple[Judge, int] | None = None  # the function that was judged last
    for at, caller in enumerate(callers):
        call = caller[0].call_before(caller[1]) if caller else None
        if not (caller and call):
            yield Step(Verdict.OWNER, NOBODY)
            return
        judge = caller[0]
        jumps = judge.tail_calls(call, inner[1] if inner and inner[0] is judge else None)
        for jump in jumps:
            steps, passing = judge.steps(jump, passing, False)
            yield from steps
        outer = callers[at + 1] if at + 1 < len(callers) else None
        exported = bool(outer and outer[0] is not judge and outer[0].imports_call(outer[1]))
        steps, passing = judge.steps(call.ip, passing, exported)
        yield from steps
        inner = judge, judge.code.extent(call.ip).start


def owner(callers: Sequence[Caller], action: int) -> Site:
    """For the return addresses of an allocation, innermost first. May raise Corrupt."""
    candidate: Site | None = None  # the first of a run of functions that pass the block on
    for verdict, site in _walk(callers, action):
        if verdict is Verdict.ALLOCATOR and action in (Action.MMAP, Action.MREMAP):
            return NOBODY
        if verdict is Verdict.OWNER:
            return candidate or site
        if verdict is Verdict.PASSES:
            candidate = candidate or site
        elif site != NOBODY:  # The C library also calls main, and each thread's function.
            candidate = None
    return NOBODY  # The stack was cut, so a candidate may yet be a wrapper.

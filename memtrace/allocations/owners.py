"""Finds the function on an allocation's call stack that the user would call the block's owner.

The functions on the stack are classified from the innermost out, including those that were inlined
or left by a tail call:

- Code of the language's standard library is skipped, because it allocates on behalf of its caller.
- So is a wrapper. That is a function that only passes a size down and a block up, according to its
  machine code or its declaration, and that is called by several functions or by another wrapper.
- The first function that remains is the owner.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from iced_x86 import Instruction

from memtrace.allocations.call_graph import CallGraph
from memtrace.allocations.functions import ALLOCATING, Prototype
from memtrace.allocations.probe_points import RETURNS_FIRST_ARGUMENT
from memtrace.allocations.tables import BlockFamily
from memtrace.allocations.wrappers import BlockFlow, SizeConvention, trace_block
from memtrace.dwarf.debug_info import AllocatorSignature, BinaryQueries, InlineFrame
from memtrace.model.program.allocations import Site
from memtrace.model.samples import NA
from memtrace.model.text import LABELS
from memtrace.process.binary import Binary
from memtrace.x86.registers import RDI, RDX, RSI

_LIBRARY_FILES = re.compile(
    r"(ld-|ld\.|lib(c|pthread|dl|stdc\+\+|c\+\+|c\+\+abi|gcc_s)[.-]|libstd-).*"
)
_LIBRARY_SOURCES = re.compile(
    r".*/include/(\S+/)?c\+\+/|/usr/(\S+/)?include/|/rustc/|/rust/deps/|.*/rustlib/src/"
    r"|.*/hashbrown-[0-9]"
)
_LIBRARY_NAMES = re.compile(
    r"<*&?(mut )?(std|__gnu_cxx|__cxxabiv1|alloc|core|hashbrown|__rustc|boost|absl|tbb)::"
    r"|<[A-Z]\w? as (std|alloc|core)::|operator new|__(rust|rdl|rg)_(re)?alloc|__cxa_"
    # The parts of the C library that a static program contains.
    r"|_*(strn?dup|wcsdup|v?asprintf\w*|getdelim|getline|reallocarray|pthread_create\w*)$|_IO_"
)
_ALLOCATOR_FILES = re.compile(r"lib(je|tc|mi|tbb)malloc.*")
_ALLOCATOR_NAMES = re.compile(
    r"(je|_rjem_je)_(pages|extent|base)_|tcmalloc::|sysmalloc|_mi_|mi_(os|unix)_|rml::internal::"
    r"|x_cgo_mmap"  # Go maps its heap through this, if it is linked with C.
)
_WELL_KNOWN_WRAPPERS = re.compile(
    r"(x|z|ztry|g_|g_try_)((m|c|re)alloc(array|0)?(_n|_num|_usable|_internal)*|strn?dup|memdup)"
)
_CLONE_SUFFIX = re.compile(
    r"( \[clone [^]]*\]|\.(constprop|isra|part|cold|lto_priv|llvm|lto)\b[.\d]*)+$"
)
# `mov rax, rdi; ret`, perhaps after endbr64. Such a function tells a compiler a block's size.
_IDENTITY_FUNCTION = re.compile(rb"(\xf3\x0f\x1e\xfa)?\x48\x89\xf8\xc3")
_UNKNOWN_CONVENTION = SizeConvention(frozenset({RDI, RSI, RDX}))
# If this many functions allocate for exactly the same callers, they are constructors of different
# things, and not wrappers.
_MIN_SIBLINGS = 3
_MAX_CALL_SITES = 16  # that are examined for each function
_MAX_TAIL_CALLS = 4  # in a row
NO_SITE = Site(None, None, None)


class FrameRole(Enum):
    """The part that one function on a stack plays in an allocation."""

    OWNER = auto()
    FORWARDER = auto()  # a wrapper if its caller is one, and otherwise the owner
    WRAPPER = auto()
    LIBRARY = auto()
    ALLOCATOR = auto()  # What it maps is the allocator's own supply of memory.


class ClassifiedFrame(NamedTuple):
    """One function on a stack, with the site that it would be as the owner."""

    role: FrameRole
    site: Site


class FrameClassifier:
    """Classifies the functions of one binary, by link-time addresses. May raise ElfError."""

    def __init__(self, binary: Binary, open_dwarf: Callable[[], BinaryQueries | None]) -> None:
        assert binary.elf
        self._binary, self._open_dwarf = binary, open_dwarf
        self.elf, self.calls = binary.elf, CallGraph(binary.elf)
        self.file_name = os.path.basename(binary.path)
        self.classify = cache(self._classify)
        self._is_shared = cache(self._has_several_callers)

    @cached_property
    def _dwarf(self) -> BinaryQueries | None:
        return self._open_dwarf()

    def _symbol(self, address: int) -> str:
        label = int(self._binary.symbols.find(np.array([address], np.uint64))[0][0])
        return "" if label == NA else LABELS[label]

    def _frames(self, address: int) -> list[InlineFrame]:
        """Innermost first. The outermost takes its symbol's name, which is better qualified."""
        frames = list(self._dwarf.frames([address])[0]) if self._dwarf else []
        outer = frames.pop() if frames else InlineFrame("", None)
        return [*frames, InlineFrame(self._symbol(address) or outer.function, outer.line)]

    @cached_property
    def _allocating(self) -> set[int]:
        """The addresses of the allocator's functions, and of their PLT stubs."""
        stubs = {address for address, name in self.elf.plt_imports.items() if name in ALLOCATING}
        files = filter(None, {self.elf, self._binary.symbol_file})
        return stubs | {address for file in files for _, address in file.find_functions(ALLOCATING)}

    def _returns_argument(self, call: Instruction) -> bool:
        target = call.near_branch_target  # This is 0 for an indirect call.
        return bool(target) and bool(
            RETURNS_FIRST_ARGUMENT.match(self._symbol(target))
            or _IDENTITY_FUNCTION.match(self.elf.read(target, 8))
        )

    def _has_siblings(self, start: int) -> bool:
        """Whether a function is one of several that allocate for exactly the same callers."""
        callers = self.calls.callers(start)
        if not 0 < len(callers) <= _MAX_CALL_SITES:
            return False
        allocating = self._allocating | {*self.calls.callees(start)}
        siblings = [
            callee
            for callee in self.calls.callees(min(callers))
            if callee not in self.elf.plt_imports
            and self.calls.callers(callee) == callers
            and allocating.intersection(self.calls.callees(callee))
        ]
        return len(siblings) >= _MIN_SIBLINGS

    def _has_several_callers(self, start: int) -> bool:
        """Whether more than one function of the source code calls this one."""
        name = self._symbol(start)
        if name.endswith(">"):  # The other callers of a template have instances of their own.
            return True
        # A library calls its own exported functions through the PLT.
        entries = [
            start,
            *(stub for stub, target in self.elf.plt_imports.items() if target == name),
        ]
        calls = [call for entry in entries for call in self.calls.call_sites(entry)]
        callers = {
            _CLONE_SUFFIX.sub("", self._frames(call)[0].function) or self.elf.function_extent(call)
            for call in calls[:_MAX_CALL_SITES]
        }
        return len(callers) > 1

    def calls_import(self, return_address: int) -> bool:
        """Whether the call that returns to an address names a function of another file."""
        call = self.calls.call_before(return_address)
        if not call:
            return False
        return call.is_ip_rel_memory_operand or call.near_branch_target in self.elf.plt_imports

    def recover_tail_calls(self, call: Instruction, callee: int | None) -> list[int]:
        """Return the jumps between a call and the next frame on the stack, innermost first.

        A tail call leaves no frame, so this searches the call graph for a path to `callee`. If
        that is None, the path must lead to the allocator or to another file.
        """

        def is_goal(target: int) -> bool:
            if callee is not None:
                return target == callee
            return target in self._allocating or target in self.elf.plt_imports

        def paths(start: int, depth: int) -> Iterator[list[int]]:
            if is_goal(start):
                yield []
            elif depth and start not in self.elf.plt_imports:
                jumps = self.calls.tail_calls(self.elf.function_extent(start))
                for source, target in jumps[:_MAX_CALL_SITES]:
                    yield from ([*path, source] for path in paths(target, depth - 1))

        found = list(paths(call.near_branch_target, _MAX_TAIL_CALLS)) if call.is_call_near else []
        if len({tuple(map(self.elf.function_extent, path)) for path in found}) == 1:
            return found[0]
        # The path is ambiguous, but the function that was called is on all of them.
        return found[0][-1:] if found else []

    def _site(self, frame: InlineFrame, address: int) -> Site:
        function = _CLONE_SUFFIX.sub("", frame.function) or None
        offset = self.elf.code_offset(address) or address
        return Site(function, frame.line, function or f"{self.file_name}+{offset:#x}")

    def _role_by_name(self, frame: InlineFrame) -> FrameRole | None:
        if _ALLOCATOR_FILES.match(self.file_name) or _ALLOCATOR_NAMES.match(frame.function):
            return FrameRole.ALLOCATOR
        if _LIBRARY_SOURCES.match(frame.line or "") or _LIBRARY_NAMES.match(frame.function):
            return FrameRole.LIBRARY
        is_wrapper = _WELL_KNOWN_WRAPPERS.fullmatch(_CLONE_SUFFIX.sub("", frame.function))
        return FrameRole.WRAPPER if is_wrapper else None

    def _role_by_signature(self, signature: AllocatorSignature | None) -> FrameRole:
        """An inlined function has no machine code of its own, so its declaration decides."""
        if not (signature and signature.is_generic) or signature.peers >= _MIN_SIBLINGS:
            return FrameRole.OWNER
        return FrameRole.WRAPPER if signature.is_shared else FrameRole.FORWARDER

    def _role_by_code(
        self, call: int, flow: BlockFlow, takes_size: bool, is_exported: bool
    ) -> FrameRole:
        start = self.elf.function_extent(call).start
        if not (flow.returns_block and (flow.size_arguments or takes_size)):
            return FrameRole.OWNER
        if is_exported:
            return FrameRole.WRAPPER
        if self._has_siblings(start):
            return FrameRole.OWNER
        return FrameRole.WRAPPER if self._is_shared(start) else FrameRole.FORWARDER

    def _classify(
        self, call: int, convention: SizeConvention, is_exported: bool
    ) -> tuple[list[ClassifiedFrame], SizeConvention]:
        """Classify the function that contains a call, and those inlined into it at that address.

        `is_exported` says that another file called the function. The second result is how the
        function's own caller passes the size.
        """
        if _LIBRARY_FILES.fullmatch(self.file_name):
            return [ClassifiedFrame(FrameRole.LIBRARY, NO_SITE)], _UNKNOWN_CONVENTION
        *inlined, outer = frames = self._frames(call)
        signatures: list[AllocatorSignature | None] = [None] * len(frames)
        if self._dwarf and not all(map(self._role_by_name, frames)):
            declared = self._dwarf.signatures(call)
            signatures = list(declared) if len(declared) == len(frames) else signatures
        roles = [
            self._role_by_name(frame) or self._role_by_signature(signature)
            for frame, signature in zip(inlined, signatures, strict=False)
        ]
        flow = trace_block(self.elf, call, convention, self._returns_argument)
        # If all callers pass the same size, a compiler may move the constant into the function.
        takes_size = ".constprop" in outer.function or bool(
            signatures[-1] and signatures[-1].is_generic
        )
        roles.append(
            self._role_by_name(outer) or self._role_by_code(call, flow, takes_size, is_exported)
        )
        sites = (self._site(frame, call) for frame in frames)
        incoming = SizeConvention(flow.size_arguments) if flow.size_arguments else None
        return list(map(ClassifiedFrame, roles, sites)), incoming or _UNKNOWN_CONVENTION


# A return address with the classifier of its binary, or None in code that is in no ELF file.
ReturnAddress = tuple[FrameClassifier, int] | None


def _classify_stack(
    stack: Sequence[ReturnAddress], prototype: Prototype
) -> Iterator[ClassifiedFrame]:
    convention = SizeConvention(prototype.size_registers, "r" in prototype.arguments)
    previous: tuple[FrameClassifier, int] | None = None  # the start of the last function seen
    for frame, outer in zip(stack, [*stack[1:], None], strict=False):
        call = frame[0].calls.call_before(frame[1]) if frame else None
        if not (frame and call):
            yield ClassifiedFrame(FrameRole.OWNER, NO_SITE)
            return
        classifier = frame[0]
        callee = previous[1] if previous and previous[0] is classifier else None
        for jump in classifier.recover_tail_calls(call, callee):
            classified, convention = classifier.classify(jump, convention, False)
            yield from classified
        is_exported = bool(outer and outer[0] is not classifier and outer[0].calls_import(outer[1]))
        classified, convention = classifier.classify(call.ip, convention, is_exported)
        yield from classified
        previous = classifier, classifier.elf.function_extent(call.ip).start


def find_owner(stack: Sequence[ReturnAddress], prototype: Prototype) -> Site | None:
    """Return the owner for an allocation's return addresses, which are innermost first.

    The result is NO_SITE if the block belongs to the allocator or to code in no file, and None if
    the stack ends before the owner is certain. May raise ElfError.
    """
    candidate: Site | None = None  # the first of a run of forwarders
    for role, site in _classify_stack(stack, prototype):
        if role is FrameRole.ALLOCATOR and prototype.family == BlockFamily.MAPPING:
            return NO_SITE
        if role is FrameRole.OWNER:
            return candidate or site
        if role is FrameRole.FORWARDER:
            candidate = candidate or site
        elif site != NO_SITE:  # The C library also calls main and each thread's start routine.
            candidate = None
    return None

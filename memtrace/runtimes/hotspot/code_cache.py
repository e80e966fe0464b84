"""The code cache's blobs: compiled methods (nmethods) with their debug information, and stubs.

The JVM frees nmethods and reuses their memory. So BPF sends the compilation's id with the blob's
address, and a blob is accepted only if it has that id both before and after it is copied.
"""

import struct
from typing import NamedTuple

import numpy as np

from memtrace.runtimes.hotspot.encodings import Unsigned5Stream
from memtrace.runtimes.hotspot.methods import JavaMethod, JavaMethods
from memtrace.runtimes.hotspot.vmstructs import VmStructs
from memtrace.runtimes.memory import BadMemory

_MAX_SECTION = 1 << 20  # bytes of an nmethod's code, or of one of its tables
_MAX_INLINING = 64
_NMETHOD_KIND = 1

# A bytecode in an inlined method: each method with its bytecode index, the outermost first.
Position = tuple[tuple[JavaMethod, int], ...]


class _Sections(NamedTuple):
    """The addresses of the parts of an nmethod."""

    code: range  # without the stubs at its end
    metadata: range  # the `Method` pointers that scopes refer to
    scopes: range
    pc_descs: range
    null_checks: range


def _sections_inline(vm: VmStructs, blob: int) -> _Sections:
    """In JDK 17 and 21, all the tables follow the code."""

    def at(field: str) -> int:
        return blob + vm.memory.i32(blob + vm.offset(f"nmethod::_{field}_offset"))

    scopes = vm.follow(blob, "CompiledMethod::_scopes_data_begin")
    return _Sections(
        range(vm.follow(blob, "CodeBlob::_code_begin"), at("stub")),
        range(at("metadata"), scopes),
        range(scopes, at("scopes_pcs")),
        range(at("scopes_pcs"), at("dependencies")),
        range(at("nul_chk_table"), at("nmethod_end")),
    )


def _sections_on_c_heap(vm: VmStructs, blob: int) -> _Sections:
    """In JDK 25, the tables are in two blocks outside the code cache."""

    def number(field: str) -> int:
        return vm.memory.i32(blob + vm.offset(field))

    mutable = vm.follow(blob, "CodeBlob::_mutable_data")
    mutable_end = mutable + number("CodeBlob::_mutable_data_size")
    fixed = vm.follow(blob, "nmethod::_immutable_data")
    null_checks = fixed + vm.memory.u16(blob + vm.offset("nmethod::_nul_chk_table_offset"))
    pc_descs = fixed + number("nmethod::_scopes_pcs_offset")
    scopes = fixed + number("nmethod::_scopes_data_offset")
    return _Sections(
        range(blob + number("CodeBlob::_code_offset"), blob + number("nmethod::_stub_offset")),
        range(mutable + number("CodeBlob::_relocation_size"), mutable_end),
        range(scopes, fixed + number("nmethod::_immutable_data_size")),
        range(pc_descs, scopes),
        range(null_checks, pc_descs),
    )


def decode_pc_descs(table: bytes) -> dict[int, int]:
    """For each offset in the code that has a scope, the position of that scope in its stream."""
    descs = np.frombuffer(table, "<i4", len(table) // 16 * 4).reshape(-1, 4)
    return dict(descs[descs[:, 1] > 0, :2].tolist())


def decode_null_checks(table: bytes) -> dict[int, int]:
    """For each access that doubles as a null check, the offset of the code that handles a null."""
    words = np.frombuffer(table, "<u4", len(table) // 4)
    count = min(int(words[0]), (len(words) - 1) // 2) if len(words) else 0
    return dict(words[1 : 1 + 2 * count].reshape(-1, 2).tolist())


class NMethod:
    """A copy of one compiled method. Addresses in its code are offsets from `code_start`."""

    def __init__(self, methods: JavaMethods, blob: int) -> None:
        self._methods, vm = methods, methods.vm
        is_split = vm.has("nmethod::_immutable_data")
        sections = (_sections_on_c_heap if is_split else _sections_inline)(vm, blob)
        if any(not 0 <= each.stop - each.start <= _MAX_SECTION for each in sections):
            raise BadMemory("the size of a compiled method is not valid")
        self.code, self._metadata, self._scopes, pc_descs, null_checks = (
            vm.memory.read(each.start, len(each)) if each else b"" for each in sections
        )
        self.code_start = sections.code.start
        self.method = methods[vm.follow(blob, "nmethod::_method", "CompiledMethod::_method")]
        # Where it is entered: at 0, or in a loop if it was compiled for on-stack replacement.
        self.entry_bci = max(vm.memory.i32(blob + vm.offset("nmethod::_entry_bci")), 0)
        self.scope_offsets = decode_pc_descs(pc_descs)
        self.null_checks = decode_null_checks(null_checks)
        self._positions: dict[int, Position] = {}

    def position_at(self, offset: int) -> Position:
        """The position that is recorded for one of `scope_offsets`."""
        if offset not in self._positions:
            self._positions[offset] = self._decode_scopes(self.scope_offsets[offset])
        return self._positions[offset]

    def _decode_scopes(self, scope: int) -> Position:
        """A scope begins with its caller's scope, its method's index and its bytecode index + 1."""
        frames = []
        for _ in range(_MAX_INLINING):
            stream = Unsigned5Stream(self._scopes, self._methods.stream_bias, scope)
            scope, index, bci = stream.unsigned(), stream.unsigned(), stream.unsigned() - 1
            if not 0 < index <= len(self._metadata) // 8:
                raise BadMemory("a scope names no method")
            (address,) = struct.unpack_from("<Q", self._metadata, 8 * (index - 1))
            frames.append((self._methods[address], max(bci, 0)))  # -1 is the method's entry.
            if not scope:
                return tuple(reversed(frames))
        raise BadMemory("scopes are nested too deeply")


def _check_identity(vm: VmStructs, blob: int, compile_id: int) -> None:
    is_used = vm.memory.u8(blob - vm.size("HeapBlock") + vm.offset("HeapBlock::Header::_used"))
    if not is_used or vm.memory.u32(blob + vm.offset("nmethod::_compile_id")) != compile_id:
        raise BadMemory("the code has been freed since the sample")


def read_blob(methods: JavaMethods, blob: int, compile_id: int) -> NMethod | str:
    """A compiled method, or the name of a stub. A stub's `compile_id` is the word in that place."""
    vm = methods.vm
    _check_identity(vm, blob, compile_id)
    name = vm.memory.string(vm.follow(blob, "CodeBlob::_name"), 128)
    if vm.has("CodeBlob::_kind"):
        is_nmethod = vm.memory.u8(blob + vm.offset("CodeBlob::_kind")) == _NMETHOD_KIND
    else:
        is_nmethod = name in ("nmethod", "native nmethod")
    found = NMethod(methods, blob) if is_nmethod else name
    _check_identity(vm, blob, compile_id)
    return found

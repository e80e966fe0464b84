"""The structs that bpf/hotspot.c shares with Python, and the values of its settings for one JVM."""

import struct

from memtrace.model.samples import NA
from memtrace.model.structs import Struct
from memtrace.runtimes.hotspot.heap import COMPACT_CLASS_SHIFT, JavaHeap
from memtrace.runtimes.hotspot.vmstructs import VmStructs
from memtrace.runtimes.interface import RuntimeProgram, Unsupported
from memtrace.runtimes.memory import BadMemory

IS_INTERPRETED = 1  # a bit of `JAVA_FRAME.owner`
_FRAMES, _FRAMES_WITH_STACKS = 32, 64  # physical frames, each of which may hold inlined methods
_BLOB_HEADER_SIZE, _KLASS_HEADER_SIZE = 512, 64  # the bytes that BPF copies of each
_MAX_CODE_HEAPS = 3
_PTHREAD_SIZE = 2048  # bytes of glibc's `struct pthread` that include its first specific data

# For compiled code, `owner` is the blob, `version` its compile id and `position` an offset in it.
# For interpreted code, `owner` is the Method, and the others are the low halves of the frame's
# saved bytecode pointer and of the current one.
JAVA_FRAME = Struct("java_frame", owner="u64", version="u32", position="u32")
# `statics_of` is set for a java.lang.Class object, and is the class that it stands for.
_OBJECT = Struct("object_words", start="u64", size="u64", klass="u64", statics_of="u64")
_CODE_SETTINGS = """code_start code_size interpreter_start interpreter_size call_stub_return
    segment_shift block_header_size compile_id_at frame_size_at frame_complete_at code_at
    code_is_address blob_header_size thread_slot anchor_at wrapper_anchor_at
    code_heap_0 code_heap_1 code_heap_2 segment_map_0 segment_map_1 segment_map_2"""
_HEAP_SETTINGS = """heap_start heap_size header_size reference_base reference_shift class_base
    class_shift fixed_mark_bits object_class class_class layout_helper_at first_supertype_at
    mirror_size_at mirror_class_at tlab_at"""
_SETTINGS = Struct("settings", **dict.fromkeys(f"{_CODE_SETTINGS} {_HEAP_SETTINGS}".split(), "u64"))
_BLOB_FIELDS = {
    "compile_id_at": ("nmethod::_compile_id",),
    "frame_size_at": ("CodeBlob::_frame_size",),
    "frame_complete_at": ("CodeBlob::_frame_complete_offset",),
    "code_at": ("CodeBlob::_code_begin", "CodeBlob::_code_offset"),
}
_COMPACT_UNUSED_BITS = 0xF << 7
# BPF declares these parts of the JVM's structures itself, since no known release has moved them.
_ASSUMED_OFFSETS = {
    "JavaFrameAnchor::_last_Java_sp": 0,
    "JavaFrameAnchor::_last_Java_pc": 8,
    "JavaFrameAnchor::_last_Java_fp": 16,
    "ThreadLocalAllocBuffer::_start": 0,
    "ThreadLocalAllocBuffer::_top": 8,
    "ThreadLocalAllocBuffer::_end": 24,
    "PcDesc::_pc_offset": 0,
    "PcDesc::_scope_decode_offset": 4,
    "Array<Klass*>::_data": 8,
}


def program(stacks: bool) -> RuntimeProgram:
    """The declarations of bpf/hotspot.c."""
    frames = _FRAMES_WITH_STACKS if stacks else _FRAMES
    code = Struct(
        "code_words", depth="u32", in_native_code="u16", is_whole="u16", frames=(JAVA_FRAME, frames)
    )
    defines = {
        "JAVA_FRAMES": frames,
        "IS_INTERPRETED": IS_INTERPRETED,
        "BLOB_HEADER_SIZE": _BLOB_HEADER_SIZE,
        "KLASS_HEADER_SIZE": _KLASS_HEADER_SIZE,
        "COMPACT_CLASS_SHIFT": COMPACT_CLASS_SHIFT,
        "COMPACT_UNUSED_BITS": _COMPACT_UNUSED_BITS,
    }
    return RuntimeProgram(_SETTINGS, code, _OBJECT, defines, (JAVA_FRAME,))


def _offset_below(limit: int, vm: VmStructs, *fields: str) -> int:
    """The offset of a field of which BPF has a copy only if it is below `limit`."""
    if (offset := vm.offset(*fields)) >= limit:
        raise Unsupported(f"this build of HotSpot has {fields[0]} in an unexpected place")
    return offset


def _code_heaps(vm: VmStructs) -> dict[str, int]:
    array = vm.pointer("CodeCache::_heaps")
    count = vm.memory.i32(array + vm.offset("GrowableArrayBase::_len"))
    if not 0 < count <= _MAX_CODE_HEAPS:
        raise BadMemory("the number of code heaps is not valid")
    heaps = vm.memory.unpack(f"<{count}Q", vm.follow(array, "GrowableArray<int>::_data"))

    def start(heap: int, space: str) -> int:
        return vm.follow(heap + vm.offset(space), "VirtualSpace::_low_boundary")

    ordered = sorted(heaps, key=lambda heap: start(heap, "CodeHeap::_memory"))
    # A heap that does not exist starts above every address.
    settings = {f"code_heap_{number}": 1 << 62 for number in range(_MAX_CODE_HEAPS)}
    for number, heap in enumerate(ordered):
        settings[f"code_heap_{number}"] = start(heap, "CodeHeap::_memory")
        settings[f"segment_map_{number}"] = start(heap, "CodeHeap::_segmap")
    settings["segment_shift"] = vm.memory.u8(heaps[0] + vm.offset("CodeHeap::_log2_segment_size"))
    return settings


def _thread_slot(vm: VmStructs) -> int:
    """How far after the thread pointer each thread has the address of its JavaThread, or 0.

    The JVM does not export its pthread key, so this searches the first thread's `struct pthread`.
    """
    threads = vm.pointer("ThreadsSMRSupport::_java_thread_list")
    thread = vm.memory.u64(vm.follow(threads, "ThreadsList::_threads"))
    native = vm.follow(thread, "JavaThread::_osthread", "Thread::_osthread")
    try:
        block = vm.memory.read(vm.follow(native, "OSThread::_pthread_id"), _PTHREAD_SIZE)
    except BadMemory:  # musl's is smaller, and has the data elsewhere.
        return 0
    return max(block.find(struct.pack("<Q", thread)), 0)


def _code_settings(vm: VmStructs) -> dict[str, int]:
    interpreter = vm.pointer("AbstractInterpreter::_code")
    in_blob = {
        name: _offset_below(_BLOB_HEADER_SIZE - 4, vm, *fields)
        for name, fields in _BLOB_FIELDS.items()
    }
    start = vm.pointer("CodeCache::_low_bound")
    return {
        **_code_heaps(vm),
        "code_start": start,
        "code_size": max(vm.pointer("CodeCache::_high_bound") - start, 0),
        "interpreter_start": vm.follow(interpreter, "StubQueue::_stub_buffer"),
        "interpreter_size": vm.memory.u32(interpreter + vm.offset("StubQueue::_buffer_limit")),
        "call_stub_return": vm.pointer("StubRoutines::_call_stub_return_address"),
        "block_header_size": vm.size("HeapBlock"),
        **in_blob,
        "blob_header_size": max(in_blob.values()) + 4,
        "code_is_address": NA if vm.has("CodeBlob::_code_begin") else 0,
        "thread_slot": _thread_slot(vm),
        "anchor_at": vm.offset("JavaThread::_anchor"),
        "wrapper_anchor_at": vm.offset("JavaCallWrapper::_anchor"),
    }


def _heap_settings(vm: VmStructs, heap: JavaHeap) -> dict[str, int]:
    def in_mirror(field: str) -> int:
        return vm.memory.u32(vm.static(f"java_lang_Class::{field}"))

    # The bits that are 0 in an unlocked mark word, but for the lowest. A compact header has so few
    # of them that it is recognised only without a hash code.
    compact, standard = (1 << COMPACT_CLASS_SHIFT) - 1 & ~0x78, NA << 42 & NA | 0x87
    return {
        "heap_start": heap.start,
        "heap_size": heap.size,
        "header_size": heap.header_size,
        "reference_base": heap.reference_base,
        "reference_shift": heap.reference_shift,
        "class_base": heap.class_base,
        "class_shift": heap.class_shift,
        "fixed_mark_bits": compact if heap.header_size == 8 else standard,
        "object_class": heap.object_class,
        "class_class": heap.class_class,
        "layout_helper_at": _offset_below(_KLASS_HEADER_SIZE, vm, "Klass::_layout_helper"),
        "first_supertype_at": _offset_below(_KLASS_HEADER_SIZE, vm, "Klass::_primary_supers[0]"),
        "mirror_size_at": in_mirror("_oop_size_offset"),
        "mirror_class_at": in_mirror("_klass_offset"),
        "tlab_at": vm.offset("Thread::_tlab"),
    }


def settings_of(vm: VmStructs, heap: JavaHeap) -> dict[str, int]:
    """The members of `struct settings`."""
    for field, offset in _ASSUMED_OFFSETS.items():
        if vm.offset(field) != offset:
            raise Unsupported(f"this build of HotSpot has {field} in an unexpected place")
    return {**_code_settings(vm), **_heap_settings(vm, heap)}

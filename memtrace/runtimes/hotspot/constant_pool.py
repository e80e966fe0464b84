"""A class's constant pool, which holds its names and the fields and methods that it refers to."""

from typing import NamedTuple

from memtrace.runtimes.hotspot.encodings import decode_text
from memtrace.runtimes.hotspot.vmstructs import VmStructs
from memtrace.runtimes.memory import BadMemory

_UTF8, _CLASS, _NAME_AND_TYPE = (1,), (7, 100), (12,)  # tags; 100 is a class that is unresolved
_MEMBER = (9, 10, 11)
_MAX_SYMBOL = 2048  # bytes; longer names are cut
ARRAY_DATA = 8  # the offset of the items in a metadata array of pointers, after its length


def read_symbol(vm: VmStructs, address: int) -> str:
    """The text of a `Symbol`, the JVM's interned string."""
    length = vm.memory.u16(address + vm.offset("Symbol::_length"))
    body = address + vm.offset("Symbol::_body")
    return decode_text(vm.memory.read(body, min(length, _MAX_SYMBOL)))


def array_item(vm: VmStructs, array: int, index: int, item_size: int) -> int:
    """The address of an item of a metadata array whose items are aligned to 8 bytes."""
    if not 0 <= index < vm.memory.i32(array):
        raise BadMemory("an index is outside its array")
    return array + ARRAY_DATA + index * item_size


class MemberReference(NamedTuple):
    """A field or method that bytecode refers to. All three are addresses."""

    klass: int  # 0 if the class has not been resolved, so the bytecode has never run
    name: int
    signature: int


class ConstantPool:
    """Reads entries on demand, and checks the index and tag of each."""

    def __init__(self, vm: VmStructs, address: int) -> None:
        self._vm, self._address = vm, address
        self._length = vm.memory.i32(address + vm.offset("ConstantPool::_length"))
        self._tags = vm.follow(address, "ConstantPool::_tags") + vm.offset("Array<u1>::_data")
        self._entries = address + vm.size("ConstantPool")

    def _entry(self, index: int, tags: tuple[int, ...]) -> int:
        if not 0 < index < self._length or self._vm.memory.u8(self._tags + index) not in tags:
            raise BadMemory("a constant pool has no such entry")
        return self._vm.memory.u64(self._entries + 8 * index)

    def _pair(self, index: int, tags: tuple[int, ...]) -> tuple[int, int]:
        entry = self._entry(index, tags)
        return entry & 0xFFFF, entry >> 16 & 0xFFFF

    def symbol(self, index: int) -> int:
        """The address of a name. Names are interned, so equal ones have the same address."""
        return self._entry(index, _UTF8)

    def text(self, index: int) -> str:
        """A name."""
        return read_symbol(self._vm, self.symbol(index))

    def source_file(self) -> str:
        """The name of the class's source file, or "" if it was compiled without one."""
        field = self._vm.offset("ConstantPool::_source_file_name_index")
        index = self._vm.memory.u16(self._address + field)
        return self.text(index) if index else ""

    def member(self, operand: int, is_field: bool) -> MemberReference:
        """What the operand of a field access or a call refers to."""
        vm = self._vm
        class_index, name_and_type = self._pair(self._original_index(operand, is_field), _MEMBER)
        classes = vm.follow(self._address, "ConstantPool::_resolved_klasses")
        klass = vm.memory.u64(array_item(vm, classes, self._pair(class_index, _CLASS)[0], 8))
        name, signature = self._pair(name_and_type, _NAME_AND_TYPE)
        return MemberReference(klass, self.symbol(name), self.symbol(signature))

    def _original_index(self, operand: int, is_field: bool) -> int:
        """Linking rewrites an operand into an index in the pool's cache, which has the old one."""
        vm = self._vm
        cache = vm.follow(self._address, "ConstantPool::_cache")
        if vm.has("ConstantPoolCacheEntry::_indices"):
            entry = cache + vm.size("ConstantPoolCache")
            entry += operand * vm.size("ConstantPoolCacheEntry")
            return vm.memory.u16(entry + vm.offset("ConstantPoolCacheEntry::_indices"))
        kind = "Field" if is_field else "Method"
        entries = vm.follow(cache, f"ConstantPoolCache::_resolved_{kind.lower()}_entries")
        entry = array_item(vm, entries, operand, vm.size(f"Resolved{kind}Entry"))
        return vm.memory.u16(entry + vm.offset(f"Resolved{kind}Entry::_cpool_index"))

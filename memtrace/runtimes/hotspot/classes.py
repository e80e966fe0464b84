"""Java classes, read from the `Klass` structures to which object headers point."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from memtrace.runtimes.hotspot import encodings
from memtrace.runtimes.hotspot.caches import MetadataCache
from memtrace.runtimes.hotspot.constant_pool import ConstantPool, read_symbol
from memtrace.runtimes.hotspot.vmstructs import VmStructs
from memtrace.runtimes.memory import BadMemory

_MAX_CLASSES = 4096
_MAX_SUPERCLASSES = 64
_MAX_FIELD_TABLE = 1 << 16  # bytes, which is enough for about 5,000 fields


class JavaField(NamedTuple):
    """A field. The offset of a static one is in its class's `java.lang.Class` object."""

    name: str
    signature: str
    offset: int
    is_static: bool


class JavaClass:
    """A class or an array type. All but its name and size are read on first use."""

    def __init__(self, classes: "JavaClasses", address: int) -> None:
        self._classes, self._vm, self.address = classes, classes.vm, address
        self.internal_name = read_symbol(self._vm, self._vm.follow(address, "Klass::_name"))
        self.name = encodings.class_name(self.internal_name)
        # An instance's size; or for an array a negative number, which packs the size of its header
        # and the logarithm of an element's.
        helper = self._vm.memory.i32(address + self._vm.offset("Klass::_layout_helper"))
        self.is_array = helper < 0
        self.fixed_size = helper >> 16 & 0xFF if self.is_array else helper & ~7
        self.element_size = 1 << (helper & 3) if self.is_array else 0

    @property
    def is_hidden(self) -> bool:
        """Whether the JVM generated it for a lambda or a method handle."""
        return "+0x" in self.internal_name

    @cached_property
    def pool(self) -> ConstantPool:
        """Its constant pool."""
        return ConstantPool(self._vm, self._vm.follow(self.address, "InstanceKlass::_constants"))

    @cached_property
    def source_path(self) -> str:
        """Its source file under its package's folder, such as `com/shop/Order.java`; or ""."""
        package, slash, _ = self.internal_name.rpartition("/")
        file = self.pool.source_file()
        return package + slash + file if file else ""

    def lineage(self) -> Iterator["JavaClass"]:
        """Itself, and then its superclasses."""
        address = self.address
        for _ in range(_MAX_SUPERCLASSES):
            yield self._classes[address]
            if not (address := self._vm.follow(address, "Klass::_super")):
                return
        raise BadMemory("a class has too many superclasses")

    def field(self, name: str) -> JavaField | None:
        """The field of that name, which may be inherited."""
        fields = (each._fields_by_name.get(name) for each in self.lineage())
        return next(filter(None, fields), None)

    @cached_property
    def _fields_by_name(self) -> dict[str, JavaField]:
        return {field.name: field for field in self.fields}

    @cached_property
    def fields(self) -> list[JavaField]:
        """The fields that it declares itself."""
        if self.is_array:
            return []
        if self._vm.has("InstanceKlass::_fields"):
            records = encodings.decode_field_array(self._field_table("_fields", 2))
        else:
            records = encodings.decode_field_stream(self._field_table("_fieldinfo_stream", 1))
        fields = []
        for record in records:
            text = self._vm_symbol if record.is_injected else self.pool.text
            name, signature = text(record.name_index), text(record.signature_index)
            fields.append(JavaField(name, signature, record.offset, record.is_static))
        return fields

    def _field_table(self, field: str, item_size: int) -> bytes:
        vm = self._vm
        array = vm.follow(self.address, f"InstanceKlass::{field}")
        size = vm.memory.u32(array) * item_size
        if size > _MAX_FIELD_TABLE:
            raise BadMemory("a class has too many fields")
        return vm.memory.read(array + vm.offset("Array<u1>::_data"), size)

    def _vm_symbol(self, index: int) -> str:
        table = self._vm.static("Symbol::_vm_symbols[0]")
        return read_symbol(self._vm, self._vm.memory.u64(table + 8 * index))


class JavaClasses:
    """The classes of one JVM, by the address of their `Klass`."""

    def __init__(self, vm: VmStructs) -> None:
        self.vm = vm
        self.cache = MetadataCache(self._identify, lambda at: JavaClass(self, at), _MAX_CLASSES)

    def _identify(self, address: int) -> tuple[str, int, int]:
        vm = self.vm
        name = read_symbol(vm, vm.follow(address, "Klass::_name"))
        loader = vm.follow(address, "Klass::_class_loader_data")
        # Redefining a class, as an agent may, gives it a new constant pool.
        pool = 0 if name.startswith("[") else vm.follow(address, "InstanceKlass::_constants")
        return name, loader, pool

    def __getitem__(self, address: int) -> JavaClass:
        return self.cache[address]

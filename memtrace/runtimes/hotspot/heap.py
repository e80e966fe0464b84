"""The format of objects in the Java heap, which depends on the JVM's flags and on its heap size."""

from memtrace.runtimes.hotspot.classes import JavaClass, JavaClasses
from memtrace.runtimes.hotspot.encodings import PRIMITIVE_SIZES
from memtrace.runtimes.memory import BadMemory

COMPACT_CLASS_SHIFT = 42  # A compact header has the class in the top bits of the mark word.
_MAX_STRING = 4096
_OBJECT_CLASS = "vmClasses::_klasses[static_cast<int>(vmClassID::Object_klass_knum)]"


class JavaHeap:
    """Decodes headers and references. A compressed pointer means `base + (value << shift)`."""

    def __init__(self, classes: JavaClasses) -> None:
        self._classes, vm = classes, classes.vm
        self._vm, self._memory = vm, vm.memory
        self.object_class = vm.pointer(_OBJECT_CLASS)
        region = vm.pointer("Universe::_collectedHeap") + vm.offset("CollectedHeap::_reserved")
        self.start = vm.follow(region, "MemRegion::_start")
        self.size = 8 * vm.follow(region, "MemRegion::_word_size")
        self.alignment = vm.flag_value("ObjectAlignmentInBytes")
        if self.alignment not in (8, 16, 32, 64, 128, 256):
            raise BadMemory("the alignment of objects is not valid")
        self.reference_size = 4 if vm.is_on("UseCompressedOops") else 8
        self.reference_base, self.reference_shift = self._encoding("CompressedOops", "oop")
        self.class_base, self.class_shift = self._encoding("CompressedKlassPointers", "klass")
        self.header_size = 12 if vm.is_on("UseCompressedClassPointers") else 16
        if vm.is_on("UseCompactObjectHeaders"):
            self.header_size = 8
        self.class_class = self.class_of(self.mirror(self.object_class)).address  # java.lang.Class

    def _encoding(self, owner: str, kind: str) -> tuple[int, int]:
        base = self._vm.pointer(f"{owner}::_base", f"{owner}::_narrow_{kind}._base")
        shift = self._vm.integer(f"{owner}::_shift", f"{owner}::_narrow_{kind}._shift")
        return base, shift & 15

    def size_of(self, signature: str) -> int:
        """The size of a field of a type."""
        return PRIMITIVE_SIZES.get(signature, self.reference_size)

    def mirror(self, klass: int) -> int:
        """The address of a class's `java.lang.Class` object, or 0 if it has none yet."""
        handle = self._vm.follow(klass, "Klass::_java_mirror")
        return handle and self._memory.u64(handle)

    def class_of(self, address: int) -> JavaClass:
        """The class of an object."""
        if self.header_size == 16:
            return self._classes[self._memory.u64(address + 8)]
        if self.header_size == 12:
            compressed = self._memory.u32(address + 8)
        else:
            compressed = self._memory.u64(address) >> COMPACT_CLASS_SHIFT
        return self._classes[self.class_base + (compressed << self.class_shift)]

    def reference(self, address: int, *names: str) -> int:
        """The object in a field of an object, under the first of `names` that exists; or 0."""
        field = next(filter(None, map(self.class_of(address).field, names)), None)
        if not field:
            return 0
        if self.reference_size == 8:
            return self._memory.u64(address + field.offset)
        compressed = self._memory.u32(address + field.offset)
        return compressed and self.reference_base + (compressed << self.reference_shift)

    def string(self, address: int) -> str:
        """The start of a `java.lang.String`."""
        coder, array = self.class_of(address).field("coder"), self.reference(address, "value")
        if not coder or not array:
            raise BadMemory("an object is not a string")
        length = min(self._memory.u32(array + self.header_size), _MAX_STRING)
        data = self._memory.read(array + self.class_of(array).fixed_size, length)
        is_wide = self._memory.u8(address + coder.offset)
        return data.decode("utf-16-le" if is_wide else "latin-1", "replace")

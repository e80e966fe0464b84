"""Java methods, read from `Method` and `ConstMethod`: their names, bytecode and line tables."""

from bisect import bisect_left, bisect_right
from functools import cached_property

from memtrace.runtimes.hotspot.bytecode import MethodBody
from memtrace.runtimes.hotspot.caches import MetadataCache
from memtrace.runtimes.hotspot.classes import JavaClass, JavaClasses, JavaField
from memtrace.runtimes.hotspot.constant_pool import ARRAY_DATA, ConstantPool, read_symbol
from memtrace.runtimes.hotspot.encodings import decode_line_table
from memtrace.runtimes.memory import BadMemory

_MAX_METHODS, _MAX_OVERLOADS = 8192, 32
_MAX_TABLES = 1 << 19  # bytes after a method's bytecode
_HAS_LINE_TABLE = 1


class JavaMethod:
    """One method. A `ConstMethod` is followed in memory by the bytecode, then the line table."""

    def __init__(self, methods: "JavaMethods", address: int) -> None:
        self._methods, self._vm = methods, methods.vm
        self._constant = self._vm.follow(address, "Method::_constMethod")
        pool = self._vm.follow(self._constant, "ConstMethod::_constants")
        self._pool = ConstantPool(self._vm, pool)
        self.holder = methods.classes[self._vm.follow(pool, "ConstantPool::_pool_holder")]
        name = self._pool.symbol(self._u16("ConstMethod::_name_index"))
        self.selector = name, self._pool.symbol(self._u16("ConstMethod::_signature_index"))
        self.name = f"{self.holder.name}.{read_symbol(self._vm, name)}"
        self.code_start = self._constant + self._vm.size("ConstMethod")
        self.code_size = self._u16("ConstMethod::_code_size")
        self._fields: dict[int, JavaField | None] = {}
        self._callees: dict[int, tuple[tuple[int, int], JavaMethod | None]] = {}

    def _u16(self, *fields: str) -> int:
        return self._vm.memory.u16(self._constant + self._vm.offset(*fields))

    @cached_property
    def _lines(self) -> list[tuple[int, int]]:
        if not self._u16("ConstMethod::_flags", "ConstMethod::_flags._flags") & _HAS_LINE_TABLE:
            return []
        vm, start = self._vm, self.code_start + self.code_size
        words = vm.memory.u32(self._constant + vm.offset("ConstMethod::_constMethod_size"))
        size = self._constant + 8 * words - start
        if not 0 < size <= _MAX_TABLES:
            raise BadMemory("the size of a method is not valid")
        return decode_line_table(vm.memory.read(start, size), self._methods.stream_bias)

    def line_at(self, bci: int) -> int:
        """The source line of a bytecode index, or 0 if the class was compiled without lines."""
        after = bisect_right(self._lines, bci, key=lambda pair: pair[0])
        return max(self._lines[after - 1][1], 0) if after else 0

    @cached_property
    def body(self) -> MethodBody:
        """Its decoded bytecode."""
        return MethodBody(self._vm.memory.read(self.code_start, self.code_size))

    def field(self, operand: int) -> JavaField | None:
        """The field that one of its bytecodes accesses, or None if that has never run."""
        if not self._fields.get(operand):
            klass, name, _ = self._pool.member(operand, is_field=True)
            if klass:
                holder = self._methods.classes[klass]
                self._fields[operand] = holder.field(read_symbol(self._vm, name))
        return self._fields.get(operand)

    def field_owner(self, operand: int) -> JavaClass:
        """The class through which one of its bytecodes accesses a field."""
        return self._methods.classes[self._pool.member(operand, is_field=True).klass]

    def callee(self, operand: int) -> tuple[tuple[int, int], "JavaMethod | None"]:
        """The `selector` that one of its calls names, and the method of the class that it names."""
        if operand not in self._callees:
            klass, name, signature = self._pool.member(operand, is_field=False)
            method = self._methods.find(klass, (name, signature)) if klass else None
            self._callees[operand] = (name, signature), method
        return self._callees[operand]


class JavaMethods:
    """The methods of one JVM, by the address of their `Method`."""

    def __init__(self, classes: JavaClasses, release: int) -> None:
        self.classes, self.vm = classes, classes.vm
        self.stream_bias = int(release >= 20)  # see Unsigned5Stream
        self.cache = MetadataCache(self._identify, lambda at: JavaMethod(self, at), _MAX_METHODS)

    def _identify(self, address: int) -> tuple[object, ...]:
        vm = self.vm
        constant = vm.follow(address, "Method::_constMethod")
        pool = vm.follow(constant, "ConstMethod::_constants")
        name_index = vm.memory.u16(constant + vm.offset("ConstMethod::_name_index"))
        return constant, name_index, self.classes[vm.follow(pool, "ConstantPool::_pool_holder")]

    def __getitem__(self, address: int) -> JavaMethod:
        return self.cache[address]

    def find(self, klass: int, selector: tuple[int, int]) -> JavaMethod | None:
        """The method with a name and signature that a class declares or inherits."""
        for each in self.classes[klass].lineage():
            if not each.is_array and (method := self._find_declared(each, selector)):
                return method
        return None

    def _find_declared(self, klass: JavaClass, selector: tuple[int, int]) -> JavaMethod | None:
        """A class keeps its methods sorted by the address of their name."""
        vm = self.vm
        array = vm.follow(klass.address, "InstanceKlass::_methods")
        methods = vm.memory.unpack(f"={vm.memory.u32(array) & 0xFFFF}Q", array + ARRAY_DATA)

        def symbol(method: int, field: str = "ConstMethod::_name_index") -> int:
            constant = vm.follow(method, "Method::_constMethod")
            return klass.pool.symbol(vm.memory.u16(constant + vm.offset(field)))

        first = bisect_left(methods, selector[0], key=symbol)
        for overload in methods[first : first + _MAX_OVERLOADS]:
            if symbol(overload) != selector[0]:
                break
            if symbol(overload, "ConstMethod::_signature_index") == selector[1]:
                return self[overload]
        return None

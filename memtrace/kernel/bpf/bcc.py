"""Compiles BPF C with the distribution's bcc, and loads the result.

bcc is used only as a compiler. Its output is cached on disk as a CompiledObject, so a later run
with the same program text imports neither bcc nor LLVM. Module then creates the maps and loads
the programs through the bpf system call. No kernel headers are needed: bcc is pointed at the stubs
in bpf/headers, and struct offsets come from BTF.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import math
import mmap
import os
import re
import struct
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from memtrace.kernel import disk_cache
from memtrace.kernel.bpf import compile_listeners
from memtrace.kernel.bpf import syscall as bpf
from memtrace.kernel.bpf.compiled import CompiledObject, with_maps
from memtrace.kernel.bpf.loops import with_loops_closed_by_jumps
from memtrace.kernel.perf.ring import BPF_OUTPUT, Rings
from memtrace.model.errors import MemtraceError
from memtrace.model.structs import Struct, Structs

C_FOLDER = Path(__file__).parents[__name__.count(".") - 1] / "bpf"  # in the top-level package
_DISTRIBUTION_FOLDERS = ("lib/python3/dist-packages", "lib*/python3*/site-packages")
_HEADERS_VARIABLE = "BCC_KERNEL_SOURCE"
_CFLAGS = ("-w",)
_ENVIRONMENT_PREFIXES = ("BCC_", "LD_", "ARCH")  # read by bcc and by the dynamic linker
_CACHE_FORMAT = "program 2"  # Change this when CompiledObject, or how it is built, changes.
_DEFAULT_OPTIONS = bpf.LoadOptions()
_INSTALL_HINT = "install the distribution's: sudo apt install python3-bpfcc"


def _search_path() -> Iterable[str]:
    yield from filter(os.path.isabs, sys.path)  # not the current folder: we may be root
    for pattern in _DISTRIBUTION_FOLDERS:
        yield from map(str, sorted(Path("/usr").glob(pattern), reverse=True))


def _find_bcc() -> importlib.machinery.ModuleSpec:
    """Find the bcc package, skipping the unrelated package of that name on PyPI."""
    wrong_package = ""
    for folder in _search_path():
        spec = importlib.machinery.PathFinder.find_spec("bcc", [folder])
        if not (spec and spec.loader):
            continue
        if Path(folder, "bcc", "libbcc.py").exists():
            return spec
        wrong_package = f" (the `bcc` in {folder} is PyPI's unrelated package)"
    raise MemtraceError(f"bcc is not installed{wrong_package}; {_INSTALL_HINT}")


@functools.cache
def load_bcc() -> Any:
    """Import the distribution's bcc binding. It is pure Python, so any interpreter can load it."""
    spec = _find_bcc()
    assert spec.loader
    module = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Newer Pythons warn about bcc's syntax.
            spec.loader.exec_module(module)
    except (OSError, AttributeError, ImportError) as error:
        raise MemtraceError(f"bcc does not load ({error}); {_INSTALL_HINT}") from None
    return module


@contextlib.contextmanager
def _stub_kernel_headers() -> Iterator[None]:
    """Point bcc at the stub headers, which takes an environment variable, and then restore it."""
    os.putenv(_HEADERS_VARIABLE, str(C_FOLDER / "headers"))  # This leaves os.environ unchanged.
    try:
        yield
    finally:
        if _HEADERS_VARIABLE in os.environ:
            os.putenv(_HEADERS_VARIABLE, os.environ[_HEADERS_VARIABLE])
        else:
            os.unsetenv(_HEADERS_VARIABLE)


def _compile(text: str) -> CompiledObject:
    """Run bcc, and copy its map definitions and its bytecode into plain data."""
    bcc = load_bcc()
    try:
        with _stub_kernel_headers():
            built = bcc.BPF(text=text.encode(), cflags=list(_CFLAGS))
    except Exception as error:  # bcc raises nothing more specific
        raise MemtraceError(
            "bcc could not compile the program or create its maps; see its words above, and "
            "try a smaller --map-entries or `memtrace doctor`"
        ) from error
    lib, module = bcc.lib, built.module
    # bcc's Python binding does not declare these two functions of libbcc.
    bpf_num_tables = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("bpf_num_tables", lib))
    bpf_table_name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)(
        ("bpf_table_name", lib)
    )
    try:
        maps, positions, functions = {}, {}, {}
        for position in range(bpf_num_tables(module)):
            name = bpf_table_name(module, position)
            fd = lib.bpf_table_fd(module, name)
            maps[name.decode()], positions[fd] = bpf.shape_of(fd), position
        for position in range(lib.bpf_num_functions(module)):
            name = lib.bpf_function_name(module, position)
            functions[name.decode()] = with_maps(
                with_loops_closed_by_jumps(built.dump_func(name)), positions
            )
        return CompiledObject(maps, functions, lib.bpf_module_license(module).decode())
    finally:
        built.cleanup()


def _cache_key(text: str) -> list[object]:
    """Everything that the bytecode depends on, except the compiler's shared libraries.

    Those are known only once bcc is loaded, so they are stored in the cache entry and checked
    there.
    """
    binding = _find_bcc().origin or ""
    headers = {path.name: path.read_text() for path in sorted(C_FOLDER.glob("headers/**/*.h"))}
    settings = {k: v for k, v in sorted(os.environ.items()) if k.startswith(_ENVIRONMENT_PREFIXES)}
    files = [disk_cache.identity(path) for path in (binding, "/etc/ld.so.cache")]
    return [
        _CACHE_FORMAT,
        _CFLAGS,
        disk_cache.kernel_identity(),
        binding,
        files,
        settings,
        headers,
        text,
    ]


def _compiler_libraries() -> dict[str, object]:
    """The identity of each bcc, libbpf and LLVM library that this process has loaded."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    paths = re.findall(r" (/.*/lib(?:bcc|bpf|clang|LLVM)[^/\n]*)$", maps, re.M)
    return {path: disk_cache.identity(path) for path in paths}


def compiled(text: str) -> CompiledObject:
    """Compile `text`, or return the cached result of an earlier run."""
    key = _cache_key(text)
    if cached := disk_cache.fetch(key):
        libraries, program = cached
        if all(saved and disk_cache.identity(path) == saved for path, saved in libraries.items()):
            return CompiledObject.from_json(program)
    for listener in compile_listeners:
        listener()
    fresh = _compile(text)
    disk_cache.keep(key, [_compiler_libraries(), fresh.as_json()])
    return fresh


class Module:
    """The maps and programs of one compiled C text, like libbpf's bpf_object.

    Maps are created at once, and programs are loaded on demand. Nothing is pinned, so the kernel
    frees each when its last descriptor is closed. A cached and a fresh compilation load exactly the
    same bytecode, and neither carries BTF.
    """

    def __init__(self, text: str, shared_maps: Mapping[str, int] | None = None) -> None:
        """`shared_maps` has descriptors of another module's maps, to use instead of new ones."""
        self._compiled = compiled(text)
        self._maps: dict[str, int] = {}
        self._programs: dict[tuple[str, bpf.LoadOptions], int] = {}
        self._rings: list[Rings] = []
        try:
            for name, shape in self._compiled.maps.items():
                shared = (shared_maps or {}).get(name)
                self._maps[name] = bpf.create_map(name, shape) if shared is None else os.dup(shared)
        except BaseException:
            self.close()
            raise

    def load(
        self, function: str, kind: str = "PERF_EVENT", options: bpf.LoadOptions = _DEFAULT_OPTIONS
    ) -> int:
        """Load a C function as a program of one of PROGRAM_TYPES, once, and return its fd."""
        if (key := (function, options)) not in self._programs:
            descriptors = dict(enumerate(self._maps.values()))
            code = with_maps(self._compiled.functions[function], descriptors)
            license_ = self._compiled.license
            self._programs[key] = bpf.load_program(function, kind, code, license_, options)
        return self._programs[key]

    def map_fd(self, name: str) -> int:
        """The file descriptor of a map. The caller must not close it."""
        return self._maps[name]

    def shared(self, name: str, element: Struct, *shape: int) -> Structs:
        """mmap one of the program's SHARED_ARRAY maps, and return it as a numpy array."""
        count = math.prod(shape)
        pages = -(-count * element.dtype.itemsize // mmap.PAGESIZE)
        memory = mmap.mmap(self.map_fd(name), pages * mmap.PAGESIZE)
        return np.frombuffer(memory, element.dtype, count).reshape(shape)

    def store_descriptor(self, name: str, index: int, fd: int) -> None:
        """Store the fd of a perf event or a cgroup in a perf event array or a cgroup array."""
        try:
            bpf.update(self.map_fd(name), struct.pack("=i", index), struct.pack("=i", fd))
        except OSError as error:
            raise MemtraceError(f"cannot fill BPF map {name}: {error.strerror}") from None

    def output(self, name: str, cpus: Iterable[int], size: int, wake_at: int = 0) -> Rings:
        """Open a ring buffer on each CPU for a BPF_PERF_OUTPUT map.

        poll() returns after each `wake_at` bytes, or by default after each quarter of a ring.
        """
        rings = Rings(replace(BPF_OUTPUT, wakeup_events=wake_at), cpus, size)
        self._rings.append(rings)
        for cpu, ring in rings.by_cpu.items():
            self.store_descriptor(name, cpu, ring.fd)
        return rings

    def close(self) -> None:
        """Close all programs, maps and ring buffers."""
        for descriptors in (self._programs, self._maps):
            while descriptors:
                os.close(descriptors.popitem()[1])
        for rings in self._rings:
            rings.close()

"""The debug sections of one file, opened with libelf so that libdw can read them.

libelf decompresses zstd sections only from elfutils 0.189, and only if it was built with zstd. They
are therefore decompressed here, and libelf's descriptor of each is pointed at the result before
libdw sees it. Only a worker process may import this module.
"""

import ctypes
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p

import zstandard

from memtrace.dwarf.worker.protocol import DwarfError

_libelf = ctypes.PyDLL("libelf.so.1")
for _name in ("begin", "nextscn", "getdata", "rawdata"):
    getattr(_libelf, f"elf_{_name}").restype = c_void_p
_libelf.elf_strptr.restype = _libelf.elf_getident.restype = c_char_p
_libelf.elf_version(1)

_ELF_C_READ_MMAP, _ELF_T_BYTE, _SHF_COMPRESSED, _ELFCOMPRESS_ZSTD = 8, 0, 0x800, 2


class _ElfData(ctypes.Structure):
    """The start of libelf's Elf_Data."""

    _fields_ = (("buffer", c_void_p), ("type", c_uint32), ("version", c_uint32), ("size", c_uint64))


class _GElfShdr(ctypes.Structure):
    _fields_ = (("name", c_uint32), ("type", c_uint32), ("flags", c_uint64), ("rest", c_uint64 * 6))


class _GElfChdr(ctypes.Structure):
    _fields_ = (("type", c_uint32), ("size", c_uint64), ("alignment", c_uint64))


def _header(section: c_void_p) -> _GElfShdr:
    header = _GElfShdr()
    _libelf.gelf_getshdr(section, ctypes.byref(header))
    return header


def _contents(data: int | None) -> memoryview:
    """The bytes that an Elf_Data describes, without a copy."""
    descriptor = _ElfData.from_address(data) if data else _ElfData()
    size = descriptor.size if descriptor.buffer else 0
    return memoryview((ctypes.c_char * size).from_address(descriptor.buffer or 1)).cast("B")


class DebugSections:
    """The sections of an open file. They stay mapped for as long as the process lives."""

    def __init__(self, fd: int) -> None:
        self.elf = c_void_p(_libelf.elf_begin(fd, _ELF_C_READ_MMAP, None))
        names = c_uint64()
        if not self.elf or _libelf.elf_getshdrstrndx(self.elf, ctypes.byref(names)):
            raise DwarfError("its section headers cannot be read")
        ident = _libelf.elf_getident(self.elf, None)
        self.address_size = 8 if ident[4] == 2 else 4
        self.byte_order = ">" if ident[5] == 2 else "<"  # as the struct module spells it
        self._by_name: dict[str, c_void_p] = {}
        self._buffers: list[object] = []  # keeps alive the buffers that libelf points to
        section = c_void_p()
        while section := c_void_p(_libelf.elf_nextscn(self.elf, section)):
            name = _libelf.elf_strptr(self.elf, names, c_uint64(_header(section).name)) or b""
            if name.startswith((b".debug_", b".zdebug_")):
                name = name.decode(errors="replace").replace(".zdebug_", ".debug_")
                self._by_name[name] = section
                self._decompress_zstd(name, section)

    def _decompress_zstd(self, name: str, section: c_void_p) -> None:
        header, compression = _header(section), _GElfChdr()
        if header.flags & _SHF_COMPRESSED:
            _libelf.gelf_getchdr(section, ctypes.byref(compression))
        if compression.type != _ELFCOMPRESS_ZSTD:
            return
        descriptors = [_libelf.elf_rawdata(section, None), _libelf.elf_getdata(section, None)]
        frames = _contents(descriptors[0])[3 * self.address_size :]  # past the ElfN_Chdr
        buffer = ctypes.create_string_buffer(compression.size)
        reader = zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True)
        unfilled = memoryview(buffer).cast("B")
        try:
            while unfilled and (count := reader.readinto(unfilled)):
                unfilled = unfilled[count:]
        except zstandard.ZstdError:
            pass  # The buffer is left unfilled, which is reported next.
        if unfilled:
            raise DwarfError(f"{name} cannot be decompressed")
        self._buffers.append(buffer)
        for descriptor in map(_ElfData.from_address, descriptors):
            descriptor.buffer, descriptor.size = ctypes.addressof(buffer), compression.size
            descriptor.type = _ELF_T_BYTE
        header.flags &= ~_SHF_COMPRESSED
        _libelf.gelf_update_shdr(section, ctypes.byref(header))

    def contents(self, name: str) -> memoryview:
        """A section's bytes, or none if it is absent. libdw must have opened the file first."""
        section = self._by_name.get(name)
        return _contents(_libelf.elf_getdata(section, None) if section else None)

    def make_writable(self, name: str) -> memoryview:
        """Point libdw at a private copy of a section, and return that copy for editing."""
        copy = bytearray(self.contents(name))
        if copy:
            self._buffers.append(buffer := ctypes.c_char.from_buffer(copy))
            descriptor = _ElfData.from_address(_libelf.elf_getdata(self._by_name[name], None))
            descriptor.buffer = ctypes.addressof(buffer)
        return memoryview(copy)

"""Symbolizes kernel addresses, if the running kernel is the build that was sampled."""

import numpy as np

from memtrace.elf.headers import same_build
from memtrace.model.samples import NA, Column
from memtrace.model.text import KERNEL, label
from memtrace.process.image import MappingView
from memtrace.process.timeline import NONE
from memtrace.symbolize.kallsyms import Kallsyms, kernel_build_id


class KernelSymbols:
    """Looks up kernel addresses. `build_ids` are those of a recording, or None in a live run."""

    def __init__(self, build_ids: dict[str, bytes] | None) -> None:
        self._build_ids, self._is_live = build_ids, build_ids is None
        self._kallsyms = Kallsyms()
        self._slide: int | None = None
        self.notes: list[str] = []

    def objects(self, view: MappingView, addresses: Column, times: Column) -> Column:
        """The module at each address, or else the kernel for any address in the upper half."""
        found = view.find(addresses, times, times)
        is_kernel = (found == NONE) & (addresses >> 63 == 1) & (addresses != NA)
        return np.where(is_kernel, np.uint64(label(KERNEL)), view.names[found])

    def _find_slide(self, view: MappingView) -> int:
        """How far KASLR moved the kernel between the recording and this boot; NA if unknown."""
        if not self._kallsyms.address_of("_stext"):
            self.notes = ["kernel symbols are N/A: reading them needs CAP_SYSLOG"]
        for mapping in () if self._is_live else view.mappings:
            if mapping.name == KERNEL and mapping.record.offset:
                address_now = self._kallsyms.address_of(mapping.record.path.removeprefix(KERNEL))
                return address_now - mapping.record.offset & NA
        return 0 if self._is_live else NA

    def symbols(
        self, view: MappingView, addresses: Column, objects: Column
    ) -> tuple[Column, Column]:
        """The symbol at each address, and the offset into it."""
        recorded = (self._build_ids or {}).get(KERNEL, b"")
        if self._slide is None and (self._is_live or same_build(recorded, kernel_build_id())):
            self._slide = self._find_slide(view)
        if self._slide in (None, NA):
            return np.full_like(addresses, NA), np.full_like(addresses, NA)
        # The recording is from another boot, in which modules were at other addresses.
        if self._slide:
            addresses = np.where(objects == label(KERNEL), addresses + np.uint64(self._slide), 0)
        return self._kallsyms.symbols.find(addresses)

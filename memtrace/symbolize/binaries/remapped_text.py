"""Recognising code that a program has copied onto huge pages, at its original addresses.

Some programs remap their text to reduce iTLB misses. The kernel then reports the range as
anonymous, or as a file on hugetlbfs, but its symbols are still those of the original binary.

munmap has no record, so the same records could also mean that a library was unloaded and JIT code
took its place. A library's code therefore counts as copied only if the copy is aligned for huge
pages and the rest of the library is still mapped. The main program is never unloaded.
"""

import numpy as np

from memtrace.elf.file import Elf
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.model.samples import NA
from memtrace.process.image import Mapping, MappingView

_HUGE_PAGE = 2 << 20
_MAX_PROGRAM_SPAN = 1 << 32  # from a program's first mapping to the end of its code


def main_program(view: MappingView) -> Mapping | None:
    """The first mapping of the main program, which the kernel maps before any other file."""
    return next((mapping for mapping in view.mappings if mapping.binary), None)


def _possible_biases(elf: Elf, record: Mmap, page_size: int) -> set[int]:
    """The load biases that would explain a mapping.

    There can be several, because two segments can share a page of the file.
    """
    offset = record.offset - elf.base
    return {
        record.start - (load.address - load.offset + offset)
        for load in elf.loads
        if load.offset & -page_size <= offset < load.offset + load.file_size
        and (load.is_code or not record.prot & PROT_EXEC)
    }


def _is_in_code_segment(elf: Elf, start: int, end: int) -> bool:
    """Whether a range of link-time addresses lies in a code segment, rounded out to huge pages."""
    for load in elf.loads:
        low, high = load.address, load.address + load.size
        overlaps = load.is_code and start < high and low < end
        if overlaps and low & -_HUGE_PAGE <= start and end <= high + _HUGE_PAGE - 1 & -_HUGE_PAGE:
            return True
    return False


def _is_still_loaded(view: MappingView, original: Mapping, elf: Elf, bias: int, time: int) -> bool:
    """Whether both ends of each segment still map the file, or other code for a code segment."""
    for load in (load for load in elf.loads if load.file_size):
        ends = [load.address + bias & NA, load.address + load.file_size - 1 + bias & NA]
        times = np.full(len(ends), time, np.uint64)
        for position in view.find(np.array(ends, np.uint64), times, times).tolist():
            current = view.mappings[position] if position >= 0 else original
            if current.name != original.name and not (
                load.is_code and current.record.prot & PROT_EXEC
            ):
                return False
    return True


def find_original(view: MappingView, copy: Mapping) -> tuple[Mapping, int] | None:
    """A mapping of the file that `copy` holds the code of, and its load bias; or None."""
    start, end, program = copy.record.start, copy.end, main_program(view)
    is_aligned = start % _HUGE_PAGE == 0
    if not program or not (is_aligned or abs(start - program.record.start) < _MAX_PROGRAM_SPAN):
        return None
    near = (view.starts <= min(end + _HUGE_PAGE, NA - 1)) & (
        view.ends >= max(start - _HUGE_PAGE, 0)
    )
    by_file: dict[str, list[Mapping]] = {}
    for position in np.flatnonzero(near & (view.times <= copy.record.time)).tolist():
        mapping = view.mappings[position]
        is_eligible = mapping.name != copy.name and (is_aligned or mapping.name == program.name)
        if mapping.binary and mapping.record.prot and is_eligible:
            by_file.setdefault(mapping.name, []).append(mapping)
    for name, mappings in reversed(by_file.items()):
        code = [mapping for mapping in mappings if mapping.record.prot & PROT_EXEC]
        original = (code or mappings)[-1]
        if not (original.binary and (elf := original.binary.elf)):
            continue
        candidates = (
            _possible_biases(elf, it.record, view.page_size) for it in code[-1:] or mappings
        )
        biases = set.intersection(*candidates)
        if len(biases) != 1 or not _is_in_code_segment(
            elf, start - (bias := biases.pop()), end - bias
        ):
            continue
        if name == program.name or _is_still_loaded(view, original, elf, bias, copy.record.time):
            return original, bias & NA
    return None

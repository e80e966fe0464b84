"""Unwinding copies of stacks, all at once and a frame at a time. It mirrors bpf/unwind.c."""

from collections.abc import Callable

import numpy as np

from memtrace.model.groupby import groups, within
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.model.perf.stackcopies import MAX_FRAMES, StackCopies
from memtrace.model.samples import NA, Column, Index, Mask, Samples
from memtrace.model.structs import Structs
from memtrace.model.text import CUT_FRAME, FRAMES
from memtrace.process.image import Image, Mapping
from memtrace.process.spaces import AddressSpaces
from memtrace.unwind.rules import LARGEST_FRAME, PAGE, UNKNOWN_VALUE, Kind, Slot
from memtrace.unwind.tables import Page, Tables

MAX_STACKS = 1_000_000  # past this many distinct ones, new stacks are N/A
_AT_ONCE = 1 << 14  # stacks
_NOT_CODE = -1
_UNKNOWN, _WORD = np.uint64(UNKNOWN_VALUE), np.uint64(8)
_RESTORED = {Slot.CALLERS_BP: Slot.BP, Slot.CALLERS_BX: Slot.BX}

PageFinder = Callable[[Mapping, int], Page]  # the rules of a page of a mapping's file


def file_offsets(record: Mmap, addresses: Column) -> Column:
    """Where some addresses are in what a record maps. Without a file, it has no offset."""
    offset = record.offset if record.path.startswith("/") else 0
    return addresses - np.uint64(record.start) + np.uint64(offset)


def _rule_numbers(image: Image, ips: Column, times: Column, find_page: PageFinder) -> Index:
    numbers = np.full(len(ips), _NOT_CODE)
    for position, rows in groups(image.view.find(ips, times, times)):
        mapping = image.view.mappings[position] if position >= 0 else None
        if mapping and mapping.record.prot & PROT_EXEC:
            pages, places = np.divmod(file_offsets(mapping.record, ips[rows]), np.uint64(PAGE))
            for page, chosen in groups(pages):
                numbers[within(rows, chosen)] = find_page(mapping, page)[places[chosen]]
    return numbers


def _read(copies: StackCopies, rows: Index, addresses: Column) -> Column:
    at, misalignment = np.divmod(addresses - copies.addresses[rows], _WORD)
    is_copied = (at < copies.lengths[rows].astype(np.uint64)) & (misalignment == 0)
    words = np.full(len(rows), _UNKNOWN)
    words[is_copied] = copies.words[copies.positions[rows[is_copied]] + at[is_copied].astype(int)]
    return words


def _follow(copies: StackCopies, rows: Index, slots: Column, rules: Structs) -> Mask:
    """Change `slots` to the callers' registers. Returns which of those make sense."""
    kinds, sp, everyone = rules["kind"], slots[:, Slot.SP].copy(), np.arange(len(rows))
    is_far = slots[:, Slot.BP] - sp > LARGEST_FRAME
    for slot, places in enumerate(rules["places"].T, Slot.CFA):
        address = slots[everyone, places["base"]] + places["offset"].astype(np.uint64)
        loaded = _read(copies, rows, address) + places["addend"].astype(np.uint64)
        if slot in _RESTORED:
            # The rules do not tell of a pop, and perf copies nothing below the stack pointer.
            is_popped = (address < copies.addresses[rows]) & (sp == copies.addresses[rows])
            loaded = np.where(is_popped, slots[:, _RESTORED[Slot(slot)]], loaded)
        slots[:, slot] = np.where(places["loads"], loaded, address)
    slots[:, : Slot.IP] = _UNKNOWN
    slots[:, [Slot.SP, Slot.BP, Slot.BX]] = slots[:, [Slot.CFA, Slot.CALLERS_BP, Slot.CALLERS_BX]]
    slots[:, Slot.IP] = slots[:, Slot.RETURN] - (kinds != Kind.SIGNAL)
    is_lost = (kinds == Kind.NONE) | (kinds == Kind.FRAME_POINTER) & is_far
    makes_sense: Mask = ~(is_lost | (kinds == Kind.CALL) & (slots[:, Slot.CFA] < sp))
    return makes_sense


class Walker:
    """Finishes the stacks of the processes in `spaces`."""

    def __init__(self, spaces: AddressSpaces, tables: Tables, find_page: PageFinder) -> None:
        self._spaces, self._tables, self._find_page = spaces, tables, find_page
        self._known: dict[tuple[int, ...], int] = {}

    def finish(self, copies: StackCopies, pids: Column, times: Column, limits: Column) -> Column:
        """The codes of the stacks in FRAMES. `limits` count frames from that of IP on."""
        codes = np.empty(len(copies), np.uint64)
        for start in range(0, len(copies), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            owners = Samples.single({"pid": pids[part], "time": times[part]}, len(pids[part]))
            codes[part] = self._walk(copies.take(part), owners, limits[part])
        return codes

    def _walk(self, copies: StackCopies, owners: Samples, limits: Column) -> Column:
        images: list[Image] = []
        image_of = np.zeros(len(copies), np.intp)
        for _, image, own_rows in self._spaces.by_image(owners):
            image_of[own_rows] = len(images)
            images.append(image)
        slots = np.full((len(copies), len(Slot)), _UNKNOWN)
        for name, column in copies.registers.items():
            slots[:, Slot[name]] = column
        callers = np.zeros((len(copies), MAX_FRAMES), np.uint64)
        is_whole, rows = np.zeros(len(copies), bool), np.arange(len(copies))
        for depth in range(MAX_FRAMES):
            ips, times = slots[:, Slot.IP], owners["time"][rows]
            numbers = np.empty(len(rows), np.intp)
            for at, chosen in groups(image_of[rows]):
                found = _rule_numbers(images[at], ips[chosen], times[chosen], self._find_page)
                numbers[chosen] = found
            is_code = numbers != _NOT_CODE
            rows, slots, rules = (
                rows[is_code],
                slots[is_code],
                self._tables.packed[numbers[is_code]],
            )
            if depth:
                callers[rows, depth] = slots[:, Slot.IP] + np.uint64(1)
            kinds = rules["kind"]
            is_whole[rows] = (kinds == Kind.ENTRY) | (kinds == Kind.GO) & (slots[:, Slot.BP] == 0)
            goes_on = _follow(copies, rows, slots, rules) & ~is_whole[rows]
            goes_on &= limits[rows] > depth + 1
            rows, slots = rows[goes_on], slots[goes_on]
            if not len(rows):
                break
        return self._codes(copies.inner_frames, callers, is_whole)

    def _code(self, stack: tuple[int, ...]) -> int:
        if stack not in self._known and len(self._known) < MAX_STACKS:
            self._known[stack] = FRAMES.code(stack)
        return self._known.get(stack, NA)

    def _codes(self, inner_frames: Column, callers: Column, is_whole: Mask) -> Column:
        """A code for each stack. Zeros fill the rows of `callers`."""
        ends = np.where(is_whole, np.uint64(0), np.uint64(CUT_FRAME))
        table = np.column_stack([inner_frames, callers[:, callers.any(axis=0)], ends])
        as_bytes = np.ascontiguousarray(table).view(f"V{8 * table.shape[1]}")[:, 0]
        _, firsts, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
        stacks = (
            (*FRAMES[inner], *filter(None, outer)) for inner, *outer in table[firsts].tolist()
        )
        return np.array([self._code(stack) for stack in stacks], np.uint64)[inverse]

"""Unwinds copies of stacks in Python, with the same steps as bpf/unwind.c.

Python must not loop over samples, so the loop is over the depth. Each round looks up the rule for
every stack that is still going and steps them all to their callers, as rows of numpy arrays.
"""

from collections.abc import Callable

import numpy as np

from memtrace.model.groupby import GroupBy, groups, within
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.model.perf.stackcopies import MAX_FRAMES, StackCopies
from memtrace.model.samples import NA, Column, Index, Mask, Samples
from memtrace.model.structs import Structs
from memtrace.model.text import CUT_FRAME, RAW_STACKS
from memtrace.process.image import Image, Mapping
from memtrace.process.spaces import AddressSpaces
from memtrace.unwind.rules import MAX_FRAME_SIZE, PAGE, UNKNOWN_VALUE, FrameKind, FrameSlot
from memtrace.unwind.tables import RulePage, Tables

MAX_STACKS = 1_000_000  # Beyond this many distinct stacks, new ones are N/A.
_BATCH_SIZE = 1 << 14  # stacks
_NOT_CODE = -1
_UNKNOWN, _WORD = np.uint64(UNKNOWN_VALUE), np.uint64(8)
_CALLEE_SAVED = {FrameSlot.CALLERS_BP: FrameSlot.BP, FrameSlot.CALLERS_BX: FrameSlot.BX}

PageFinder = Callable[[Mapping, int], RulePage]  # Gives the rules of a page of a mapping's file.


def file_offsets(record: Mmap, addresses: Column) -> Column:
    """Convert addresses to offsets in the mapped file, or in the mapping if it has no file."""
    offset = record.offset if record.path.startswith("/") else 0
    return addresses - np.uint64(record.start) + np.uint64(offset)


def _rule_numbers(image: Image, ips: Column, times: Column, find_page: PageFinder) -> Index:
    numbers = np.full(len(ips), _NOT_CODE)
    for position, rows in groups(image.view.find(ips, times, times)):
        mapping = image.view.mappings[position] if position >= 0 else None
        if mapping and mapping.record.prot & PROT_EXEC:
            pages, offsets = np.divmod(file_offsets(mapping.record, ips[rows]), np.uint64(PAGE))
            for page, chosen in groups(pages):
                numbers[within(rows, chosen)] = find_page(mapping, page)[offsets[chosen]]
    return numbers


def _read_words(copies: StackCopies, rows: Index, addresses: Column) -> Column:
    """Read one word from each stack. A word outside the copy is UNKNOWN_VALUE."""
    indexes, misalignment = np.divmod(addresses - copies.addresses[rows], _WORD)
    is_copied = (indexes < copies.lengths[rows].astype(np.uint64)) & (misalignment == 0)
    positions = copies.positions[rows[is_copied]] + indexes[is_copied].astype(int)
    words = np.full(len(rows), _UNKNOWN)
    words[is_copied] = copies.words[positions]
    return words


def _apply_rules(copies: StackCopies, rows: Index, slots: Column, rules: Structs) -> Mask:
    """Replace `slots` with the callers' registers, and return which of the steps are plausible."""
    kinds, sp, every_row = rules["kind"], slots[:, FrameSlot.SP].copy(), np.arange(len(rows))
    is_bp_far = slots[:, FrameSlot.BP] - sp > MAX_FRAME_SIZE
    for slot, rule in enumerate(rules["registers"].T, FrameSlot.CFA):
        address = slots[every_row, rule["base"]] + rule["offset"].astype(np.uint64)
        loaded = _read_words(copies, rows, address) + rule["addend"].astype(np.uint64)
        if slot in _CALLEE_SAVED:
            # In an epilogue, the CFI still points at a register's slot after it has been popped.
            # perf copies nothing below the stack pointer, but the register itself has the value.
            is_popped = (address < copies.addresses[rows]) & (sp == copies.addresses[rows])
            loaded = np.where(is_popped, slots[:, _CALLEE_SAVED[FrameSlot(slot)]], loaded)
        slots[:, slot] = np.where(rule["loads"], loaded, address)
    slots[:, : FrameSlot.IP] = _UNKNOWN
    slots[:, [FrameSlot.SP, *_CALLEE_SAVED.values()]] = slots[:, [FrameSlot.CFA, *_CALLEE_SAVED]]
    # A call can be a function's last instruction, so the caller is looked up by its last byte.
    slots[:, FrameSlot.IP] = slots[:, FrameSlot.RETURN] - (kinds != FrameKind.SIGNAL)
    is_lost = (kinds == FrameKind.NONE) | (kinds == FrameKind.FRAME_POINTER) & is_bp_far
    is_plausible: Mask = ~(is_lost | (kinds == FrameKind.CALL) & (slots[:, FrameSlot.CFA] < sp))
    return is_plausible


class StackWalker:
    """Unwinds the stacks of the processes in some address spaces."""

    def __init__(self, spaces: AddressSpaces, tables: Tables, find_page: PageFinder) -> None:
        self._spaces, self._tables, self._find_page = spaces, tables, find_page
        self._codes: dict[tuple[int, ...], int] = {}

    def unwind(self, copies: StackCopies, pids: Column, times: Column, limits: Column) -> Column:
        """Each stack's code in RAW_STACKS. `limits` caps its frames, counting from its IP."""
        codes = np.empty(len(copies), np.uint64)
        for start in range(0, len(copies), _BATCH_SIZE):
            part = slice(start, start + _BATCH_SIZE)
            owners = Samples.single({"pid": pids[part], "time": times[part]}, len(pids[part]))
            codes[part] = self._unwind_batch(copies.take(part), owners, limits[part])
        return codes

    def _unwind_batch(self, copies: StackCopies, owners: Samples, limits: Column) -> Column:
        images: list[Image] = []
        image_indexes = np.zeros(len(copies), np.intp)
        for _, image, image_rows in self._spaces.by_image(owners):
            image_indexes[image_rows] = len(images)
            images.append(image)
        slots = np.full((len(copies), len(FrameSlot)), _UNKNOWN)
        for name, column in copies.registers.items():
            slots[:, FrameSlot[name]] = column
        callers = np.zeros((len(copies), MAX_FRAMES), np.uint64)
        is_complete, rows = np.zeros(len(copies), bool), np.arange(len(copies))
        for depth in range(MAX_FRAMES):
            ips, times = slots[:, FrameSlot.IP], owners["time"][rows]
            numbers = np.empty(len(rows), np.intp)
            for index, chosen in groups(image_indexes[rows]):
                found = _rule_numbers(images[index], ips[chosen], times[chosen], self._find_page)
                numbers[chosen] = found
            is_code = numbers != _NOT_CODE
            rows, slots = rows[is_code], slots[is_code]
            rules = self._tables.packed[numbers[is_code]]
            if depth:  # The first frame is already among the inner frames.
                callers[rows, depth] = slots[:, FrameSlot.IP] + np.uint64(1)
            ends_go_chain = (rules["kind"] == FrameKind.GO) & (slots[:, FrameSlot.BP] == 0)
            is_complete[rows] = (rules["kind"] == FrameKind.ENTRY) | ends_go_chain
            continues = _apply_rules(copies, rows, slots, rules) & ~is_complete[rows]
            continues &= limits[rows] > depth + 1
            rows, slots = rows[continues], slots[continues]
            if not len(rows):
                break
        return self._intern_all(copies.inner_frames, callers, is_complete)

    def _intern(self, stack: tuple[int, ...]) -> int:
        if stack not in self._codes and len(self._codes) < MAX_STACKS:
            self._codes[stack] = RAW_STACKS.code(stack)
        return self._codes.get(stack, NA)

    def _intern_all(self, inner_frames: Column, callers: Column, is_complete: Mask) -> Column:
        """Intern each distinct stack once. The rows of `callers` are padded with zeros."""
        ends = np.where(is_complete, np.uint64(0), np.uint64(CUT_FRAME))
        table = np.column_stack([inner_frames, callers[:, callers.any(axis=0)], ends])
        distinct = GroupBy(*table.T, method="hash")
        rows = table[distinct.first_rows].tolist()
        stacks = ((*RAW_STACKS[inner], *filter(None, outer)) for inner, *outer in rows)
        return np.array([self._intern(stack) for stack in stacks], np.uint64)[distinct.ids]

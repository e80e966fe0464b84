"""Decodes the sample records of a block into columns, for any sample_type.

The fields of a sample come in a fixed order, but some have a variable length. So a cursor walks
through the fields of all samples in step, with one numpy operation for each field.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from memtrace.model.perf.attr import Attr, Sample
from memtrace.model.samples import NA, Column, Index, constant
from memtrace.perfdata.format import SAMPLE_ORDER, CorruptRecording
from memtrace.perfdata.framing import RecordBlock
from memtrace.perfdata.stackcopies import register_names
from memtrace.perfdata.stacks import CallChains

_WORD_FIELDS = {Sample.IP: "ip", Sample.TIME: "time", Sample.PERIOD: "period"}
_WORD_FIELDS |= {Sample.ID: "id", Sample.IDENTIFIER: "id", Sample.TRANSACTION: "txn"}
# data_src is left as it is: each way to say "not available" already decodes to N/A.
_WORD_FIELDS |= {Sample.DATA_SRC: "data_src"}
_ZERO_IS_UNKNOWN = {
    Sample.ADDR: "addr",
    Sample.WEIGHT: "local_weight",
    Sample.PHYS_ADDR: "phys_addr",
    Sample.CGROUP: "cgroup_id",
    Sample.DATA_PAGE_SIZE: "page_size",
    Sample.CODE_PAGE_SIZE: "code_page_size",
}
WEIGHT_PARTS = {"local_weight": (0, 32), "ins_lat": (32, 16), "retire_lat": (48, 16)}
# Recordings of release 0.1.0 have the attribution in the unused half of the CPU word.
_HALF_WORD_FIELDS = {Sample.TID: ("pid", "tid"), Sample.CPU: ("cpu", "attribution_code")}
_READ_TIMES, _READ_PER_VALUE, _READ_GROUP = 0b11, 0b10100, 0b1000
_BRANCH_HW_INDEX, _BRANCH_COUNTERS = 1 << 17, 1 << 19
_NO_ID = 0xFFFFFFFF


def _with_na(column: Column, unknown: int) -> Column:
    """Replace the value `unknown` by NA, in place."""
    column[column == unknown] = NA
    return column


class _SampleCursor:
    """Points at the same field in many samples."""

    def __init__(self, block: RecordBlock, starts: Index) -> None:
        self.block, self._starts, self._offset = block, starts, 1

    @property
    def positions(self) -> Index:
        return self._starts + self._offset

    def word(self, ahead: int = 0) -> Column:
        """The current word of each sample. `decode` later checks that none was past the end."""
        words = self.block.words
        return words[min(self._offset + ahead, len(words) - 1) :].take(self._starts, mode="clip")

    def count(self) -> Index:
        """The current word as a number of items, capped at more than a record can hold."""
        return np.minimum(self.word(), 1 << 16).astype(np.intp)

    def skip(self, words: Index | int) -> None:
        if isinstance(words, int):
            self._offset += words
        else:
            self._starts = self._starts + words


def _part_length(part: Sample, attr: Attr, cursor: _SampleCursor) -> Index | int:
    """The number of words that one PERF_SAMPLE_* part takes in each sample."""
    if part == Sample.READ:
        times = (attr.read_format & _READ_TIMES).bit_count()
        value = 1 + (attr.read_format & _READ_PER_VALUE).bit_count()
        if attr.read_format & _READ_GROUP:
            return 1 + times + value * cursor.count()
        return times + value
    if part == Sample.CALLCHAIN:
        return 1 + cursor.count()
    if part == Sample.RAW:
        return (cursor.block.halves(cursor.word())[0].astype(np.intp) + 4 + 7) // 8
    if part == Sample.BRANCH_STACK:
        entry = 4 if attr.branch_sample_type & _BRANCH_COUNTERS else 3
        return (2 if attr.branch_sample_type & _BRANCH_HW_INDEX else 1) + entry * cursor.count()
    if part in (Sample.REGS_USER, Sample.REGS_INTR):
        mask = attr.sample_regs_user if part == Sample.REGS_USER else attr.sample_regs_intr
        return np.where(cursor.word(), 1 + mask.bit_count(), 1)
    if part == Sample.STACK_USER:
        size = cursor.count()
        return np.where(size, 2 + size // 8, 1)
    if part == Sample.AUX:
        return 1 + cursor.count() // 8
    return 1


def _columns(
    part: Sample, cursor: _SampleCursor, wanted: frozenset[str]
) -> Iterator[tuple[str, Column]]:
    """Yield the `wanted` fields that one part holds."""
    if _WORD_FIELDS.get(part) in wanted:
        yield _WORD_FIELDS[part], cursor.word()
    elif _ZERO_IS_UNKNOWN.get(part) in wanted:
        yield _ZERO_IS_UNKNOWN[part], _with_na(cursor.word(), 0)
    elif wanted.intersection(_HALF_WORD_FIELDS.get(part, ())):
        for name, half in zip(
            _HALF_WORD_FIELDS[part], cursor.block.halves(cursor.word()), strict=True
        ):
            if name in wanted:
                yield name, _with_na(half, 0 if name == "attribution_code" else _NO_ID)
    elif part == Sample.WEIGHT_STRUCT:
        for name in wanted.intersection(WEIGHT_PARTS):
            shift, width = WEIGHT_PARTS[name]
            yield name, _with_na(cursor.word() >> np.uint64(shift) & np.uint64((1 << width) - 1), 0)


def decode(
    block: RecordBlock,
    rows: Index,
    attr: Attr,
    wanted: frozenset[str],
    stacks: CallChains,
    raw: Sequence[str],
) -> dict[str, Column]:
    """Decode the `wanted` fields of the samples at `rows`, which all have the layout of `attr`.

    Fields that they lack are left out. `raw` names the words of their raw data, if memtrace wrote
    them.
    """
    starts = block.starts[rows]
    cursor = _SampleCursor(block, starts)
    columns: dict[str, Column] = {}
    chains = None
    stack_copy_positions: list[Index] = []  # of the user registers, and of the copied stack
    for part in SAMPLE_ORDER:
        if attr.sample_type & part:
            if part == Sample.WEIGHT_STRUCT and attr.sample_type & Sample.WEIGHT:
                continue  # WEIGHT and WEIGHT_STRUCT are two views of one word.
            if part == Sample.CALLCHAIN and "frames" in wanted:
                chains = cursor.positions + 1, cursor.count()
            if part in (Sample.REGS_USER, Sample.STACK_USER):
                stack_copy_positions.append(cursor.positions)
            if part == Sample.RAW:
                columns |= {
                    name: cursor.word(at) for at, name in enumerate(raw, 1) if name in wanted
                }
            columns.update(_columns(part, cursor, wanted))
            cursor.skip(_part_length(part, attr, cursor))
    if (cursor.positions - starts > block.sizes[rows] >> 3).any():
        raise CorruptRecording("a sample's fields would end outside its record")
    if chains:
        columns["frames"] = stacks.codes(block.words, *chains)
        if stacks.copies and register_names(attr):
            columns["frames"] = stacks.copies.hold(
                columns["frames"], block.words, attr, *stack_copy_positions
            )
    if "cpumode" in wanted:
        columns["cpumode"] = (block.miscs[rows] & 7).astype(np.uint64)
    columns.setdefault("period", constant(attr.sample_period, len(starts)))
    return columns

"""Parses a block of records into samples, sideband records and loss counts.

A recording can have several events with different sample layouts. Each sample's id tells its event,
and the samples of each layout are then decoded together by `decode`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from memtrace.model.perf import datasrc, records
from memtrace.model.perf.attr import Attr, Flag, Sample
from memtrace.model.perf.records import Record, parse_record
from memtrace.model.samples import NA, Column, Index, Samples, constant
from memtrace.model.stream import Accounting, TimedCounts
from memtrace.model.text import label
from memtrace.perfdata.decode import decode
from memtrace.perfdata.description import RecordingMetadata
from memtrace.perfdata.format import (
    FLAG_DEFER_CALLCHAIN,
    MISC_LOST_TO_FILTER,
    SAMPLE_ORDER,
    TRAILER_ORDER,
    CorruptRecording,
    UserRecordType,
)
from memtrace.perfdata.framing import RecordBlock
from memtrace.perfdata.stackcopies import PendingStackCopies
from memtrace.perfdata.stacks import CallChains

_MAPPING_TYPES = (records.MMAP, records.MMAP2)
_SIDEBAND_TYPES = (*_MAPPING_TYPES, records.COMM, records.FORK, records.EXIT, records.CGROUP)
_LOSS_TYPES = (records.LOST, records.LOST_SAMPLES, records.THROTTLE)
_GUEST_MODES = (4, 5)
_E_CORE_STORES = 0x6D0  # the config of mem-stores on Intel's E-cores


@dataclass
class ParsedBlock:
    """The contents of a block, in the file's order."""

    samples: Samples
    records: list[Record]
    accounting: Accounting
    rounds: Index  # the number of samples before each FINISHED_ROUND record
    timed_counts: list[TimedCounts]  # those parts of `accounting` whose time is known


def _word_index(attr: Attr, order: tuple[Sample, ...], *parts: Sample) -> int | None:
    """The word, counting from 1 in `order`, that holds the first of `parts` that `attr` has."""
    present = [part for part in order if attr.sample_type & part]
    return next((present.index(part) + 1 for part in parts if part in present), None)


def _layout_key(attr: Attr) -> Attr:
    """Reduce an attr to what decoding depends on, so that similar events are decoded together."""
    period = 0 if attr.sample_type & Sample.PERIOD else attr.sample_period
    return replace(attr, type=0, config=0, config1=0, config2=0, flags=0, sample_period=period)


class BlockParser:
    """Decodes the `wanted` fields of samples and, with `sideband`, the sideband records.

    If a recording has no timestamps, each record's number in the file is used as its time, so that
    mappings still apply in order.
    """

    def __init__(
        self,
        metadata: RecordingMetadata,
        wanted: frozenset[str],
        sideband: bool,
        times_losses: bool = False,
        copies: PendingStackCopies | None = None,
    ) -> None:
        self._wanted, self._wants_sideband = wanted | {"period"}, sideband
        self.only_code = False  # whether to skip all sideband records but executable mappings
        self._attrs = attrs = list(metadata.attrs)
        self._labels = np.array([label(name) for name in metadata.names()], np.uint64)
        self._ids = np.array(sorted({0, *metadata.ids}), np.uint64)  # perf's own records use 0
        self._event_of = np.array([metadata.ids.get(n, 0) for n in self._ids.tolist()], np.intp)

        # Samples are grouped by layout, and the id must be at the same place in all of them.
        layouts = {layout: at for at, layout in enumerate(dict.fromkeys(map(_layout_key, attrs)))}
        self._layouts = list(layouts)
        self._layout_of = np.array([layouts[_layout_key(attr)] for attr in attrs])
        id_words = {_word_index(attr, SAMPLE_ORDER, Sample.IDENTIFIER, Sample.ID) for attr in attrs}
        if len(attrs) > 1 and (len(id_words) > 1 or None in id_words):
            raise CorruptRecording("its samples do not say which of its events they belong to")
        self._id_word = id_words.pop() or 0

        # The sample_id trailer is read from the end of its record.
        backwards = TRAILER_ORDER[::-1]
        self._trailer_id = _word_index(attrs[0], backwards, Sample.IDENTIFIER, Sample.ID) or 0
        self._trailer_times = np.array([_word_index(a, backwards, Sample.TIME) or 0 for a in attrs])
        self._has_trailers = bool(attrs[0].flags & Flag.SAMPLE_ID_ALL)
        self.timed = all(attr.sample_type & Sample.TIME for attr in attrs)

        precise_configs = [attr.config & 0xFFFF if attr.precise_ip else 0 for attr in attrs]
        self._e_core_stores = self._labels[np.array(precise_configs) == _E_CORE_STORES]
        self._stacks, self._raw = CallChains(copies), metadata.extras.raw_fields
        self._times_losses = times_losses and self.timed
        self._records_before = self._latest = self._loss_not_in_totals = 0

    def prepared(self, blocks: Iterator[RecordBlock]) -> Iterator[RecordBlock]:
        """Yield each block once it can be parsed, which is later if call chains are deferred."""
        defers = any(attr.flags & FLAG_DEFER_CALLCHAIN for attr in self._attrs)
        if defers and "frames" in self._wanted:
            return self._stacks.with_deferred_frames(blocks)
        return blocks

    def _fix_e_core_stores(self, samples: Samples) -> None:
        """Before Linux commit 89dc568e8c0b, the stores of Intel's E-cores are marked as loads."""
        if len(self._e_core_stores) and "data_src" in samples:
            stored = samples["data_src"]
            is_load = (stored != NA) & (stored & np.uint64(datasrc.LOAD) != 0)
            wrong = is_load & np.isin(samples["event"], self._e_core_stores)
            as_store = stored & ~np.uint64(datasrc.LOAD) | np.uint64(datasrc.STORE)
            samples["data_src"] = np.where(wrong, as_store, stored)

    def _events(self, ids: Column) -> Index:
        """The index of each id's event, or -1 for an unknown id."""
        at = np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)
        return np.where(self._ids[at] == ids, self._event_of[at], -1)

    def _samples(self, block: RecordBlock, rows: Index) -> tuple[Samples, Index]:
        """Decode the samples at `rows`. Returns them and their rows, without unknown events."""
        if len(self._attrs) == 1:
            columns = decode(block, rows, self._attrs[0], self._wanted, self._stacks, self._raw)
            columns["event"] = constant(self._labels[0], len(rows))
            return Samples.single(columns, len(rows)), rows
        events = self._events(block.words.take(block.starts[rows] + self._id_word, mode="clip"))
        rows, events = rows[events >= 0], events[events >= 0]
        layouts = self._layout_of[events]
        groups = [np.flatnonzero(layouts == at) for at in np.flatnonzero(np.bincount(layouts))]
        parts = []
        for group in groups:
            layout = self._layouts[layouts[group[0]]]
            columns = decode(block, rows[group], layout, self._wanted, self._stacks, self._raw)
            parts.append(Samples.single(columns, len(group)))
        samples = Samples.concatenate(parts)
        if len(groups) > 1:
            samples = samples.take(np.argsort(np.concatenate(groups), kind="stable"))
        samples["event"] = self._labels[events]
        return samples, rows

    def _timestamps(self, block: RecordBlock, rows: Index) -> Column:
        """The time in each record's sample_id trailer, or 0 if it has none."""
        lengths = (block.sizes[rows] >> 3).astype(np.intp)
        ends = block.starts[rows] + lengths
        events = np.zeros(len(rows), np.intp)
        if len(self._attrs) > 1:
            events = self._events(block.words.take(ends - self._trailer_id, mode="clip"))
        back = self._trailer_times[np.maximum(events, 0)]
        timestamps = block.words.take(ends - back, mode="clip")
        has_time = self._has_trailers & (back > 0) & (back < lengths)
        return np.where(has_time, timestamps, np.uint64(0))

    def _records(self, block: RecordBlock, rows: Index, times: Column) -> list[Record]:
        found, data, order = [], bytes(block.data) if len(rows) else b"", block.order
        columns = (block.starts[rows], block.kinds[rows], block.miscs[rows], block.sizes[rows])
        for start, kind, misc, size, time in zip(
            *(column.tolist() for column in (*columns, times)), strict=True
        ):
            body = data[8 * start + 8 : 8 * start + size]
            if record := parse_record(kind, misc, body, time, order):
                found.append(record)
        return found

    def _record_times(self, block: RecordBlock, rows: Index, samples: Samples, at: Index) -> Column:
        """The time of each sideband record at `rows`. `at` has the rows of `samples`."""
        if not self.timed:
            return (rows + self._records_before).astype(np.uint64)
        if self._has_trailers:
            return self._timestamps(block, rows)
        # Such a record takes effect just after the samples that come before it in the file.
        latest = np.maximum.accumulate(np.append(np.uint64(self._latest), samples["time"] + 1))
        self._latest = int(latest[-1])
        return latest[at.searchsorted(rows)]

    def _count_losses(self, block: RecordBlock, others: Index, accounting: Accounting) -> None:
        """Add the LOST, LOST_SAMPLES and THROTTLE records among `others` to `accounting`."""

        def counts(rows: Index, word: int) -> int:
            return sum(block.words.take(block.starts[rows] + word, mode="clip").tolist())

        kinds = block.kinds[others]
        accounting.throttled = int((kinds == records.THROTTLE).sum())
        overflowed = counts(others[kinds == records.LOST], 2)
        self._loss_not_in_totals += overflowed
        rows = others[kinds == records.LOST_SAMPLES]
        to_filter = block.miscs[rows] & MISC_LOST_TO_FILTER != 0
        accounting.filtered = counts(rows[to_filter], 1)
        rows = rows[~to_filter]
        # Since 6.1, perf ends a file with each event's total of lost samples, without a time. The
        # total includes what the LOST records reported, and what was lost too late for one.
        is_total = (self._timestamps(block, rows) == 0) & self.timed & self._has_trailers
        total = counts(rows[is_total], 1)
        overflowed += max(total - self._loss_not_in_totals, 0)
        self._loss_not_in_totals = max(self._loss_not_in_totals - total, 0)
        lost = {"ring_full": overflowed, "missed": counts(rows[~is_total], 1)}
        accounting.lost |= {reason: count for reason, count in lost.items() if count}

    def earliest(self, block: RecordBlock) -> int:
        """The earliest time of any sample or sideband record in a block."""
        rows = np.flatnonzero(block.kinds == records.SAMPLE)
        times = [self._samples(block, rows)[0].get("time")]
        if self._has_trailers:
            sideband = np.flatnonzero(np.isin(block.kinds, _SIDEBAND_TYPES))
            times.append(self._timestamps(block, sideband))
        return int(np.concatenate(times).min(initial=NA))

    def _timed_losses(self, block: RecordBlock, others: Index) -> list[TimedCounts]:
        """Count each loss separately, at the time of its record, which is 0 if it has none."""
        rows = others[np.isin(block.kinds[others], _LOSS_TYPES)]
        found = []
        for at, time in enumerate(self._timestamps(block, rows).tolist()):
            counts = Accounting()
            self._count_losses(block, rows[at : at + 1], counts)
            counts.seen = counts.filtered + counts.total_lost
            found.append(TimedCounts(time, time, counts))
        return found

    def parse(self, block: RecordBlock, count_losses: bool) -> ParsedBlock:
        """Parse a block. The accounting in the result does not count the samples in it."""
        is_sample = block.kinds == records.SAMPLE
        others = np.flatnonzero(~is_sample)
        samples, rows = self._samples(block, np.flatnonzero(is_sample))
        for name in self._wanted:  # Some may belong only to events that are not in this block.
            samples[name] = samples.get(name)
        self._fix_e_core_stores(samples)
        if self._wants_sideband and not self.timed:
            samples["time"] = (rows + self._records_before).astype(np.uint64)
        found: list[Record] = []
        if self._wants_sideband:
            wanted = np.isin(block.kinds[others], _SIDEBAND_TYPES)
            if self.only_code:
                is_mapping = np.isin(block.kinds[others], _MAPPING_TYPES)
                wanted = is_mapping & (block.miscs[others] & records.MISC_MMAP_DATA == 0)
            sideband = others[wanted & ~np.isin(block.miscs[others] & 7, _GUEST_MODES)]
            times = self._record_times(block, sideband, samples, rows)
            found = self._records(block, sideband, times)
        self._records_before += len(block.starts)
        accounting = Accounting(lost_stacks=self._stacks.lost)
        self._stacks.lost = 0
        timed = self._timed_losses(block, others) if count_losses and self._times_losses else []
        for each in timed:
            accounting.add(each.counts)
        if count_losses and not self._times_losses:
            self._count_losses(block, others, accounting)
        if unknown := len(block.starts) - len(others) - len(rows):
            accounting.lost["unknown_event"] = unknown
        accounting.seen = accounting.filtered + accounting.total_lost
        rounds = rows.searchsorted(
            others[block.kinds[others] == UserRecordType.FINISHED_ROUND.value]
        )
        return ParsedBlock(samples, found, accounting, rounds, [each for each in timed if each.end])

"""Looking up the addresses of one batch of samples.

The rows of a batch are split by process image, and each column of addresses is looked up once for
each image. The providers of fields such as `sym`, `dso` and `srcline` all share those look-ups.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Column, Index, Mask, Samples
from memtrace.model.stream import Info
from memtrace.model.text import CUT_FRAME, RAW_STACKS
from memtrace.process.image import Image
from memtrace.process.spaces import time_ranges
from memtrace.symbolize.fork_groups import ForkGroup, ImageRows, find_fork_groups
from memtrace.symbolize.resolve import AddressLookup
from memtrace.symbolize.symbolizer import Symbolizer

ImageOfRows = tuple[int, Image]  # the pid and the image that all rows of some samples belong to
# The signature of Run.resolve, which adds the columns of some fields to samples.
Resolve = Callable[[Samples, Iterable[str], ImageOfRows | None], None]
RowLookups = list[tuple[Index | slice, AddressLookup]]  # rows of the batch, each with their look-up


class CallSites(NamedTuple):
    """The distinct call stacks of some rows, flattened so that one look-up covers all frames."""

    code: AddressLookup  # the frames, one stack after another
    depths: list[int]  # the number of frames in each stack
    stack_of_row: Index


def _call_addresses(stacks: list[tuple[int, ...]]) -> Column:
    """An address inside each frame's function, for one stack after another.

    A return address can lie just past the end of its function, so the byte before it is used.
    The first frame in the kernel and the first in user code are not return addresses.
    """
    frames = np.fromiter(chain.from_iterable(stacks), np.uint64)
    is_return = (frames >> 63 == np.roll(frames, 1) >> 63) & (frames != 0) & (frames != CUT_FRAME)
    starts = np.cumsum([0, *(len(stack) for stack in stacks if stack)])[:-1]
    is_return[starts] = False
    return np.where(is_return, frames - np.uint64(1), frames)


class BatchLookup:
    """The argument of every provider of a named field: one batch, and its cached look-ups."""

    def __init__(
        self,
        symbolizer: Symbolizer,
        samples: Samples,
        info: Info | None = None,
        image: ImageOfRows | None = None,
    ) -> None:
        """Give `image` for rows that were held back, whose process may have been evicted since."""
        self.symbolizer, self.samples, self.info = symbolizer, samples, info
        self._image = image
        self._cache: dict[tuple[str, Image], AddressLookup] = {}

    def take(self, rows: Mask) -> "BatchLookup":
        """A lookup of only some of the rows."""
        return BatchLookup(self.symbolizer, self.samples.take(rows), self.info, self._image)

    @property
    def data(self) -> str:
        """The name of the column with the data's address: the exact one, or else its page."""
        return "addr" if "addr" in self.samples else "small_page"

    @cached_property
    def _images(self) -> list[ImageRows]:
        if self._image:
            return [(*self._image, slice(None))]
        return list(self.symbolizer.spaces.by_image(self.samples))

    @cached_property
    def _fork_groups(self) -> tuple[list[ForkGroup], list[ImageRows]]:
        return find_fork_groups(self._images)

    def _look_up_image(self, column: str, member: ImageRows) -> tuple[Index | slice, AddressLookup]:
        pid, image, rows = member
        if (column, image) not in self._cache:
            first, last = time_ranges(self.samples)
            began = first[rows]
            ended = began if last is first else last[rows]  # One object for both is a fast path.
            values = self.samples[column][rows]
            self._cache[column, image] = self.symbolizer.addresses(pid, image, values, began, ended)
        return rows, self._cache[column, image]

    def _look_up_group(self, column: str, group: ForkGroup) -> tuple[Index, AddressLookup]:
        if (column, group.image) not in self._cache:
            first, last = (times[group.rows] for times in time_ranges(self.samples))
            values = self.samples[column][group.rows]
            found = self.symbolizer.addresses(
                group.pid, group.image, values, group.forked, group.forked
            )
            found.sampled = last
            found.jit = found.jit.parent if found.jit else None  # They run only inherited code.
            if column != "frames":
                found.positions = group.find(values, first, last)
            self._cache[column, group.image] = found
        return group.rows, self._cache[column, group.image]

    def by_image(self, column: str) -> RowLookups:
        """For each process image, its rows and the look-up of their addresses in `column`."""
        return [self._look_up_image(column, member) for member in self._images]

    def by_program(self, column: str) -> RowLookups:
        """Like `by_image`, but the forked children of one parent may share a look-up.

        That is much faster. A shared look-up has the right mappings, functions and variables for
        every row, but its pid is that of one child, and its times are those of the forks.
        """
        groups, others = self._fork_groups
        shared = [self._look_up_group(column, group) for group in groups]
        return [*shared, *(self._look_up_image(column, member) for member in others)]

    def _gather(self, lookups: RowLookups, compute: Callable[[AddressLookup], Column]) -> Column:
        result = np.full(len(self.samples), NA, np.uint64)
        for rows, addresses in lookups:
            result[rows] = compute(addresses)
        return result

    def column(self, addresses: str, compute: Callable[[AddressLookup], Column]) -> Column:
        """Build a column by calling `compute` on each look-up of `by_image(addresses)`."""
        return self._gather(self.by_image(addresses), compute)

    def program_column(self, addresses: str, compute: Callable[[AddressLookup], Column]) -> Column:
        """The same with `by_program`, for a `compute` that needs neither the pid nor the times."""
        return self._gather(self.by_program(addresses), compute)

    def call_sites(self, frames: AddressLookup) -> CallSites:
        """Expand a look-up of the `frames` column, whose values are codes of stacks.

        Rows share their frames if they have the same stack and saw the same mappings.
        """
        image, first, last = frames.image, frames.first, frames.last
        epoch = image.view.timeline.epoch
        distinct = GroupBy(frames.values, epoch(first), epoch(last), method="hash")
        rows = distinct.first_rows
        stacks = [() if code == NA else RAW_STACKS[code] for code in frames.values[rows].tolist()]
        sites, depths = _call_addresses(stacks), list(map(len, stacks))
        row_of_site = np.repeat(rows, depths)
        code = self.symbolizer.addresses(
            frames.pid, image, sites, first[row_of_site], last[row_of_site]
        )
        code.jit = frames.jit
        if frames.sampled is not None:
            code.sampled = frames.sampled[row_of_site]
        return CallSites(code, depths, distinct.ids)

    def archive_sampled_files(self) -> None:
        """If a recording is being made, archive the files that the batch's addresses lie in."""
        archiver, samples = self.symbolizer.archiver, self.samples
        if not (archiver and len(samples)):
            return
        for _, code in self.by_program("ip") if "ip" in samples else ():
            archiver.archive_code(code)
        for _, frames in self.by_program("frames") if "frames" in samples else ():
            archiver.archive_code(self.call_sites(frames).code)
        for _, data in self.by_program("addr") if "addr" in samples else ():
            archiver.archive_data(data)

"""The named columns of Samples, from the records that came with them."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from memtrace.model.records import KERNEL_PID, Cgroup, Mmap, Record
from memtrace.model.samples import NA, Column, Index, Samples, map_distinct
from memtrace.model.text import CALLS, FRAMES, KERNEL, LABELS, UNKNOWN, label
from memtrace.symbols.image import Image, Mapping
from memtrace.symbols.jit import JitMap
from memtrace.symbols.kallsyms import kernel_build_id, kernel_mappings
from memtrace.symbols.kernel import KernelNames
from memtrace.symbols.locate import LiveBinaries, RecordedBinaries
from memtrace.symbols.resolve import Addresses, is_jit
from memtrace.symbols.spaces import AddressSpaces, times_of
from memtrace.symbols.threads import ThreadNames

_OF_CODE: dict[str, Callable[[Addresses], Column]] = {
    "sym": lambda code: code.functions[0],
    "symoff": lambda code: code.functions[1],
    "dso": Addresses.shared_objects,
}
_OF_DATA: dict[str, Callable[[Addresses], Column]] = {
    "mapping": Addresses.mappings,
    "map_start": lambda data: data.image.view.starts[data.positions],
    "map_end": lambda data: data.image.view.ends[data.positions],
    "data_sym": lambda data: data.variables[0],
    "data_symoff": lambda data: data.variables[1],
}
_FROM_BINARIES = frozenset({"sym", "symoff", "data_sym", "data_symoff", "stack"})


class Namer:
    """Learns from records, and names samples as of their own time."""

    def __init__(
        self, fields: Iterable[str], recorded: RecordedBinaries | None = None, gather: bool = False
    ) -> None:
        """`recorded` is None when live. With `gather`, note the build ids of what samples hit."""
        self._fields, self._recorded, self._gather = frozenset(fields), recorded, gather
        self._binaries = recorded or LiveBinaries(gather or bool(self._fields & _FROM_BINARIES))
        self._kernel = KernelNames(recorded.build_ids if recorded else None)
        self._threads = ThreadNames() if recorded else None
        self._cgroups: dict[int, int] = {}
        self._build_ids: dict[str, bytes] = {}
        self.spaces = AddressSpaces()
        if not recorded and "dso" in self._fields:
            self.learn(kernel_mappings())

    @property
    def notes(self) -> list[str]:
        """Why symbols are missing."""
        notes = ["kernel symbols are N/A: reading them needs CAP_SYSLOG"] * self._kernel.is_hidden
        if self._recorded and (paths := sorted(self._recorded.not_found)):
            others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            notes.append(
                f"no symbols for {paths[0]}{others}: the recorded build is not here; "
                "--symfs DIR points at a copy"
            )
        return notes

    def _map(self, record: Mmap) -> None:
        binary = None if record.pid == KERNEL_PID else self._binaries.of(record)
        image = self.spaces.map(record, binary)
        if not image.jit and record.pid != KERNEL_PID and is_jit(Mapping(record, binary)):
            image.jit = self._jit_map(record, image)

    def _jit_map(self, record: Mmap, image: Image) -> JitMap:
        recorded = self._recorded
        if not recorded:
            return JitMap(record.pid, None)
        files = (mapping.record for mapping in image.until(record.time)[:8] if mapping.binary)
        is_local = any(map(recorded.is_local, files))
        return JitMap(record.pid, recorded.symfs or ("/" if is_local else "/dev/null"))

    def learn(self, records: Iterable[Record]) -> None:
        """Take in records, best in time order."""
        for record in records:
            if isinstance(record, Mmap):
                self._map(record)
            elif isinstance(record, Cgroup):
                self._cgroups[record.id] = label(record.path)
            else:
                self.spaces.follow(record)
                if self._threads:
                    self._threads.follow(record)

    def forget_before(self, time: int) -> None:
        """Drop what no sample from `time` on can need."""
        self.spaces.forget_before(time)
        if self._threads:
            self._threads.forget_before(time)

    def build_ids(self) -> dict[str, bytes]:
        """Of the kernel, and of the programs and libraries that samples hit, by path."""
        known = {KERNEL: kernel_build_id(), **self._build_ids}
        return {path: build_id for path, build_id in known.items() if build_id}

    def _addresses(self, pid: int, image: Image, values: Column, *times: Column) -> Addresses:
        kernel_view = self.spaces.image(KERNEL_PID, NA).view
        found = Addresses(pid, image, self._kernel, kernel_view, values, *times)
        for mapping in found.hit if self._gather else ():
            if mapping.binary and mapping.binary.build_id:
                self._build_ids[mapping.record.path] = mapping.binary.build_id
        return found

    def _stacks(
        self, pid: int, image: Image, frames: Column, first: Column, last: Column
    ) -> Column:
        epochs = [image.view.timeline.epoch(times).astype(np.uint64) for times in (first, last)]
        width = np.uint64(len(image.view.mappings) + 1)
        _, span = np.unique(epochs[0] * width + epochs[1], return_inverse=True)
        asked = (frames + np.uint64(1)) * np.uint64(len(frames)) + span.astype(np.uint64)
        _, rows, inverse = np.unique(asked, return_index=True, return_inverse=True)
        stacks = [() if code == NA else FRAMES[code] for code in frames[rows].tolist()]
        sites = np.array([site for stack in stacks for site in _call_sites(stack)], np.uint64)
        if not len(sites):
            return np.full(len(frames), NA, np.uint64)
        owners = np.repeat(rows, list(map(len, stacks)))
        labels = self._addresses(pid, image, sites, first[owners], last[owners]).functions[0]
        names = (UNKNOWN if code == NA else LABELS[code] for code in labels.tolist())
        codes = [CALLS.code(tuple(next(names) for _ in s)) if s else NA for s in stacks]
        return np.array(codes, np.uint64)[inverse]

    def _of_image(
        self, samples: Samples, wanted: Sequence[str], pid: int, image: Image, rows: Index | slice
    ) -> Iterator[tuple[str, Column]]:
        first, last = times_of(samples)
        times = (first[rows],) * 2 if first is last else (first[rows], last[rows])
        data = "addr" if "addr" in samples else "small_page"
        for column, getters in (("ip", _OF_CODE), (data, _OF_DATA)):
            names = [name for name in wanted if name in getters]
            if (names or self._gather) and column in samples:
                found = self._addresses(pid, image, samples[column][rows], *times)
                yield from ((name, getters[name](found)) for name in names)
        if "frames" in samples and ("stack" in wanted or self._gather):
            yield "stack", self._stacks(pid, image, samples["frames"][rows], *times)

    def name(self, samples: Samples, fields: Iterable[str]) -> None:
        """Add the named columns among `fields` that `samples` lacks."""
        missing = [name for name in fields if name not in samples]
        for name, ids in (("comm", "tid"), ("process_comm", "pid")):
            if name in missing and self._threads:
                samples[name] = self._threads.column(samples[ids], samples["time"])
        if "cgroup" in missing:
            samples["cgroup"] = map_distinct(
                samples["cgroup_id"], lambda n: self._cgroups.get(n, NA)
            )
        wanted = [name for name in missing if name in (*_OF_CODE, *_OF_DATA, "stack")]
        columns = {name: np.full(len(samples), NA, np.uint64) for name in wanted}
        for pid, image, rows in self.spaces.by_image(samples) if wanted or self._gather else ():
            for name, values in self._of_image(samples, wanted, pid, image, rows):
                if name in columns:
                    columns[name][rows] = values
        samples.columns.update(columns)


def _call_sites(stack: tuple[int, ...]) -> Iterator[int]:
    """A return address can lie past the end of its function; an interrupted one is exact."""
    for inner, address in zip((None, *stack), stack, strict=False):
        interrupted = inner is None or inner >> 63 != address >> 63
        yield address if interrupted or not address else address - 1

"""The Symbolizer follows a run's sideband records, so that addresses can be given names.

It hands each record to the parts that keep that kind of state, and joins those parts to answer
look-ups. `lookup.BatchLookup` asks it about a whole batch of samples, and the functions in
`providers.py` turn the answers into columns.
"""

from collections.abc import Iterable

from memtrace.model.deadline import Deadline
from memtrace.model.fields import named_inputs
from memtrace.model.perf.records import KERNEL_PID, PROT_EXEC, Cgroup, Mmap, Record, Remap
from memtrace.model.samples import NA, Column
from memtrace.process.cgroups import CgroupPaths
from memtrace.process.image import Image
from memtrace.process.spaces import AddressSpaces
from memtrace.process.threads import ThreadNames
from memtrace.symbolize.binaries.exec_snapshot import RecentExecSnapshots
from memtrace.symbolize.binaries.live import LiveBinaries
from memtrace.symbolize.binaries.recorded import RecordedBinaries
from memtrace.symbolize.jit.registry import JitRegistry
from memtrace.symbolize.kallsyms import kernel_mappings
from memtrace.symbolize.kernel import KernelSymbols
from memtrace.symbolize.missing import MissingSymbols
from memtrace.symbolize.objects import SharedObjectNames
from memtrace.symbolize.resolve import AddressLookup
from memtrace.symbolize.warning_log import WarningLog


class Symbolizer:
    """Symbolizes each address as of the time at which it was sampled."""

    def __init__(
        self, fields: Iterable[str], recorded: RecordedBinaries | None = None, gather: bool = False
    ) -> None:
        """Prepare to provide `fields`.

        `recorded` finds the files of a recording, and is None in a live run. `gather` says that
        a recording is being made, whose files must be copied to the build-id cache.
        """
        is_live = recorded is None
        reads_files = gather or any(each.reads_files for each in named_inputs(fields).values())

        # The processes over time.
        self.spaces = AddressSpaces(is_live)
        self.cgroups = CgroupPaths(is_live)
        self.threads = ThreadNames()  # empty in a live run, where BPF reads each sample's comm
        self.objects = SharedObjectNames()

        # Where symbols come from.
        self.exec_snapshots = RecentExecSnapshots() if is_live and reads_files else None
        self._binaries = recorded or LiveBinaries(reads_files, self.exec_snapshots)
        self._kernel = KernelSymbols(recorded.build_ids if recorded else None)
        self._jit_registry = (
            JitRegistry(recorded, self.exec_snapshots) if recorded or self.exec_snapshots else None
        )
        self.reads_runtime_debug_info = True  # The run sets it from its query.
        self.deadline = Deadline()  # SIGTERM sets it. No debug information is read after it.
        self.archiver = None
        if gather:
            from memtrace.symbolize.buildid.archiver import BuildIdArchiver

            self.archiver = BuildIdArchiver()

        # Why symbols are missing.
        self.missing_symbols = MissingSymbols()
        self.diagnostics = WarningLog(self.missing_symbols)

        self._is_live = is_live
        self._has_kernel_mappings = gather or not is_live  # A recording has records of them.

    @property
    def notes(self) -> list[str]:
        """Warnings for the user, which say why some names are missing."""
        archiving = self.archiver.notes if self.archiver else []
        return [*self._kernel.notes, *self.diagnostics.messages(), *archiving]

    @property
    def has_jit_code(self) -> bool:
        """Whether any process so far may have JIT code."""
        return bool(self._jit_registry and self._jit_registry.has_any)

    def apply_records(self, records: Iterable[Record]) -> list[Record]:
        """Apply records, which should be in time order.

        Returns the same records, with each Remap replaced by the Mmap records that it amounts to.
        """
        applied: list[Record] = []
        for record in records:
            if isinstance(record, Remap):
                applied += self.apply_records(self.spaces.resolve_remap(record))
                continue
            applied.append(record)
            if isinstance(record, Mmap):
                self._add_mapping(record)
            elif isinstance(record, Cgroup):
                self.cgroups.add(record)
            else:
                self.spaces.follow(record)
                if self._jit_registry:
                    self._jit_registry.follow(record, self.spaces)
                if not self._is_live:
                    self.threads.follow(record)
        return applied

    def _add_mapping(self, record: Mmap) -> None:
        is_anonymous_data = record.path == "//anon" and not record.prot & PROT_EXEC
        if is_anonymous_data or record.pid == KERNEL_PID:  # Most mappings take this fast path.
            self.spaces.map(record, None)
            return
        binary = self._binaries.of(record)
        image = self.spaces.map(record, binary)
        if self._jit_registry:
            self._jit_registry.map(record, binary, image)
        if self.archiver and binary:
            self.archiver.map(record, binary)

    def evict_before(self, time: int) -> None:
        """Evict the state that no sample from `time` on can need."""
        self.spaces.evict_before(time)
        self.threads.evict_before(time)
        self.cgroups.evict_before(time)

    def addresses(
        self, pid: int, image: Image, values: Column, first: Column, last: Column
    ) -> AddressLookup:
        """Start a look-up of addresses in one image, each used from time `first` to `last`."""
        if not self._has_kernel_mappings and ((values >> 63 == 1) & (values != NA)).any():
            self._has_kernel_mappings = True
            self.apply_records(kernel_mappings())
        kernel_view = self.spaces.image(KERNEL_PID, NA).view
        jit = self._jit_registry.of(image) if self._jit_registry else None
        return AddressLookup(pid, image, self._kernel, kernel_view, values, first, last, jit)

"""Connects a capture to runtimes/, once one of its processes turns out to run a language runtime.

Until then, this only looks at the names of the files that processes map.
"""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from memtrace.capture import pagewalk, program
from memtrace.kernel.bpf.bcc import Module
from memtrace.model.errors import MemtraceError
from memtrace.model.perf.records import Mmap, Record
from memtrace.model.query import Query
from memtrace.model.samples import NA
from memtrace.model.stream import Batch
from memtrace.model.structs import Struct, Structs
from memtrace.runtimes.table import runtime_mapped_by, runtime_started_by, runtimes_for
from memtrace.sources.plan import Plan
from memtrace.symbolize.symbolizer import Symbolizer

if TYPE_CHECKING:
    from memtrace.runtimes.tracker import RuntimeTracker

_SHARED_MAPS = ("controls", "cpu_states", "runtime_requests")


class RuntimeWatcher:
    """Starts a RuntimeTracker when the first runtime is seen, and passes everything on to it."""

    def __init__(
        self,
        plan: Plan,
        query: Query,
        module: Module,
        control: Structs,
        symbolizer: Symbolizer,
        is_overdue: Callable[[], bool],
    ) -> None:
        self._runtimes, self._symbolizer = runtimes_for(query.fields), symbolizer
        self._module, self._control, self._is_overdue = module, control, is_overdue
        self._takes_stacks = program.shows_stacks(query)
        self._defers_addresses = plan.side_channel is not None
        self._tracker: RuntimeTracker | None = None

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        return self._tracker.notes if self._tracker else []

    def _compile(
        self, defines: Mapping[str, int | str], structs: list[Struct], files: list[str]
    ) -> Module:
        shared = {name: self._module.map_fd(name) for name in _SHARED_MAPS}
        module = Module(program.runtime_program_text(defines, structs, files), shared)
        if not (self._control["levels"] or pagewalk.enable_walk(module, self._control)):
            module.close()
            raise MemtraceError(pagewalk.WALK_FAILED)
        return module

    def _started(self) -> "RuntimeTracker":
        if not self._tracker:
            from memtrace.runtimes.programs import MainProgram
            from memtrace.runtimes.tracker import RuntimeTracker
            from memtrace.symbolize.source_text import SourceFiles

            options = (self._takes_stacks, self._defers_addresses)
            main = MainProgram(self._module, self._control, *options, self._compile)
            self._tracker = RuntimeTracker(main, SourceFiles.of(self._symbolizer), self._is_overdue)
        return self._tracker

    def follow(self, records: list[Record]) -> None:
        """Look for runtimes in some sideband records."""
        for record in records:
            runtime = runtime_mapped_by(record, self._runtimes)
            if runtime and isinstance(record, Mmap) and record.pid != os.getpid():
                self._started().add(runtime, record)

    def prepare(self, command: tuple[str, ...]) -> None:
        """Get ready for the running processes and for a command, so that no sample is missed."""
        # Any word counts, since the command may be env, taskset or a line for a shell.
        words = (word for argument in command for word in argument.split())
        expected = set(filter(None, (runtime_started_by(word, self._runtimes) for word in words)))
        if expected or self._tracker:
            self._started().prepare(expected)

    def complete(self, batch: Batch) -> None:
        """Resolve the runtime columns of a batch."""
        if not self._tracker:
            return
        self._symbolizer.missing_symbols.expects_runtime_names = self._tracker.reads("Java")
        samples = batch.samples
        if "frames" in samples and not self._takes_stacks:  # BPF left these rows' stacks out.
            in_runtime = samples.get("runtime_code") != NA
            batch.accounting.lost_stacks -= int(samples["samples"][in_runtime].sum())
        self._tracker.complete(samples, batch.time)

    def renew_rings(self, cpu: int) -> None:
        """Give new ring buffers to a CPU that has come online."""
        if self._tracker:
            self._tracker.renew_rings(cpu)

    def close(self) -> None:
        """Stop the tracker."""
        if self._tracker:
            self._tracker.close()

"""Tries a PMU's events on memtrace itself before they are used on the target.

sysfs can list events that a hypervisor or an older kernel then refuses to open. A KVM guest can
also be given PEBS without its adaptive records, so that events open but samples have no address.
"""

import functools
import mmap
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from memtrace.kernel.perf.perf_event import max_sample_rate, open_event
from memtrace.kernel.perf.ring import Ring
from memtrace.kernel.topology import online_cpus
from memtrace.model.perf.attr import Attr, Flag, Sample
from memtrace.sources.plan import Trigger

_FREQUENCY = 4000
_CPU_SECONDS = 0.05  # A working PMU ends the trial at its first sample, well before this.
_ENOUGH_SAMPLES = 10
_BUFFER_BYTES = 4 << 20  # more than an L2 cache, so that loads pass the latency threshold
_RING_BYTES = 16 * mmap.PAGESIZE


def _open(stack: ExitStack, attr: Attr, tid: int, cpu: int, leader: int = -1) -> int:
    fd = open_event(attr, tid, cpu, leader)
    stack.callback(os.close, fd)
    return fd


def open_error(triggers: Iterable[Trigger], per_cpu: bool) -> OSError | None:
    """Open each event, disabled, on this thread or on a CPU, and return the first error."""

    def disabled(attr: Attr) -> Attr:
        return replace(attr, flags=attr.flags | Flag.DISABLED)

    try:
        with ExitStack() as stack:
            for trigger in triggers:
                for cpu in [c for c in online_cpus() if not trigger.cpus or c in trigger.cpus][:1]:
                    scope = (-1, cpu) if per_cpu else (0, -1)
                    leader = trigger.leader and _open(stack, disabled(trigger.leader), *scope)
                    _open(stack, disabled(trigger.attr), *scope, leader or -1)
    except OSError as error:
        return error
    return None


def _access_memory() -> None:
    """Make page faults, stores and loads that miss the cache, for a few milliseconds."""
    words = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE), np.uint64)
    scattered = np.arange(1 << 14) * 1_000_003 % len(words)
    words[scattered] += np.uint64(1)


@functools.cache
def _lack_addresses(events: tuple[tuple[Attr, Attr | None], ...]) -> bool:
    """Takes each event with its group leader. It is cached, so that a run decides only once."""
    with ExitStack() as stack:
        rings = []
        for attr, leader in events:
            leader_fd = _open(stack, leader, 0, -1) if leader else -1
            rings.append(stack.enter_context(closing(Ring(attr, 0, -1, _RING_BYTES, leader_fd))))
        count, deadline = 0, time.thread_time() + _CPU_SECONDS
        while time.thread_time() < deadline:
            _access_memory()
            samples = [sample for ring in rings for sample in ring.samples()]
            if any(sample[:8] != bytes(8) for sample in samples):  # The address comes first.
                return False
            count += len(samples)
    return count >= _ENOUGH_SAMPLES


def samples_lack_addresses(triggers: Iterable[Trigger]) -> bool:
    """Whether the events give samples, but none with a data address. False if it cannot be told."""

    def for_trial(attr: Attr) -> Attr:
        return replace(
            attr,
            sample_period=min(_FREQUENCY, max_sample_rate()),
            sample_type=Sample.ADDR | Sample.DATA_SRC,
            flags=attr.flags | Flag.FREQ,
        )

    try:
        return _lack_addresses(tuple((for_trial(each.attr), each.leader) for each in triggers))
    except OSError:
        return False

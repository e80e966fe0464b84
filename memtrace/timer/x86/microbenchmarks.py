"""Measuring this machine: its latencies, and how a loop like the target's slows down with its data.

`calibrate` times pointer chains. `measure_slowdowns` runs a generated loop with the accesses, the
stride and the work of a `LoopModel`, on data in L1, L2, L3 and RAM, and on 2M pages. That is the
experiment which defines waiting, so it needs no assumption about prefetchers or about how many
misses and page walks a CPU can overlap. One measurement takes about 0.1 s and at most MAX_BYTES.
"""

import contextlib
import functools
import mmap
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.kernel.topology import cache_bytes
from memtrace.model.samples import distinct_values
from memtrace.timer.waiting.code import LINE, PAGE, LoopModel
from memtrace.timer.waiting.words import Calibration, Slowdowns
from memtrace.timer.x86 import codegen
from memtrace.timer.x86.codegen import TimedLoop, address_of, encode, one_per_entry, padded

_Offsets = NDArray[np.int64]

MAX_BYTES = 32 << 20
_HUGE_PAGE = 2 << 20
_PAGES = MAX_BYTES // PAGE  # No TLB has so many entries.
_PAGES_PER_TABLE_LINE = 8  # the page-table entries in one cache line
_ITERATIONS = 8192  # at least, in one timed run
_TRIALS = 7
# Prefetchers and replacement policies adapt, and take tens of passes to reach their steady state.
_WARM_UP_NS = 4e6


class _Experiment(NamedTuple):
    """A generated loop and its data."""

    loop: TimedLoop
    repetitions: int  # of the generated loop's body
    offsets: _Offsets
    iterations: int  # of the modelled loop, in all of those
    lines: _Offsets  # the offsets of the cache lines that it uses


@functools.cache
def _cache_sizes() -> tuple[int, int]:
    return cache_bytes(1) or 32 << 10, cache_bytes(2) or 1 << 20


@contextlib.contextmanager
def _memory(lines: _Offsets, advice: int, is_written: bool = True) -> Iterator[int]:
    """Zeroed memory, aligned to 2M. Pages that are not written share the kernel's zero page."""
    with mmap.mmap(-1, int(lines.max()) + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):  # The kernel may have no huge pages.
            memory.madvise(advice)
        skipped = -address_of(memory) % _HUGE_PAGE
        if is_written:
            np.frombuffer(memory, np.uint8)[skipped + lines] = 0
        yield address_of(memory) + skipped


def _flush_tlb() -> None:
    """Linux flushes all of a process's TLB entries when it unmaps more than 33 pages at once."""
    mmap.mmap(-1, 64 * PAGE, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def _trials(
    experiment: _Experiment,
    memory: int,
    is_cold: bool = False,
    keeps_tlb: bool = False,
    warms_up: bool = False,
) -> Iterator[float]:
    """Nanoseconds per iteration, for each of several runs.

    If `is_cold`, the data start out in no cache and no TLB. Otherwise they have just been used.
    """
    loop, table, lines = experiment.loop, padded(experiment.offsets), padded(experiment.lines)
    flush = TimedLoop(one_per_entry("clflush [rdx+rax+N]"))
    empty = TimedLoop([])
    warm_up_ns = 0.0
    while warms_up and warm_up_ns < _WARM_UP_NS:
        warm_up_ns += loop.run(experiment.repetitions, table, memory)
    for _ in range(_TRIALS):
        if is_cold:
            flush.run(len(experiment.lines), lines, memory)
        else:
            loop.run(experiment.repetitions, table, memory)
        if is_cold and not keeps_tlb:
            _flush_tlb()
        call_ns = min(empty.run(1, table, memory), empty.run(1, table, memory))
        yield (
            max(loop.run(experiment.repetitions, table, memory) - call_ns, 1)
            / experiment.iterations
        )


def _random_lines(size: int, count: int = _ITERATIONS) -> _Offsets:
    """At least `count` lines in random order, among which is every line of `size` bytes."""
    lines = np.random.default_rng(0).permutation(size // LINE) * LINE
    return np.resize(lines, max(count, len(lines)))


def _one_line_per_page(pages: int) -> _Offsets:
    """In random order, so that no prefetcher helps."""
    random = np.random.default_rng(0)
    return random.permutation(pages) * PAGE + random.integers(PAGE // LINE, size=pages) * LINE


def calibrate() -> Calibration:
    """Takes some 15 ms. Raises PermissionError if this process may not run generated code."""
    l1_bytes, l2_bytes = _cache_sizes()
    additions = TimedLoop([encode("add r10,r10")] * 100)
    cycle_ns = min(additions.run(1000, padded(np.zeros(1, int)), 0) for _ in range(_TRIALS)) / 1e5
    chain = TimedLoop(one_per_entry("add rax,r8", codegen.LOAD_BYTE))

    def latency(lines: _Offsets, memory: int, is_cold: bool = False) -> float:
        experiment = _Experiment(chain, len(lines), lines, len(lines), lines)
        return statistics.median(_trials(experiment, memory, is_cold, keeps_tlb=True)) - cycle_ns

    within_tlb = _one_line_per_page(_PAGES // 16)
    with _memory(np.arange(0, MAX_BYTES // 16, PAGE), mmap.MADV_NOHUGEPAGE) as memory:
        l1_ns, l2_ns = (latency(_random_lines(size), memory) for size in (PAGE, 4 * l1_bytes))
        ram_ns = latency(within_tlb, memory, is_cold=True)
    # These loads hit the cache, and walk no page tables unless a host maps the 2M pages as 4K.
    past_tlb = np.random.default_rng(0).permutation(2 * _PAGES) * PAGE
    past_tlb += past_tlb // PAGE % (PAGE // LINE) * LINE
    with _memory(past_tlb, mmap.MADV_HUGEPAGE, is_written=False) as memory:
        near = np.resize(past_tlb[past_tlb < _HUGE_PAGE], _ITERATIONS)
        walk_ns = latency(past_tlb, memory) - latency(near, memory)
    return Calibration(cycle_ns, l1_ns, l2_ns, ram_ns, walk_ns, l1_bytes / LINE, l2_bytes / LINE)


def _random_experiment(model: LoopModel, offsets: _Offsets) -> _Experiment:
    streams = max(access.stream for access in model.accesses) + 1
    count = len(offsets) // streams
    lines = {access.offset // LINE * LINE for access in model.accesses}
    used = np.concatenate([offsets + each for each in lines])
    return _Experiment(TimedLoop(codegen.random_loop(model, streams)), count, offsets, count, used)


def _strided_experiment(model: LoopModel, stride: int, rows: int, starts: _Offsets) -> _Experiment:
    """A run of `rows` iterations from each of the `starts`."""
    # The odd gap keeps different streams out of the same cache sets.
    gap = -(-(rows * stride + int(starts.max())) // PAGE) * PAGE + 17 * LINE
    first = sorted({each.stream * gap + each.offset for each in model.accesses})
    steps = np.arange(0, rows * stride, max(stride, LINE))
    used = np.add.outer(np.add.outer(first, distinct_values(starts // LINE * LINE)), steps)
    loop = TimedLoop(codegen.strided_loop(model, stride, rows, gap))
    starts = np.resize(starts, max(len(starts), _ITERATIONS // rows))
    lines = distinct_values(used.ravel() // LINE * LINE)
    return _Experiment(loop, len(starts), starts, len(starts) * rows, lines)


def _sequential_experiment(model: LoopModel, size: int) -> _Experiment:
    """A strided loop whose cache lines take up `size` bytes."""
    streams = max(access.stream for access in model.accesses) + 1
    stride = _equivalent_stride(model.shape.stride)
    if size <= _cache_sizes()[0]:  # A wide stride would miss the L1 cache or its TLB.
        stride = min(stride, LINE * -(-model.shape.lines // streams) | LINE)
    new_bytes = min(stride, LINE * max(model.shape.lines // streams, 1))
    rows = min(size // new_bytes, MAX_BYTES // stride) // streams
    return _strided_experiment(model, stride, max(rows, 1), np.zeros(1, np.int64))


def _equivalent_stride(stride: int) -> int:
    """A stride of under two pages that crosses as many pages, and uses the same L1 sets."""
    return stride if stride < 2 * PAGE else PAGE + stride % PAGE


def _column_experiment(model: LoopModel, rows: int) -> _Experiment:
    """Walks down as many columns as share a cache line, with the loop's real number of rows."""
    streams = max(access.stream for access in model.accesses) + 1
    stride = model.shape.stride
    if rows * stride * streams > MAX_BYTES:
        stride = _equivalent_stride(stride)
    rows = min(rows, MAX_BYTES // stride // streams)
    # A short column is walked for more lines, so that a cold run has enough misses to time.
    width = min(max(LINE, LINE * _ITERATIONS // rows // 16), stride, PAGE)
    return _strided_experiment(model, stride, rows, np.arange(0, width, model.column_step))


def measure_slowdowns(model: LoopModel) -> Slowdowns:
    """Run the model at each level."""
    l1_bytes, l2_bytes = _cache_sizes()
    sizes = (l1_bytes // 4, max(l2_bytes // 4, 4 * l1_bytes), 3 * l2_bytes)
    if not model.shape.stride:
        cached = [_random_experiment(model, _random_lines(size)) for size in sizes]
        on_huge_pages = _random_experiment(model, lines := _one_line_per_page(_PAGES))
        # Each page gets a line of the page table to itself, as in a much larger array.
        spread = lines // PAGE * PAGE * _PAGES_PER_TABLE_LINE + lines % PAGE
        cold = _random_experiment(model, spread)
    else:
        cached = [_sequential_experiment(model, size) for size in sizes]
        cold = _sequential_experiment(model, 2 << 20)
        if model.column_step and model.trip_count:
            cold = cached[1] = cached[2] = _column_experiment(model, model.trip_count)
        on_huge_pages = cold

    # Each run is paired with one on little data, because a shared core's speed drifts.
    def slowdown(experiment: _Experiment, advice: int, is_cold: bool = False) -> float:
        with _memory(np.concatenate([cached[0].lines, experiment.lines]), advice) as memory:
            trials = _trials(experiment, memory, is_cold, warms_up=not is_cold)
            pairs = zip(trials, _trials(cached[0], memory), strict=True)
            return statistics.median(large / small for large, small in pairs)

    return Slowdowns(
        slowdown(cached[1], mmap.MADV_NOHUGEPAGE),
        slowdown(cached[2], mmap.MADV_NOHUGEPAGE),
        slowdown(cold, mmap.MADV_NOHUGEPAGE, is_cold=True),
        slowdown(on_huge_pages, mmap.MADV_HUGEPAGE, is_cold=True),
        is_exact=cached[1] is cached[2],
    )

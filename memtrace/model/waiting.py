"""The share of a target's CPU time that is spent waiting for memory.

With *probes*, the timer's BPF program times its own reads of sampled addresses. From those times
each row is given a `wait_ns`, and this module sums them into one estimate with an error.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting, Info

# The sampled fields that hold the probes, and what is needed to interpret them.
PROBE_FIELDS = (
    *("probe", "probe_addr", "thread_samples", "loop_shape"),
    *("calibration_low", "calibration_high"),
)
# Those that improve the estimate. Recordings of release 0.2.0 do not have them.
OPTIONAL_PROBE_FIELDS = ("address_origin", "slowdowns")
# All the fields that the estimate reads.
PROBE_INPUTS = (
    *PROBE_FIELDS,
    *OPTIONAL_PROBE_FIELDS,
    *("pid", "tid", "time", "ip", "addr", "page_size", "data_src"),
)
# The fields whose values change when the probes have been evaluated.
PROBED_PARTS = ("data_src", "mem_lvl", "mem_dtlb", "mem_snoop", "mem_remote", "pattern_code")
# Those that the timer gives only with probes.
PROBED_KEYS = frozenset(
    {"mem", "tlb", "snoop", "mem_lvl", "mem_dtlb", "mem_snoop", "pattern", "pattern_code"}
)

MIN_SAMPLES = 200
NOTABLE_KERNEL_SHARE = 0.1  # Reports mention a larger share of the CPU time in the kernel.
_MAX_ERROR = 0.3  # An estimate with a larger error is reported as unknown.
ERROR_FLOOR = 0.04  # for what probes miss, such as stalls that appear at other instructions


class ProbeFlag(IntEnum):
    """Flags in the bits of `probe_addr` that are always 0 in an aligned user address."""

    LATE = 1  # The probed address is that of an earlier sample.
    NEIGHBOUR_FIRST = 2  # The line half a page away was read first.
    POINTS_NEAR = 4  # The last word that was read holds an address close to its own.
    CHANGED = 1 << 62  # The cache line changed while the sampled thread was interrupted.


@dataclass(frozen=True)
class Waiting:
    """Shares of CPU time, each with the half-width of a 90% interval. None means unknown."""

    method: str = "probe"
    wait_share: float | None = None  # saved if all the data were in the L1 cache
    wait_error: float | None = None
    tlb_share: float | None = None  # saved if all the data were on 2M pages
    tlb_error: float | None = None
    is_partial: bool = False  # It covers only the samples that a filter kept.
    has_enough_samples: bool = True
    kernel_share: float | None = None  # spent in the kernel, where waiting is not measured
    examined_share: float = 1  # a lower bound on the share in which waiting would have been seen
    cpu_ns: int = 0  # the CPU time that these are shares of


def _share(
    part_ns: int, error_ns: int, cpu_ns: float, samples: float
) -> tuple[float, float] | tuple[None, None]:
    share = min(part_ns / cpu_ns, 1)
    sampling_error = 2 * math.sqrt(share * (1 - share) / samples)
    error = math.hypot(error_ns / cpu_ns, sampling_error, ERROR_FLOOR)
    return (share, error) if error <= _MAX_ERROR else (None, None)


def waiting_of(
    rows: Samples, accounting: Accounting | None = None, effective_period: float = 0
) -> Waiting:
    """Estimate the waiting in some rows of a run with probes, whether aggregated or not.

    Pass `accounting` if they are all the rows of a run or an interval. Without it, the CPU time
    that a thread spent after its last sampled access is not known. The sampling error needs the
    run's `effective_period` if the rate was not constant.
    """

    def total(measure: str) -> int:
        return int(rows.get(measure).sum())

    period = total("period") / total("samples") if total("samples") else 1
    samples = max(total("cpu_ns") / period, total("samples"))
    if accounting and accounting.cpu_ns and total("samples"):
        samples = max(samples, accounting.cpu_ns / period)
    elif accounting:
        samples = max(samples, accounting.counted + accounting.not_memory)
        period = accounting.cpu_ns / max(samples, 1) or period
    cpu_ns = round(samples * period)
    if samples < MIN_SAMPLES:
        return Waiting(has_enough_samples=False, cpu_ns=cpu_ns)
    if total("samples") >= MIN_SAMPLES and "wait_ns" not in rows:
        return Waiting(cpu_ns=cpu_ns)
    effective_samples = samples * period / max(period, effective_period)
    wait = _share(total("wait_ns"), total("wait_error_ns"), samples * period, effective_samples)
    tlb = _share(total("tlb_wait_ns"), total("tlb_error_ns"), samples * period, effective_samples)
    return replace(Waiting("probe", *wait, *tlb), cpu_ns=cpu_ns)


def waiting_of_run(rows: Samples, accounting: Accounting, info: Info) -> Waiting:
    """Estimate the waiting from all rows of a run or an interval, and say what was examined."""
    if not accounting.cpu_ns:  # The rate was constant, so any period gives the right shares.
        accounting = replace(accounting)
        accounting.set_period(max(round(rows.total("period") / max(rows.total(), 1)), 1))
    # Without a filter, the filtered samples are those of other programs.
    others = 0 if info.is_filtered else accounting.filtered
    cpu_ns = accounting.cpu_ns - (accounting.filtered_ns if others else 0)
    if others and not info.kernel_functions:  # The not_memory samples may be others' too.
        of_target = None
    else:
        samples = accounting.seen - others - accounting.total_lost
        of_target = Accounting(counted=samples, cpu_ns=cpu_ns)
    waiting = waiting_of(rows, of_target, accounting.effective_period)

    def share_of(nanoseconds: int) -> float:
        return min(nanoseconds / max(cpu_ns, 1), 1)

    if info.kernel_functions:
        kernel_share = share_of(accounting.in_kernel_ns)
        unexamined = accounting.in_kernel_ns + accounting.undecodable_ns
    else:
        kernel_share, unexamined = None, accounting.not_memory_ns
    return replace(
        waiting,
        is_partial=info.is_filtered,
        kernel_share=kernel_share,
        examined_share=1 - share_of(unexamined),
    )

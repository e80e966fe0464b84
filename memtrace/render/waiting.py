"""Presenting the wait for memory: the headline, the `memory` JSON member and the row columns."""

import numpy as np

from memtrace.model.samples import NA, Column, Samples
from memtrace.model.waiting import NOTABLE_KERNEL_SHARE, Waiting

PROBED = "Waiting, latency, cache level, TLB and snoop are probed: estimated from timed reads."
ROW_MEMBERS = ("wait_ns", "latency_ns", "probed_samples")
_NEGLIGIBLE = 0.05  # A share below this counts as none if its interval ends below twice this.
_MIN_EXAMINED = 2 / 3  # of the CPU time, to conclude that a target does not wait
_MAX_POINTS = 10  # An estimate with a larger error is given as a range.


def is_wide(error: float) -> bool:
    """Whether a share with this error is given as a range."""
    return round(100 * error) > _MAX_POINTS


def _bounds(share: float, error: float, most: float) -> tuple[int, int]:
    return round(100 * max(share - error, 0)), round(100 * max(min(share + error, most), share))


def share_text(waiting: Waiting) -> str:
    """The share of waiting as "52% ±8", or as "30% to 62%" if its interval is wide."""
    share, error = waiting.wait_share, waiting.wait_error
    if share is None or error is None:
        return "N/A"
    if is_wide(error):
        return "{}% to {}%".format(*_bounds(share, error, 1 - (waiting.kernel_share or 0)))
    return f"{share:.0%} ±{100 * error:.0f}"


def is_negligible(waiting: Waiting) -> bool:
    """Whether the whole interval of the waiting is low."""
    share, error = waiting.wait_share, waiting.wait_error
    if share is None or error is None:
        return False
    return share < _NEGLIGIBLE and share + error < 2 * _NEGLIGIBLE


def _translation_clause(waiting: Waiting) -> str:
    share, error = waiting.tlb_share, waiting.tlb_error or 0
    if share is None:
        return ""
    if is_wide(error):
        most = (waiting.wait_share or 0) + (waiting.wait_error or 0)
        low, high = _bounds(share, error, min(most, 1))
        return f"; {low} to {high} points of that are address translation"
    if (points := round(100 * share)) < 2:
        return "; hardly any of that is address translation"
    return f"; {points} points of that are address translation"


def _estimate_sentence(waiting: Waiting, subject: str) -> str:
    if waiting.wait_share is None:
        return "Cannot tell whether it waits for memory: too few of its accesses could be probed."
    amount = f"{share_text(waiting)} of its CPU time"
    if not is_negligible(waiting):
        return f"Waits for memory{subject} {amount}{_translation_clause(waiting)}."
    if waiting.examined_share >= _MIN_EXAMINED:
        return f"Does not wait for memory{subject} ({amount})."
    return f"The code that was examined hardly waits for memory{subject} ({amount})."


def headline(waiting: Waiting, subject: str = "") -> str:
    """The estimate and what it omits. `subject` says which part of the target it covers."""
    if not waiting.has_enough_samples:
        return "Too few samples to tell whether it waits for memory."
    estimate, kernel = _estimate_sentence(waiting, subject), waiting.kernel_share
    if kernel is None:
        is_inconclusive = is_negligible(waiting) and waiting.examined_share < _MIN_EXAMINED
        return f"{estimate} Its time in the kernel is unknown." if is_inconclusive else estimate
    if kernel <= NOTABLE_KERNEL_SHARE:
        return estimate
    if kernel > 0.5:
        spent = f"Spends {kernel:.0%} of its CPU time in the kernel"
        return f"{spent}, where waiting is not measured. {estimate}"
    return f"{estimate} Another {kernel:.0%} is in the kernel, where waiting is not measured."


def head_lines(waiting: Waiting | None) -> list[str]:
    """The lines that open a report. There are none for a run without probes."""
    if waiting is None:
        return []
    return [headline(waiting, " at what the filter keeps" if waiting.is_partial else ""), PROBED]


def as_json(waiting: Waiting | None) -> dict[str, object] | None:
    """The `memory` member of a JSON document."""
    if waiting is None or waiting.wait_share is None:
        return None
    names = ("wait_share", "wait_error", "tlb_share", "tlb_error", "kernel_share")
    shares = {name: getattr(waiting, name) for name in names}
    rounded = {name: share and round(share, 4) for name, share in shares.items()}
    return {"method": waiting.method, **rounded}


def row_columns(rows: Samples) -> dict[str, Column]:
    """The ROW_MEMBERS columns. All are NA without probes, as is the latency of an unprobed row."""
    if "wait_ns" not in rows:
        return dict.fromkeys(ROW_MEMBERS, np.full(len(rows), NA, np.uint64))
    probed = rows["probed_samples"]
    mean = (rows["probe_ns"] + probed // 2) // np.maximum(probed, 1)
    latency = np.where(probed, mean, np.uint64(NA))
    return {"wait_ns": rows["wait_ns"], "latency_ns": latency, "probed_samples": probed}

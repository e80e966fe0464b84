"""Presenting the wait for memory: the headline, the `memory` JSON member and the row columns."""

import numpy as np

from memtrace.model.samples import NA, Column, Samples
from memtrace.model.waiting import Waiting

PROBED = "Waiting, latency, cache level, TLB and snoop are probed: estimated from timed reads."
ROW_MEMBERS = ("wait_ns", "latency_ns", "probed_samples")
_NEGLIGIBLE = 0.05  # A share below this counts as none if its interval ends below twice this.


def headline(waiting: Waiting, subject: str = "") -> str:
    """The estimate in one sentence. `subject` qualifies it if it is not about the whole target."""
    share, error = waiting.wait_share, waiting.wait_error
    if not waiting.has_enough_samples:
        return "Too few samples to tell whether it waits for memory."
    if share is None or error is None:
        return "Cannot tell whether it waits for memory: too few of its accesses could be probed."
    if share < _NEGLIGIBLE and share + error < 2 * _NEGLIGIBLE:
        return (
            f"Does not wait for memory{subject} ({share:.0%} ±{100 * error:.0f} of its CPU time)."
        )
    text = f"Waits for memory{subject} {share:.0%} ±{100 * error:.0f} of its CPU time"
    if waiting.tlb_share is None:
        return f"{text}."
    points = round(100 * waiting.tlb_share)
    if points < 2:
        return f"{text}; hardly any of that is address translation."
    return f"{text}; {points} points of that are address translation."


def head_lines(waiting: Waiting | None) -> list[str]:
    """The lines that open a report. There are none for a run without probes."""
    if waiting is None:
        return []
    return [headline(waiting, " at what the filter keeps" if waiting.is_partial else ""), PROBED]


def as_json(waiting: Waiting | None) -> dict[str, object] | None:
    """The `memory` member of a JSON document."""
    if waiting is None or waiting.wait_share is None:
        return None
    names = ("wait_share", "wait_error", "tlb_share", "tlb_error")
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

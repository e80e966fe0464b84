"""Orders the findings, so that the first one is the change that is most worth making."""

import numpy as np

from memtrace.analysis.advice.finding import Finding


def _hides(huge_pages: Finding, other: Finding) -> bool:
    """Whether `other` is a change of code for the same accesses that may gain as much.

    Huge pages only make scattered accesses cheaper. If they came first, their small gain would
    suggest that no more is to be had.
    """
    if huge_pages.kind != "huge_pages" or other.kind in ("huge_pages", "remote_node"):
        return False
    if not (huge_pages.gain and other.gain) or other.gain.high < huge_pages.gain.speedup:
        return False
    rows = huge_pages.rows
    is_shared = np.isin(rows["ip"], other.rows["ip"]) & np.isin(rows["pid"], other.rows["pid"])
    return other.event == huge_pages.event and 2 * rows.take(is_shared).total() > rows.total()


def ranked(findings: list[Finding]) -> list[Finding]:
    """Sort by gain, and then by share. Huge pages come just after any fix that they would hide."""

    def speedup(finding: Finding) -> float:
        return finding.gain.speedup if finding.gain else 0

    def key(finding: Finding) -> tuple[float, bool, float]:
        hidden = [speedup(other) for other in findings if _hides(finding, other)]
        return -min(speedup(finding), max(hidden, default=np.inf)), bool(hidden), -finding.share

    return sorted(findings, key=key)

"""The JSON document of `memtrace advise --json`, which docs/json.md describes."""

from typing import Any

from memtrace.analysis.advice.advisor import AdviceReport
from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.gain import Gain
from memtrace.analysis.advice.huge_pages.trial import Trial, TrialPhase
from memtrace.render import waiting
from memtrace.render.export import json_head

_FINDING_MEMBERS = (
    *("kind", "source", "event", "pid", "comm", "start", "end", "mapping", "samples", "share"),
    *("code", "pids", "runtime", "gain", "evidence", "remedy", "commands"),
)


def _gain(gain: Gain | None) -> dict[str, Any] | None:
    if not gain:
        return None
    figures = {name: round(getattr(gain, name), 3) for name in ("speedup", "low", "high")}
    return figures | {name: getattr(gain, name) for name in ("measured", "assumed", "open_ended")}


def _finding(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in _FINDING_MEMBERS} | {
        "start": hex(finding.start),
        "end": hex(finding.end),
        "gain": _gain(finding.gain),
        "remedy": "\n".join([finding.remedy, *finding.listing, *finding.commands]),
        "app_lines": finding.top_known("app_line"),
        "srclines": finding.top_known("srcline"),
        "alloc_sites": finding.top_known("alloc_site", "alloc_line"),
        **finding.details,
    }


def _phase(phase: TrialPhase | None) -> dict[str, Any] | None:
    names = ("huge_share", "wait_share", "latency_ns")
    return {"samples": phase.in_ranges} | {n: getattr(phase, n) for n in names} if phase else None


def _trial(trial: Trial) -> dict[str, Any]:
    phases = {"before": _phase(trial.before), "after": _phase(trial.after)}
    gains = {"predicted": _gain(trial.predicted), "measured": _gain(trial.measured)}
    return vars(trial) | phases | gains


def advice_document(report: AdviceReport, trial: Trial | None) -> dict[str, Any]:
    """Return the whole document, ready for json.dumps."""
    advice, faults = report.advice, report.fault_accounting
    return json_head(report.info) | {
        "memory": waiting.as_json(advice.waiting),
        "findings": list(map(_finding, advice.findings)),
        "negligible": list(map(_finding, advice.negligible)),
        "unexplained": advice.unexplained and vars(advice.unexplained),
        "not_checked": advice.not_checked,
        "trial": trial and _trial(trial),
        "accounting": report.accounting.as_json(),
        "fault_accounting": faults and faults.as_json(),
    }

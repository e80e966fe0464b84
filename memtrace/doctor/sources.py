"""Finding which sources work on this machine, and which fields each provides, by starting them."""

import os
from dataclasses import dataclass

from memtrace.capture.limits import Limits
from memtrace.doctor.check import Check, CheckStatus
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Query, Target
from memtrace.model.resolver import function_at
from memtrace.model.sources import Source
from memtrace.model.stream import Info
from memtrace.run import Run
from memtrace.sources.plan import Plan, Sampling

SMALL_LIMITS = Limits(map_entries=1 << 16, ring_size=512 << 10)
# The keys that only some sources provide. Each group is tested through one representative field.
KEY_GROUPS = {
    "addr": "addr cacheline page mapping data_sym",
    "object": "object object_offset",
    "page_size": "page_size",
    "folio_size": "folio_size",
    "code_page_size": "code_page_size",
    "phys_addr": "phys_addr phys_page node remote",
    "local_weight": "weight",
    "op": "op locked",
    "mem": "mem tlb snoop",
    "blocked": "blocked",
    "ins_lat": "ins_lat",
}


@dataclass(frozen=True)
class SourceStatus:
    """Whether a source works. `info` describes it, unless this machine lacks it."""

    check: Check
    info: Info | None = None

    def gives(self, field: str) -> bool:
        """Whether the source provides values for a field of KEY_GROUPS."""
        if not self.info or self.info.why_not(field):
            return False
        source = self.info.source
        if field == "mem":
            return source.uses_pmu or source.has_probes
        return field != "blocked" or source.uses_pmu


def _sampling(source: Source) -> Sampling:
    return Sampling(source.example or source.name)


def _info_from_plan(source: Source) -> Info:
    plan: Plan = function_at(source.planner)(source, _sampling(source), frozenset())
    return Info(plan.source, plan.events, plan.fields, plan.missing)


def _info_from_run(source: Source) -> Info:
    with Run(Target(tids=(os.getpid(),)), _sampling(source), SMALL_LIMITS) as run:
        return run.start(Query(tuple(KEY_GROUPS), weight=True))


def examine(source: Source, obstacles: list[str]) -> SourceStatus:
    """Start a source on this process.

    `obstacles` names the requirements that failed. If there are any, the source is only planned.
    """
    try:
        info = _info_from_plan(source) if obstacles else _info_from_run(source)
    except MemtraceError as error:
        return SourceStatus(Check(CheckStatus.NO, source.name, str(error)))
    text = source.summary
    if source.uses_pmu:
        text += ": " + " ".join(event.name for event in info.events)
    if obstacles:
        text += f"; not tried, see {' and '.join(obstacles)} above"
    return SourceStatus(
        Check(CheckStatus.NOTE if obstacles else CheckStatus.OK, source.name, text), info
    )


def missing_field_checks(diagnosis: SourceStatus) -> list[Check]:
    """Explain the fields that a source could provide on another machine, but cannot here."""
    missing = diagnosis.info.missing if diagnosis.info else {}
    by_reason: dict[str, list[str]] = {}
    for field in KEY_GROUPS:
        if field in missing:
            by_reason.setdefault(missing[field], []).append(field)
    return [
        Check(CheckStatus.NOTE, diagnosis.check.subject, f"no {', '.join(fields)}: {reason}")
        for reason, fields in by_reason.items()
    ]

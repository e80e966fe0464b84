"""Works out what the kernel must sample to answer a query, before anything is compiled."""

import platform
from dataclasses import replace
from typing import NamedTuple

from memtrace.capture import pagewalk, program
from memtrace.capture.limits import Limits
from memtrace.kernel.proc import cgroups
from memtrace.model.fields import sampled_inputs
from memtrace.model.filter import Comparison, Condition, Filter, NameMatch, ops_filter
from memtrace.model.program.allocations import BLOCK_FIELDS
from memtrace.model.program.runtimes import RUNTIME_FIELDS
from memtrace.model.query import Query, Target
from memtrace.model.sources import PAGE_FIELDS
from memtrace.model.waiting import PROBE_INPUTS, PROBED_PARTS
from memtrace.runtimes.table import runtimes_for
from memtrace.sources.choose import make_plan
from memtrace.sources.plan import Plan, Sampling


class CapturePlan(NamedTuple):
    """A user's query, divided between the kernel and Python."""

    plan: Plan  # for only the fields that are needed
    query: Query  # as the BPF program runs it
    late_filter: Filter  # the clauses that need names or probe results, which Python applies


def _with_cgroup_ids(selection: Filter) -> Filter:
    """Replace the cgroup paths in a filter by cgroup ids, which BPF can compare."""

    def by_id(each: Condition) -> Condition:
        if not isinstance(each, NameMatch) or each.field != "cgroup" or each.is_glob:
            return each
        sign = "!=" if each.is_negated else "=="
        return Comparison("cgroup_id", sign, cgroups.folder(each.text).stat().st_ino)

    return Filter(tuple(tuple(map(by_id, clause)) for clause in selection.clauses))


def _without(plan: Plan, fields: frozenset[str], reason: str) -> Plan:
    missing = plan.missing | dict.fromkeys(fields, reason)
    return replace(plan, fields=plan.fields - fields, missing=missing)


def plan_capture(target: Target, sampling: Sampling, limits: Limits, query: Query) -> CapturePlan:
    """Split the filter, add the fields that Python's part needs, and plan the source for them."""
    bare = make_plan(sampling, frozenset())
    probes = query.probe and bare.source.has_probes
    selection, late_filter = _with_cgroup_ids(query.filter).split(PROBED_PARTS if probes else ())
    if bare.filters_ops:
        selection &= ops_filter(sampling.ops)
    query = replace(query, fields=(*query.fields, *late_filter.fields), filter=selection)
    if probes:  # Probes are evaluated in Python, by comparing individual samples.
        query = replace(query, fields=(*query.fields, *PROBE_INPUTS, "code_place"), each=True)
    if {"time", "period"}.intersection(late_filter.fields):  # An aggregated row has neither.
        query = replace(query, each=True)
    if query.recording and "addr" in query.fields:
        query = replace(query, fields=(*query.fields, "heap_start"))

    wanted = sampled_inputs((*query.all_fields, *selection.fields, "event", "time", "period"))
    wanted -= set() if query.callers else {"frames"}
    wanted |= {"addr"} if wanted & BLOCK_FIELDS else set()
    if platform.machine() != "x86_64" or not runtimes_for(query.fields):
        wanted -= RUNTIME_FIELDS
    plan = make_plan(sampling, wanted)
    plan = replace(plan, fields=plan.fields & wanted)
    if plan.fields & BLOCK_FIELDS:
        from memtrace.allocations.plan import with_allocations

        plan = with_allocations(plan, target, sampling.allocations or 0, limits.max_blocks)
    elif sampling.allocations is not None:
        unused = "--allocations is left off: nothing here shows its keys"
        plan = replace(plan, notes=(unused, *plan.notes))
    if program.walks_pages(plan, plan.fields) and (reason := pagewalk.why_no_page_fields()):
        plan = _without(plan, PAGE_FIELDS, reason)
    if plan.fields >= pagewalk.FOLIO_FIELDS and (reason := pagewalk.why_no_folios()):
        plan = _without(plan, pagewalk.FOLIO_FIELDS, reason)
    return CapturePlan(plan, query, late_filter)

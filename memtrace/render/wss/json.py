"""The working set as the members of a JSON document, which docs/json.md describes."""

from memtrace.analysis.wss.working_set import CurvePoint, WorkingSet
from memtrace.model.machine.caches import Caches


def _curve_as_json(curve: list[CurvePoint]) -> list[dict[str, object]]:
    return [point._asdict() for point in curve]


def as_json(result: WorkingSet, caches: Caches) -> dict[str, object]:
    """The members that follow those of `json_head`."""
    mappings = [
        {
            "object": mapping.name,
            "pids": mapping.pids,
            "start": None if mapping.start is None else hex(mapping.start),
            "size": mapping.size,
            "resident": mapping.resident,
            "samples": mapping.samples,
            "share": mapping.share,
            "curve": _curve_as_json(mapping.curve),
        }
        for mapping in result.mappings
    ]
    reach = [{"page_size": size, "bytes": amount} for size, amount in caches.tlb_reach.items()]
    return vars(result) | {
        "curve": _curve_as_json(result.curve),
        "mappings": mappings,
        "caches": caches.sizes,
        "tlb_reach": reach,
    }

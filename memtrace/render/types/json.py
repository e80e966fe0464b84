"""Formats type profiles as JSON, with every member of every type. See docs/json.md."""

from memtrace.analysis.types import AccessTotals, HotType, PartIndex, TypeProfile
from memtrace.model.program.layouts import CACHE_LINE, Part

Json = dict[str, object]


def _totals_as_json(profile: TypeProfile, totals: AccessTotals) -> Json:
    waiting = profile.share_of_waiting(totals)
    return {
        "samples": totals.samples,
        "share": round(profile.share(totals), 6),
        "wait_ns": totals.wait_ns if profile.is_probed else None,
        "share_of_waiting": waiting and round(waiting, 6),
        "loads": totals.loads if profile.has_ops else None,
        "stores": totals.stores if profile.has_ops else None,
    }


def _members_as_json(
    profile: TypeProfile, hot: HotType, parts: tuple[Part, ...], outer: PartIndex
) -> list[Json]:
    return [
        {
            "kind": part.kind,
            "name": part.name or None,
            "type": part.type or None,
            "member": part.path or None,
            "offset": part.offset,
            "size": part.size if part.has_known_size else None,
            "bit_offset": part.bits and part.bits[0],
            "bit_size": part.bits and part.bits[1],
            "cacheline": part.offset // CACHE_LINE,
            **_totals_as_json(profile, hot.members.get((*outer, at), AccessTotals())),
            "members": _members_as_json(profile, hot, part.parts, (*outer, at)),
        }
        for at, part in enumerate(parts)
    ]


def _type_as_json(profile: TypeProfile, hot: HotType) -> Json:
    layout = hot.layout
    return {
        "event": profile.rows.event.name,
        "type": layout.name,
        "kind": layout.kind,
        "size": layout.size or None,
        "alignment": layout.alignment if layout.size else None,
        **_totals_as_json(profile, hot.total),
        "members": _members_as_json(profile, hot, layout.parts, ()),
        "unknown_member": _totals_as_json(profile, hot.unplaced),
        "lines": [
            {"srcline": line, "member": member, **_totals_as_json(profile, totals)}
            for line, member, totals in profile.lines_of(hot)
        ],
    }


def as_json(profiles: list[TypeProfile]) -> Json:
    """The members `types` and `untyped` of the JSON document."""
    return {
        "types": [_type_as_json(profile, hot) for profile in profiles for hot in profile.types],
        "untyped": [
            {"event": p.rows.event.name, **_totals_as_json(p, p.untyped)} for p in profiles
        ],
    }

"""Every type with every member, for JSON."""

from memtrace.analysis.types import AccessTotals, HotType, Place, TypeProfile
from memtrace.model.program.layouts import Part
from memtrace.render.types.text import CACHE_LINE

Json = dict[str, object]


def _figures(profile: TypeProfile, figures: AccessTotals) -> Json:
    waiting = profile.share_of_waiting(figures)
    return {
        "samples": figures.samples,
        "share": round(profile.share(figures), 6),
        "wait_ns": figures.wait_ns if profile.is_probed else None,
        "share_of_waiting": waiting and round(waiting, 6),
        "loads": figures.loads if profile.has_ops else None,
        "stores": figures.stores if profile.has_ops else None,
    }


def _members(
    profile: TypeProfile, hot: HotType, parts: tuple[Part, ...], outer: Place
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
            **_figures(profile, hot.members.get((*outer, at), AccessTotals())),
            "members": _members(profile, hot, part.parts, (*outer, at)),
        }
        for at, part in enumerate(parts)
    ]


def _type(profile: TypeProfile, hot: HotType) -> Json:
    layout = hot.layout
    return {
        "event": profile.rows.event.name,
        "type": layout.name,
        "kind": layout.kind,
        "size": layout.size or None,
        "alignment": layout.alignment if layout.size else None,
        **_figures(profile, hot.total),
        "members": _members(profile, hot, layout.parts, ()),
        "unknown_member": _figures(profile, hot.unplaced),
        "lines": [
            {"srcline": line, "member": member, **_figures(profile, figures)}
            for line, member, figures in profile.lines_of(hot)
        ],
    }


def as_json(profiles: list[TypeProfile]) -> Json:
    """The members `types` and `untyped`."""
    return {
        "types": [_type(profile, hot) for profile in profiles for hot in profile.types],
        "untyped": [{"event": p.rows.event.name, **_figures(p, p.untyped)} for p in profiles],
    }

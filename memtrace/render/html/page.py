"""The output of `--html`: one self-contained page that makes no network request.

page.html is the template. Each section has a module in this package, and markup.py escapes all
that comes from the target.
"""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from string import Template

from memtrace.analysis.advice.advisor import Advice
from memtrace.analysis.heatmap.bands import Band
from memtrace.analysis.overview import Overview, waits
from memtrace.analysis.result import EventRows
from memtrace.analysis.stacks import CallNode
from memtrace.analysis.types import TypeProfile
from memtrace.analysis.wss.working_set import WorkingSet
from memtrace.model.machine.caches import Caches
from memtrace.model.units import format_duration
from memtrace.render import overview, waiting
from memtrace.render.heading import (
    accounting_line,
    allocation_lines,
    event_line,
    loss_warnings,
    source_line,
)
from memtrace.render.html import findings, flame, heatmap, rankings, types, wss
from memtrace.render.html.markup import note, tag, text

_ASSETS = {"script": ("page.js", "flame.js", "heatmap.js"), "style": ("page.css",)}


@dataclass
class PageContents:
    """All that a page shows. Where a section may be N/A, a string gives the reason."""

    title: str
    overview: Overview
    advice: Advice
    call_tree: CallNode | None  # None without call stacks
    types: list[TypeProfile]
    latencies: list[EventRows]  # by `local_weight`, for a source that measures latency
    working_set: WorkingSet | str
    caches: Caches
    maps: dict[str, list[Band]] | str  # by event name
    map_step: int  # nanoseconds
    is_physical: bool  # whether the maps are of physical addresses
    warnings: list[str]


def _headline(page: PageContents) -> str:
    result = page.overview.result
    if lines := waiting.head_lines(result.waiting or page.advice.waiting):
        return lines[0]
    return overview.headline(result) if result.events else "No samples."


def _cpu_time_bar(page: PageContents) -> Iterator[str]:
    """The CPU time as a stacked bar with its legend, if the waiting is known."""
    estimate = page.overview.result.waiting or page.advice.waiting
    if not estimate or estimate.wait_share is None:
        return
    wait = estimate.wait_share
    kernel = min(estimate.kernel_share or 0, 1 - wait)
    parts = {
        "wait": (f"{waiting.share_text(estimate)} waiting for memory", wait),
        "kernel": (f"{kernel:.0%} in the kernel", kernel),
        "rest": ("the rest", 1 - wait - kernel),
    }
    start, boxes, legend = 0.0, "", tag("li", f"Of {format_duration(estimate.cpu_ns)} of CPU time:")
    for name, (words, share) in parts.items():
        boxes += f'<rect class="{name}" x="{start:.2%}" width="{share:.2%}" height="100%"/>'
        legend += tag("li", words, name) if round(100 * share) else ""
        start += share
    yield f'<svg class="cpu" aria-hidden="true">{boxes}</svg><ul class="legend">{legend}</ul>'


def _with_event_heading(page: PageContents, name: str, parts: Iterable[str]) -> Iterator[str]:
    if len(page.overview.result.info.events) > 1:
        yield tag("h3", name)
    yield from parts


def _data(page: PageContents) -> Iterator[str]:
    yield from rankings.hot_data(page.overview)
    for profile in page.types:
        declarations = types.section(page.overview.result.info, profile)
        yield from _with_event_heading(page, profile.rows.event.name, declarations)


def _latencies(page: PageContents) -> Iterator[str]:
    for event in page.latencies:
        yield from _with_event_heading(page, event.event.name, [rankings.latencies(event)])


def _working_set(page: PageContents) -> Iterable[str]:
    if isinstance(page.working_set, str):
        return [note(f"N/A: {page.working_set}.")]
    return wss.section(page.working_set, page.overview.result.info.source, page.caches)


def _maps(page: PageContents) -> Iterator[str]:
    if isinstance(page.maps, str) or not page.maps:
        yield note(f"N/A: {page.maps or 'no sample has an address'}.")
        return
    yield note(f"{'Physical' if page.is_physical else 'Virtual'} address against time.")
    for name, bands in page.maps.items():
        yield from _with_event_heading(page, name, [heatmap.figure(bands, page.map_step)])


def _about(page: PageContents) -> Iterator[str]:
    result = page.overview.result
    probed = waiting.head_lines(result.waiting or page.advice.waiting)[1:]
    yield note(" ".join([source_line(result.info), *probed]))
    yield from (note(event_line(result.info, event)) for event in result.events)
    yield note(f"{accounting_line(result.accounting)}.")
    yield from map(note, allocation_lines(result.info))
    for warning in (*loss_warnings(result.accounting), *page.warnings):
        yield note(f"Warning: {warning}.")


def _sections(page: PageContents) -> dict[str, str]:
    """The HTML of each section that has any, by its heading."""
    tree, is_waiting = page.call_tree, waits(page.overview.result)
    sections = {
        "Findings": findings.section(page.advice),
        "Hot lines": rankings.hot_lines(page.overview),
        "Flame graph": flame.section(tree, is_waiting) if tree and tree.amount else (),
        "Hot data and types": _data(page),
        "Latency": _latencies(page),
        "Working set": _working_set(page),
        "Heat map": _maps(page),
        "About this run": _about(page),
    }
    return {heading: html for heading, parts in sections.items() if (html := "\n".join(parts))}


def _inline_assets() -> dict[str, str]:
    """The script and the style, and the hashes by which the Content-Security-Policy admits them."""
    assets = {}
    for kind, names in _ASSETS.items():
        files = (resources.files(__package__).joinpath(name) for name in names)
        assets[kind] = "\n".join(file.read_text("utf-8") for file in files)
        digest = hashlib.sha256(assets[kind].encode()).digest()
        assets[f"{kind}_digest"] = base64.b64encode(digest).decode()
    return assets


def document(page: PageContents) -> str:
    """The whole page."""
    links, sections = [], []
    for heading, html in _sections(page).items():
        anchor = heading.lower().replace(" ", "-")
        links.append(f'<a href="#{anchor}">{heading}</a>')
        sections.append(f'<section id="{anchor}">{tag("h2", heading)}\n{html}</section>')
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return Template(template).substitute(
        _inline_assets(),
        title=text(page.title),
        headline=text(_headline(page)),
        cpu_time="".join(_cpu_time_bar(page)),
        links="".join(links),
        sections="\n".join(sections),
    )

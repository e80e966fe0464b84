"""The text of `memtrace advise`. The HTML page reuses the wording of each finding."""

import os
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from memtrace.analysis.advice.advisor import KINDS, Advice, AdviceReport
from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.gain import MIN_SPEEDUP, Gain
from memtrace.analysis.advice.huge_pages.trial import LASTING_EFFECT, Trial
from memtrace.model.text import UNKNOWN, printable
from memtrace.model.units import format_size
from memtrace.render import waiting
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.heading import accounting_line, allocation_lines, comment, source_line
from memtrace.render.shorten import shortened
from memtrace.symbolize.library_code import is_library_function

_MAX_OFFSETS = 10  # rows in the table of a contended line
_MAX_PIDS = 8
_MIN_LISTED_POINTS = 3  # of unexplained waiting
_OFFSET_TITLES = {"offset": "Offset", "tid": "Tid", "hitm": "HITM", "loads": "Loads"}
_OFFSET_TITLES |= {"stores": "Stores", "sym": "Function", "data_sym": "Variable"}
_MAX_NAME = 60  # Longer names lose their template arguments and parameters.
_UNWRAPPED = ("Lines", "Declare", "Commands")  # Code stays on its line, so that it can be pasted.
_INDENT = " " * 13
_NOTABLE_NO_ADDRESS_SHARE = 0.2
_TRIAL_METHODS = {
    "progress": "from how fast the counters in the program's registers grew",
    "time": "from the time that went to these ranges, against that of the rest of the work",
    "progress+time": "from the program's counters, and from the time that went to these ranges",
    "latency": "from how much faster the probes of these ranges became",
}


def _format_gain(gain: Gain) -> str:
    digits = 2 if gain.high < 3 else 1 if gain.low < 10 else 0
    speedup, low, high = (f"{each:.{digits}f}" for each in (gain.speedup, gain.low, gain.high))
    bounds = f"at least {low}" if gain.open_ended else f"{low} to {high}"
    return f"{speedup}x ({bounds}{', assumed' if gain.assumed else ''})"


def _function(entry: dict[str, Any]) -> str:
    """Name a function with its callers, or else with the user's function that it runs for."""
    names = entry.get("stack") or [entry["sym"] or UNKNOWN]
    own = entry.get("app_sym")
    # If the user's own function was inlined into this one, it is not a caller.
    if own and len(names) == 1 and is_library_function(names[0]) and own != names[0]:
        names = [*names, own]
    return " <- ".join(shortened(name, _MAX_NAME) for name in names)


def _functions(entries: list[dict[str, Any]]) -> list[str]:
    """Entries that differ only in what was inlined into them read the same, and are added up."""
    shares: dict[str, float] = {}
    for entry in entries:
        name = _function(entry)
        shares[name] = shares.get(name, 0) + entry["share"]
    return [f"{shares[name]:.0%} {name}" for name in sorted(shares, key=lambda it: -shares[it])]


def _source_lines(entries: list[dict[str, Any]], quotes: Mapping[str, str]) -> list[str]:
    places = [f"{each['share']:.0%} {os.path.basename(each['app_line'])}" for each in entries]
    texts = [quotes.get(each["app_line"], "") for each in entries]
    width = max(map(len, places), default=0)
    return [f"{place:{width}}  {text}".rstrip() for place, text in zip(places, texts, strict=True)]


def _with_short_type(finding: Finding, texts: list[str]) -> list[str]:
    """Shorten the name of the finding's type wherever some sentences have it."""
    name = finding.details.get("type")
    return [text.replace(name, shortened(name, _MAX_NAME)) for text in texts] if name else texts


def headline(finding: Finding) -> str:
    """Return a finding's first line: its kind, its gain and its share of the samples."""
    kind = f"{finding.kind} (suspected)" if finding.details.get("suspected") else finding.kind
    share = f"{finding.share:.1%} of the samples of {printable(finding.event)}"
    if not finding.gain:
        return f"{kind}: {share}"
    verb = "measured" if finding.gain.measured else "would gain"
    return f"{kind}: {verb} {_format_gain(finding.gain)}; {share}"


def _location(finding: Finding) -> list[str]:
    extent = f"{finding.start:#x}-{finding.end:#x} ({format_size(finding.end - finding.start)})"
    if others := finding.details.get("range_count", 1) - 1:
        extent += f" and {others:,} more {'range' if others == 1 else 'ranges'}"
    process = f"pid {finding.pid} ({finding.comm or UNKNOWN})"
    owner = f", owned by {finding.runtime}" if finding.runtime else ""
    lines = [f"{extent} in {finding.mapping or UNKNOWN}, {process}{owner}"]
    if len(pids := finding.pids) > 1:
        more = f" and {len(pids) - _MAX_PIDS} more" if len(pids) > _MAX_PIDS else ""
        lines.append(f"in {len(pids)} processes: {', '.join(map(str, pids[:_MAX_PIDS]))}{more}")
    return lines


def parts(finding: Finding, quotes: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the paragraphs of each of a finding's sections, leaving out the empty sections."""
    sites = [
        f"{each['share']:.0%} by {shortened(each['alloc_site'], _MAX_NAME)}"
        + (f" at {os.path.basename(each['alloc_line'])}" if each["alloc_line"] else "")
        for each in finding.top_known("alloc_site", "alloc_line")
    ]
    members = finding.details.get("members")
    sections = {
        "Where": _location(finding),
        "Code": _functions(finding.code),
        "Lines": _source_lines(finding.top_known("app_line"), quotes),
        "Members": [", ".join(shortened(each, _MAX_NAME) for each in members)] if members else [],
        "Allocated": sites,
        "Evidence": _with_short_type(finding, finding.evidence),
        "Remedy": _with_short_type(finding, [finding.remedy]),
        "Declare": finding.listing,
        "Commands": list(finding.commands),
    }
    return {heading: list(map(printable, texts)) for heading, texts in sections.items() if texts}


def offset_lines(finding: Finding, width: int | None) -> list[str]:
    """Return the table of accesses to a contended line. For other kinds it is empty."""
    rows = finding.details.get("offsets", [])
    shown = sorted(rows[:_MAX_OFFSETS], key=lambda row: (row["offset"], row["tid"] or 0))
    columns = []
    for name, title in _OFFSET_TITLES.items():
        if any(row[name] is not None for row in shown):
            to_text = hex if name == "offset" else str
            cells = [
                UNKNOWN if row[name] is None else printable(to_text(row[name])) for row in shown
            ]
            columns.append(TextColumn(title, cells, "sym" not in name, "sym" in name))
    if not columns:
        return []
    titles, lines = lay_out(columns, width)
    if len(rows) > len(shown):
        lines.append(f"and {len(rows) - len(shown)} more in --json")
    return titles + lines


def closing(advice: Advice) -> list[str]:
    """Return the last paragraphs, which say which kinds were checked and which could not be."""
    texts = [
        f"Not worth a change: {kind}, which would gain under {MIN_SPEEDUP - 1:.0%}."
        for kind in dict.fromkeys(finding.kind for finding in advice.negligible)
    ]
    seen = {finding.kind for finding in (*advice.findings, *advice.negligible)}
    if absent := [kind for kind in KINDS if kind not in advice.not_checked and kind not in seen]:
        texts.append(f"Looked for and not found: {', '.join(absent)}.")
    kinds_by_reason: dict[str, list[str]] = {}
    for kind, reason in advice.not_checked.items():
        kinds_by_reason.setdefault(reason, []).append(kind)
    texts += [f"Not checked: {', '.join(kinds)}: {why}." for why, kinds in kinds_by_reason.items()]
    if (share := advice.no_address_share) >= _NOTABLE_NO_ADDRESS_SHARE:
        texts.append(f"Not checked: {share:.0%} of the samples, whose address is not known.")
    if not advice.findings:
        texts += advice.observations
    elif all(finding.gain is None for finding in advice.findings):
        texts.append("The gain is not known: it takes the probes of -e timer, and 200 samples.")
    if any(finding.gain and finding.gain.assumed for finding in advice.findings):
        texts.append("An assumed gain rests on what such a fix usually gives, and not on a probe.")
    if any("COMMAND" in line for finding in advice.findings for line in finding.commands):
        texts.append("COMMAND stands for the program's own command line.")
    return list(map(printable, texts))


def unexplained(advice: Advice) -> list[str]:
    """Return a sentence on the waiting that no finding explains, and then a line for each place."""
    if not (rest := advice.unexplained):
        return []
    points = round(100 * rest.wait_share)
    sentence = f"No finding explains {points} {'point' if points == 1 else 'points'} of the waiting"
    if not points:
        return ["The findings explain all the waiting."] if advice.findings else []
    places = _source_lines(rest.app_lines, advice.quotes) or [
        f"{each['share']:.0%} {shortened(each['app_sym'], _MAX_NAME)}" for each in rest.app_syms
    ]
    if not places or points < _MIN_LISTED_POINTS:
        return [f"{sentence}."]
    return [f"{sentence}. Most of that is at:", *(f"   {printable(each)}" for each in places)]


def _trial_paragraphs(trial: Trial) -> Iterator[str]:
    yield (
        f"Tried finding {trial.finding + 1}: {format_size(trial.collapsed)} of "
        f"{format_size(trial.asked)} was put on huge pages."
    )
    if trial.failure:
        yield f"The rest was not: {trial.failure}."
    for title, phase in (("Before", trial.before), ("After", trial.after)):
        if phase and phase.huge_share is not None:
            wait = phase.wait_share
            waits = "" if wait is None else f"; waits for memory {wait:.0%} of its CPU time"
            yield f"{title}: {phase.huge_share:.0%} of its samples on huge pages{waits}."
    if trial.measured and trial.method:
        yield f"Speed-up: {_format_gain(trial.measured)}, {_TRIAL_METHODS[trial.method]}."
    else:
        yield "Speed-up: not known, as there are too few samples to compare."
    if trial.predicted:
        yield f"Predicted: {_format_gain(trial.predicted)}."
    if trial.measured and trial.measured.speedup < MIN_SPEEDUP:
        yield "This shows no gain, though a gain within its interval is not ruled out."
    if trial.collapsed:
        yield LASTING_EFFECT


def _wrap(text: str, width: int | None, prefix: str = "") -> list[str]:
    """Wrap a paragraph, with `prefix` on its first line and a hanging indent of the same width."""
    wrapper = textwrap.TextWrapper(max(min(width or 100, 100), 40), prefix, " " * len(prefix))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(text)


def _finding_lines(finding: Finding, quotes: Mapping[str, str], width: int | None) -> Iterator[str]:
    for heading, texts in parts(finding, quotes).items():
        for number, text in enumerate(texts):
            prefix = _INDENT if number else f"   {heading:10}"
            yield from [prefix + text] if heading in _UNWRAPPED else _wrap(text, width, prefix)
        if heading == "Evidence":
            table = offset_lines(finding, width and width - len(_INDENT))
            yield from (_INDENT + line for line in table)


def advice_lines(
    report: AdviceReport, trial: Trial | None, top: int, width: int | None
) -> Iterator[str]:
    """Yield the whole text: the header, the first `top` findings (0 for all), and the trial."""
    advice = report.advice
    header = waiting.head_lines(advice.waiting)
    header += [source_line(report.info), accounting_line(report.accounting)]
    header += allocation_lines(report.info)
    if report.fault_accounting:
        header.append(f"Page faults, sampled beside it: {accounting_line(report.fault_accounting)}")
    yield from (line for text in header for line in comment(text, width))
    yield ""
    for number, finding in enumerate(advice.findings[: top or None], 1):
        yield f"{number}. {headline(finding)}"
        yield from (*_finding_lines(finding, advice.quotes, width), "")
    if 0 < top < len(advice.findings):
        yield f"{len(advice.findings) - top} smaller findings are left out; --top 0 shows all."
    yield from (line for text in closing(advice) for line in _wrap(text, width))
    yield from unexplained(advice)
    if trial:
        yield ""
        yield from (line for text in _trial_paragraphs(trial) for line in _wrap(text, width))

"""The page's findings, in the words of `memtrace advise`. Each one opens with its remedy."""

from collections.abc import Iterator, Mapping

from memtrace.analysis.advice.advisor import Advice
from memtrace.analysis.advice.finding import Finding
from memtrace.render.advice.text import closing, headline, offset_lines, parts, unexplained
from memtrace.render.html.markup import note, pre, tag

_MAX_FINDINGS = 20
_LEADING = ("Remedy", "Lines", "Declare", "Commands")  # The other parts start folded.
_CODE = ("Lines", "Declare", "Commands")


def _definitions(sections: Mapping[str, list[str]]) -> Iterator[str]:
    yield "<dl>"
    for heading, texts in sections.items():
        body = pre(texts) if heading in _CODE else "".join(tag("p", text) for text in texts)
        yield f"{tag('dt', heading)}<dd>{body}</dd>"
    yield "</dl>"


def _article(finding: Finding, quotes: Mapping[str, str]) -> Iterator[str]:
    sections = parts(finding, quotes)
    leading = [each for each in _LEADING if each in sections]
    if "Lines" not in sections and "Code" in sections:
        leading.insert(1, "Code")
    yield f'<article class="finding">{tag("h3", headline(finding))}'
    yield from _definitions({heading: sections.pop(heading) for heading in leading})
    yield "<details><summary>Evidence</summary>"
    yield from _definitions(sections)
    if offsets := offset_lines(finding, None):
        yield pre(offsets)
    yield "</details></article>"


def section(advice: Advice) -> Iterator[str]:
    """The findings, the waiting that they leave unexplained, and what was checked."""
    for finding in advice.findings[:_MAX_FINDINGS]:
        yield from _article(finding, advice.quotes)
    if (left_out := len(advice.findings) - _MAX_FINDINGS) > 0:
        yield note(f"{left_out} smaller findings are left out; advise --top 0 shows all.")
    if not advice.findings:
        yield tag("p", "No findings.")
    if rest := unexplained(advice):
        sentence, *places = rest
        yield tag("p", sentence) + (pre(map(str.strip, places)) if places else "")
    yield note(" ".join(closing(advice)))

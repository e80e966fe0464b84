"""The `Advisor`, which aggregates a run's samples and runs each kind of finding on them.

To add a kind, write a module with a `find` function, list the fields that it needs in
`_REQUIRED_FIELDS`, and call it from `Advisor.advice`, or from patterns/finder.py if it is about how
instructions walk memory.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from memtrace.analysis.advice import contended_line, fault_churn, ranges, remote_node
from memtrace.analysis.advice.finding import MIN_SHARE, Finding
from memtrace.analysis.advice.gain import MIN_SPEEDUP, CpuTime
from memtrace.analysis.advice.huge_pages.finder import find as find_huge_pages
from memtrace.analysis.advice.owners import runtime_of_rows
from memtrace.analysis.advice.patterns.finder import PATTERN_KINDS
from memtrace.analysis.advice.patterns.finder import find as find_by_pattern
from memtrace.analysis.advice.patterns.struct_padding import with_fewer_faults
from memtrace.analysis.advice.ranking import ranked
from memtrace.analysis.advice.spaces import merge_equivalent
from memtrace.analysis.advice.unexplained import Unexplained, unexplained_waiting
from memtrace.analysis.result import by_event
from memtrace.analysis.sampled_tally import SampledTally
from memtrace.analysis.tally import Tally, group, with_span
from memtrace.model.program.residence import SmapsHistory
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Accounting, Info
from memtrace.model.waiting import Waiting

_REQUIRED_FIELDS = {
    "huge_pages": ("addr", "page_size"),
    "sparse_lines": ("addr", "footprint"),
    "pointer_chasing": ("addr", "access_traits"),
    "missing_prefetch": ("addr", "access_traits"),
    "struct_padding": ("addr", "footprint"),
    "cache_conflicts": ("addr", "footprint"),
    "remote_node": ("addr", "node", "cpu_node"),
    "contended_line": ("addr", "tid", "data_src"),
    "fault_churn": ("addr",),
}
KINDS = tuple(_REQUIRED_FIELDS)
MIN_RUN_SAMPLES = 100
MAX_SMAPS_PIDS = 16  # the processes whose smaps are read in one round

# The findings about pages need only the first of these keys, which make far fewer rows.
_PAGE_KEYS = (
    *("pid", "process_comm", "family", "software"),
    *("mapping", "in_bss", "map_start", "map_end", "object", "object_start", "object_is_shared"),
    *("ip", "sym", "stack", "srcline", "app_sym", "app_line", "alloc_site", "alloc_line"),
    *("page", "page_size", "folio_size", "map_time", "node", "cpu_node"),
)
# With `map_time`, memory that is mapped again and again would get new rows each time.
_FAULT_KEYS = (*(key for key in _PAGE_KEYS if key != "map_time"), "tid")
_MAX_FAULT_ROWS = 300_000
_CODE_KEYS = ("pattern_code", "footprint", "access_traits", "loop_shape", "address_origin")
_ALL_KEYS = (
    *_PAGE_KEYS,
    *_CODE_KEYS,
    *("cacheline", "addr", "phys_addr", "data_sym", "member", "typeoff", "layout"),
    *("tid", "cpu", "mem_op", "mem_snoop", "mem_lock", "dso", "inlined", "runtime_code"),
)
_ALLOCATION_KEYS = ("alloc_site", "alloc_line")
_OPTIONAL_KEYS = ("stack", *_CODE_KEYS, *_ALLOCATION_KEYS)  # N/A unless they are enabled


@dataclass
class Advice:
    """The findings, best first, and what else the user needs to interpret them."""

    findings: list[Finding] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)  # the reason, by kind
    negligible: list[Finding] = field(default_factory=list)  # These would gain too little.
    observations: list[str] = field(default_factory=list)  # shown if there is no finding
    no_address_share: float = 0  # the share of the samples whose data address is unknown
    waiting: Waiting | None = None
    cpu: CpuTime | None = None  # only with probes
    unexplained: Unexplained | None = None  # likewise
    quotes: dict[str, str] = field(default_factory=dict)  # source text, by `app_line`

    def with_findings(self, findings: list[Finding]) -> "Advice":
        """Return a copy with more findings, which are given their gains and ranked."""
        if self.cpu:
            for finding in findings:
                finding.gain = self.cpu.gain(finding.saving, finding.pids)
        kept: list[Finding] = []
        negligible = list(self.negligible)
        for finding in ranked([*self.findings, *findings]):
            least = fault_churn.MIN_SPEEDUP if finding.kind == "fault_churn" else MIN_SPEEDUP
            if finding.gain and finding.gain.speedup < least:
                negligible.append(finding)
            elif not any(map(finding.duplicates, kept)):  # Loads and stores can find one range.
                kept.append(finding)
        advised = {finding.kind for finding in kept}
        negligible = [finding for finding in negligible if finding.kind not in advised]
        return replace(self, findings=kept, negligible=negligible)

    def quoting(self, text_of: Callable[[str], str | None]) -> "Advice":
        """Return a copy that has the text of its source lines, where `text_of` gives it."""
        entries = [entry for each in self.findings for entry in each.top_known("app_line")]
        entries += self.unexplained.app_lines if self.unexplained else []
        lines = {entry["app_line"] for entry in entries}
        return replace(self, quotes={line: text for line in lines if (text := text_of(line))})

    def merged(self, other: "Advice") -> "Advice":
        """Add the advice from a second source, which may have checked what this one could not."""
        unchecked = {k: why for k, why in self.not_checked.items() if k in other.not_checked}
        ours = [with_fewer_faults(each, other.findings) for each in self.findings]
        advice = replace(self, findings=[]).with_findings([*ours, *other.findings])
        return replace(advice, not_checked=unchecked)


@dataclass
class AdviceReport:
    """The advice from one complete run, with the facts about that run."""

    info: Info
    advice: Advice
    pages: Samples  # all samples, aggregated by page
    accounting: Accounting
    fault_accounting: Accounting | None  # that of the page faults, if they were sampled as well
    was_interrupted: bool


def fields_for(
    source: Source, stacks: bool, probes: bool = False, allocations: bool = False
) -> tuple[str, ...]:
    """Return the columns that the batches given to an Advisor must have."""
    keys = _FAULT_KEYS if source.shows_faults else _ALL_KEYS
    enabled = {"stack": stacks} | dict.fromkeys(_CODE_KEYS, probes)
    enabled |= dict.fromkeys(_ALLOCATION_KEYS, allocations)
    return tuple(dict.fromkeys(key for key in (*keys, "time") if enabled.get(key, True)))


class Advisor:
    """Aggregates the batches of one run, and turns them into Advice.

    With `churn_only`, the run is the page-fault sampling that accompanies another source.
    """

    def __init__(self, info: Info, churn_only: bool = False, probed: bool = False) -> None:
        self._info, self._churn_only, self._probed = info, churn_only, probed
        # Every fault counts, since churn shows in the repeats of each page.
        shows_faults = info.source.shows_faults
        faults = Tally(_FAULT_KEYS, _MAX_FAULT_ROWS)
        self._tally = faults if shows_faults else SampledTally(_ALL_KEYS, info.source)

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        samples = with_span(samples)
        for name in _OPTIONAL_KEYS:
            samples[name] = samples.get(name)
        self._tally.add(samples)

    def pages(self) -> Samples:
        """Return all samples so far, aggregated by page."""
        rows = self._tally.rows()
        return rows if self._info.source.shows_faults else group(rows, ["event", *_PAGE_KEYS])

    def pids_needing_smaps(self) -> list[int]:
        """Return the busiest processes of the families that may get a `huge_pages` finding."""
        if self._info.source.shows_faults:
            return []
        everything = self._tally.rows()
        rows = group(ranges.on_base_pages(everything), ["pid", "family"])
        families = group(rows, ["family"])
        busy = families["family"][families["samples"] >= MIN_SHARE / 2 * everything.total()]
        rows = rows.take(np.isin(rows["family"], busy))
        busiest = np.argsort(~rows["samples"])[:MAX_SMAPS_PIDS]
        return list(dict.fromkeys(rows["pid"][busiest].tolist()))

    def _why_not_checked(self, kind: str, sample_count: int) -> str | None:
        info = self._info
        if kind != "fault_churn" and self._churn_only:
            return "left to the other source"
        if kind == "fault_churn" and not info.source.shows_faults:
            return "it takes the faults source (-e faults)"
        if kind in PATTERN_KINDS and not self._probed:
            return "it takes the probes of -e timer"
        if kind in ("huge_pages", "contended_line") and info.source.shows_faults:
            return "faults show first touches, not use; it takes -e timer or -e hardware"
        if reason := next(filter(None, map(info.why_not, _REQUIRED_FIELDS[kind])), None):
            return reason
        if kind == "remote_node" and not info.topology.memory:
            return "the layout of the nodes is not known"
        if sample_count < MIN_RUN_SAMPLES and not self._churn_only:
            return f"too few samples ({sample_count}; it takes {MIN_RUN_SAMPLES})"
        return None

    def _observations(self, pages: Samples) -> list[str]:
        """Describe what the samples show even if they lead to no finding."""
        sized = pages.take(pages["page_size"] != NA)
        if sized.total() < MIN_RUN_SAMPLES or self._info.source.shows_faults:
            return []
        huge_share = 1 - ranges.on_base_pages(sized).total() / sized.total()
        return [f"{huge_share:.0%} of the samples are on huge pages."]

    def _findings(
        self, kinds: list[str], pages: Samples, history: SmapsHistory | None
    ) -> list[Finding]:
        info, findings = self._info, list[Finding]()
        for event in by_event(info, pages):
            if "huge_pages" in kinds:
                findings += find_huge_pages(info, event, history)
            if "remote_node" in kinds:
                findings += remote_node.find(info, event)
            if "fault_churn" in kinds:
                findings += fault_churn.find(info, event)
        if "contended_line" in kinds:
            lines = contended_line.find(info, self._tally.rows(), self._probed)
            findings += itertools.islice(lines, contended_line.MAX_LINES)
        if PATTERN_KINDS.intersection(kinds):
            for event in by_event(info, self._tally.rows()):
                findings += find_by_pattern(info, event, kinds)
        for finding in findings:
            if finding.kind != "huge_pages":  # That kind has looked up the owner of every row.
                finding.runtime = runtime_of_rows(finding.rows, history)
        return merge_equivalent(findings)

    def advice(self, history: SmapsHistory | None, waiting: Waiting | None = None) -> Advice:
        """Analyse the samples so far.

        `history` has the snapshots of smaps, and is None for a recording. Without `waiting`, the
        findings have no gains.
        """
        pages = self.pages()
        count = pages.total()
        unchecked = {kind: why for kind in KINDS if (why := self._why_not_checked(kind, count))}
        cpu = CpuTime(pages, waiting.cpu_ns, waiting.kernel_share) if waiting else None
        advice = Advice(not_checked=unchecked, waiting=waiting, cpu=cpu)
        advice.observations = self._observations(pages)
        if count >= MIN_RUN_SAMPLES and not self._info.why_not("addr"):
            advice.no_address_share = pages.take(pages["page"] == NA).total() / count
        kinds = [kind for kind in KINDS if kind not in unchecked]
        advice = advice.with_findings(self._findings(kinds, pages, history))
        advice.unexplained = unexplained_waiting(pages, advice.findings, waiting)
        return advice

"""The `Advisor`, which aggregates a run's samples and runs each kind of finding on them.

To add a kind, write a module with a `find` function, list the fields that it needs in
`_REQUIRED_FIELDS`, and call it from `Advisor.advice`.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from memtrace.analysis.advice import contended_line, fault_churn, ranges, remote_node, sparse_lines
from memtrace.analysis.advice.finding import MIN_SHARE, Finding
from memtrace.analysis.advice.gain import MIN_SPEEDUP, CpuTime
from memtrace.analysis.advice.huge_pages.finder import find as find_huge_pages
from memtrace.analysis.advice.owners import runtime_of_rows
from memtrace.analysis.advice.spaces import merge_forked_workers
from memtrace.analysis.result import by_event
from memtrace.analysis.tally import Tally, group, with_span
from memtrace.model.fields import value_of
from memtrace.model.program.residence import Residence
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Accounting, Info
from memtrace.model.text import UNKNOWN
from memtrace.model.waiting import Waiting

_REQUIRED_FIELDS = {
    "huge_pages": ("addr", "page_size"),
    "sparse_lines": ("addr", "footprint"),
    "remote_node": ("addr", "node", "cpu_node"),
    "contended_line": ("addr", "tid", "data_src"),
    "fault_churn": ("addr",),
}
KINDS = tuple(_REQUIRED_FIELDS)
MIN_RUN_SAMPLES = 100
MAX_SMAPS_PIDS = 16  # the processes whose smaps are read in one round
_NOTABLE_WAIT_SHARE = 0.2  # of the CPU time

# Samples are aggregated twice: by page, and by address and instruction for the cache-line findings.
_COMMON_KEYS = (
    *("pid", "process_comm", "family", "software"),
    *("mapping", "in_bss", "map_start", "map_end", "object", "object_start", "object_is_shared"),
    *("sym", "stack", "srcline", "alloc_site", "alloc_line", "page", "page_size"),
)
_PAGE_KEYS = (*_COMMON_KEYS, "folio_size", "map_time", "node", "cpu_node")
_FAULT_KEYS = (*_PAGE_KEYS, "tid")
_LINE_KEYS = (
    *_COMMON_KEYS,
    *("cacheline", "addr", "phys_addr", "data_sym", "member", "typeoff", "layout"),
    *("tid", "cpu", "mem_op", "mem_snoop", "mem_lock", "ip", "footprint"),
)
_OPTIONAL_KEYS = ("stack", "footprint", "alloc_site", "alloc_line")  # N/A unless they are enabled


@dataclass
class Advice:
    """The findings, largest gain first, and what else the user needs to interpret them."""

    findings: list[Finding] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)  # the reason, by kind
    negligible: list[Finding] = field(default_factory=list)  # These would gain too little.
    observations: list[str] = field(default_factory=list)  # shown if there is no finding
    no_address_share: float = 0  # the share of the samples whose data address is unknown
    waiting: Waiting | None = None
    cpu: CpuTime | None = None  # only with probes

    def with_findings(self, findings: list[Finding]) -> "Advice":
        """Return a copy with more findings, which are given their gains and ranked."""
        if self.cpu:
            for finding in findings:
                finding.gain = self.cpu.gain(finding.saving, finding.pids)
        kept: list[Finding] = []
        negligible = list(self.negligible)
        for finding in sorted([*self.findings, *findings], key=_rank):
            if finding.gain and finding.gain.speedup < MIN_SPEEDUP:
                negligible.append(finding)
            elif not any(map(finding.duplicates, kept)):  # Loads and stores can find one range.
                kept.append(finding)
        return replace(self, findings=kept, negligible=negligible)

    def merged(self, other: "Advice") -> "Advice":
        """Add the advice from a second source, which may have checked what this one could not."""
        unchecked = {k: why for k, why in self.not_checked.items() if k in other.not_checked}
        return replace(self.with_findings(other.findings), not_checked=unchecked)


@dataclass
class AdviceReport:
    """The advice from one complete run, with the facts about that run."""

    info: Info
    advice: Advice
    pages: Samples  # all samples, aggregated by page
    accounting: Accounting
    fault_accounting: Accounting | None  # that of the page faults, if they were sampled as well
    was_interrupted: bool


def _rank(finding: Finding) -> tuple[float, float]:
    return -finding.gain.speedup if finding.gain else 0, -finding.share


def fields_for(
    source: Source, stacks: bool, probes: bool = False, allocations: bool = False
) -> tuple[str, ...]:
    """Return the columns that the batches given to an Advisor must have."""
    keys = _FAULT_KEYS if source.shows_faults else (*_PAGE_KEYS, *_LINE_KEYS)
    enabled = dict(zip(_OPTIONAL_KEYS, (stacks, probes, allocations, allocations), strict=True))
    return tuple(dict.fromkeys(key for key in (*keys, "time") if enabled.get(key, True)))


class Advisor:
    """Aggregates the batches of one run, and turns them into Advice.

    With `churn_only`, the run is the page-fault sampling that accompanies another source.
    """

    def __init__(self, info: Info, churn_only: bool = False, probed: bool = False) -> None:
        self._info, self._churn_only, self._probed = info, churn_only, probed
        self._pages = Tally(_FAULT_KEYS if info.source.shows_faults else _PAGE_KEYS)
        # HITM loads have a table of their own, so their counts stay exact if the other overflows.
        self._lines, self._hitms = Tally(_LINE_KEYS), Tally(_LINE_KEYS)
        self._on_base_pages = Tally(["pid", "family"])
        self._sample_count = 0

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        samples = with_span(samples)
        for name in _OPTIONAL_KEYS:
            samples[name] = samples.get(name)
        self._sample_count += samples.total()
        self._pages.add(samples)
        if not self._info.source.shows_faults:
            is_hitm = contended_line.is_hitm(samples)
            self._lines.add(samples.take(~is_hitm))
            self._hitms.add(samples.take(is_hitm))
            self._on_base_pages.add(ranges.on_base_pages(samples))

    def pages(self) -> Samples:
        """Return all samples so far, aggregated by page."""
        return self._pages.rows()

    def pids_needing_smaps(self) -> list[int]:
        """Return the busiest processes of the families that may get a `huge_pages` finding."""
        rows = group(self._on_base_pages.rows(), ["pid", "family"])
        families = group(rows, ["family"])
        busy = families["family"][families["samples"] >= MIN_SHARE / 2 * self._sample_count]
        rows = rows.take(np.isin(rows["family"], busy))
        busiest = np.argsort(~rows["samples"])[:MAX_SMAPS_PIDS]
        return list(dict.fromkeys(rows["pid"][busiest].tolist()))

    def _why_not_checked(self, kind: str) -> str | None:
        info = self._info
        if kind != "fault_churn" and self._churn_only:
            return "left to the other source"
        if kind == "fault_churn" and not info.source.shows_faults:
            return "it takes the faults source (-e faults)"
        if kind == "sparse_lines" and not self._probed:
            return "it takes the probes of -e timer"
        if kind in ("huge_pages", "contended_line") and info.source.shows_faults:
            return "faults show first touches, not use; it takes -e timer or -e hardware"
        if reason := next(filter(None, map(info.why_not, _REQUIRED_FIELDS[kind])), None):
            return reason
        if kind == "remote_node" and not info.topology.memory:
            return "the layout of the nodes is not known"
        if self._sample_count < MIN_RUN_SAMPLES and not self._churn_only:
            return f"too few samples ({self._sample_count}; it takes {MIN_RUN_SAMPLES})"
        return None

    def _line_rows(self) -> Samples:
        return Samples.concatenate([self._lines.rows(), self._hitms.rows()])

    def _contended_lines(self) -> Iterator[Finding]:
        yield from contended_line.find(self._info, self._line_rows(), self._probed)

    def _sparse_lines(self) -> Iterator[Finding]:
        for event in by_event(self._info, self._line_rows()):
            yield from sparse_lines.find(self._info, event)

    def _observations(self, waiting: Waiting | None) -> list[str]:
        """Describe what the samples show even if they lead to no finding."""
        rows, sentences = self.pages(), []
        sized = rows.take(rows["page_size"] != NA)
        if sized.total() >= MIN_RUN_SAMPLES and not self._info.source.shows_faults:
            huge_share = 1 - ranges.on_base_pages(sized).total() / sized.total()
            sentences.append(f"{huge_share:.0%} of the samples are on huge pages.")
        if waiting and (waiting.wait_share or 0) >= _NOTABLE_WAIT_SHARE:
            functions = group(rows, ["sym"])
            name = value_of("sym", int(functions["sym"][functions["wait_ns"].argmax()])) or UNKNOWN
            sentences.append(
                f"It does wait for memory, most in {name}. "
                "To see where, replace `advise` with `report --sort srcline,member --order wait`."
            )
        return sentences

    def advice(
        self,
        history: Residence | None,
        waiting: Waiting | None = None,
        samples_taken: int | None = None,
    ) -> Advice:
        """Analyse the samples so far.

        `history` has the snapshots of smaps, and is None for a recording. Without `waiting`, the
        findings have no gains. CpuTime explains `samples_taken`.
        """
        info, pages = self._info, self.pages()
        events = list(by_event(info, pages))
        finders = {  # These are generators, so a kind that is not checked costs nothing.
            "huge_pages": (f for event in events for f in find_huge_pages(info, event, history)),
            "sparse_lines": self._sparse_lines(),
            "remote_node": (f for event in events for f in remote_node.find(info, event)),
            "contended_line": itertools.islice(self._contended_lines(), contended_line.MAX_LINES),
            "fault_churn": (f for event in events for f in fault_churn.find(info, event)),
        }
        unchecked = {kind: reason for kind in KINDS if (reason := self._why_not_checked(kind))}
        findings = [f for kind in KINDS if kind not in unchecked for f in finders[kind]]
        for finding in findings:
            if finding.kind != "huge_pages":  # That kind has looked up the owner of every row.
                finding.runtime = runtime_of_rows(finding.rows, history)
        cpu = CpuTime(pages, samples_taken) if waiting else None
        advice = Advice(not_checked=unchecked, waiting=waiting, cpu=cpu)
        advice.observations = self._observations(waiting)
        if self._sample_count >= MIN_RUN_SAMPLES and not info.why_not("addr"):
            advice.no_address_share = pages.take(pages["page"] == NA).total() / self._sample_count
        return advice.with_findings(merge_forked_workers(findings))

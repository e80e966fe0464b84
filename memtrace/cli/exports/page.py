"""Collects all that the HTML page shows, in one pass over a run's batches."""

from argparse import Namespace
from dataclasses import replace

from memtrace.analysis import stacks, types
from memtrace.analysis.advice.advisor import Advice
from memtrace.analysis.hot_instructions import HotInstructions, overview_fields
from memtrace.analysis.overview import amounts, leading_event, waits
from memtrace.analysis.program_names import with_invoked_names
from memtrace.analysis.result import Result, by_event
from memtrace.analysis.tally import Tally, group
from memtrace.analysis.wss.counts import FIELDS as WORKING_SET_FIELDS
from memtrace.cli import grouped
from memtrace.cli.advising import fields_of
from memtrace.cli.heat import HeatCollector
from memtrace.cli.session import Session
from memtrace.cli.sizing import WorkingSetCollector
from memtrace.model.query import Query
from memtrace.model.samples import NA
from memtrace.model.stream import Batch, Info
from memtrace.model.text import LABELS, label
from memtrace.render.html.heatmap import HEIGHT
from memtrace.render.html.page import PageContents, document

_MAX_INSTRUCTIONS = 200_000  # Rarer rows are folded into one, which keeps the totals exact.
_WORKING_SET_MAPPINGS = 8  # rows in the page's table


def page_query(query: Query, args: Namespace, session: Session, heat: HeatCollector) -> Query:
    """Add what a PageCollector needs to a command's query.

    The page ranks all the hot lines and types, so it needs the debug information of runtimes too.
    """
    fields = (
        *query.fields,
        *overview_fields(has_data=True, has_stacks=True),
        *fields_of(args, session.run),
        *stacks.FIELDS,
        *types.FIELDS,
        *WORKING_SET_FIELDS,
        *(["phys_addr"] if heat.cells.physical else []),
        *(["weight_bucket"] if session.run.source.weight_is_latency else []),
    )
    return heat.widen(replace(query, fields=fields, runtime_debug_info=True))


class PageCollector:
    """Create it once the session has started with a `page_query`, and give it every batch."""

    def __init__(self, session: Session, info: Info, heat: HeatCollector) -> None:
        self._session, self._info, self._heat = session, info, heat
        self._instructions = HotInstructions(session.run, _MAX_INSTRUCTIONS)
        self._stacks, self._types = stacks.StackCounts(), types.TypeCounts()
        self._latencies, self._programs = Tally(["weight_bucket"]), Tally(["process_comm"])
        self._working_set = WorkingSetCollector(info, bool(session.run.target.file))
        self._has_stacks = not info.why_not("stack")
        self._why_no_map = heat.obstacle(info)

    def add(self, batch: Batch) -> None:
        """Add a batch."""
        samples = batch.samples
        self._instructions.add(with_invoked_names(samples))
        self._types.add(samples)
        self._programs.add(samples)
        self._working_set.add(batch)
        if self._has_stacks:
            self._stacks.add(samples)
        if "weight_bucket" in samples:
            self._latencies.add(samples)
        if not self._why_no_map:
            self._heat.add(batch)

    def _title(self) -> str:
        """The target, with its program's name if the target does not tell it."""
        target = self._session.run.target
        names = group(self._programs.rows(), ["process_comm"])
        is_main = (names["samples"] > names.total() / 2) & (names["process_comm"] != NA)
        if target.follows_command or not is_main.any():
            return target.describe()
        return f"{LABELS[int(names['process_comm'][is_main][0])]} ({target.describe()})"

    def _call_tree(self, result: Result) -> stacks.CallNode | None:
        if not (self._has_stacks and result.events):
            return None
        rows = self._stacks.rows()
        rows = rows.take(rows["event"] == label(leading_event(result).event.name))
        return stacks.call_tree(rows["source_stack"], amounts(result, rows))

    def html(self, advice: Advice) -> str:
        """The page, after the run has ended."""
        info, run, accounting = self._info, self._session.run, self._session.accounting
        totals, sizes = self._instructions.totals(), self._working_set
        result = Result(info, (), totals, accounting, run.waiting(totals, accounting))
        latencies = by_event(info, grouped.histogram_rows(self._latencies))
        contents = PageContents(
            title=self._title(),
            overview=self._instructions.answer(result),
            advice=advice,
            call_tree=self._call_tree(result),
            types=self._types.profiles(info, waits(result)),
            latencies=[event for event in latencies if event.is_weighted],
            working_set=sizes.obstacle or sizes.estimate(_WORKING_SET_MAPPINGS),
            caches=sizes.caches,
            maps=self._why_no_map or self._heat.maps(info, HEIGHT),
            map_step=self._heat.cells.step,
            is_physical=self._heat.cells.physical,
            warnings=run.notes,
        )
        return document(contents)

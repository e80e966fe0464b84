"""`memtrace heatmap`: draw accesses by address and time, in a terminal or as an HTML page."""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from html import escape

from memtrace.analysis.advice.collector import DRAIN_SECONDS
from memtrace.analysis.heatmap import bands as layout
from memtrace.analysis.heatmap import counts
from memtrace.analysis.heatmap.tables import HeatmapTables, table_fields
from memtrace.analysis.result import at_first_rate, by_event
from memtrace.analysis.wss.counts import FIELDS as WORKING_SET_FIELDS
from memtrace.cli import options, values
from memtrace.cli.advising import Advising, fields_of
from memtrace.cli.output import Output, names_stdout, open_output, refuse_partial, terminal_size
from memtrace.cli.session import session
from memtrace.cli.sizing import WorkingSetCollector
from memtrace.cli.status import say
from memtrace.model.errors import MemtraceError, UsageError
from memtrace.model.query import MAX_HALVINGS, Query
from memtrace.model.stream import Accounting, Info
from memtrace.model.text import printable
from memtrace.render import heatmap
from memtrace.render.heading import accounting_line, comment, source_line
from memtrace.render.html import page, wss
from memtrace.render.shades import PLAIN_SHADES, SHADES

_EXAMPLES = """examples:
  sudo memtrace heatmap -p 1234 --duration 10
  sudo memtrace heatmap --phys-data --duration 10
  memtrace heatmap -i perf.data --html heat.html
"""
_WORKING_SET_MAPPINGS = 8  # rows in the page's table
_FINEST_GRAIN = 4096  # bytes
_FILE_STEP = 1000  # nanoseconds; it doubles until the recording fits


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    parser.set_defaults(json=False)  # The findings are worded for people, as by `advise`.
    options.add_target(parser)
    options.add_sampling(parser)
    options.add_stacks(parser, implied=False)
    add = parser.add_argument_group("output").add_argument
    # fmt: off
    add("--phys-data", action="store_true", help="physical addresses, with nodes marked")
    add("--html", type=values.word, metavar="FILE",
        help="write a page with the map, top code and data, the working set and findings")
    add("--interval", type=values.seconds, metavar="SECONDS",
        help="the finest step of time (live default: 0.05, or 1/200 of --duration)")
    add("--bucket", type=values.power_of_two("64", "1024T"), metavar="SIZE",
        help="the finest step of addresses (default: 4K, and more if there are many)")
    add("--rows", type=values.number(2, 4096), metavar="N",
        help="height of the map (default: what fits the terminal, or 32)")
    # fmt: on
    options.add_output_file(add)


def _maps(info: Info, cells: counts.HeatCounts, height: int) -> dict[str, list[layout.Band]]:
    return {
        event.event.name: list(layout.bands(cells, event.rows, info.topology, height))
        for event in by_event(info, at_first_rate(info, cells.rows()))
    }


def _lines(
    info: Info, cells: counts.HeatCounts, accounting: Accounting, rows: int | None, output: Output
) -> Iterator[str]:
    is_terminal = output.stream.isatty()
    fitting = max((terminal_size().lines - 8) * 4 // 5, 8) if is_terminal else 32
    head = [source_line(info), accounting_line(accounting)]
    if cells.unplaced:
        head.append(f"{cells.unplaced:,} counted samples have no address.")
    yield from (line for each in head for line in comment(each, output.width))
    for name, bands in _maps(info, cells, rows or fitting).items():
        kind = "Physical" if cells.physical else "Virtual"
        yield from ("", f"# {kind} address against time, event '{printable(name)}'")
        shades = SHADES if is_terminal else PLAIN_SHADES
        yield from heatmap.draw(bands, cells.step, output.width or 100, shades)


def _working_set_html(working_set: WorkingSetCollector, info: Info) -> str:
    if working_set.obstacle:
        return f"<p>N/A: {escape(working_set.obstacle)}.</p>"
    result = working_set.estimate(_WORKING_SET_MAPPINGS)
    return "\n".join(wss.section(result, info.source, working_set.caches))


def run(args: Namespace) -> int:
    """Sample or read, and draw."""
    target = options.target_of(args, claims_stdout=bool(args.html) and names_stdout(args.html))
    files = [os.path.realpath(path) for path in (args.output, args.html) if not names_stdout(path)]
    if len(set(files)) < len(files) and os.devnull not in files:
        raise UsageError(f"-o and --html both name {args.html}; give each a file of its own")
    seconds = args.interval or min(max((args.duration or 10) / 200, 0.02), 1)
    step = _FILE_STEP if target.file and not args.interval else max(round(seconds * 1e9), 1)
    cells = counts.HeatCounts(args.phys_data, args.bucket or _FINEST_GRAIN, step)
    with (
        open_output(args.output, target.file) as output,
        open_output(args.html, target.file) as html,
        session(args, target) as current,
    ):
        clock = ("time",) if target.file else ()  # In a live run, the drains give the time.
        fields = (*counts.fields_for(args.phys_data), *clock)
        if args.html:
            source = current.run.source
            fields += ("phys_addr" if args.phys_data else "addr", *WORKING_SET_FIELDS)
            fields += table_fields(source)
            fields += fields_of(args, current.run)
        interval = None if target.file else seconds
        bucket = 0 if args.html else cells.grain  # The findings need real pages, not buckets.
        query = Query(fields, options.filter_of(args), bool(args.html), bucket, interval=interval)
        query = replace(query, places=True, probe=bool(args.html) and args.probe)
        # Probed samples arrive one by one with their own times, so they need no frequent drains.
        has_times = query.probe and current.run.source.has_probes and not target.file
        if has_times:
            query = replace(query, interval=max(seconds, DRAIN_SECONDS)).unhurried()
        info = current.start(replace(query, halvings=MAX_HALVINGS))
        for name in (fields[0], *clock):
            if reason := info.why_not(name):
                raise MemtraceError(f"a heat map needs {name}, but {reason}")
        advising, tables = Advising(args, current, info), HeatmapTables()
        working_set = WorkingSetCollector(info, bool(target.file))
        with advising.watching() if args.html else contextlib.nullcontext():
            for batch in current:
                cells.add(batch)
                if not (has_times or target.file) and cells.step > step:
                    step = cells.step
                    current.run.origin.set_interval(step / 1e9)
                if args.html:
                    advising.add(batch.samples)
                    tables.add(batch.samples)
                    working_set.add(batch)
        if (output.replaces or html.replaces) and current.run.is_cut_short:
            raise refuse_partial(args.html if html.replaces else args.output)
        if args.html:
            kind = "physical" if args.phys_data else "virtual"
            title = f"memtrace: {target.describe()}, by {kind} address"
            maps = _maps(info, cells, page.HEIGHT)
            events = "\n".join(page.event_sections(info, tables, maps, cells.step))
            sections = (events, _working_set_html(working_set, info))
            html.write(
                [page.document(title, info, current.accounting, advising.advice(), *sections)]
            )
        if args.output or not args.html:
            output.write_lines(_lines(info, cells, current.accounting, args.rows, output))
    if args.html:
        say(f"wrote {args.html}")
    return current.run.exit_status

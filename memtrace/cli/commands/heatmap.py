"""`memtrace heatmap`: draw accesses by address and time, in a terminal or as an HTML page."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace

from memtrace.cli import options, values
from memtrace.cli.exports import files
from memtrace.cli.heat import HeatCollector
from memtrace.cli.output import Output, open_output, partial_result_error, terminal_size
from memtrace.cli.session import session
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Query
from memtrace.model.stream import Accounting, Info
from memtrace.model.text import printable
from memtrace.render import heatmap
from memtrace.render.heading import accounting_line, comment, source_line
from memtrace.render.shades import PLAIN_SHADES, SHADES

_EXAMPLES = """examples:
  sudo memtrace heatmap -p 1234 --duration 10
  sudo memtrace heatmap --phys-data --duration 10
  memtrace heatmap -i perf.data --html heat.html
"""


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
    files.add_options(add)
    add("--interval", type=values.seconds, metavar="SECONDS",
        help="the finest step of time (live default: 0.05, or 1/200 of --duration)")
    add("--bucket", type=values.power_of_two("64", "1024T"), metavar="SIZE",
        help="the finest step of addresses (default: 4K, and more if there are many)")
    add("--rows", type=values.number(2, 4096), metavar="N",
        help="height of the map (default: what fits the terminal, or 32)")
    # fmt: on
    options.add_output_file(add)


def _lines(
    info: Info, heat: HeatCollector, accounting: Accounting, rows: int | None, output: Output
) -> Iterator[str]:
    cells, is_terminal = heat.cells, output.stream.isatty()
    fitting = max((terminal_size().lines - 8) * 4 // 5, 8) if is_terminal else 32
    head = [source_line(info), accounting_line(accounting)]
    if cells.unplaced:
        head.append(f"{cells.unplaced:,} counted samples have no address.")
    yield from (line for each in head for line in comment(each, output.width))
    for name, bands in heat.maps(info, rows or fitting).items():
        kind = "Physical" if cells.physical else "Virtual"
        yield from ("", f"# {kind} address against time, event '{printable(name)}'")
        shades = SHADES if is_terminal else PLAIN_SHADES
        yield from heatmap.draw(bands, cells.step, output.width or 100, shades)


def run(args: Namespace) -> int:
    """Sample or read, and draw."""
    target = options.target_of(args, claims_stdout=files.claims_stdout(args))
    with (
        open_output(files.text_path(args, is_requested=False), target.file) as output,
        files.open_exports(args, target.file) as exports,
        session(args, target) as current,
    ):
        heat = HeatCollector(current.run, args.phys_data, args.bucket, args.interval)
        query = Query((), options.filter_of(args), places=True)
        if exports.has_page:  # The page feeds the map. Its findings need real pages, not buckets.
            query = replace(query, weight=True, probe=args.probe)
            query = exports.widen(current, query, heat=heat)
        else:
            query = heat.widen(replace(query, bucket=heat.cells.grain))
        info = current.start(query)
        if obstacle := heat.obstacle(info):
            raise MemtraceError(obstacle)
        exports.start(current, info)
        with exports.watching():
            for batch in exports.batches():
                if not exports.has_page:
                    heat.add(batch)
        if output.replaces and current.run.is_cut_short:
            raise partial_result_error(args.output)
        exports.write()
        if args.output or not exports.has_page:
            output.write_lines(_lines(info, heat, current.accounting, args.rows, output))
    return current.run.exit_status

"""memtrace report, and plain `memtrace`: prints a table of samples like that of `perf mem report`.

In a terminal, the default report opens with an overview (see first_screen.py).
"""

import importlib
from argparse import ArgumentParser, Namespace

from memtrace.analysis.summary import TopLists
from memtrace.analysis.tally import Tally
from memtrace.cli import grouped, options, values
from memtrace.cli.output import Output, open_output, refuse_partial
from memtrace.cli.session import session
from memtrace.model.errors import UsageError
from memtrace.model.fields import parse_keys, sampled_inputs
from memtrace.model.filter_parser import parse_filter
from memtrace.model.query import Query
from memtrace.model.sources import Source
from memtrace.render.summary import summary_lines
from memtrace.render.table import Style

# perf mem's default sort keys, plus the address that its Data Symbol column implies.
_LOAD_KEYS = parse_keys("weight,mem,sym,dso,data_sym,addr,mapping,snoop,tlb,locked,blocked")
_STORE_KEYS = parse_keys("mem,sym,dso,data_sym,addr,mapping,tlb,locked")
_EXAMPLES = """examples:
  memtrace report -i perf.data
  memtrace report --sort app_line,member --order wait
  sudo memtrace report --phys-data -p 1234 --duration 5
  sudo memtrace report -e faults --data-page-size -- ./program
  memtrace report -D -x, --phys-data
"""


class _DefaultTop(int):
    """Marks the default value of --top, so that it can be told from the same number typed."""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES + options.KEYS_HINT
    add = parser.add_argument
    # fmt: off
    add("-s", "--sort", action="append", metavar="KEY[,KEY]",
        help="the keys, in place of perf mem's")
    add("-U", "--hide-unresolved", action="store_true", help="leave out samples with no symbol")
    add("-D", "--dump-raw-samples", action="store_true", help="a line for each sample, as perf mem")
    add("-x", "--field-separator", type=values.word, dest="separator", metavar="SEP",
        help="put this between columns")
    # fmt: on
    options.add_target(parser)
    options.add_sampling(parser, short_freq=not parser.get_default("subcommand"))
    options.add_fields(parser)
    options.add_output(parser, folded=True)
    parser.set_defaults(top=_DefaultTop(parser.get_default("top")))


def _default_keys(args: Namespace, source: Source) -> tuple[str, ...]:
    """Weight is a key only if it is a hardware latency. Faults show their mean weight instead."""
    disabled = set() if args.data else {"addr", "data_src"}
    if not args.weight or not source.weight_is_exact:
        disabled.add("local_weight")
    order = _STORE_KEYS if args.type == {"store"} else _LOAD_KEYS
    return tuple(key for key in order if not sampled_inputs([key]) & disabled)


def _requested_keys(args: Namespace) -> tuple[str, ...]:
    """The keys that the user asked for, whose columns stay even if they are all N/A."""
    stack = ("stack",) if args.stacks or args.folded else ()
    if args.sort or args.folded:
        return grouped.with_site(args, parse_keys(",".join((*(args.sort or ()), *stack))))
    flags = {
        "phys_addr": args.phys_data,
        "page_size": args.data_page_size,
        "code_page_size": args.code_page_size,
        "alloc_site": args.allocations is not None,
    }
    return (*(key for key in flags if flags[key]), *stack)


def _shows_overview(args: Namespace, output: Output) -> bool:
    """Whether this is the default report in a terminal. --phys-data selects perf mem's layout."""
    is_default = not (args.sort or args.phys_data or grouped.is_for_programs(args))
    return is_default and output.stream.isatty()


def run(args: Namespace) -> int:
    """Count the samples, and print the report."""
    if args.dump_raw_samples:
        if args.json or args.csv or args.folded or args.sort:
            raise UsageError(
                "-D prints samples, not rows; use -x, in place of --json, --csv or --sort"
            )
        return int(importlib.import_module("memtrace.cli.rawdump").run(args))
    requested, selection = _requested_keys(args), options.filter_of(args)
    if args.hide_unresolved:
        selection &= parse_filter("sym != na")
    target = options.target_of(args, bool(args.subcommand), grouped.claims_stdout(args))
    with open_output(args.output, target.file) as output, session(args, target) as current:
        source = current.run.source
        grouped.check_weight_key(requested, source)
        defaults = () if args.sort or args.folded else _default_keys(args, source)
        keys = counted = (*defaults, *requested)
        is_table = bool(defaults) and not grouped.is_for_programs(args)
        counted += ("data_symoff",) if is_table and args.data else ()
        has_overview, summary, fields = _shows_overview(args, output), None, counted
        if has_overview:
            fields += ("page_size",) if args.data else ()
        elif is_table:
            summary = TopLists(source, args.data, args.phys_data, args.max_rows)
            fields += summary.fields
        weight = args.weight or "local_weight" in keys
        places = grouped.shows_places(args)
        probe = grouped.probes(args, (*requested, *selection.fields))
        query = Query(fields, selection, weight, args.bucket, places=places, probe=probe)
        info = current.start(query, requested)
        grouped.check_order(args, current.run)
        tally, screen = Tally(counted, args.max_rows), None
        if has_overview:
            from memtrace.cli.first_screen import FirstScreen  # Output to a pipe never needs it.

            screen = FirstScreen(args, current)
        for batch in current:
            tally.add(batch.samples)
            if overview := screen or summary:
                overview.add(batch.samples)
        if output.replaces and current.run.is_cut_short:
            raise refuse_partial(args.output)
        result = grouped.result_of(args, current.run, info, keys, tally.rows(), current.accounting)
        style = Style(optional=frozenset(defaults))
        if screen and result.events:
            fits_screen = isinstance(args.top, _DefaultTop) and "stack" not in keys
            screen.show(result, output, style, fits_screen)
        else:
            summaries = summary_lines(summary, info, output.width) if summary else {}
            grouped.show(args, result, output, style, summaries)
        output.publish()  # Do it now, because a launched command may be slow to exit.
    return current.run.exit_status

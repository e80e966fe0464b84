"""Shared by the commands that print grouped rows: `report`, `hist`, `diff` and `types`.

It checks the options that concern keys and ordering, and prints a result in the chosen format.
"""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace

from memtrace.analysis.result import Result
from memtrace.analysis.tally import MAX_TIMER_ROWS, Tally
from memtrace.cli import options
from memtrace.cli.output import Output, names_stdout
from memtrace.cli.status import say, warn
from memtrace.model.errors import MemtraceError, UsageError
from memtrace.model.fields import sampled_inputs
from memtrace.model.program.allocations import BLOCK_FIELDS
from memtrace.model.samples import Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Accounting, Info
from memtrace.model.waiting import PROBED_KEYS
from memtrace.render import export
from memtrace.render.heading import accounting_line, allocation_lines, source_line
from memtrace.render.table import Style, tables
from memtrace.render.waiting import head_lines
from memtrace.run import Run


def is_machine_readable(args: Namespace) -> bool:
    """Whether the output is JSON, CSV or folded stacks, as opposed to a table."""
    return bool(args.json or args.csv or args.folded or getattr(args, "separator", None))


def shows_places(args: Namespace) -> bool:
    """Whether unnamed code is shown as "file+offset", as it is in tables and flame graphs."""
    return bool(args.folded) or not is_machine_readable(args)


def claims_stdout(args: Namespace) -> bool:
    """Whether a launched command's own output would corrupt ours."""
    return is_machine_readable(args) and names_stdout(args.output)


def check_weight_key(keys: tuple[str, ...], source: Source) -> None:
    """Reject the key `weight` for a source whose weight is not a latency."""
    if "local_weight" in keys and not source.weight_is_latency:
        raise UsageError(
            f"a {source.name} sample's weight is time spent, not a latency, so it has no "
            "distribution; use -e faults or -e hardware"
        )


def probes(args: Namespace, fields: Iterable[str]) -> bool:
    """Whether the timer should probe: for weights, or for an order, key or filter that needs it."""
    if args.order == "wait" and not args.probe:
        raise UsageError("--order wait needs the probes; drop --no-probe")
    is_needed = args.order == "wait" or not PROBED_KEYS.isdisjoint(fields)
    return bool(args.probe and (args.weight or is_needed))


def result_of(
    args: Namespace, run: Run, info: Info, keys: tuple[str, ...], rows: Samples, counts: Accounting
) -> Result:
    """Bundle the rows with the estimate of their waiting and the requested order."""
    return Result(info, keys, rows, counts, run.waiting(rows, counts), args.order == "wait")


def check_order(args: Namespace, run: Run) -> None:
    """Reject --order wait if the samples have no probes."""
    if args.order == "wait" and not run.probes:
        hint = "record with -e timer, and without --no-probe" if args.input else "use -e timer"
        raise MemtraceError(f"cannot order by wait: these samples have no probes; {hint}")


def with_site(args: Namespace, keys: tuple[str, ...]) -> tuple[str, ...]:
    """Add the key alloc_site for --allocations, unless a key or filter uses the blocks already."""
    if args.allocations is None:
        return keys
    is_used = BLOCK_FIELDS & sampled_inputs((*keys, *options.filter_of(args).fields))
    return keys if is_used else (*keys, "alloc_site")


def counted_as(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return the fields to count for a histogram's keys. Weights are bucketed in powers of two."""
    return tuple("weight_bucket" if key == "local_weight" else key for key in keys)


def histogram_rows(tally: Tally) -> Samples:
    """Return the rows of a tally by `counted_as`, with the buckets under the key's own name."""
    rows = tally.rows()
    rows["local_weight"] = rows.get("weight_bucket")
    return rows


def show(
    args: Namespace,
    result: Result,
    output: Output,
    style: Style,
    summaries: dict[str, list[str]] | None = None,
) -> None:
    """Print a result. For CSV and folded stacks, the header lines go to stderr."""
    if args.json:
        output.write(export.as_json(result))
    elif is_machine_readable(args):
        separator = getattr(args, "separator", None) or ","
        output.write(export.as_folded(result) if args.folded else export.as_csv(result, separator))
        if (result.interval or 1) == 1:
            say(source_line(result.info))
        say(accounting_line(result.accounting))
        for line in (*allocation_lines(result.info), *head_lines(result.waiting)[:1]):
            say(line)
    else:
        block = "█" if output.stream.isatty() else "#"
        style = replace(style, top=args.top, width=output.width, block=block)
        output.write_lines(tables(result, style, summaries or {}))
    warn_of_folding(args, result)


def _shows_only_top(args: Namespace) -> bool:
    return bool(args.top) and not is_machine_readable(args)


def lower_row_cap(args: Namespace, source: Source, is_file: bool) -> None:
    """Give the timer a lower default for --max-rows, so that a long run takes no more memory.

    A file keeps the higher one if all its rows are to be printed.
    """
    is_default = isinstance(args.max_rows, options.DefaultCap)
    if is_default and source.shares_of == "time" and (not is_file or _shows_only_top(args)):
        args.max_rows = options.DefaultCap(MAX_TIMER_ROWS)


def warn_of_folding(args: Namespace, result: Result) -> None:
    """Warn if rows beyond --max-rows were folded into one, unless they would never be seen."""
    is_lowered = isinstance(args.max_rows, options.DefaultCap) and args.max_rows == MAX_TIMER_ROWS
    if is_lowered and _shows_only_top(args):
        return
    if folded := result.rows.take(result.rows["other"] == 1).total():
        warn(
            f"past {args.max_rows:,} rows, {folded:,} samples were folded into (other); raise "
            "--max-rows, or use fewer keys or a --bucket"
        )

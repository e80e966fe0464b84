"""What `report` and `hist` share: printing a Result in the format that the options choose."""

from argparse import Namespace
from dataclasses import replace

from memtrace.cli.output import Output
from memtrace.cli.status import say, warn
from memtrace.model.errors import UsageError
from memtrace.reports import machine
from memtrace.reports.heading import accounting_line, source_line
from memtrace.reports.result import Result
from memtrace.reports.table import Style, tables


def is_for_programs(args: Namespace) -> bool:
    """Whether the result is anything but a table."""
    return bool(args.json or args.csv or args.folded or getattr(args, "separator", None))


def claims_stdout(args: Namespace) -> bool:
    """Whether a command's own output would spoil ours."""
    return is_for_programs(args) and args.output in (None, "-")


def check_weight_key(keys: tuple[str, ...], source: str | None) -> None:
    """Refuse a distribution of what is not a latency."""
    if "local_weight" in keys and source == "timer":
        raise UsageError(
            "a timer sample's weight is time spent, not a latency, so it has no distribution; "
            "use -e faults or -e hardware"
        )


def show(
    args: Namespace,
    result: Result,
    output: Output,
    style: Style,
    summaries: dict[str, list[str]] | None = None,
) -> None:
    """Print it. Formats that have no place for the source and the accounting put them on stderr."""
    if args.json:
        output.write(machine.as_json(result))
    elif is_for_programs(args):
        separator = getattr(args, "separator", None) or ","
        output.write(
            machine.as_folded(result) if args.folded else machine.as_csv(result, separator)
        )
        if (result.interval or 1) == 1:
            say(source_line(result.info))
        say(accounting_line(result.accounting))
    else:
        block = "█" if output.stream.isatty() else "#"
        style = replace(style, top=args.top, width=output.width, block=block)
        output.write_lines(tables(result, style, summaries or {}))
    if folded := result.rows.take(result.rows["other"] == 1).total():
        warn(
            f"past {args.max_rows:,} rows, {folded:,} samples were folded into (other); raise "
            "--max-rows, or use fewer keys or a --bucket"
        )

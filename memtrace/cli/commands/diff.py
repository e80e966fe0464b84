"""memtrace diff: compares two recordings, to show whether a change helped and where."""

import contextlib
from argparse import ArgumentParser, Namespace

from memtrace.analysis.diff import ResultDiff
from memtrace.analysis.moved_lines import LINE_KEYS
from memtrace.analysis.result import Result
from memtrace.analysis.tally import Tally
from memtrace.cli import grouped, options, values
from memtrace.cli.output import open_output
from memtrace.cli.session import Session
from memtrace.cli.status import say, warn
from memtrace.model.errors import MemtraceError, UsageError
from memtrace.model.fields import parse_keys
from memtrace.model.query import Query, Target
from memtrace.model.units import format_duration
from memtrace.render.diff import diff_as_csv, diff_as_json, diff_as_text
from memtrace.run import Run
from memtrace.sources.plan import Sampling

_REGRESSION_STATUS = 3
_EXAMPLES = """Give both runs the same work. Compare by names, as addresses and pids differ.

examples:
  memtrace diff before.data after.data
  memtrace diff before.data after.data --by app_line,member
  memtrace diff main.data branch.data --max-increase 10
  memtrace diff perf.data.old perf.data --by page_size --json
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES + options.KEYS_HINT
    parser.usage = "%(prog)s [OPTIONS] BEFORE AFTER"
    add = parser.add_argument
    add("before", type=values.word, metavar="BEFORE", help="a perf.data file")
    add("after", type=values.word, metavar="AFTER", help="another")
    add("--by", action="append", metavar="KEY[,KEY]", help="what to compare (default: sym)")
    add("-e", "--event", type=values.event, default="auto", help="only the events of this name")
    add("--comm", type=values.names, action="extend", default=[], help="only these commands")
    add("--filter", action="append", default=[], metavar="EXPR", help="only samples like this")
    add("--symfs", type=values.word, metavar="DIR", help="where the recorded binaries are")
    # fmt: off
    add("--max-increase", type=values.percentage, metavar="PERCENT",
        help="exit with status 3 if the waiting time, or the kernel's time on paging, grew by "
             "more than this share of BEFORE's CPU time, and by more than the error")
    # fmt: on
    options.add_output(parser)


def _read_recording(args: Namespace, path: str, keys: tuple[str, ...]) -> Result:
    target = Target(file=path, symfs=args.symfs, comms=tuple(args.comm))
    functions = (LINE_KEYS[key] for key in keys if key in LINE_KEYS)
    fields = tuple(dict.fromkeys((*grouped.counted_as(keys), *functions)))
    with Run(target, Sampling(args.event)) as run:
        grouped.check_weight_key(keys, run.source)
        current = Session(run, verbose=False, status=True, quiet=False)
        selection, places = options.filter_of(args), not (args.json or args.csv)
        info = current.start(Query(fields, selection, True, args.bucket, places=places, probe=True))
        if args.max_increase is not None and not run.probes:
            raise MemtraceError(
                f"--max-increase compares waiting, and {path} has no probes; record it with "
                "-e timer, and without --no-probe"
            )
        for key in keys:
            if reason := info.why_not(key):
                raise MemtraceError(f"cannot compare {key} in {path}: {reason}")
        tally = Tally(fields, args.max_rows)
        for batch in current:
            tally.add(batch.samples)
        current.conclude()
    rows = grouped.histogram_rows(tally)
    return Result(info, keys, rows, current.accounting, run.waiting(rows, current.accounting))


def _status(difference: ResultDiff, limit: float | None) -> int:
    """Apply --max-increase. A check that cannot be made is an error, so that it never passes."""
    if limit is None:
        return 0
    if not (change := difference.waiting):
        raise UsageError("--max-increase needs the CPU time, which --comm with --filter hides")
    if is_exceeded := change.exceeds(limit):
        what, growth = "the waiting", change.change_ns
    elif difference.paging_increase_ns > limit * change.before.cpu_ns:
        what, growth = "the kernel's time on paging", difference.paging_increase_ns
    elif is_exceeded is None:
        raise MemtraceError(
            "cannot apply --max-increase, as a run's waiting is unknown; give both more work"
        )
    else:
        return 0
    say(
        f"regression: {what} grew by {format_duration(growth)}, which is over {100 * limit:g}% of "
        f"the first run's {format_duration(change.before.cpu_ns)} of CPU time"
    )
    return _REGRESSION_STATUS


def run(args: Namespace) -> int:
    """Read both recordings, and print the comparison."""
    keys = parse_keys(",".join(args.by or ["sym"]))
    if args.before == args.after == "-":
        raise UsageError("only one recording can come from standard input")
    with open_output(args.output, args.before, args.after) as output:
        difference = ResultDiff(
            *(_read_recording(args, p, keys) for p in (args.before, args.after))
        )
        for name in difference.unpaired:
            warn(f"event {name} is in only one of the recordings, and is left out")
        if len({bool(side.waiting) for side in difference.sides.values()}) > 1:
            warn("only one of the recordings has probes, so shares are compared, and not waiting")
        with contextlib.suppress(BrokenPipeError):  # A pipe to head must not hide a regression.
            if args.json or args.csv:
                output.write(diff_as_json(difference) if args.json else diff_as_csv(difference))
            else:
                output.write_lines(diff_as_text(difference, args.top, output.width))
    return _status(difference, args.max_increase)

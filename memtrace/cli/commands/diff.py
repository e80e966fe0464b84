"""memtrace diff: compares the rows of two recordings, to show how their shares changed."""

from argparse import ArgumentParser, Namespace

from memtrace.analysis.diff import ResultDiff
from memtrace.analysis.result import Result
from memtrace.analysis.tally import Tally
from memtrace.cli import grouped, options, values
from memtrace.cli.output import open_output
from memtrace.cli.session import Session
from memtrace.cli.status import warn
from memtrace.model.errors import MemtraceError, UsageError
from memtrace.model.fields import parse_keys
from memtrace.model.query import Query, Target
from memtrace.render.diff import diff_as_csv, diff_as_json, diff_as_text
from memtrace.run import Run
from memtrace.sources.plan import Sampling

_EXAMPLES = """Addresses and pids differ from run to run; names and sizes compare better.

examples:
  memtrace diff before.data after.data --by page_size
  memtrace diff perf.data.old perf.data --by sym,mapping --json
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = f"{_EXAMPLES}\n{options.keys_help()}"
    add = parser.add_argument
    add("before", type=values.word, metavar="BEFORE", help="a perf.data file")
    add("after", type=values.word, metavar="AFTER", help="another")
    add("--by", action="append", metavar="KEY[,KEY]", help="what to compare (default: sym)")
    add("-e", "--event", type=values.event, default="auto", help="only the events of this name")
    add("--comm", type=values.names, action="extend", default=[], help="only these commands")
    add("--filter", action="append", default=[], metavar="EXPR", help="only samples like this")
    add("--symfs", type=values.word, metavar="DIR", help="where the recorded binaries are")
    options.add_output(parser)


def _read_recording(args: Namespace, path: str, keys: tuple[str, ...]) -> Result:
    target = Target(file=path, symfs=args.symfs, comms=tuple(args.comm))
    fields = grouped.counted_as(keys)
    with Run(target, Sampling(args.event)) as run:
        grouped.check_weight_key(keys, run.source)
        current = Session(run, verbose=False, status=True, quiet=False)
        selection, places = options.filter_of(args), not (args.json or args.csv)
        info = current.start(Query(fields, selection, True, args.bucket, places=places))
        for key in keys:
            if reason := info.why_not(key):
                raise MemtraceError(f"cannot compare {key} in {path}: {reason}")
        tally = Tally(fields, args.max_rows)
        for batch in current:
            tally.add(batch.samples)
        current.conclude()
    return Result(info, keys, grouped.histogram_rows(tally), current.accounting)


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
        if args.json or args.csv:
            output.write(diff_as_json(difference) if args.json else diff_as_csv(difference))
        else:
            output.write_lines(diff_as_text(difference, args.top, output.width))
    return 0

"""memtrace hist: prints a histogram by any keys. In a live run, BPF does the counting."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from memtrace.analysis.tally import Tally
from memtrace.cli import grouped, options, values
from memtrace.cli.output import open_output, partial_result_error
from memtrace.cli.session import session
from memtrace.model.fields import parse_keys
from memtrace.model.query import Query
from memtrace.model.stream import Accounting
from memtrace.model.text import evict_names
from memtrace.render.table import Style

_EXAMPLES = """examples:
  sudo memtrace hist --by page_size -p 1234 --duration 5
  sudo memtrace hist --by comm,node --interval 1
  sudo memtrace hist --by weight -e faults -- ./program
  memtrace hist --by phys_page --bucket 2M -i perf.data
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES + options.KEYS_HINT
    add = parser.add_argument
    add("--by", action="append", required=True, metavar="KEY[,KEY]", help="what to count by")
    add("--interval", type=values.seconds, metavar="SECONDS", help="print one for each interval")
    options.add_target(parser)
    options.add_sampling(parser)
    options.add_fields(parser, on=False)
    options.add_output(parser, top=40, folded=True)


def run(args: Namespace) -> int:
    """Count the samples, and print one histogram at the end or one for each --interval."""
    keys = parse_keys(",".join([*args.by, "stack"] if args.stacks or args.folded else args.by))
    keys = grouped.with_site(args, keys)
    fields = grouped.counted_as(keys)
    weight = args.weight or "local_weight" in keys
    selection, places = options.filter_of(args), grouped.shows_places(args)
    query = Query(fields, selection, weight, args.bucket, interval=args.interval, places=places)
    query = replace(query, probe=grouped.probes(args, (*keys, *selection.fields)))
    target = options.target_of(args, claims_stdout=grouped.claims_stdout(args))
    with (
        open_output(args.output, target.file, grows=bool(args.interval)) as output,
        session(args, target) as current,
    ):
        grouped.check_weight_key(keys, current.run.source)
        grouped.lower_row_cap(args, current.run.source, bool(target.file))
        info = current.start(query, (*keys, "local_weight") if args.weight else keys)
        grouped.check_order(args, current.run)
        tally, counts, interval = Tally(fields, args.max_rows), Accounting(), 0

        def show() -> None:
            rows = grouped.histogram_rows(tally)
            result = grouped.result_of(args, current.run, info, keys, rows, counts)
            result = replace(result, interval=interval or None)
            grouped.show(args, result, output, Style(histogram=True))
            if target.file in (None, "-") or not output.replaces:
                output.publish()

        for batch in current:
            tally.add(batch.samples)
            counts.add(batch.accounting)
            if args.interval and batch.ends_interval:
                interval += 1
                show()
                interval += batch.skipped_intervals
                tally, counts = Tally(fields, args.max_rows), Accounting()
                evict_names(batch.time)
        if output.replaces and current.run.is_cut_short:
            raise partial_result_error(args.output)
        if not args.interval:
            show()
    return current.run.exit_status

"""`memtrace wss`: estimate how much memory the target really uses, as a working-set curve."""

import json
from argparse import ArgumentParser, Namespace

from memtrace.analysis.wss import counts
from memtrace.analysis.wss.working_set import MAX_MAPPINGS
from memtrace.cli import options, values
from memtrace.cli.output import names_stdout, open_output, partial_result_error
from memtrace.cli.session import session
from memtrace.cli.sizing import WorkingSetCollector
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Query
from memtrace.model.text import printable
from memtrace.render.export import json_head
from memtrace.render.heading import accounting_line, comment, source_line
from memtrace.render.wss.json import as_json
from memtrace.render.wss.text import as_text

# The estimate depends on pages that are sampled twice. Their number grows with the rate squared.
TIMER_HZ = 9973
_FIRST_INTERVAL = 0.05  # seconds; a short program's smaps must be read before it exits
_EXAMPLES = f"""How many bytes take 50, 90 and 99% of the time at accesses. Ten seconds of one
busy thread are enough for about 1 GB, and four times the memory takes twice as
long. The timer runs at {TIMER_HZ} Hz here, so give `record` that rate too.

examples:
  sudo memtrace wss -p 1234 --duration 10
  sudo memtrace wss --bucket 2M --comm postgres --duration 30
  memtrace wss -i perf.data --json
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    options.add_target(parser)
    options.add_sampling(parser, timer_hz=TIMER_HZ)
    add = parser.add_argument_group("output").add_argument
    # fmt: off
    add("--bucket", type=values.power_of_two("64", "1G"), default=4096, metavar="SIZE",
        help="count memory in blocks of this size (default: 4K)")
    add("--top", type=values.number(0, MAX_MAPPINGS), default=5, metavar="N",
        help=f"mappings in the table; 0 for up to {MAX_MAPPINGS} (default: %(default)s)")
    # fmt: on
    add("--json", action="store_true", help="the curves, as JSON")
    options.add_output_file(add)


def run(args: Namespace) -> int:
    """Sample or read, and print the curve."""
    target = options.target_of(args, claims_stdout=args.json and names_stdout(args.output))
    with open_output(args.output, target.file) as output, session(args, target) as current:
        fields = (*counts.FIELDS, "tid", "time")
        interval = None if target.file else _FIRST_INTERVAL
        query = Query(fields, options.filter_of(args), weight=True, each=True, interval=interval)
        info = current.start(query.with_backoff(halve_at=()))
        collector = WorkingSetCollector(info, bool(target.file), args.bucket)
        if collector.obstacle:
            raise MemtraceError(f"cannot tell a working set: {collector.obstacle}")
        for batch in current:
            collector.add(batch)
        if output.replaces and current.run.is_cut_short:
            raise partial_result_error(args.output)
        result = collector.estimate(0 if args.json else args.top)
        if args.json:
            document = json_head(info) | as_json(result, collector.caches)
            document["accounting"] = current.accounting.as_json()
            output.write_lines([json.dumps(document, indent=1)])
        else:
            head = [source_line(info), accounting_line(current.accounting)]
            if result.event and len(info.events) > 1:
                head.append(f"The curve is that of event '{printable(result.event)}'.")
            output.write_lines(line for text in head for line in comment(text, output.width))
            lines = as_text(result, info.source, collector.caches, output.width)
            output.write_lines(["", *lines])
    return current.run.exit_status

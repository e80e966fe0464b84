"""memtrace types: prints the layouts of the hottest types, with each member's samples."""

import json
from argparse import ArgumentParser, Namespace

from memtrace.analysis.types import FIELDS, TypeCounts
from memtrace.cli import grouped, options, values
from memtrace.cli.output import names_stdout, open_output, partial_result_error
from memtrace.cli.session import session
from memtrace.model.query import Query
from memtrace.render import waiting
from memtrace.render.export import json_head
from memtrace.render.heading import accounting_line, comment, source_line
from memtrace.render.types import text
from memtrace.render.types.json import as_json

_EXAMPLES = """The program needs debug information: -g, or its debug package.

examples:
  sudo memtrace types -p 1234 --duration 10
  sudo memtrace types --order wait -- ./program
  memtrace types -i perf.data --filter 'type == dictEntry' --json
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    options.add_target(parser)
    options.add_sampling(parser)
    add = parser.add_argument_group("output").add_argument
    # fmt: off
    add("--top", type=values.number(0), default=10, metavar="N",
        help="types to print; 0 for all (default: %(default)s)")
    # fmt: on
    options.add_order(add, "types")
    add("--json", action="store_true", help="all types, as JSON")
    options.add_output_file(add)
    parser.set_defaults(weight=True)


def run(args: Namespace) -> int:
    """Sample a target or read a recording, and print the types."""
    claims_stdout = args.json and names_stdout(args.output)
    target = options.target_of(args, claims_stdout=claims_stdout)
    query = Query(FIELDS, options.filter_of(args), True, probe=grouped.probes(args, ()))
    with open_output(args.output, target.file) as output, session(args, target) as current:
        info = current.start(query, ["type"])
        grouped.check_order(args, current.run)
        counted = TypeCounts()
        for batch in current:
            counted.add(batch.samples)
        if output.replaces and current.run.is_cut_short:
            raise partial_result_error(args.output)
        profiles = counted.profiles(info, args.order == "wait")
        estimate = current.run.waiting(counted.rows(), current.accounting)
        if args.json:
            document = json_head(info) | {"memory": waiting.as_json(estimate)}
            document |= as_json(profiles) | {"accounting": current.accounting.as_json()}
            output.write_lines([json.dumps(document)])
        else:
            head = waiting.head_lines(estimate)
            head += [source_line(info), accounting_line(current.accounting)]
            output.write_lines(line for each in head for line in comment(each, output.width))
            for profile in profiles:
                output.write_lines(text.as_text(info, profile, args.top, output.width))
    return current.run.exit_status

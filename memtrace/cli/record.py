"""memtrace record: write samples to a perf.data file."""

import contextlib
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from memtrace.cli import listing, options, values
from memtrace.cli.session import session
from memtrace.cli.status import say
from memtrace.kernel.privilege import sudo_user
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Query
from memtrace.model.units import format_size
from memtrace.perfdata.writer import Writer

_ALWAYS = ("event", "time", "period", "pid", "tid", "cpu", "ip", "cpumode", "attribution_code")
_EXAMPLES = """examples:
  sudo memtrace record --phys-data --data-page-size -- ./program
  sudo memtrace record -e faults --filter 'page_size == 4K' -p 1234 --duration 10
  sudo memtrace record -o - -- ./program | memtrace script -i -
  memtrace record -i perf.data --comm server -o server.data
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "-o",
        "--output",
        type=values.word,
        default=options.DEFAULT_FILE,
        metavar="FILE",
        help="where to write; - for stdout (default: %(default)s). An old one is kept as FILE.old",
    )
    parser.add_argument("--all-cgroups", action="store_true", help="record each sample's cgroup")
    options.add_target(parser)
    options.add_sampling(parser)
    options.add_fields(parser)


def _fields(args: Namespace) -> tuple[str, ...]:
    """From another file, all that it has, less what --no-data and --no-weight take away."""
    asked = (*listing.flagged_fields(args), *["cgroup_id"] * args.all_cgroups)
    if args.input:
        asked += ("phys_addr", "page_size", "code_page_size", "frames", "cgroup_id", "txn")
    return tuple(dict.fromkeys((*_ALWAYS, *asked)))


def run(args: Namespace) -> int:
    """Sample until the run ends."""
    query = Query(_fields(args), options.filter_of(args), args.weight, each=True, recording=True)
    target = options.target_of(args, claims_stdout=args.output in ("-", "/dev/stdout"))
    implied = ("addr", "data_src", "local_weight", "ins_lat", "retire_lat")
    with session(args, target) as current:
        info = current.start(query, [n for n in listing.flagged_fields(args) if n not in implied])
        if reason := info.why_not("time"):
            raise MemtraceError(f"cannot copy samples that have no time: {reason}")
        info = replace(info, fields=info.fields.intersection(query.fields))
        with contextlib.closing(Writer(args.output, info, sudo_user(), not target.file)) as writer:
            for batch in current:
                writer.write(
                    batch, info.build_ids if target.file else current.run.namer.build_ids()
                )
            writer.finish()
    say(f"wrote {writer.samples:,} samples to {writer.name} ({format_size(writer.size)})")
    return current.run.exit_status

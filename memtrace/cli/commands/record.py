"""memtrace record: writes samples to a perf.data file, from a live run or from another file."""

import contextlib
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from memtrace.cli import options, values
from memtrace.cli.output import names_stdout, partial_result_error
from memtrace.cli.session import session
from memtrace.cli.status import say
from memtrace.kernel.privilege import sudo_user
from memtrace.model.errors import MemtraceError
from memtrace.model.fields import SAMPLED
from memtrace.model.perf.attr import Flag
from memtrace.model.query import LATE_HALVING_TIMES, Query
from memtrace.model.stream import Batch, Event
from memtrace.model.units import format_size
from memtrace.model.waiting import OPTIONAL_PROBE_FIELDS, PROBE_FIELDS
from memtrace.perfdata.writer import PerfDataWriter
from memtrace.render.heading import allocation_lines
from memtrace.symbolize.buildid.cache import caches

_ON_BY_DEFAULT = ("-d", "-W")
_ACCOUNTING_SECONDS = 0.1  # how often the counts of filtered and lost samples are stored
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
    parser.add_argument(
        "-N",
        "--no-buildid-cache",
        action="store_true",
        help="keep no copy of the sampled binaries and perf maps in ~/.debug",
    )
    options.add_target(parser)
    options.add_sampling(parser)
    options.add_fields(parser)


def _fields(args: Namespace) -> tuple[str, ...]:
    """Return the fields to store. From a file, keep all but what --no-data and --no-weight drop."""
    flagged = options.flagged_fields(args)
    return tuple(
        name
        for name, sampled in SAMPLED.items()
        if name in flagged
        or sampled.option == ""
        or (args.input and sampled.option not in _ON_BY_DEFAULT and name != "id")
    )


def _with_monotonic_clock(event: Event) -> Event:
    """Mark an event's timestamps as CLOCK_MONOTONIC, so that perf can match them to a jitdump."""
    flags = event.attr.flags | Flag.USE_CLOCKID
    return replace(event, attr=replace(event.attr, flags=flags, clockid=time.CLOCK_MONOTONIC))


def run(args: Namespace) -> int:
    """Write batches until the run ends."""
    query = Query(_fields(args), options.filter_of(args), args.weight, each=True, recording=True)
    target = options.target_of(args, claims_stdout=names_stdout(args.output))
    flagged = set(options.flagged_fields(args)) - {"folio_size"}  # That one is best effort.
    requested = [n for n in SAMPLED if n in flagged and SAMPLED[n].option not in _ON_BY_DEFAULT]
    with session(args, target) as current:
        if args.probe and args.data and args.weight and current.run.source.has_probes:
            # A file's probes have been evaluated already, so their fields are only copied.
            optional = (*OPTIONAL_PROBE_FIELDS, "page_size", "rss_bound")
            fields = (*query.fields, *PROBE_FIELDS, *optional, "footprint", "access_traits")
            query = replace(query, fields=fields, probe=not target.file)
        if not (target.file or current.run.source.uses_pmu):  # PMU counts are costly to read.
            query = replace(query, interval=_ACCOUNTING_SECONDS)
        if not names_stdout(args.output):  # Whoever reads a pipe may be waiting for the samples.
            query = query.with_backoff()
        info = current.start(replace(query, halve_at=LATE_HALVING_TIMES), requested)
        if reason := info.why_not("time"):
            raise MemtraceError(f"cannot copy samples that have no time: {reason}")
        info = replace(info, fields=info.fields.intersection(query.fields))
        archiver = (
            current.run.origin.symbolizer.archiver
        )  # None for a file, whose build ids are copied
        if archiver:
            archiver.caches = [] if args.no_buildid_cache else caches()
            info.events = [_with_monotonic_clock(event) for event in info.events]
        build_ids = archiver.build_ids if archiver else info.build_ids
        with contextlib.closing(
            PerfDataWriter(args.output, info, sudo_user(), target.file)
        ) as writer:
            for batch in current:
                if archiver:
                    batch.records = archiver.add_build_ids(batch.records)
                writer.write(batch, build_ids)
            if writer.replaces and current.run.is_cut_short:
                raise partial_result_error(args.output)
            if archiver:
                archiver.finish()
                writer.write(Batch(), build_ids)
            writer.finish()
    for line in allocation_lines(info):
        say(line)
    say(f"wrote {writer.samples:,} samples to {writer.name} ({format_size(writer.size)})")
    return current.run.exit_status

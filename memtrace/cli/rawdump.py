"""memtrace report -D: prints one row per sample, in the format of `perf mem report -D`."""

from argparse import Namespace

from memtrace.cli import listing, options
from memtrace.cli.status import warn
from memtrace.model.errors import MemtraceError
from memtrace.render.perf.rawdump import COLUMNS, OPTIONAL, RawDump


def run(args: Namespace) -> int:
    """Print a row for each sample."""
    requested = options.flagged_fields(args)
    optional = tuple(name for name in OPTIONAL if name in requested)
    disabled = {"addr", "data_src", "local_weight"}.difference(requested)
    with listing.listing(args, reads_file=bool(args.subcommand)) as current:
        info, attrs = current.start((*(n for n in COLUMNS if n not in disabled), *optional))
        for name in optional:
            if reason := info.why_not(name):
                raise MemtraceError(f"cannot print {OPTIONAL[name]}: {reason}")
        if args.data and (reason := info.why_not("addr")):
            warn(f"ADDR will be 0x0: {reason}")
        dump = RawDump(attrs, optional, args.separator, args.hide_unresolved)
        current.print(dump.text, dump.heading)
    return current.session.run.exit_status

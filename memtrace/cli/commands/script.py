"""memtrace script: prints one line per sample, in the format of `perf script`."""

import textwrap
from argparse import ArgumentParser, Namespace

from memtrace.cli import listing, options
from memtrace.model.errors import MemtraceError
from memtrace.model.perf.attr import TYPE_RAW, Attr, Sample
from memtrace.model.stream import Info
from memtrace.render.perf.script import (
    COLUMNS,
    MEMORY,
    PLAIN,
    FieldChoice,
    Script,
    columns_for,
)

_EXAMPLES = """examples:
  memtrace script -F comm,event,phys_addr,data_page_size
  memtrace script -i other.data -F +addr,-period
  sudo memtrace script -e faults -F time,addr,weight -- ./program
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = (
        f"{_EXAMPLES}\nfields:\n{textwrap.indent(textwrap.fill(' '.join(COLUMNS)), '  ')}"
    )
    parser.add_argument(
        "-F",
        "--fields",
        action="append",
        metavar="FIELD[,FIELD]",
        help="the fields to print; or +FIELD and -FIELD, to change the default",
    )
    parser.add_argument(
        "-G", "--hide-call-graph", action="store_true", help="leave out a file's call stacks"
    )
    listing.configure(parser, short_freq=False)
    parser.set_defaults(data=None, weight=None)  # None tells the default from -d or -W.


def _fields_from_flags(args: Namespace) -> set[str]:
    columns = options.flagged_fields(args)
    columns += ("alloc_site",) if "alloc_origin" in columns else ()
    return {name for name in COLUMNS if COLUMNS[name] in columns}


def _default_fields(args: Namespace, current: listing.SampleListing) -> set[str]:
    """For a file, use perf's defaults. For a live run, print everything that is sampled."""
    run = current.session.run
    defaults = set(PLAIN)
    if current.is_live:
        defaults |= {"addr", "data_src", "weight", "ins_lat"}
    elif run.source.uses_pmu or any(attr.type == TYPE_RAW for attr in run.origin.attrs):
        defaults |= MEMORY
    if args.data is False:
        defaults -= {"addr", "data_src"}
    if args.weight is False:
        defaults -= {"weight", "ins_lat"}
    return defaults | _fields_from_flags(args)


def _why_not(name: str, info: Info, attrs: dict[str, Attr]) -> str | None:
    """Say why a field is unavailable. memtrace always records a data_src, even if it is N/A."""
    if name == "data_src" and any(attr.sample_type & Sample.DATA_SRC for attr in attrs.values()):
        return None
    return info.why_not(COLUMNS[name])


def run(args: Namespace) -> int:
    """Print the samples."""
    choice = FieldChoice.parse(",".join(args.fields).lower()) if args.fields else FieldChoice()
    with listing.listing(args) as current:
        run = current.session.run
        fields = choice.fields(_default_fields(args, current))
        has_faults = run.source.shows_faults or any(attr.counts_faults for attr in run.origin.attrs)
        is_recorded = any(attr.sample_type & Sample.CALLCHAIN for attr in run.origin.attrs)
        stacks = (args.stacks or (is_recorded and "ip" in fields)) and not args.hide_call_graph
        info, attrs = current.start(columns_for(fields, has_faults, stacks))
        required = choice.named | _fields_from_flags(args) & fields - {"data_src", "ins_lat"}
        for name in COLUMNS:
            if name in required and (reason := _why_not(name, info, attrs)):
                raise MemtraceError(f"cannot print {name}: {reason}")
        if stacks and (reason := info.why_not("frames")):
            raise MemtraceError(f"cannot print call stacks: {reason}")
        fields = required | {name for name in fields if not info.why_not(COLUMNS[name])}
        current.print(Script(fields, attrs, has_faults, run.resolve if stacks else None).text)
    return run.exit_status

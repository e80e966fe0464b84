"""The options that commands share.

Each `add_*` function declares a group of options. Each `*_of` function converts the parsed values
into the object that the lower layers take.
"""

import argparse
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from memtrace.analysis.tally import MAX_ROWS, MAX_TIMER_ROWS
from memtrace.capture.limits import MAP_ENTRIES, MAX_MAP_ENTRIES, Limits
from memtrace.cli import values
from memtrace.model.errors import UsageError
from memtrace.model.fields import FIELDS, SAMPLED
from memtrace.model.filter import Filter
from memtrace.model.filter_parser import parse_filter
from memtrace.model.program.allocations import MAX_BLOCKS, MAX_BLOCKS_LIMIT
from memtrace.model.query import Target
from memtrace.model.sources import event_choices
from memtrace.sources.plan import Sampling

DEFAULT_FILE = "perf.data"
KEYS_HINT = "\n`memtrace help keys` lists the keys.\n"


class DefaultCap(int):
    """Marks a default of --max-rows, so that it can be told from the same number typed."""


# fmt: off
_NO_TARGET = """With no target, a live run samples the whole system. Without --duration or a
command, it goes on until Ctrl-C."""


def add_target(parser: ArgumentParser, files: bool = True) -> None:
    """Add the options that choose what to profile and for how long. `files` adds -i."""
    parser.usage = "%(prog)s [OPTIONS] [-- COMMAND]"
    add = parser.add_argument_group("target", _NO_TARGET).add_argument
    add("-p", "--pid", type=values.pids, nargs="?", const="", action="extend", default=[],
        metavar="PID[,PID]", help="these processes, with their threads and descendants")
    add("--tid", type=values.ids, action="extend", default=[], metavar="TID[,TID]",
        help="these threads")
    add("--comm", type=values.names, action="extend", default=[], metavar="NAME[,NAME]",
        help="threads or processes of this name")
    add("--cgroup", type=values.word, metavar="PATH", help="this cgroup (v2) and those below it")
    add("-C", "--cpu", type=values.cpus, default=frozenset(), metavar="CPUS",
        help="these CPUs, such as 0-3,8")
    add("-a", "--all-cpus", action="store_true", help="the whole system")
    add("--duration", type=values.seconds, metavar="SECONDS", help="stop after this long")
    add("--as-root", action="store_true", help="under sudo, run COMMAND as root, not as you")
    parser.set_defaults(input=None, symfs=None)
    if files:
        add("-i", "--input", type=values.word, metavar="FILE",
            help="read a perf.data file (- for stdin); other targets then filter it")
        add("--symfs", type=values.word, metavar="DIR", help="where that file's binaries are")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND",
        help="launch and sample this; beside another target, it only sets the length")


def add_sampling(parser: ArgumentParser, short_freq: bool = True,
                 timer_hz: int = Sampling.timer_hz) -> None:
    """Add the options for the source, the rate and the filter. `short_freq` makes -F --freq."""
    parser.set_defaults(timer_hz=timer_hz)
    group = parser.add_argument_group("sampling")
    add = group.add_argument
    add("-e", "--event", type=values.event, action="append", metavar="SOURCE",
        help=f"{', '.join(event_choices())} (default: auto)")
    add("-t", "--type", type=values.ops, default=Sampling.ops, metavar="load,store",
        help="which accesses (default: both)")
    add("--ldlat", type=values.number(0, 65535, "cycles"), metavar="CYCLES",
        help="hardware: the shortest load latency to sample")
    add_rate = group.add_mutually_exclusive_group().add_argument
    add_rate("-c", "--count", type=values.number(1), dest="period", metavar="PERIOD",
             help="take one sample in this many events (timer: nanoseconds)")
    add_rate(*(["-F", "--freq"] if short_freq else ["--freq"]), type=values.number(1, unit="hz"),
             metavar="HZ", help=f"take this many samples a second (timer default: {timer_hz})")
    add_level = group.add_mutually_exclusive_group().add_argument
    add_level("--all-user", action="store_true", help="only what user code does")
    add_level("--all-kernel", action="store_true", help="only what the kernel does")
    add("--filter", action="append", default=[], metavar="EXPR",
        help="keep only samples such as 'page_size == 4K, sym == dictFind'")
    add("--no-probe", action="store_false", dest="probe",
        help="timer: do not time reads to estimate the wait for memory")
    # The first entry parses the option (see arguments.py), and the second shows it in --help.
    add("--allocations", type=values.block_size, help=argparse.SUPPRESS)
    add("--allocations[=MIN_SIZE]", action="store_const", const=0, dest="allocations",
        help="probe the allocator, to name the owner of each block (of at least this size); "
        "that slows each of the target's calls")
    add("--max-blocks", type=values.number(1, MAX_BLOCKS_LIMIT), default=MAX_BLOCKS, metavar="N",
        help="live blocks that --allocations can track (default: %(default)s)")
    add("--map-entries", type=values.number(1, MAX_MAP_ENTRIES), metavar="N",
        help=f"rows that the kernel can count between drains (default: at most {MAP_ENTRIES})")
    add("--ring-size", type=values.power_of_two("4K", "1G"), metavar="SIZE",
        help="size of each CPU's perf buffers")
    add("-v", "--verbose", action="store_true", help="print the attrs of the events")


def add_fields(parser: ArgumentParser, on: bool = True) -> None:
    """Add the options for what each sample carries. `on` is the default for -d and -W."""
    add = parser.add_argument_group("fields").add_argument
    default = " (default)" if on else ""
    add("-d", "--data", action="store_true", default=on, help="data address and source" + default)
    add("--no-data", action="store_false", dest="data", default=on, help="neither of them")
    add("-W", "--weight", "-l", "--cost", action="store_true", default=on,
        help="latency, a fault's duration, or the timer's probes" + default)
    add("--no-weight", action="store_false", dest="weight", default=on, help="no weight")
    add("--phys-data", action="store_true", help="physical data address")
    add("--data-page-size", action="store_true", help="size of the data's page")
    add("--code-page-size", action="store_true", help="size of the code's page")
    add("-g", action="store_true", dest="stacks", help="call stacks")


def add_stacks(parser: ArgumentParser, implied: bool) -> None:
    """Add -g, for a command that chooses its own fields.

    The other field options are accepted and ignored, since the command turns them on anyway.
    Pass `implied=False` if the command defines its own --phys-data.
    """
    add = parser.add_argument
    add("-g", action="store_true", dest="stacks", help="name callers")
    add("-d", "--data", "-W", "--weight", "--data-page-size", *(["--phys-data"] if implied else []),
        action="store_true", dest="implied", help=argparse.SUPPRESS)


def add_output_file(add: Callable[..., object]) -> None:
    """Add -o, through the `add_argument` of a group."""
    add("-o", "--output", type=values.word, metavar="FILE", help="write here, not to stdout")


def add_order(add: Callable[..., object], what: str) -> None:
    """Add --order, through the `add_argument` of a group."""
    add("--order", type=values.one_of("order", ("overhead", "wait")), default="overhead",
        metavar="{overhead,wait}", help=f"what to sort the {what} by (default: %(default)s)")


def add_output(parser: ArgumentParser, top: int = 20, folded: bool = False) -> None:
    """Add the options of a table of grouped rows. `folded` adds --folded and --order."""
    group = parser.add_argument_group("output")
    add = group.add_argument
    add("--top", type=values.number(0), default=top, metavar="N",
        help="rows in a table; 0 for all (default: %(default)s)")
    add_format = group.add_mutually_exclusive_group().add_argument
    add_format("--json", action="store_true", help="all rows, as JSON")
    add_format("--csv", action="store_true", help="all rows, as CSV")
    if folded:
        add_format("--folded", action="store_true",
                   help="call stacks for flame-graph tools; implies -g")
        add_order(add, "rows")
    add_output_file(add)
    add("--bucket", type=values.power_of_two("1", "1024T"), default=0, metavar="SIZE",
        help="make `page` and `phys_page` blocks of this size")
    add("--max-rows", type=values.number(1), default=DefaultCap(MAX_ROWS), metavar="N",
        help="past this many rows, fold the rarest into one (default: %(default)s; "
        f"{MAX_TIMER_ROWS} for the timer)")


# fmt: on


def keys_help() -> str:
    """Return the text of `memtrace help keys`."""
    lines = ["keys:"]
    for entry in FIELDS.values():
        if entry.title:
            also = f" (also {', '.join(entry.aliases)})" if entry.aliases else ""
            first, indent = f"  {entry.name:16}", " " * 18
            lines += textwrap.wrap(
                entry.help + also, 80, initial_indent=first, subsequent_indent=indent
            )
    return "\n".join(lines)


def target_of(args: Namespace, reads_file: bool = False, claims_stdout: bool = False) -> Target:
    """Build the Target.

    With `reads_file`, the default target is perf.data, and -C alone selects among its CPUs.
    `claims_stdout` sends a launched command's stdout to stderr, to keep ours machine-readable.
    """
    is_live = any((args.pid, args.tid, args.comm, args.cgroup, args.all_cpus, args.command))
    if args.all_cpus and (args.pid or args.tid):
        raise UsageError("-a is the whole system; drop it, or drop -p and --tid")
    file = args.input or (DEFAULT_FILE if reads_file and not is_live else None)
    if args.symfs and not file:
        raise UsageError("--symfs is for the binaries of a recording; give one with -i")
    return Target(
        pids=tuple(dict.fromkeys(args.pid)),
        tids=tuple(dict.fromkeys(args.tid)),
        comms=tuple(args.comm),
        cgroup=args.cgroup,
        cpus=args.cpu,
        system=args.all_cpus,
        command=tuple(args.command),
        as_root=args.as_root,
        command_output_to_stderr=claims_stdout,
        duration=args.duration,
        file=file,
        symfs=args.symfs,
    )


def sampling_of(args: Namespace) -> Sampling:
    """Build the Sampling from the options of `add_sampling`."""
    event = ",".join(dict.fromkeys(args.event or ["auto"]))
    rate = (args.ldlat, args.period, args.freq)
    levels = (not args.all_kernel, not args.all_user)
    return Sampling(
        event, args.type, *rate, *levels, timer_hz=args.timer_hz, allocations=args.allocations
    )


def flagged_fields(args: Namespace) -> tuple[str, ...]:
    """Return the sampled fields that -d, -W, --phys-data and similar options ask for."""
    given = {
        "-d": args.data,
        "-W": args.weight,
        "--phys-data": args.phys_data,
        "--data-page-size": args.data_page_size,
        "--code-page-size": args.code_page_size,
        "-g": args.stacks,
        "--allocations": args.allocations is not None,
        "--all-cgroups": getattr(args, "all_cgroups", False),
    }
    return tuple(name for name, sampled in SAMPLED.items() if given.get(sampled.option or ""))


def limits_of(args: Namespace) -> Limits:
    """Build the Limits from --map-entries, --ring-size and --max-blocks."""
    return Limits(args.map_entries, args.ring_size, args.max_blocks)


def filter_of(args: Namespace) -> Filter:
    """Combine all the --filter options into one Filter that requires each of them."""
    return Filter(tuple(clause for text in args.filter for clause in parse_filter(text).clauses))

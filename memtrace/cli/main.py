"""The command line's entry point: dispatches to a subcommand, and reports errors.

Each subcommand is a module in `commands/` with `configure(parser)` and `run(args)`. Only the one
that runs is imported. Every expected failure becomes one message on stderr and an exit status.
"""

import argparse
import contextlib
import copy
import gc
import importlib
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

from memtrace.cli import streams
from memtrace.kernel import caller
from memtrace.model.errors import MemtraceError, NotPrivileged, UsageError, unknown_name
from memtrace.model.text import printable

COMMANDS = {
    "report": "the perf-mem-like report, by default of perf.data",
    "hist": "a histogram, counted in the kernel",
    "record": "write samples to a perf.data file",
    "script": "print a line for each sample",
    "dump": "print every field of each sample",
    "advise": "say what to change: huge pages, placement, sharing, churn",
    "types": "print the hottest types, member by member",
    "heatmap": "draw address against time",
    "wss": "estimate how much of the memory is hot",
    "diff": "compare the CPU time and the waiting of two recordings",
    "top": "watch processes, mappings and pages live",
    "serve": "publish counts for Prometheus",
    "doctor": "say which sources and fields work here",
    "help": "describe a subcommand; `help keys` lists the keys",
}
_EXAMPLES = """examples:
  sudo memtrace -- ./program             does it wait for memory, and where?
  sudo memtrace -p 1234 --duration 10    the same for a running process
  sudo memtrace advise -- ./program      what to change, and the likely gain
  sudo memtrace record -o a.data -- ./program
  memtrace diff a.data b.data            did a change help?
"""


class _OptionParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")

    def format_help(self) -> str:
        """Put the epilog, which has the examples, before the long list of options."""
        reordered = copy.copy(self)
        reordered.description = f"{self.description}\n\n{self.epilog or ''}".rstrip()
        reordered.epilog = None
        return argparse.ArgumentParser.format_help(reordered)


def build_parser(name: str | None) -> argparse.ArgumentParser:
    """Build the parser of a subcommand, or for None that of plain `memtrace`."""
    parser = _OptionParser(
        prog=f"memtrace {name or ''}".strip(),
        description=name and COMMANDS[name][0].upper() + COMMANDS[name][1:] + ".",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if name == "help":
        parser.epilog = "examples:\n  memtrace help advise\n  memtrace help keys"
        parser.add_argument("topic", nargs="?", default="", help="a subcommand, or `keys`")
        parser.set_defaults(run=_print_help)
        return parser
    module = importlib.import_module(f"memtrace.cli.commands.{name or 'report'}")
    parser.set_defaults(run=module.run, subcommand=name)
    module.configure(parser)
    if not name:
        listing = "".join(f"\n  {command:9}{summary}" for command, summary in COMMANDS.items())
        parser.usage = "memtrace [OPTIONS] [-- COMMAND]\n       memtrace SUBCOMMAND [OPTIONS] ..."
        parser.description = "Show which code waits for memory, on which data, and what to change."
        parser.epilog = f"{_EXAMPLES}\nsubcommands:{listing}"
        parser.add_argument("--version", action="store_true", help="print the version")
    return parser


def _print_help(args: argparse.Namespace) -> int:
    """Run `memtrace help [TOPIC]`."""
    topic = args.topic.strip().lower().replace("memtop", "top")
    if topic in ("keys", "key"):
        print(importlib.import_module("memtrace.cli.options").keys_help())
    elif topic in COMMANDS or not topic:
        build_parser(topic or None).print_help()
    else:
        raise UsageError(unknown_name("help topic", topic, [*COMMANDS, "keys"]))
    return 0


def _subcommand_named(word: str) -> str | None:
    """Match a subcommand in any case, unless there is a program with exactly that spelling."""
    name = word.lower()
    return name if name in COMMANDS and (name == word or not shutil.which(word)) else None


def _reject_recording(word: str, args: argparse.Namespace) -> None:
    """Raise UsageError if the command to launch is really a recording that lacks its -i or -o."""
    is_recording = bool(word == "-" or re.search(r"\.data(\.old)?$", word))
    is_recording = is_recording and not shutil.which(word)
    if not is_recording and os.path.isfile(word):
        with contextlib.suppress(OSError), open(word, "rb") as file:
            is_recording = file.read(8) in (b"PERFILE2", b"2ELIFREP")
    if not is_recording:
        return
    quoted = shlex.quote(word)
    if args.subcommand in ("top", "serve"):
        raise UsageError(f"{args.subcommand} is only live; try memtrace report -i {quoted}")
    hint = f"to read it, give -i {quoted}"
    if args.subcommand == "record":
        hint = f"to write it, give -o {quoted}; {hint}"
    raise UsageError(f"{word} is not a command; {hint}")


def _check_command(program: str, args: argparse.Namespace) -> None:
    """As in perf, a command to launch needs no `--`. But a bare word is often a typing mistake."""
    _reject_recording(program, args)
    if shutil.which(program):
        return
    if program.isdigit():
        raise UsageError(f"stray number {program}; join pids with commas, as in -p 12,34")
    import difflib

    nearest = difflib.get_close_matches(program.lower(), COMMANDS, n=1)
    if nearest and not args.subcommand:
        raise UsageError(f"unknown command {program!r}; did you mean '{nearest[0]}'?")


def _parse(argv: list[str]) -> argparse.Namespace:
    from memtrace.cli.arguments import parse  # It imports numpy, which `run` must configure first.

    separator = argv.index("--") if "--" in argv else len(argv)
    options, rest = argv[:separator], argv[separator:]
    if name := _subcommand_named(options[0]) if options else None:
        del options[0]
    args = parse(build_parser(name), options)
    words = getattr(args, "command", None)
    if not name and words and _subcommand_named(words[0]):  # as in `perf mem -t load record`
        return _parse([words[0], *options[: -len(words)], *words[1:], *rest])
    if words == ["help"] and not shutil.which("help"):  # as in `memtrace advise help`
        return _parse(["help", name or ""])
    if words is None and rest:  # The subcommand launches nothing, so `--` only ends its options.
        return build_parser(name).parse_args(argv[1:])
    if words:
        _check_command(words[0], args)
    args.command = [*words, *rest] if words else rest[1:]
    if rest and not args.command:
        raise UsageError("no command after --")
    return args


def _sudo_command(argv: list[str]) -> str:
    """Return the same command line under sudo, by full path because sudo has its own PATH."""
    program = os.path.abspath(sys.argv[0])
    is_script = os.path.basename(program) == "memtrace"
    return shlex.join(
        ["sudo", *([program] if is_script else [sys.executable, "-m", "memtrace"]), *argv]
    )


def _fail(message: str, status: int) -> int:
    with contextlib.suppress(OSError):
        print("memtrace: error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return status


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Suspend garbage collection and defer SIGINT while the subcommand's modules are imported.

    Imports create no garbage worth collecting, and numpy would turn a Ctrl-C into an ImportError.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # A run makes almost no cycles, and fills large caches.
        gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def main(argv: list[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        with _importing():
            args = _parse(argv)
        # Only a live run with a --duration must end on time, even on an overloaded machine.
        if not getattr(args, "duration", None) or getattr(args, "input", None):
            caller.restore_priority()
        if getattr(args, "version", False):
            print("memtrace", importlib.import_module("importlib.metadata").version("memtrace"))
            return 0
        status: int = args.run(args)
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.flush()
        return status
    except NotPrivileged as error:
        return _fail(f"{error}; run: {_sudo_command(argv)}", 1)
    except MemtraceError as error:
        return _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        return 0
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except MemoryError:
        return _fail("out of memory; raise `ulimit -v`, or the limit of this cgroup", 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:  # argparse raises it after --help.
        return int(stop.code or 0)


def run() -> NoReturn:
    """Set up the process, run `main` on sys.argv, and exit."""
    caller.take_over()
    # numpy would start an idle thread for each CPU. A launched command does not inherit this.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    streams.reopen()
    status = main(sys.argv[1:])
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # Running the destructors of LLVM and of large tables would only waste time.

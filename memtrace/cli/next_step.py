"""Builds the "Next:" line of the default report: a command for the same target, ready to paste.

It suggests a longer or faster run if there were too few samples, and otherwise `advise`.
"""

import os
import shlex
import shutil
import sys
from argparse import Namespace

from memtrace.analysis.result import Result
from memtrace.kernel.privilege import sudo_user
from memtrace.model.query import Target
from memtrace.sources.plan import Sampling

_DEFAULT_SECONDS = 10.0  # the --duration to suggest if the run was ended by Ctrl-C
_DURATION_FACTOR = 4  # how much longer to sample if there were too few samples
_FAST_HZ = 9973
_MAX_COMMAND_LENGTH = 160  # A launched command that is longer than this is not repeated.


def quoted(word: str) -> str:
    """Quote a word for a shell, escaping any control characters with $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(0x20, 0x7F)) - set(b"'\\!")
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


def _invocation() -> list[str]:
    """Return the words that start memtrace in the same way as this run was started."""
    path = os.path.abspath(sys.argv[0])
    words = [sys.executable, "-m", "memtrace"]
    if os.path.basename(path) == "memtrace":
        on_path = shutil.which("memtrace")
        words = ["memtrace" if on_path and os.path.samefile(on_path, path) else path]
    return ["sudo", *words] if sudo_user() else words


def _option(name: str, value: object) -> list[str]:
    """Spell an option, or nothing if it is unset. A value that starts with a dash is attached."""
    if not value:
        return []
    if str(value).startswith("-"):
        return [f"{name}={value}" if name.startswith("--") else f"{name}{value}"]
    return [name, str(value)]


def _target_options(target: Target, pids: list[int], tids: list[int]) -> list[str]:
    lists = {"-p": pids, "--tid": tids, "--comm": target.comms, "-C": sorted(target.cpus)}
    values = {"-i": target.file, "--symfs": target.symfs, "--cgroup": target.cgroup}
    values |= {name: ",".join(map(str, each)) for name, each in lists.items()}
    flags = {"-a": target.system, "--as-root": target.as_root}
    words = [word for name, value in values.items() for word in _option(name, value)]
    return [*words, *(name for name, is_set in flags.items() if is_set)]


def _selection_options(args: Namespace) -> list[str]:
    values = [("-e", event) for event in args.event or ()]
    values += [("--ldlat", args.ldlat), *(("--filter", text) for text in args.filter)]
    values += [("-t", min(args.type))] if args.type != Sampling.ops else []
    flags = {"--all-user": args.all_user, "--all-kernel": args.all_kernel}
    words = [word for name, value in values for word in _option(name, value)]
    return [*words, *(name for name, is_set in flags.items() if is_set)]


def _suggestion(args: Namespace, target: Target, result: Result) -> tuple[list[str], float | None]:
    """Return the suggested subcommand with its own options, and the --duration."""
    seconds = target.duration or (None if target.file or target.command else _DEFAULT_SECONDS)
    rate = [*_option("-c", args.period), *_option("--freq", args.freq)]
    if result.waiting and not result.waiting.has_enough_samples and not target.file:
        if not (target.command or rate):
            return [], max(_DURATION_FACTOR * (target.duration or 0), _DEFAULT_SECONDS)
        if not args.period and (args.freq or 0) < _FAST_HZ:
            return ["--freq", str(_FAST_HZ)], seconds
    source = result.info.source
    has_addresses = not (target.file and result.info.why_not("addr"))
    if source.name and not source.example and has_addresses:
        return ["advise", *rate], seconds
    # With a watchpoint or a non-memory event, all that is left to ask is which code it was.
    return ["report", "--sort", "comm,sym,srcline", *rate], seconds


def next_step(args: Namespace, target: Target, result: Result) -> str:
    """Return the line, or an empty string if the target is gone or the input cannot be reread."""
    pids, tids = (
        [number for number in numbers if target.file or os.path.exists(f"/proc/{number}")]
        for numbers in (target.pids, target.tids)
    )
    if (target.pids or target.tids) and not (pids or tids):
        return ""
    if target.file and (target.file == "-" or not os.path.exists(target.file)):
        return ""
    subcommand, seconds = _suggestion(args, target, result)
    words = [
        *_invocation(),
        *subcommand,
        *_target_options(target, pids, tids),
        *_selection_options(args),
    ]
    words += ["--duration", f"{seconds:g}"] if seconds else []
    line, command = (" ".join(map(quoted, each)) for each in (words, target.command))
    if len(command) > _MAX_COMMAND_LENGTH:
        return f"Next, with your command at its end: {line} --"
    return f"Next: {line} -- {command}" if command else f"Next: {line}"

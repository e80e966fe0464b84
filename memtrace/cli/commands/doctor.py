"""memtrace doctor: reports which sources and fields work here, and how to enable the others."""

import argparse
import shutil
import textwrap
from collections.abc import Iterable

from memtrace.doctor import machine
from memtrace.doctor.check import Check, CheckStatus
from memtrace.doctor.selftest import self_test
from memtrace.doctor.sources import KEY_GROUPS, SourceStatus, examine, missing_field_checks
from memtrace.kernel import privilege
from memtrace.model.errors import MemtraceError
from memtrace.model.sources import SOURCES
from memtrace.model.text import printable

_EXAMPLES = """\
examples:
  memtrace doctor                   what can be told without privilege
  sudo memtrace doctor              start each source, and list the keys that it gives
  sudo memtrace doctor --self-test  check each source's samples against a known workload
"""


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="sample a known workload with each source that works, and check the addresses",
    )


def _print_checks(checks: Iterable[Check]) -> None:
    width = min(max(shutil.get_terminal_size((100, 0)).columns, 50), 100)
    for check in checks:
        prefix = f"  {check.verdict.value:<7}{check.subject:<12}"
        lines = textwrap.wrap(
            printable(check.text),
            width - len(prefix),
            break_long_words=False,
            break_on_hyphens=False,
        )
        print(prefix + f"\n{' ' * len(prefix)}".join(lines), flush=True)


def _print_key_table(sources: dict[str, SourceStatus]) -> None:
    available = {name: source for name, source in sources.items() if source.info}
    print(f"\n{'Keys':<40}" + "  ".join(available))
    for field, keys in KEY_GROUPS.items():
        cells = (("yes" if s.gives(field) else "N/A").ljust(len(n)) for n, s in available.items())
        print(f"  {keys:<38}{'  '.join(cells)}".rstrip())
    print("  Every source gives the other keys: pid, comm, cpu, sym, dso and so on.")
    _print_checks(check for source in available.values() for check in missing_field_checks(source))


def _self_test(working: list[str]) -> None:
    if not working:
        privilege.require_sampling()
        raise MemtraceError("no source works here, so none can be tested; see the cures above")
    print("\nSelf-test")
    failed = []
    for source in working:
        _print_checks(checks := self_test(SOURCES[source]))
        if any(check.verdict is CheckStatus.FAILED for check in checks):
            failed.append(source)
    if failed:
        raise MemtraceError(
            f"the self-test failed for {' and '.join(failed)}; do not trust those samples here, "
            "and report the output above as a bug"
        )
    print(f"\nPassed: {', '.join(working)}")


def run(args: argparse.Namespace) -> int:
    """Print the diagnosis. The status is 0 whatever it finds, unless a --self-test fails."""
    print("Machine")
    _print_checks(requirements := machine.requirements())
    _print_checks(machine.settings())
    obstacles = [check.subject for check in requirements if check.verdict is CheckStatus.NO]

    print("\nSources")
    sources = {}
    for name, source in SOURCES.items():
        sources[name] = examine(source, obstacles)
        _print_checks([sources[name].check])
    automatic = (name for name in SOURCES if SOURCES[name].is_automatic and sources[name].info)
    if default := next(automatic, None):
        print(f"  Without -e, memtrace {'would use' if obstacles else 'uses'} {default}.")
        _print_key_table(sources)
    if args.self_test:
        working = (name for name in sources if sources[name].check.verdict is CheckStatus.OK)
        _self_test([name for name in working if SOURCES[name].self_test])
    return 0

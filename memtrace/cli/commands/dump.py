"""memtrace dump: prints every field of each sample, in the format of `perf report -D`."""

from argparse import ArgumentParser, Namespace

from memtrace.cli import listing, options
from memtrace.render.perf.dump import COLUMNS, MEMORY, Dump

_EXAMPLES = """A file's samples show all that was recorded; live, the field options decide.

examples:
  memtrace dump -i perf.data
  sudo memtrace dump -e faults --phys-data --data-page-size -- ./program
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    listing.configure(parser, short_freq=True)


def run(args: Namespace) -> int:
    """Print the samples."""
    with listing.listing(args) as current:
        _, attrs = current.start(
            (*COLUMNS, *(options.flagged_fields(args) if current.is_live else MEMORY))
        )
        current.print(Dump(attrs).text)
    return current.session.run.exit_status

"""Shared by `script`, `dump` and `report -D`, which print each sample, in time order."""

import contextlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from memtrace.cli import options
from memtrace.cli.output import Output, names_stdout, open_output, partial_result_error
from memtrace.cli.session import Session, session
from memtrace.model.filter import Filter
from memtrace.model.perf.attr import Attr
from memtrace.model.query import Query
from memtrace.model.samples import Samples
from memtrace.model.stream import Info
from memtrace.model.text import evict_names
from memtrace.perfdata.encode import stored_attrs


def configure(parser: ArgumentParser, short_freq: bool) -> None:
    """Add the options that script and dump both have."""
    options.add_output_file(parser.add_argument)
    options.add_target(parser)
    options.add_sampling(parser, short_freq)
    options.add_fields(parser)


@dataclass
class SampleListing:
    """A session whose samples are printed one by one, and the output that they go to."""

    session: Session
    output: Output
    filter: Filter

    @property
    def is_live(self) -> bool:
        """Whether it samples a live target, as opposed to reading a file."""
        return not self.session.run.target.file

    def start(self, columns: tuple[str, ...]) -> tuple[Info, dict[str, Attr]]:
        """Start the run. Also return each event's attr, as a recording of it would store it."""
        weight = "local_weight" in columns
        info = self.session.start(Query(columns, self.filter, weight, each=True, ordered=True))
        attrs = stored_attrs(info) if self.is_live else [event.attr for event in info.events]
        return info, {event.name: attr for event, attr in zip(info.events, attrs, strict=True)}

    def print(self, format_batch: Callable[[Samples], Iterator[bytes]], heading: str = "") -> None:
        """Run to the end, writing what `format_batch` makes of each batch."""
        self.output.write([heading])
        for batch in self.session:
            self.output.write(piece.decode() for piece in format_batch(batch.samples))
            evict_names(batch.time)
            if len(batch.samples) and not self.output.replaces:
                self.output.publish()


@contextlib.contextmanager
def listing(args: Namespace, reads_file: bool = True) -> Iterator[SampleListing]:
    """Open a SampleListing. The status line is off if the samples go to a terminal."""
    selection = options.filter_of(args)
    target = options.target_of(args, reads_file, claims_stdout=names_stdout(args.output))
    with (
        open_output(args.output, target.file, grows=True) as output,
        session(args, target, status=not output.stream.isatty()) as current,
    ):
        yield SampleListing(current, output, selection)
        if output.replaces and current.run.is_cut_short:
            raise partial_result_error(args.output)

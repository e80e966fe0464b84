"""Collects the warnings that explain missing names, from all the parts that look names up."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from memtrace.symbolize.missing import MissingSymbols


class WarningSource(Protocol):
    """A part that can explain why some names are missing, such as the reader of DWARF."""

    @property
    def notes(self) -> Sequence[str]:
        """Messages whose wording is final, which can be shown at once."""

    @property
    def warnings(self) -> Mapping[str, str]:
        """Messages by their cause. Their wording changes as more samples are counted."""


class WarningLog:
    """Reports each cause once, in the wording that it had when a result was first due."""

    def __init__(self, symbols: MissingSymbols) -> None:
        self._symbols = symbols
        self.is_result_due = False  # whether an interval, or the run, has ended
        self._sources: list[WarningSource] = []
        self._by_cause: dict[str, str] = {}

    def add_source(self, source: WarningSource) -> None:
        """Include the messages of `source` from now on."""
        self._sources.append(source)

    def messages(self) -> list[str]:
        """All the messages so far."""
        if self.is_result_due:
            for warnings in (self._symbols.warnings, *(each.warnings for each in self._sources)):
                for cause, text in warnings.items():
                    self._by_cause.setdefault(cause, text)
        notes = [note for source in self._sources for note in source.notes]
        return [*notes, *self._by_cause.values()]

"""The formats of single values that the imitations of perf's per-sample outputs share."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from memtrace.model.perf import datasrc
from memtrace.model.perf.attr import Attr, Sample
from memtrace.model.samples import NA, Column, Mask, Samples
from memtrace.model.text import ANONYMOUS, LABELS, label, printable
from memtrace.render.perf.lines import Part, ValueFormatter, known, only


class EventAttrs:
    """Selects rows by the attr of their event, given each event's attr by name."""

    def __init__(self, attrs: Mapping[str, Attr]) -> None:
        self._attrs = {label(name): attr for name, attr in attrs.items()}

    def where(self, samples: Samples, test: Callable[[Attr], object]) -> Mask:
        """The rows whose event's attr passes `test`."""
        codes = [code for code, attr in self._attrs.items() if test(attr)]
        if len(codes) in (0, len(self._attrs)):
            return np.full(len(samples), bool(codes))
        return np.isin(samples["event"], np.array(codes, np.uint64))

    def having(self, samples: Samples, parts: int) -> Mask:
        """The rows whose event has any of the sample_type bits `parts`."""
        return self.where(samples, lambda attr: attr.sample_type & parts)

    def data_src(self, samples: Samples) -> Column:
        """The data_src column as perf prints it: as stored, or 0 for an event without it."""
        stored = known(samples.get("data_src"), datasrc.NOT_AVAILABLE)
        return np.where(self.having(samples, Sample.DATA_SRC), stored, np.uint64(0))


def names(unknown: str, template: str = "{}") -> ValueFormatter:
    """A formatter for a column of interned names."""
    return ValueFormatter(
        lambda code: template.format(unknown if code == NA else printable(LABELS[code]))
    )


def objects(unknown: str, template: str = "{}") -> ValueFormatter:
    """A formatter for a column of files and mappings."""

    def format_name(code: int) -> str:
        name = unknown if code == NA else printable(LABELS[code])
        return template.format("//anon" if name == ANONYMOUS else name)

    return ValueFormatter(format_name)


def ids(template: str = "{}") -> ValueFormatter:
    """A formatter for pids, tids and CPUs, which perf prints as -1 if they are unknown."""
    return ValueFormatter(lambda number: template.format(-1 if number == NA else number))


def page_size(size: int) -> str:
    """Format as 4K, 2M or 1024M. perf moves to the next unit only at twice that unit."""
    if size == NA:
        return "N/A"
    power = next(power for power in range(4) if size >> 10 * power < 2048 or power == 3)
    return f"{size >> 10 * power}{'BKMG'[power]}"


def data_source(value: int) -> str:
    """Format data_src as current perf does: the number, followed by its decoded parts."""
    blocked = datasrc.blocked_label(value)
    parts = {
        "OP": datasrc.op_label(value),
        "LVL": datasrc.level_label(value),
        "SNP": datasrc.snoop_label(value),
        "TLB": datasrc.tlb_label(value),
        "LCK": datasrc.lock_label(value) if value else "No",
        "BLK": f" {blocked or 'N/A'}",
    }
    return f"{value:16x} " + "".join(f"|{name} {text or 'N/A'}" for name, text in parts.items())


class ThreadName:
    """Formats the thread's name or, if that is unknown, a colon and its tid."""

    def __init__(self, width: int = 0) -> None:
        self._names = names("", f"{{:>{width}}}")
        self._tids = ValueFormatter(lambda tid: f":{-1 if tid == NA else tid}".rjust(width))

    def __call__(self, samples: Samples) -> Iterator[Part]:
        named = samples["comm"] != NA
        yield from only(named, self._names(samples["comm"]))
        if not named.all():
            yield from only(~named, self._tids(samples["tid"]))

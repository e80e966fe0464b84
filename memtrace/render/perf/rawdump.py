"""The output of `memtrace report -D`: a row of numbers per sample, as in `perf mem report -D`."""

from collections.abc import Iterator, Mapping

from memtrace.model.perf.attr import Attr
from memtrace.model.samples import NA, Samples
from memtrace.render.perf import values
from memtrace.render.perf.lines import Part, ValueFormatter, known, number, render

COLUMNS = ("event", "pid", "tid", "ip", "addr", "local_weight", "data_src", "dso", "sym")
OPTIONAL = {"phys_addr": "PHYS ADDR", "page_size": "DATA PAGE SIZE"}


class RawDump:
    """Formats the rows. `optional` names the OPTIONAL columns to include."""

    def __init__(
        self,
        attrs: Mapping[str, Attr],
        optional: tuple[str, ...],
        separator: str | None,
        hide_unresolved: bool,
    ) -> None:
        self._events = values.EventAttrs(attrs)
        self._optional, self._hide_unresolved = optional, hide_unresolved
        self._separator = (separator or " ").encode(errors="replace")
        self._id, self._page_size = values.ids(), ValueFormatter(values.page_size)
        self._object, self._symbol = values.objects("???"), values.names("???", ":{}\n")
        middle = "".join(f"{title}, " for name, title in OPTIONAL.items() if name in optional)
        self.heading = f"# PID, TID, IP, ADDR, {middle}LOCAL WEIGHT, DSRC, SYMBOL\n"

    def text(self, samples: Samples) -> Iterator[bytes]:
        """Yield the text for `samples`, in chunks."""
        if self._hide_unresolved:
            samples = samples.take(samples["sym"] != NA)
        return render(samples, self._parts)

    def _parts(self, samples: Samples) -> Iterator[Part]:
        gap = self._separator
        yield from (self._id(samples["pid"]), gap, self._id(samples["tid"]), gap)
        for name in ("ip", "addr"):
            yield from (b"0x", number(known(samples.get(name)), base=16), gap)
        if "phys_addr" in self._optional:
            yield from (b"0x", number(known(samples["phys_addr"]), 16, 16, b"0"), gap)
        if "page_size" in self._optional:
            yield from (self._page_size(samples["page_size"]), gap)
        yield from (number(known(samples.get("local_weight"))), gap)
        yield from (b"0x", number(self._events.data_src(samples), base=16), gap)
        yield from (self._object(samples["dso"]), self._symbol(samples["sym"]))

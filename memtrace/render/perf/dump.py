"""The output of `memtrace dump`: every field of each sample, as `perf report -D` prints it."""

from collections.abc import Iterator, Mapping

from memtrace.model.perf.attr import Attr, Sample
from memtrace.model.samples import NA, Samples
from memtrace.model.text import RAW_STACKS
from memtrace.render.perf import values
from memtrace.render.perf.lines import Part, ValueFormatter, known, number, only, render

COLUMNS = ("event", "cpu", "time", "cpumode", "pid", "tid", "ip", "period", "comm", "dso")
MEMORY = (
    *("addr", "data_src", "local_weight", "ins_lat", "retire_lat", "phys_addr", "page_size"),
    *("code_page_size", "frames"),
)


def _call_chain(code: int) -> str:
    frames = () if code == NA else RAW_STACKS[code]
    lines = (f"..... {depth:2}: {address:016x}\n" for depth, address in enumerate(frames))
    return f"... FP chain: nr:{len(frames)}\n" + "".join(lines)


class Dump:
    """Formats a paragraph for each sample, with the fields that its event's attr includes."""

    def __init__(self, attrs: Mapping[str, Attr]) -> None:
        self._events = values.EventAttrs(attrs)
        self._id, self._comm = values.ids(), values.ThreadName()
        self._object = values.objects("<not found>")
        self._page_size, self._call_chain = (
            ValueFormatter(values.page_size),
            ValueFormatter(_call_chain),
        )

    def text(self, samples: Samples) -> Iterator[bytes]:
        """Yield the text for `samples`, in chunks."""
        return render(samples, self._parts)

    def _parts(self, samples: Samples) -> Iterator[Part]:
        def if_sampled(bits: int, *parts: Part) -> Iterator[Part]:
            return only(self._events.having(samples, bits), *parts)

        def hexadecimal(name: str, before: bytes) -> Iterator[Part]:
            """Format as printf's %#x does, which prints 0 without a prefix."""
            column = known(samples.get(name))
            yield from (before, *only(column != 0, b"0x"), number(column, base=16))

        def prefixed(name: str, before: bytes) -> tuple[Part, Part]:
            return before + b"0x", number(known(samples.get(name)), base=16)

        tid = self._id(samples["tid"])
        yield from if_sampled(Sample.CPU, self._id(samples["cpu"]), b" ")
        yield from if_sampled(Sample.TIME, number(known(samples["time"])), b" ")
        yield from prefixed("cpumode", b"PERF_RECORD_SAMPLE(IP, ")
        yield from (b"): ", self._id(samples["pid"]), b"/", tid, *hexadecimal("ip", b": "))
        yield from (
            b" period: ",
            number(samples["period"]),
            *hexadecimal("addr", b" addr: "),
            b"\n",
        )
        yield from if_sampled(Sample.CALLCHAIN, self._call_chain(samples.get("frames")))
        weights = Sample.WEIGHT | Sample.WEIGHT_STRUCT
        yield from if_sampled(weights, b"... weight: ", number(known(samples.get("local_weight"))))
        others = (*prefixed("ins_lat", b","), *prefixed("retire_lat", b","))
        yield from (*if_sampled(Sample.WEIGHT_STRUCT, *others), *if_sampled(weights, b"\n"))
        data_src = number(self._events.data_src(samples), base=16)
        yield from if_sampled(Sample.DATA_SRC, b" . data_src: 0x", data_src, b"\n")
        yield from if_sampled(Sample.PHYS_ADDR, *prefixed("phys_addr", b" .. phys_addr: "), b"\n")
        for bit, name, title in (
            (Sample.DATA_PAGE_SIZE, "page_size", b" .. data page size: "),
            (Sample.CODE_PAGE_SIZE, "code_page_size", b" .. code page size: "),
        ):
            yield from if_sampled(bit, title, self._page_size(samples.get(name)), b"\n")
        yield from (b" ... thread: ", *self._comm(samples), b":", tid)
        yield from (b"\n ...... dso: ", self._object(samples["dso"]), b"\n\n")

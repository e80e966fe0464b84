"""The field table, from which the BPF key, filters, sort keys, columns and help all derive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from memtrace.model import datasrc
from memtrace.model.attr import Sample
from memtrace.model.errors import UsageError, unknown_name
from memtrace.model.samples import NA, Column, Samples, map_distinct
from memtrace.model.text import label
from memtrace.model.topology import Topology


class Kind(Enum):
    """What the numbers in a column stand for."""

    NUMBER = auto()
    ADDRESS = auto()
    SIZE = auto()
    FLAG = auto()
    TEXT = auto()  # a code in text.LABELS
    NAME = auto()  # the same, but N/A is shown as [unknown]
    PATH = auto()  # a NAME of which tables show the last component
    STACK = auto()  # a code in text.CALLS


@dataclass(frozen=True)
class Context:
    """What computed fields depend on, besides other columns."""

    topology: Topology = field(default_factory=Topology)
    bucket: int = 0  # bytes in a `page` or `phys_page`; 0 for the page as mapped


Derive = Callable[[Samples, Context], Column]


@dataclass(frozen=True)
class Field:
    """One column of Samples.

    A *sampled* field has no inputs: it is a member of the BPF program's `struct sample` and a
    part of a perf.data sample. A *computed* field has `derive`. A *named* field has neither,
    and comes from symbols.Namer. The kernel counts by a field's `c`, or, where there is none,
    by its inputs.
    """

    name: str
    title: str = ""  # only fields that have one are keys for --by and --sort
    kind: Kind = Kind.NUMBER
    help: str = ""
    aliases: tuple[str, ...] = ()
    bit: int = 0  # the sample_type that carries it
    option: str = ""  # the option of `memtrace record` that records it
    inputs: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()  # inputs that it can do without
    c: tuple[str, ...] = ()  # expressions over `struct sample *s`, one for each 64-bit word
    derive: Derive | None = None
    values: dict[str, int] | None = None  # names that a filter may compare it with


def _sampled(
    name: str,
    title: str = "",
    kind: Kind = Kind.NUMBER,
    help: str = "",
    *aliases: str,
    bit: int = 0,
    option: str = "",
) -> Field:
    return Field(name, title, kind, help, aliases, bit, option, c=(f"s->{name}",))


def _round_down(address: Column, size: Column | int) -> Column:
    return np.where(address == NA, address, address & ~(np.asarray(size, np.uint64) - np.uint64(1)))


def _aligned(name: str, size: int, title: str = "", help: str = "", *aliases: str) -> Field:
    return Field(
        *(name, title, Kind.ADDRESS, help, aliases),
        inputs=("addr",),
        c=(f"round_down_to(s->addr, {size})",),
        derive=lambda samples, _: _round_down(samples["addr"], size),
    )


def _page(name: str, address: str, title: str, help: str) -> Field:
    def derive(samples: Samples, context: Context) -> Column:
        size = samples["page_size"]
        return _round_down(samples[address], context.bucket or np.where(size == NA, 4096, size))

    return Field(
        *(name, title, Kind.ADDRESS, help),
        inputs=(address,),
        optional=("page_size",),
        c=(f"round_down_to(s->{address}, BUCKET ?: s->page_size == NA ? 4096 : s->page_size)",),
        derive=derive,
    )


def _labelled(
    name: str,
    title: str,
    help: str,
    describe: Callable[[int], str | None],
    source: str = "data_src",
) -> Field:
    def code(value: int) -> int:
        text = describe(value)
        return NA if text is None else label(text)

    return Field(
        *(name, title, Kind.TEXT, help),
        inputs=(source,),
        derive=lambda samples, _: map_distinct(samples[source], code),
    )


def _part(name: str, part: datasrc.Part, **values: int) -> Field:
    return Field(
        name,
        inputs=("data_src",),
        c=(part.c(),),
        derive=lambda samples, _: part.evaluate(samples["data_src"]),
        values=values,
    )


def _named(
    name: str,
    address: str,
    title: str = "",
    kind: Kind = Kind.ADDRESS,
    help: str = "",
    *aliases: str,
) -> Field:
    optional = ("image", "heap_start") if address == "small_page" else ("image",)
    return Field(name, title, kind, help, aliases, inputs=("pid", address), optional=optional)


def _remote(samples: Samples, _: Context) -> Column:
    node, cpu_node = samples["node"], samples["cpu_node"]
    return np.where((node == NA) | (cpu_node == NA), np.uint64(NA), node != cpu_node)


def _power_of_two(samples: Samples, _: Context) -> Column:
    weight = samples["local_weight"]
    smeared = weight.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        smeared |= smeared >> shift
    return np.where(weight == NA, weight, smeared ^ smeared >> 1)


ATTRIBUTIONS = {"exact": 1, "inferred": 2, "unknown": 3}

# fmt: off
_TABLE = (
    # Who and when.
    _sampled("pid", "Pid", Kind.NUMBER, "process id", bit=Sample.TID),
    _sampled("tid", "Tid", Kind.NUMBER, "thread id", bit=Sample.TID),
    Field("comm", "Command", Kind.NAME, "the thread's name", inputs=("pid", "tid"),
          c=("s->comm[0]", "s->comm[1]")),
    Field("process_comm", kind=Kind.NAME, inputs=("pid",),
          c=("s->process_comm[0]", "s->process_comm[1]")),
    _sampled("cpu", "CPU", Kind.NUMBER, "the CPU that made the access", bit=Sample.CPU),
    _sampled("cgroup_id", bit=Sample.CGROUP, option="--all-cgroups"),
    Field("cgroup", "Cgroup", Kind.NAME, "cgroup v2 path", inputs=("cgroup_id",)),
    _sampled("event", "Event", Kind.TEXT, "the event's name"),
    _sampled("image"),  # live only: tells apart the programs that one pid has run
    _sampled("heap_start"),  # live only: the record of a program's first brk does not say [heap]
    _sampled("uid"),
    _sampled("gid"),
    _sampled("id", bit=Sample.ID),
    _sampled("time", bit=Sample.TIME),
    _sampled("period", bit=Sample.PERIOD),
    # Code.
    _sampled("ip", "IP", Kind.ADDRESS, "instruction address", bit=Sample.IP),
    _sampled("cpumode"),  # records.MODE_KERNEL or MODE_USER
    _named("sym", "ip", "Symbol", Kind.NAME, "function", "symbol"),
    _named("symoff", "ip"),
    _named("dso", "ip", "Shared Object", Kind.PATH, "the file that holds the code"),
    _sampled("code_page_size", "Code Page Size", Kind.SIZE, "size of the code's page",
             "code_pgsz", bit=Sample.CODE_PAGE_SIZE, option="--code-page-size"),
    _sampled("frames", bit=Sample.CALLCHAIN, option="-g"),  # a code in text.FRAMES
    _named("stack", "frames", "Call Stack", Kind.STACK, "the function and its callers (-g)"),
    # Data.
    _sampled("addr", "Data Address", Kind.ADDRESS, "data address",
             bit=Sample.ADDR, option="-d"),
    _aligned("cacheline", 64, "Data Cacheline", "its 64-byte line", "dcacheline"),
    _aligned("small_page", 4096),
    _page("page", "addr", "Data Page", "start of its page, or of its --bucket"),
    _named("mapping", "small_page", "Data Object", Kind.PATH,
           "its mapping: [heap], [stack], anon or a file", "dso_daddr"),
    _named("map_start", "small_page"),
    _named("map_end", "small_page"),
    _named("data_sym", "addr", "Data Symbol", Kind.NAME, "the variable there", "symbol_daddr"),
    _named("data_symoff", "addr"),
    _sampled("page_size", "Data Page Size", Kind.SIZE, "size of the data's page, as mapped",
             "data_page_size", "data_pgsz", bit=Sample.DATA_PAGE_SIZE, option="--data-page-size"),
    _sampled("phys_addr", "Data Physical Address", Kind.ADDRESS, "physical address",
             "phys_daddr", bit=Sample.PHYS_ADDR, option="--phys-data"),
    _page("phys_page", "phys_addr", "Physical Page", "start of its physical page, or --bucket"),
    Field("node", "Node", Kind.NUMBER, "NUMA node of the memory", inputs=("phys_addr",),
          c=("NODE_OF(s->phys_addr)",),
          derive=lambda samples, context: context.topology.node_of_address(samples["phys_addr"])),
    Field("cpu_node", "CPU Node", Kind.NUMBER, "NUMA node of the CPU", inputs=("cpu",),
          c=("s->cpu_node",),
          derive=lambda samples, context: context.topology.node_of_cpu(samples["cpu"])),
    Field("remote", "Remote", Kind.FLAG, "whether those two nodes differ",
          inputs=("node", "cpu_node"), c=("differ(NODE_OF(s->phys_addr), s->cpu_node)",),
          derive=_remote, values={"no": 0, "yes": 1, "false": 0, "true": 1}),
    # How the access went.
    _sampled("data_src", kind=Kind.ADDRESS, bit=Sample.DATA_SRC, option="-d"),
    _labelled("op", "Op", "load, store or prefetch", datasrc.op_label),
    _labelled("mem", "Memory access", "the cache level or memory that served it",
              datasrc.level_label),
    _labelled("tlb", "TLB access", "TLB level, hit or miss", datasrc.tlb_label),
    _labelled("snoop", "Snoop", "snoop result, such as HitM", datasrc.snoop_label),
    _labelled("locked", "Locked", "whether the instruction was locked", datasrc.lock_label),
    _labelled("blocked", "Blocked", "what blocked the load", datasrc.blocked_label),
    _labelled("region", "Region", "the cache or memory region that served it",
              datasrc.region_label),
    _sampled("local_weight", "Local Weight", Kind.NUMBER,
             "latency or fault duration; in hist, in powers of two", "weight", "weight1",
             bit=Sample.WEIGHT_STRUCT, option="-W"),
    Field("weight_bucket", inputs=("local_weight",), c=("power_of_two(s->local_weight)",),
          derive=_power_of_two),
    _sampled("ins_lat", "INSTR Latency", Kind.NUMBER, "instruction latency, cycles",
             "local_ins_lat", "weight2", bit=Sample.WEIGHT_STRUCT, option="-W"),
    _sampled("retire_lat", "", Kind.NUMBER, "", "p_stage_cyc", "weight3",
             bit=Sample.WEIGHT_STRUCT, option="-W"),
    _sampled("txn", bit=Sample.TRANSACTION),
    Field("attribution_code", c=("s->attribution_code",), values=ATTRIBUTIONS),
    _labelled("attribution", "Attribution", "how the timer found the address",
              {code: name for name, code in ATTRIBUTIONS.items()}.get, "attribution_code"),
    # The parts of data_src, as perf's filters name them.
    _part("mem_op", datasrc.OP_PART, load=2, store=4, pfetch=8, exec=16),
    _part("mem_lvl", datasrc.LEVEL_PART, **datasrc.LEVELS),
    _part("mem_snoop", datasrc.SNOOP_PART, none=2, hit=4, miss=8, hitm=16, fwd=32, peer=64),
    _part("mem_remote", datasrc.REMOTE_PART, remote=1),
    _part("mem_lock", datasrc.LOCK_PART, locked=2, yes=2, no=0),
    _part("mem_dtlb", datasrc.DTLB_PART, l1_hit=10, l1_miss=12, l2_hit=18, l2_miss=20, any_hit=2,
          any_miss=4, walk=32, os=64, fault=64),
    _part("mem_blk", datasrc.BLK_PART, by_data=2, by_addr=4),
    _part("mem_hops", datasrc.HOPS_PART, hops0=1, hops1=2, hops2=3, hops3=4),
)
# fmt: on

FIELDS = {entry.name: entry for entry in _TABLE}
KEYS = {name: entry for entry in _TABLE if entry.title for name in (entry.name, *entry.aliases)}


def parse_keys(text: str) -> tuple[str, ...]:
    """The field names for a list such as "pid,data_page_size"."""
    words = text.replace(",", " ").lower().split()
    if not words:
        raise UsageError("no key given; try pid, page_size or phys_page")
    for word in words:
        if word not in KEYS:
            raise UsageError(unknown_name("key", word, KEYS))
    return tuple(dict.fromkeys(KEYS[word].name for word in words))


def closure(names: Iterable[str], optional: bool = True) -> list[str]:
    """`names` and everything that they are made from, inputs first."""
    found: dict[str, None] = {}
    for name in names:
        entry = FIELDS[name]
        inputs = entry.inputs + entry.optional if optional else entry.inputs
        found.update(dict.fromkeys([*closure(inputs, optional), name]))
    return list(found)


def sampled_inputs(names: Iterable[str], optional: bool = True) -> frozenset[str]:
    """The sampled fields that `names` are made from."""
    return frozenset(name for name in closure(names, optional) if not FIELDS[name].inputs)


def sample_type(names: Iterable[str]) -> int:
    """The sample_type bits that carry `names`."""
    return sum({int(FIELDS[name].bit) for name in sampled_inputs(names)})


def is_named(name: str) -> bool:
    """Whether the field comes from symbols.Namer when a batch lacks it."""
    return bool(FIELDS[name].inputs) and FIELDS[name].derive is None


def compute(samples: Samples, names: Iterable[str], context: Context) -> None:
    """Add the computed columns among `names` and their inputs that `samples` lacks."""
    for name in names:
        entry = FIELDS[name]
        if name not in samples:
            compute(samples, entry.inputs, context)
            if entry.derive:
                samples[name] = entry.derive(samples, context)

"""The field table: every column that a sample can have, with the provider that fills it in.

The BPF program, recordings, filters, the keys of --by and --sort, and --help are all generated from
this table, so adding a key means adding one row. field.py defines what a row can say.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from memtrace.model import derive
from memtrace.model.derive import label_of, part_of_data_src
from memtrace.model.errors import UsageError, unknown_name
from memtrace.model.field import Field, Kind, Named, Sampled
from memtrace.model.perf import datasrc
from memtrace.model.perf.attr import Sample
from memtrace.model.samples import NA
from memtrace.model.text import LABELS, SYMBOLIZED_STACKS

ATTRIBUTIONS = {"exact": 1, "inferred": 2, "unknown": 3}
PATTERNS = {"dependent": 1, "independent": 2, "strided": 3, "stream": 4, "contended": 5}
COMM_LENGTH = 15  # the kernel truncates a thread's name to this many bytes
_SYMBOLS = "symbolize.providers."
_DWARF = "dwarf.providers."
_TYPES = "typeinfer.providers."
_NOTHING = Named("model.resolver.not_available", ("pid",))
_NO_DATA = replace(_NOTHING, inputs=("pid", "addr"))


def as_comm(name: str) -> str:
    """Truncate a thread's name as the kernel does."""
    return os.fsdecode(os.fsencode(name)[:COMM_LENGTH])


def as_cgroup(path: str) -> str:
    """Normalise a cgroup path, which the user may type with or without its mount point."""
    path = os.path.normpath("/" + path.lstrip("/")) + "/"
    for mount_point in ("/sys/fs/cgroup/unified/", "/sys/fs/cgroup/"):
        if path.startswith(mount_point):
            return "/" + path.removeprefix(mount_point).rstrip("/")
    return "/" + path.strip("/")


def _by_address(address: str, function: str, reads_files: bool = False) -> Named:
    """A provider that looks up what a process had mapped at the field `address`."""
    optional = ("image", "heap_start") if address == "small_page" else ("image",)
    return Named(function, ("pid", address), optional=optional, reads_files=reads_files)


def _or_runtime(native: Named, function: str, column: str = "runtime_code") -> Named:
    """A provider that gives a language runtime's own name for the rows that have one."""
    overlay = (column, f"runtimes.providers.{function}")
    return replace(native, optional=(*native.optional, column), overlay=overlay)


def _by_app_frame(function: str) -> Named:
    """A provider of the user's own frame. A live run takes call stacks for it, if it can."""
    native = Named(_DWARF + function, ("pid", "ip"), optional=("image", "frames"), reads_files=True)
    return _or_runtime(native, function)


def _by_type(function: str) -> Named:
    """A provider of the type that an instruction accesses. Static variables also go by address."""
    native = Named(_TYPES + function, ("pid", "ip"), optional=("image", "addr"), reads_files=True)
    return _or_runtime(native, function, "runtime_data")


def _by_allocation(function: str) -> Named:
    """A provider that names the allocation site of the block that holds the data."""
    path = f"allocations.providers.{function}"
    return Named(path, ("pid", "alloc_origin"), optional=("image",), reads_files=True)


# fmt: off
_TABLE = (
    # The task and the time.
    Field("pid", Sampled("current_pid()", Sample.TID), "Pid", Kind.NUMBER, "process id"),
    Field("tid", Sampled("current_tid()", Sample.TID), "Tid", Kind.NUMBER, "thread id"),
    Field("comm", Named(_SYMBOLS + "comm", ("pid", "tid"), ("s->comm[0]", "s->comm[1]")),
          "Command", Kind.NAME, "the thread's name", normalise=as_comm),
    Field("process_comm", Named(_SYMBOLS + "process_comm", ("pid",),
                                ("s->process_comm[0]", "s->process_comm[1]")), kind=Kind.NAME),
    Field("cpu", Sampled("bpf_get_smp_processor_id()", Sample.CPU, perf_option="--sample-cpu"),
          "CPU", Kind.NUMBER, "the CPU that made the access"),
    Field("cgroup_id", Sampled("bpf_get_current_cgroup_id()", Sample.CGROUP, "--all-cgroups")),
    Field("cgroup", Named(_SYMBOLS + "cgroup", ("cgroup_id",)),
          "Cgroup", Kind.NAME, "cgroup v2 path", normalise=as_cgroup),
    Field("event", Sampled("inv->event", Sample.IDENTIFIER),
          "Event", Kind.TEXT, "the event's name"),
    Field("image", Sampled("current_image()", option=None)),  # changes on exec and on pid reuse
    Field("heap_start", Sampled("current_heap_start()", option=None)),
    Field("rss_bound", Sampled("current_rss_bound()", option=None)),  # never below the true RSS
    Field("software", Named("symbolize.software.software", ("pid",), optional=("image",),
                            reads_files=True)),
    Field("family", Named("symbolize.software.family", ("pid",), optional=("image",))),
    Field("uid", Sampled("(u32)bpf_get_current_uid_gid()", option=None), in_filters=True),
    Field("gid", Sampled("bpf_get_current_uid_gid() >> 32", option=None), in_filters=True),
    Field("id", Sampled("event_id(inv->ctx)", Sample.ID, option=None), in_filters=True),
    Field("time", Sampled("bpf_ktime_get_ns()", Sample.TIME, perf_option="--timestamp"),
          in_filters=True, in_python=True),
    Field("period", Sampled("CTX_FIELD(inv->ctx, SAMPLE_PERIOD)", Sample.PERIOD),
          in_filters=True, in_python=True),
    # Code.
    Field("ip", Sampled("CTX_FIELD(inv->ctx, INSTRUCTION_POINTER)", Sample.IP),
          "IP", Kind.ADDRESS, "instruction address"),
    Field("cpumode", Sampled("in_kernel(s->ip) ? MODE_KERNEL : MODE_USER", Sample.IP)),
    Field("sym", _or_runtime(_by_address("ip", _SYMBOLS + "sym", reads_files=True), "sym"),
          "Symbol", Kind.NAME, "function", aliases=("symbol",)),
    Field("sym_or_place",
          _or_runtime(_by_address("ip", _SYMBOLS + "sym_or_place", reads_files=True), "sym"),
          kind=Kind.NAME),
    Field("symoff", _by_address("ip", _SYMBOLS + "symoff", reads_files=True),
          kind=Kind.ADDRESS, in_python=True),
    Field("dso", _by_address("ip", _SYMBOLS + "dso", reads_files=True),
          "Shared Object", Kind.PATH, "the file that holds the code"),
    Field("srcline",
          _or_runtime(_by_address("ip", _DWARF + "srcline", reads_files=True), "srcline"),
          "Source:Line", Kind.PATH, "source file and line"),
    Field("inlined", _by_address("ip", _DWARF + "inlined", reads_files=True),
          "Inlined", Kind.STACK, "the functions inlined there, innermost first"),
    Field("app_sym", _by_app_frame("app_sym"), "App Symbol", Kind.NAME,
          "the innermost function of the program's own code, past inlined and called libraries"),
    Field("app_line", _by_app_frame("app_line"), "App Line", Kind.PATH, "its source file and line"),
    Field("code_page_size", Sampled(bit=Sample.CODE_PAGE_SIZE, option="--code-page-size"),
          "Code Page Size", Kind.SIZE, "size of the code's page", aliases=("code_pgsz",)),
    Field("frames", Sampled(bit=Sample.CALLCHAIN, option="-g")),  # a code in RAW_STACKS
    Field("stack",
          _or_runtime(_by_address("frames", _SYMBOLS + "stack", reads_files=True), "stack"),
          "Call Stack", Kind.STACK, "the function and its callers (-g)"),
    Field("stack_with_places",
          _or_runtime(_by_address("frames", _SYMBOLS + "stack_with_places", reads_files=True),
                      "stack"), kind=Kind.STACK),
    # A code in SOURCE_STACKS: the native stack with its inlined frames, and each frame's line.
    Field("source_stack", Named("dwarf.source_stacks.source_stack", ("pid", "ip"),
                                optional=("image", "frames"), reads_files=True)),
    # A Python or Java program's frames and object. BPF stores an id in each, which is replaced by
    # a code in RUNTIME_CODE or RUNTIME_DATA.
    Field("runtime_code", Sampled()),
    Field("runtime_data", Sampled()),
    # These are app_sym, app_line, type and member in such a program, and N/A in any other. They
    # need no debug information.
    Field("runtime_sym", _or_runtime(_NOTHING, "app_sym"), kind=Kind.NAME),
    Field("runtime_line", _or_runtime(_NOTHING, "app_line"), kind=Kind.PATH),
    Field("runtime_type", _or_runtime(_NO_DATA, "type_name", "runtime_data"), kind=Kind.NAME),
    Field("runtime_member", _or_runtime(_NO_DATA, "member", "runtime_data"), kind=Kind.NAME),
    # Data.
    Field("addr", Sampled(bit=Sample.ADDR, option="-d"),
          "Data Address", Kind.ADDRESS, "data address"),
    Field("cacheline", derive.aligned(64),
          "Data Cacheline", Kind.ADDRESS, "its 64-byte line", aliases=("dcacheline",)),
    Field("small_page", derive.aligned(4096), kind=Kind.ADDRESS),
    Field("page", derive.page_of("addr"),
          "Data Page", Kind.ADDRESS, "start of its page, or of its --bucket"),
    Field("mapping", _by_address("small_page", _SYMBOLS + "mapping", reads_files=True),
          "Data Object", Kind.PATH,
          "its mapping: [heap], [stack], anon or a file", aliases=("dso_daddr",)),
    Field("in_bss", _by_address("small_page", _SYMBOLS + "in_bss", reads_files=True),
          kind=Kind.FLAG),
    Field("map_start", _by_address("small_page", _SYMBOLS + "map_start"), kind=Kind.ADDRESS),
    Field("map_end", _by_address("small_page", _SYMBOLS + "map_end"), kind=Kind.ADDRESS),
    Field("map_time", _by_address("small_page", _SYMBOLS + "map_time")),
    Field("object", _by_address("small_page", _SYMBOLS + "object_name"), "Object", Kind.PATH,
          "the file or shared segment, under one name in every process; or else the process's "
          "own memory"),
    Field("object_start", _by_address("small_page", _SYMBOLS + "object_start"), kind=Kind.ADDRESS),
    Field("object_is_shared", _by_address("small_page", _SYMBOLS + "object_is_shared"),
          kind=Kind.FLAG),
    Field("object_offset", derive.OBJECT_OFFSET,
          "Object Offset", Kind.ADDRESS, "the data's offset in it, or that of its --bucket"),
    Field("data_sym", _by_address("addr", _SYMBOLS + "data_sym", reads_files=True),
          "Data Symbol", Kind.NAME, "the variable there", aliases=("symbol_daddr",)),
    Field("data_symoff", _by_address("addr", _SYMBOLS + "data_symoff", reads_files=True),
          kind=Kind.ADDRESS, in_python=True),
    Field("type", _by_type("type_name"), "Data Type", Kind.NAME, "the type that holds the data"),
    Field("typeoff", _by_type("typeoff"), "Type Offset", Kind.NUMBER, "the byte in that type"),
    Field("member", _by_type("member"), "Member", Kind.NAME, "the member, as Type.member.inner"),
    Field("layout", _by_type("layout")),  # the type, as a code in layouts.LAYOUTS
    Field("page_size", Sampled(bit=Sample.DATA_PAGE_SIZE, option="--data-page-size"),
          "Data Page Size", Kind.SIZE, "size of the data's page, as mapped",
          aliases=("data_page_size", "data_pgsz")),
    Field("folio_size", Sampled(option="--data-page-size"), "Folio Size", Kind.SIZE,
          "size of the folio behind that page, such as 64K with multi-size THP"),
    Field("phys_addr", Sampled(bit=Sample.PHYS_ADDR, option="--phys-data"),
          "Data Physical Address", Kind.ADDRESS, "physical address", aliases=("phys_daddr",)),
    Field("phys_page", derive.page_of("phys_addr"),
          "Physical Page", Kind.ADDRESS, "start of its physical page, or --bucket"),
    Field("node", derive.NODE, "Node", Kind.NUMBER, "NUMA node of the memory"),
    Field("cpu_node", derive.CPU_NODE, "CPU Node", Kind.NUMBER, "NUMA node of the CPU"),
    Field("remote", derive.REMOTE, "Remote", Kind.FLAG, "whether those two nodes differ",
          words={"no": 0, "yes": 1, "false": 0, "true": 1}),
    # The allocation. `alloc_origin` starts as an id from BPF, and is replaced by a code in SITES.
    Field("alloc_origin", Sampled(option="--allocations")),
    Field("alloc_site", _by_allocation("site"), "Allocation Site", Kind.NAME,
          "the function that asked for its block; turns --allocations on"),
    Field("alloc_site_or_place", _by_allocation("site_or_place"), kind=Kind.NAME),
    Field("alloc_line", _by_allocation("line"), "Allocation Line", Kind.PATH,
          "the source line on which it did"),
    Field("alloc_size", Sampled(option="--allocations"), "Block Size", Kind.SIZE,
          "the bytes that it asked for"),
    # How the access was served.
    Field("data_src", Sampled(bit=Sample.DATA_SRC, option="-d"),
          kind=Kind.ADDRESS, in_filters=True, in_python=True),
    Field("op", label_of(datasrc.op_label),
          "Op", Kind.TEXT, "load, store or prefetch", filtered_as="mem_op"),
    Field("mem", label_of(datasrc.level_label), "Memory access", Kind.TEXT,
          "the cache level or memory that served it", filtered_as="mem_lvl"),
    Field("tlb", label_of(datasrc.tlb_label),
          "TLB access", Kind.TEXT, "TLB level, hit or miss", filtered_as="mem_dtlb"),
    Field("snoop", label_of(datasrc.snoop_label),
          "Snoop", Kind.TEXT, "snoop result, such as HitM", filtered_as="mem_snoop"),
    Field("locked", label_of(datasrc.lock_label),
          "Locked", Kind.TEXT, "whether the instruction was locked", filtered_as="mem_lock"),
    Field("blocked", label_of(datasrc.blocked_label),
          "Blocked", Kind.TEXT, "what blocked the load", filtered_as="mem_blk"),
    Field("region", label_of(datasrc.region_label),
          "Region", Kind.TEXT, "the cache or memory region that served it"),
    Field("local_weight", Sampled(bit=Sample.WEIGHT_STRUCT, option="-W"), "Local Weight",
          Kind.NUMBER, "latency or fault duration; in hist, in powers of two",
          aliases=("weight", "weight1")),
    Field("weight_bucket", derive.WEIGHT_BUCKET),
    Field("ins_lat", Sampled(bit=Sample.WEIGHT_STRUCT, option="-W"), "INSTR Latency",
          Kind.NUMBER, "instruction latency, cycles", aliases=("local_ins_lat", "weight2")),
    Field("retire_lat", Sampled(bit=Sample.WEIGHT_STRUCT, option="-W"),
          aliases=("p_stage_cyc", "weight3"), in_filters=True),
    Field("txn", Sampled(bit=Sample.TRANSACTION, option=None, perf_option="--transaction"),
          in_filters=True),
    Field("attribution_code", Sampled(), words=ATTRIBUTIONS),
    Field("attribution",
          label_of({code: word for word, code in ATTRIBUTIONS.items()}.get, "attribution_code"),
          "Attribution", Kind.TEXT, "how the timer found the address",
          filtered_as="attribution_code"),
    Field("pattern_code", Sampled(option=None), words=PATTERNS),
    Field("pattern", label_of({code: word for word, code in PATTERNS.items()}.get, "pattern_code"),
          "Pattern", Kind.TEXT, "how the instruction walks memory: " + ", ".join(PATTERNS),
          filtered_as="pattern_code"),
    # The timer's latency probes (see Query.probe). docs/recordings.md gives their bit layouts.
    Field("probe", Sampled(option=None)),
    Field("probe_addr", Sampled(option=None)),
    Field("thread_samples", Sampled(option=None)),
    Field("code_place", Sampled(option=None)),  # the key by which loop_shape is looked up
    Field("loop_shape", Sampled(option=None)),
    Field("footprint", Sampled(option=None)),
    Field("access_traits", Sampled(option=None)),
    Field("address_origin", Sampled(option=None)),
    Field("slowdowns", Sampled(option=None)),
    Field("calibration_low", Sampled(option=None)),
    Field("calibration_high", Sampled(option=None)),
    # The parts of data_src, as perf's filters name them.
    Field("mem_op", part_of_data_src(datasrc.OP_PART), in_filters=True, is_bit_set=True,
          words={"load": 2, "store": 4, "pfetch": 8, "exec": 16}),
    Field("mem_lvl", part_of_data_src(datasrc.LEVEL_PART), in_filters=True,
          aliases=("mem_lvlnum",), words=datasrc.LEVELS),
    Field("mem_snoop", part_of_data_src(datasrc.SNOOP_PART), in_filters=True, is_bit_set=True,
          words={"none": 2, "hit": 4, "miss": 8, "hitm": 16, "fwd": 32, "peer": 64}),
    Field("mem_remote", part_of_data_src(datasrc.REMOTE_PART), in_filters=True,
          words={"remote": 1}),
    Field("mem_lock", part_of_data_src(datasrc.LOCK_PART), in_filters=True,
          words={"locked": 2, "yes": 2, "no": 0}),
    Field("mem_dtlb", part_of_data_src(datasrc.DTLB_PART), in_filters=True, is_bit_set=True,
          words={"l1_hit": 10, "l1_miss": 12, "l2_hit": 18, "l2_miss": 20, "any_hit": 2,
                 "any_miss": 4, "walk": 32, "os": 64, "fault": 64}),
    Field("mem_blk", part_of_data_src(datasrc.BLK_PART), in_filters=True, is_bit_set=True,
          words={"by_data": 2, "by_addr": 4}),
    Field("mem_hops", part_of_data_src(datasrc.HOPS_PART), in_filters=True,
          words={"hops0": 1, "hops1": 2, "hops2": 3, "hops3": 4}),
)
# fmt: on

FIELDS = {entry.name: entry for entry in _TABLE}
KEYS = {name: entry for entry in _TABLE if entry.title for name in (entry.name, *entry.aliases)}
SAMPLED = {entry.name: entry.provider for entry in _TABLE if isinstance(entry.provider, Sampled)}
_TO_JSON: dict[Kind, Callable[[int], object]] = {
    Kind.NUMBER: int,
    Kind.SIZE: int,
    Kind.ADDRESS: hex,
    Kind.FLAG: bool,
    Kind.STACK: lambda code: list(SYMBOLIZED_STACKS[code]),
    **dict.fromkeys((Kind.TEXT, Kind.NAME, Kind.PATH), LABELS.__getitem__),
}


def value_of(name: str, value: int) -> object:
    """Decode a column's value for JSON: an address is a hex string, and N/A is None."""
    return None if value == NA else _TO_JSON[FIELDS[name].kind](value)


def parse_keys(text: str) -> tuple[str, ...]:
    """Turn a list of keys and aliases, such as "pid,data_page_size", into field names."""
    words = text.replace(",", " ").lower().split()
    if not words:
        raise UsageError("no key given; try pid, page_size or phys_page")
    for word in words:
        if word not in KEYS:
            raise UsageError(unknown_name("key", word, KEYS))
    return tuple(dict.fromkeys(KEYS[word].name for word in words))


def closure(names: Iterable[str], optional: bool = True) -> list[str]:
    """`names` and all the fields that they depend on, with each input before its users."""
    found: dict[str, None] = {}
    for name in names:
        entry = FIELDS[name]
        inputs = entry.inputs + entry.optional if optional else entry.inputs
        found.update(dict.fromkeys([*closure(inputs, optional), name]))
    return list(found)


def sampled_inputs(names: Iterable[str], optional: bool = True) -> frozenset[str]:
    """The `Sampled` fields that `names` depend on."""
    return frozenset(name for name in closure(names, optional) if name in SAMPLED)


def named_inputs(names: Iterable[str]) -> dict[str, Named]:
    """The `Named` fields that `names` are or depend on, with their providers."""
    providers = {name: FIELDS[name].provider for name in closure(names)}
    return {name: provider for name, provider in providers.items() if isinstance(provider, Named)}


def sample_type(names: Iterable[str]) -> int:
    """The perf sample_type bits that are needed to compute `names`."""
    return sum({int(SAMPLED[name].bit) for name in sampled_inputs(names)})

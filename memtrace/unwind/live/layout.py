"""The constants and structures that bpf/unwind.c shares with Python."""

from memtrace.kernel.bpf.btf import kernel_btf
from memtrace.model.structs import Struct
from memtrace.unwind import rules, tables
from memtrace.unwind.live.stacks import STACK

CODE_PAGES, PAGE_BUCKETS, PAGE_WAYS = 4096, 1 << 14, 4
COPIED_PAGES = 15  # A record of a perf buffer has room for no more.
RECENT_RULES = 2048
_NODE = ("u64", 32)  # room for a node of the kernel's tree of mappings

MAPPING = Struct(
    "mapping",
    start="u64",
    size="u64",
    offset="u64",  # in its file
    key="u64",  # of its file; 0 for anonymous memory
    is_code="u64",
)
CONTROL = Struct("unwinder_control", is_proved="u64", address="u64", mapping=MAPPING, node=_NODE)
CODE_PAGE = Struct("code_page", key="u64", rules=("u16", rules.PAGE))
PAGE_BUCKET = Struct("page_bucket", slots=("u32", PAGE_WAYS))
# What comes before the words of a stack that Python is to finish.
STACK_COPY = Struct(
    "stack_copy",
    id="u64",
    inner_frames="u64",  # the id of the frames so far
    frames_left="u64",
    pid="u64",
    time="u64",
    page_key="u64",  # of the page that was missing
    offset="u64",  # of the code in its file
    start="u64",  # the address of the first word
    end="u64",  # and that at which the stack ends
    size="u64",
    registers=("u64", rules.REGISTER_SLOTS),
)
_UNWINDING = Struct(
    "unwinding",
    users="u64",
    progress="u64",
    window=("u64", 16),  # the words of the stack that were read last,
    window_start="u64",  # their address,
    stack_view="u64",  # and where the kernel sees their page
    mapping=MAPPING,
    earlier_mapping=MAPPING,
    node=_NODE,
    recent_rules=("u64", RECENT_RULES),
    stack=STACK,
    copy=STACK_COPY,
    words=("u64", COPIED_PAGES * rules.PAGE // 8),
)


def _mtime_offsets() -> tuple[int, int]:
    """It was one member, under two names, before Linux 6.11."""
    inode = kernel_btf().members("inode")
    if "i_mtime_sec" in inode:
        return inode["i_mtime_sec"], inode["i_mtime_nsec"]
    whole = inode["i_mtime" if "i_mtime" in inode else "__i_mtime"]
    return whole, whole + 8


def declarations() -> list[str]:
    """The C that comes before bpf/mappings.c."""
    seconds, nanoseconds = _mtime_offsets()
    defines = {
        "CODE_PAGES": CODE_PAGES,
        "PAGE_BUCKETS": PAGE_BUCKETS,
        "PAGE_WAYS": PAGE_WAYS,
        "COPIED_PAGES": COPIED_PAGES,
        "RECENT_RULES": RECENT_RULES,
        "MAX_RULES": tables.MAX_RULES,
        "JIT_RULE": tables.JIT_RULE_NUMBER,
        "PLACES": len(rules.Rule._fields) - 1,
        "REGISTER_SLOTS": rules.REGISTER_SLOTS,
        "LARGEST_FRAME": rules.LARGEST_FRAME,
        "UNKNOWN_VALUE": f"{rules.UNKNOWN_VALUE}ULL",
        "MTIME_SECONDS": seconds,
        "MTIME_NANOSECONDS": nanoseconds,
        **{f"SLOT_{slot.name}": slot.value for slot in rules.Slot},
        **{f"RULE_{kind.name}": kind.value for kind in rules.Kind},
    }
    shared = (tables.PLACE, tables.RULE, MAPPING, CONTROL, CODE_PAGE, PAGE_BUCKET, STACK_COPY)
    return [
        *(f"#define {name} {value}" for name, value in defines.items()),
        *(struct.c for struct in (*shared, _UNWINDING)),
    ]

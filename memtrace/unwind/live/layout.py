"""The constants and structures that bpf/unwind.c and bpf/mappings.c share with Python.

They are declared once, here, and the C declarations are generated from them.
"""

from memtrace.kernel.bpf.btf import kernel_btf
from memtrace.model.structs import Struct
from memtrace.unwind import rules, tables
from memtrace.unwind.live.stacks import STACK

RULE_PAGES, PAGE_BUCKETS, PAGE_WAYS = 4096, 1 << 14, 4  # The geometry of the cache of rule pages.
COPIED_PAGES = 15  # A perf record is limited to 64 KiB, so no more of a stack fits in one.
RECENT_RULES = 2048
_MAPLE_NODE = ("u64", 32)  # A buffer for one node of the kernel's tree of VMAs.

VMA = Struct(
    "vma_info",
    start="u64",
    size="u64",
    offset="u64",  # The offset in the file.
    key="u64",  # Identifies the file. It is 0 for anonymous memory.
    is_code="u64",
)
CONTROL = Struct("unwinder_control", is_enabled="u64", address="u64", vma=VMA, node=_MAPLE_NODE)
RULE_PAGE = Struct("rule_page", key="u64", rules=("u16", rules.PAGE))
PAGE_BUCKET = Struct("page_bucket", slots=("u32", PAGE_WAYS))
# The header of a stack that is sent for Python to finish. The stack's words follow it.
STACK_COPY = Struct(
    "stack_copy",
    id="u64",
    inner_frames="u64",  # The stack id of the frames that BPF has unwound.
    frames_left="u64",
    pid="u64",
    time="u64",
    page_key="u64",  # The key of the rule page that was missing.
    offset="u64",  # The file offset of the instruction that needed it.
    start="u64",  # The address of the first word.
    end="u64",  # The address at which the stack ends.
    size="u64",
    registers=("u64", rules.REGISTER_SLOTS),
)
_UNWIND_STATE = Struct(
    "unwind_state",
    users="u64",
    progress="u64",
    window=("u64", 16),  # The words of the stack that were read last.
    window_start="u64",  # Their user address.
    stack_page="u64",  # The address of their page in the kernel's direct map.
    vma=VMA,
    previous_vma=VMA,
    node=_MAPLE_NODE,
    recent_rules=("u64", RECENT_RULES),
    stack=STACK,
    copy=STACK_COPY,
    words=("u64", COPIED_PAGES * rules.PAGE // 8),
)


def _mtime_offsets() -> tuple[int, int]:
    """Locate an inode's mtime, which was a single timespec64 before Linux 6.11."""
    inode = kernel_btf().members("inode")
    if "i_mtime_sec" in inode:
        return inode["i_mtime_sec"], inode["i_mtime_nsec"]
    timespec = inode["i_mtime" if "i_mtime" in inode else "__i_mtime"]
    return timespec, timespec + 8


def declarations() -> list[str]:
    """Return the C declarations that must precede bpf/mappings.c."""
    seconds, nanoseconds = _mtime_offsets()
    defines = {
        "RULE_PAGES": RULE_PAGES,
        "PAGE_BUCKETS": PAGE_BUCKETS,
        "PAGE_WAYS": PAGE_WAYS,
        "COPIED_PAGES": COPIED_PAGES,
        "RECENT_RULES": RECENT_RULES,
        "MAX_RULES": tables.MAX_RULES,
        "JIT_RULE": tables.JIT_RULE_NUMBER,
        "RULE_REGISTERS": len(rules.UnwindRule._fields) - 1,
        "REGISTER_SLOTS": rules.REGISTER_SLOTS,
        "MAX_FRAME_SIZE": rules.MAX_FRAME_SIZE,
        "UNKNOWN_VALUE": f"{rules.UNKNOWN_VALUE}ULL",
        "MTIME_SECONDS": seconds,
        "MTIME_NANOSECONDS": nanoseconds,
        **{f"SLOT_{slot.name}": slot.value for slot in rules.FrameSlot},
        **{f"RULE_{kind.name}": kind.value for kind in rules.FrameKind},
    }
    shared = (tables.REGISTER_RULE, tables.RULE, VMA, CONTROL, RULE_PAGE, PAGE_BUCKET, STACK_COPY)
    return [
        *(f"#define {name} {value}" for name, value in defines.items()),
        *(struct.c for struct in (*shared, _UNWIND_STATE)),
    ]

"""What Python shares with blocks.c, hold.c, allocator.c and lineage.c."""

from enum import IntEnum

from memtrace.model.structs import Struct

C_FILES = ("blocks", "hold", "allocator", "lineage")
MAX_PROCESSES = 1024
MAX_LAYERS = 4  # a process, and the ancestors whose blocks it is known to have
MAX_WAITING = 256
NEWS_PAGES = 64
LONGEST_WAIT_NS = 1_000_000_000
ENDS_AT_EXIT = 1 << 8  # in a cookie: the function has probes on its `ret` instructions

# What a function does, by the best-known one that takes such arguments. Those that free come
# first, which is the order of attaching: no block is recorded whose free could go unseen.
Action = IntEnum(
    "Action",
    "FREE MUNMAP REALLOC REALLOCARRAY XALLOCX MREMAP MALLOC CALLOC MEMALIGN POSIX_MEMALIGN MMAP",
)
# A newborn process has inherited blocks, but no probes yet.
Stage = IntEnum("Stage", "IGNORED NEWBORN WATCHED", start=0)
# A thread is FORKING as it enters fork, vfork or posix_spawn. It has FORKED as it leaves fork.
Change = IntEnum("Change", "BORN LOADED ENDED FORKING FORKED")

BLOCK_KEY = Struct("block_key", shelf="u64", cell="u64")
BLOCK = Struct("block", start="u64", size="u64", origin="u64", born="u64", freed="u64")
ORIGIN = Struct("origin", stack="u64", time="u64", action="u64")
LAYER = Struct(
    "layer",
    space="u64",  # a number for each address space
    until="u64",  # the time of the fork, after which its blocks are not ours
    levels="u64",  # a bit for each level that has had a block
)
PROCESS = Struct(
    "process",
    stage="u64",
    era="u64",  # when it last loaded or unloaded code
    forked="u64",  # when it last made a child
    shelves="u64",  # how many to search: two for each layer, or only its own live blocks
    zero="u64",
    layers=(LAYER, MAX_LAYERS),
)
PROBE_COUNTS = Struct(
    "probe_counts",
    hits="u64",
    calls="u64",
    blocks="u64",
    blocks_past_cap="u64",
    bytes_past_cap="u64",
    blocks_without_stack="u64",
    late_children="u64",
    late_loads="u64",  # times that a process went on before its new code had probes
    timed_hits="u64",
    timed_ns="u64",
    samples_with_address="u64",
    samples_without_block="u64",
    padding=("u64", 4),  # to whole cache lines
)
NEWS = Struct("news", pid="u64", tid="u64", change="u64", ticket="u64")
LINEAGE = Struct(
    "lineage",
    follows_children="u64",
    outlives_leader="u64",  # whether probes go on once a process's first thread has ended
    may_wait="u64",
    spaces="u64",  # the next number for an address space
    tickets="u64",  # and for a wait
    stacks_read_at="u64",
    waited_ns="u64",
    unfollowed="u64",
    answers=("u64", MAX_WAITING),
)
STRUCTS = (BLOCK_KEY, BLOCK, ORIGIN, LAYER, PROCESS, PROBE_COUNTS, NEWS, LINEAGE)


def defines(min_size: int, max_blocks: int) -> dict[str, int]:
    """The constants of the C files."""
    limits = {
        "MIN_BLOCK_SIZE": max(min_size, 1),
        "MAX_BLOCKS": max_blocks,
        "MAX_ORIGINS": 1 << 18,
        "MAX_THREADS": 1 << 16,
        "MAX_PROCESSES": MAX_PROCESSES,
        "MAX_LAYERS": MAX_LAYERS,
        "MAX_WAITING": MAX_WAITING,
        "NEWS_PAGES": NEWS_PAGES,
        "UPROBE_STACK_PAGES": 4096,
        "LONGEST_WAIT_NS": LONGEST_WAIT_NS,
        "ENDS_AT_EXIT": ENDS_AT_EXIT,
    }
    return limits | {each.name: each.value for each in (*Action, *Stage, *Change)}

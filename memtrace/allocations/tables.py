"""The constants and structs that Python shares with the BPF programs in `C_FILES`."""

from enum import IntEnum

from memtrace.model.structs import Struct

C_FILES = ("blocks", "hold", "allocator", "lineage")
MAX_PROCESSES = 1024
MAX_LAYERS = 4  # a process, and the ancestors whose blocks it can inherit
MAX_HELD_THREADS = 256
MAX_PROBED_RANGES = 8  # the mappings of a process for which mprotect is noticed at once
ORIGIN_FRAMES = 20
HOLD_TIMEOUT_NS = 1_000_000_000
CONDITION_ALWAYS = 16  # It follows the sixteen condition codes of x86.


class Operation(IntEnum):
    """What an allocator's function does.

    Probes are attached in this order, so that no block is recorded whose release could go unseen.
    """

    FREE = 1
    FREE_ARENA = 2  # releases all the blocks of an explicit heap or pool
    REALLOCATE = 3
    RESIZE = 4  # in place, and returns the new size
    ALLOCATE = 5
    DUPLICATE = 6  # allocates a copy of a string


class BlockFamily(IntEnum):
    """Which functions release a block. The values are bits."""

    HEAP = 1
    MAPPING = 2
    ARENA = 4  # set together with HEAP, for a block in an explicit heap or pool


class ProcessStage(IntEnum):
    """How far a process's blocks can be trusted."""

    IGNORED = 0
    UNPROBED = 1  # a new child, which has inherited blocks but has no probes yet
    TRACKED = 2


class Notification(IntEnum):
    """What a process reports to the follower. Those that a uprobe reports are also its cookie."""

    NEW_CHILD = 1
    LOADED = 2  # It has executed a program, or its dynamic linker has mapped or unmapped code.
    EXITED = 3  # As a cookie: it is about to exit or exec.
    FORKING = 4  # A thread is entering fork, vfork or posix_spawn.
    FORKED = 5  # A thread is leaving fork.
    EXECUTING = 6  # A thread is entering execve, whose path is the notification's argument.
    PATCHING = 7  # It has called mprotect on code that has probes.


# `block`, `size` and `count` index the operands 0, 1, first argument, second argument and so on.
ENTRY_COOKIE = Struct(
    "entry_cookie",
    operation="u8",
    family="u8",
    block="u8",  # the block to release
    size="u8",
    count="u8",  # a factor of the size
    by_reference="u8",  # whether `block` points to the block's address, and receives the new one
)
# Each value is a register, given by its slot in struct pt_regs, plus an offset.
EXIT_COOKIE = Struct(
    "exit_cookie",
    result_offset="s16",
    sp_offset="s16",
    result_slot="u8",
    sp_slot="u8",
    condition="u8",
)
BLOCK_KEY = Struct("block_key", partition="u64", cell="u64")
BLOCK = Struct(
    "block", start="u64", size="u64", origin="u64", family="u64", allocated_at="u64", freed_at="u64"
)
# A call stack that allocates, with the time of its first call and the entry probe's cookie.
ORIGIN = Struct("origin", stack="u64", return_address="u64", time="u64", cookie="u64")
LAYER = Struct(
    "layer",
    space="u64",  # identifies an address space
    until="u64",  # the time of the fork; blocks that were allocated later are not inherited
    size_classes="u64",  # a bit for each class that has ever had a block
)
PROCESS = Struct(
    "process",
    stage="u64",
    code_changed_at="u64",  # These four are the times of the latest such event.
    forked_at="u64",
    arena_freed_at="u64",
    stack_copied_at="u64",
    may_be_patched="u64",
    partitions="u64",  # how many to search: two for each layer, or 1 if nothing is inherited
    zero="u64",
    layers=(LAYER, MAX_LAYERS),
)
PROBED_CODE = Struct(
    "probed_code",
    untracked_families="u64",  # those with a releasing function that cannot be probed
    starts=("u64", MAX_PROBED_RANGES),
    ends=("u64", MAX_PROBED_RANGES),
)
PROBE_COUNTS = Struct(
    "probe_counts",
    hits="u64",
    calls="u64",
    entries="u64",  # calls that allocate
    exits="u64",  # those of them that were seen to return
    blocks="u64",
    blocks_past_cap="u64",
    bytes_past_cap="u64",
    blocks_without_stack="u64",
    late_children="u64",
    late_loads="u64",  # how often a process continued before its new code had probes
    timed_hits="u64",
    timed_ns="u64",
    samples_with_address="u64",
    samples_without_block="u64",
    padding=("u64", 2),  # to whole cache lines
)
NOTIFICATION = Struct(
    "notification", pid="u64", tid="u64", event="u64", ticket="u64", argument="u64"
)
FOLLOWER_STATE = Struct(
    "follower_state",
    follows_children="u64",
    probes_outlive_leader="u64",  # whether probes still fire once a main thread has exited
    may_hold="u64",
    next_space="u64",
    next_ticket="u64",
    stacks_read_at="u64",
    pending_copies="u64",  # copies of stacks that were sent since then
    all_copies="u64",
    held_ns="u64",
    untracked_processes="u64",
    replies=("u64", MAX_HELD_THREADS),
)
STRUCTS = (
    *(ENTRY_COOKIE, EXIT_COOKIE, BLOCK_KEY, BLOCK, ORIGIN, LAYER, PROCESS, PROBED_CODE),
    *(PROBE_COUNTS, NOTIFICATION, FOLLOWER_STATE),
)
_ENUMS = {"OP": Operation, "FAMILY": BlockFamily, "STAGE": ProcessStage, "NOTIFY": Notification}


def defines(min_size: int, max_blocks: int) -> dict[str, int]:
    """Return the macros that the C files need."""
    return {
        "MIN_BLOCK_SIZE": max(min_size, 1),
        "MAX_BLOCKS": max_blocks,
        "MAX_ORIGINS": 1 << 18,
        "MAX_THREADS": 1 << 16,
        "MAX_PROCESSES": MAX_PROCESSES,
        "MAX_LAYERS": MAX_LAYERS,
        "MAX_HELD_THREADS": MAX_HELD_THREADS,
        "MAX_PROBED_RANGES": MAX_PROBED_RANGES,
        "ORIGIN_FRAMES": ORIGIN_FRAMES,
        "NOTIFICATION_PAGES": 64,
        "UPROBE_STACK_PAGES": 4096,
        "HOLD_TIMEOUT_NS": HOLD_TIMEOUT_NS,
        "CONDITION_ALWAYS": CONDITION_ALWAYS,
        **{f"{prefix}_{each.name}": each.value for prefix, enum in _ENUMS.items() for each in enum},
    }

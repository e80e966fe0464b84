"""Builds the remedy of a `huge_pages` finding, with one step for each obstacle.

If a runtime or an allocator owns the memory, the remedy is the setting that makes it ask for huge
pages. Otherwise it is a change to the program or the machine. tests/kernel/test_remedies.py runs
these commands as they are printed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from memtrace.analysis.advice.finding import Remedy
from memtrace.analysis.advice.huge_pages.causes import SmallPageCause
from memtrace.analysis.advice.owners import MemoryOwner, allocator_of, jemalloc_variable
from memtrace.model.program.residence import THP, HugePageSettings
from memtrace.model.program.software import Software
from memtrace.model.units import format_size

# Without top_pad, a heap grows by less than a huge page at a time, as a thread's heap always does.
# But setting it turns off malloc's dynamic mmap threshold, so that every large block would be
# mapped and faulted in anew. The threshold is therefore set to the most that it could have reached.
_GLIBC_GROWTH = "glibc.malloc.top_pad=67108864:glibc.malloc.mmap_threshold=33554432"
_GLIBC_SETTING = f"GLIBC_TUNABLES=glibc.malloc.hugetlb=1:{_GLIBC_GROWTH}"
_JVM_OPTION = "-XX:+UseTransparentHugePages"
_HUGETLBFS = "/run/hugepages"
_POOL_HEADROOM = 1.1  # The hugetlb pool is made this much larger than the mappings.
_CALL_MADVISE = "Call madvise(start, length, MADV_HUGEPAGE) on this range before it is filled."
_RSS_WARNING = "The resident size can grow, as memory is then taken a huge page at a time."
_GLOBAL_WARNING = "That holds for every process of the machine, whose resident sizes can grow."
_POOL_WARNING = "Reserved pages are lost to all other use, and the reservation ends at a reboot."


class RemedyContext(NamedTuple):
    """The process and the machine that a remedy must fit."""

    software: Software
    settings: HugePageSettings | None  # None for a recording
    mapped_bytes: int  # the size of the mappings that should move to huge pages

    @property
    def mode(self) -> str | None:
        """The THP mode. It is None for a recording, and for a kernel without THP."""
        return self.settings.mode if self.settings else None

    def set_mode(self, mode: str) -> str:
        """Return the command that sets the THP mode."""
        return f"echo {mode} | sudo tee {(self.settings or HugePageSettings()).mode_file}"

    def grow_pool(self) -> str:
        """Return the command that adds room for the mappings to the hugetlb pool."""
        size = (self.settings or HugePageSettings()).size
        pages = math.ceil(_POOL_HEADROOM * self.mapped_bytes / size)
        if self.settings:
            return f"sudo sysctl vm.nr_hugepages={self.settings.pool + pages}"
        return f"sudo sysctl vm.nr_hugepages=$(($(cat /proc/sys/vm/nr_hugepages) + {pages}))"

    def with_thp_allowed(self, command: str) -> tuple[str, ...]:
        """Precede a command that uses MADV_HUGEPAGE with one that allows it, if that is needed."""
        return (self.set_mode("madvise"), command) if self.mode == "never" else (command,)


def _mode_always(who: str, context: RemedyContext, command: str = "COMMAND") -> Remedy:
    return Remedy(
        f"{who} has no setting that asks for huge pages, so have the kernel give them unasked, and "
        f"start the program again. {_GLOBAL_WARNING}",
        (context.set_mode("always"), command),
    )


def _for_tcmalloc(context: RemedyContext, command: str) -> Remedy:
    variables = f"TCMALLOC_MEMFS_MALLOC_PATH={_HUGETLBFS}/heap TCMALLOC_MEMFS_MAP_PRIVATE=true"
    return Remedy(
        f"Reserve huge pages, and have tcmalloc take its heap from them. {_POOL_WARNING} A child "
        "that writes after a fork is killed if none is left.",
        (
            context.grow_pool(),
            f"sudo mkdir -p {_HUGETLBFS}",
            f"sudo mount -t hugetlbfs -o mode=1777 none {_HUGETLBFS}",
            f"{variables} {command}",
        ),
    )


def _for_allocator(context: RemedyContext, command: str) -> Remedy:
    software = context.software
    if allocator_of(software) == Software.TCMALLOC:
        return _for_tcmalloc(context, command)
    if allocator_of(software) == Software.JEMALLOC:
        if Software.OLD_JEMALLOC in software:
            return _mode_always("This jemalloc", context, command)
        commands = context.with_thp_allowed(f"{jemalloc_variable(software)}=thp:always {command}")
        return Remedy(f"Have jemalloc ask for huge pages. {_RSS_WARNING}", commands)
    cost = "Each heap then keeps up to 64M that has been freed."
    if Software.OLD_GLIBC in software:
        text, commands = _mode_always(
            "This glibc", context, f"GLIBC_TUNABLES={_GLIBC_GROWTH} {command}"
        )
        return Remedy(f"{text} Have malloc grow its heaps in large steps, too. {cost}", commands)
    commands = context.with_thp_allowed(f"{_GLIBC_SETTING} {command}")
    return Remedy(f"Have glibc's malloc ask for huge pages. {_RSS_WARNING} {cost}", commands)


def _for_malloc(context: RemedyContext) -> Remedy:
    if Software.REDIS not in context.software:
        return _for_allocator(context, "COMMAND")
    cost = (
        "While the fork of Redis writes a snapshot or rewrites the log, writes can then be slower "
        "and copy more memory."
    )
    # An older Redis refuses to start with the option, so it is given only if the binary has it.
    has_option = Software.REDIS_THP_OPTION in context.software
    text, commands = _for_allocator(
        context, "COMMAND --disable-thp no" if has_option else "COMMAND"
    )
    redis = "Redis" if has_option else "From version 6.2, Redis"
    return Remedy(
        f"{text} {redis} must be told to allow them, with `disable-thp no`. {cost}", commands
    )


def _for_cpython(context: RemedyContext) -> Remedy:
    if Software.FREE_THREADED_CPYTHON in context.software:
        text, commands = _for_allocator(context, "MIMALLOC_ALLOW_LARGE_OS_PAGES=1 COMMAND")
        first = "This CPython keeps its objects in mimalloc, so have that ask for huge pages."
        return Remedy(f"{first} Extensions use malloc. {text}", commands)
    text, commands = _for_allocator(context, "PYTHONMALLOC=malloc COMMAND")
    return Remedy(
        "CPython's own arenas are too small for huge pages, so have it use malloc, which is slower "
        f"at making small objects and takes more room for each. {text}",
        commands,
    )


def _for_jvm(context: RemedyContext) -> Remedy:
    commands = context.with_thp_allowed(f"JAVA_TOOL_OPTIONS={_JVM_OPTION} COMMAND")
    return Remedy(f"Give the JVM the option {_JVM_OPTION}. {_RSS_WARNING}", commands)


def _for_zgc(context: RemedyContext) -> Remedy:
    text, commands = _for_jvm(context)
    return Remedy(
        f"{text} ZGC's heap is shared memory, so that must be allowed to ask for them too.",
        (f"echo advise | sudo tee {THP}/shmem_enabled", *commands),
    )


def _for_v8_pages(_: RemedyContext) -> Remedy:
    return Remedy(
        "Node has no remedy: V8 maps its objects' heap in scattered pieces of 256K, and no flag or "
        "setting puts those on huge pages. Data that is moved into typed arrays or Buffers comes "
        "from malloc, which can use them."
    )


def _for_postgres(context: RemedyContext) -> Remedy:
    return Remedy(
        "Reserve huge pages for the shared buffers, set huge_pages=on, and restart the server. "
        f"{_POOL_WARNING} The server does not start without them, so put it in /etc/sysctl.d too.",
        (context.grow_pool(), "psql -c 'ALTER SYSTEM SET huge_pages=on'"),
    )


_OWNER_REMEDIES = {
    MemoryOwner.MALLOC: _for_malloc,
    MemoryOwner.PYTHON_HEAP: _for_cpython,
    MemoryOwner.JAVA_HEAP: _for_jvm,
    MemoryOwner.ZGC_HEAP: _for_zgc,
    MemoryOwner.V8_PAGES: _for_v8_pages,
    MemoryOwner.V8_LARGE_OBJECTS: lambda context: _mode_always("V8", context),
    MemoryOwner.GO_HEAP: lambda context: _mode_always("Go", context),
    MemoryOwner.POSTGRES_BUFFERS: _for_postgres,
}


def _is_independent_of_thp(owner: MemoryOwner | None, software: Software) -> bool:
    """Whether no THP setting matters to the owner, as its remedy is hugetlb or does not exist."""
    if owner in (MemoryOwner.MALLOC, MemoryOwner.PYTHON_HEAP):
        uses_mimalloc = Software.FREE_THREADED_CPYTHON in software
        return allocator_of(software) == Software.TCMALLOC and not uses_mimalloc
    return owner in (MemoryOwner.POSTGRES_BUFFERS, MemoryOwner.V8_PAGES)


def _redis_disabled_thp(cause: SmallPageCause, context: RemedyContext) -> bool:
    """Redis calls prctl(PR_SET_THP_DISABLE) itself, but only if the THP mode is always."""
    is_redis = (Software.REDIS | Software.REDIS_THP_OPTION) in context.software
    return is_redis and context.mode == "always" and cause.owner is MemoryOwner.MALLOC


def owner_can_help(cause: SmallPageCause, context: RemedyContext) -> bool:
    """Whether the owner has a setting that is part of the remedy, and is not in effect already."""
    owner, names = cause.owner, set(cause.obstacle_names)
    if _is_independent_of_thp(owner, context.software):
        return True
    if owner is None or "nohugepage" in names or (context.settings and not context.mode):
        return False
    if "prctl" in names and _redis_disabled_thp(cause, context):
        return True
    if cause.entry and names <= {"prctl", "not_collapsed"}:
        # The mode allows huge pages. A setting helps only if it makes the heap grow in large steps.
        has_setting = owner not in (MemoryOwner.GO_HEAP, MemoryOwner.V8_LARGE_OBJECTS)
        return has_setting and "hg" not in cause.entry.flags
    return True


def _for_shared_memory(mapping: str, context: RemedyContext) -> Remedy:
    allow = f"echo within_size | sudo tee {THP}/shmem_enabled"
    if mapping.startswith("/dev/shm/"):
        is_denied = context.settings and context.settings.shmem_mode == "deny"
        return Remedy(
            "Have /dev/shm use huge pages, and make the file anew. That holds for all its files.",
            (
                *([allow.replace("within_size", "never")] if is_denied else []),
                "sudo mount -o remount,huge=within_size /dev/shm",
                "COMMAND",
            ),
        )
    return Remedy(
        f"Have the kernel put shared memory on huge pages, and make it anew. {_GLOBAL_WARNING} For "
        "this range alone, write advise there, and call madvise(start, length, MADV_HUGEPAGE).",
        (allow, "COMMAND"),
    )


def _for_own_mapping(cause: SmallPageCause, context: RemedyContext) -> Remedy:
    if cause.entry:
        needs = " That takes the THP mode madvise." if context.mode == "never" else ""
        return Remedy(
            f"{_CALL_MADVISE}{needs} No allocator that memtrace knows owns it, so the only way "
            "without a change of code is to have the kernel give huge pages unasked. "
            f"{_GLOBAL_WARNING}",
            (context.set_mode("always"), "COMMAND"),
        )
    if allocator_of(context.software) in (None, Software.GLIBC):
        hint = f"If it comes from glibc's malloc, {_GLIBC_SETTING} does that."
        return Remedy(f"{_CALL_MADVISE} {hint}")
    return Remedy(_CALL_MADVISE)


def _steps_without_owner(
    cause: SmallPageCause, mapping: str, context: RemedyContext
) -> Iterator[Remedy]:
    """Yield a step for each obstacle except the prctl, for memory that no runtime setting moves."""
    names = set(cause.obstacle_names)
    if "nohugepage" in names and cause.owner is MemoryOwner.GO_HEAP:
        yield Remedy(
            "Go's runtime called madvise(MADV_NOHUGEPAGE). Unset GODEBUG=disablethp=1, or build "
            "with Go 1.21 or later, since older ones do that to memory that they give back."
        )
        if context.mode != "always":
            yield _mode_always("Go", context)
        return
    if "nohugepage" in names:
        yield Remedy("Replace that madvise call with madvise(start, length, MADV_HUGEPAGE).")
    if "shared_memory" in names:
        yield _for_shared_memory(mapping, context)
    if "file_mapping" in names:
        yield Remedy(
            "Read the data into anonymous memory under MADV_HUGEPAGE, or keep the file on "
            "hugetlbfs or on a tmpfs mounted with huge=within_size."
        )
    if names & {"size", "alignment"}:
        size = format_size((context.settings or HugePageSettings()).size)
        yield Remedy(f"Take this data from one large arena, aligned to {size}. {_CALL_MADVISE}")
    if "not_collapsed" in names:
        yield Remedy(
            "Map it in one piece and call madvise(MADV_HUGEPAGE) before filling it, or call "
            "madvise(MADV_COLLAPSE) afterwards, as advise --try does from outside. If "
            f"thp_fault_fallback grows in /proc/vmstat, write madvise to {THP}/defrag."
        )
    # The range has MADV_HUGEPAGE already, or a step above adds it.
    is_advised = bool(cause.entry and "hg" in cause.entry.flags)
    is_advised |= bool(names & {"nohugepage", "file_mapping", "size", "alignment"})
    if is_advised and "thp_mode" in names:
        commands = context.with_thp_allowed("COMMAND")
        yield Remedy("Set the THP mode to madvise, since never ignores MADV_HUGEPAGE.", commands)
    elif not is_advised and (not names or names & {"thp_mode", "no_madvise"}):
        yield _for_own_mapping(cause, context)


def remedy_for(cause: SmallPageCause, mapping: str, context: RemedyContext) -> Remedy:
    """Return a remedy that removes all the obstacles of `cause`, in the mapping of that name."""
    if cause.owner and owner_can_help(cause, context):
        steps = [_OWNER_REMEDIES[cause.owner](context)]
        is_unaffected = _is_independent_of_thp(cause.owner, context.software)
        if is_unaffected or _redis_disabled_thp(cause, context):
            return steps[0]
    elif context.settings and not context.mode:
        text = f"Reserve huge pages, and map this range with MAP_HUGETLB. {_POOL_WARNING}"
        return Remedy(text, (context.grow_pool(),))
    else:
        steps = list(_steps_without_owner(cause, mapping, context))
    if "prctl" in cause.obstacle_names:
        text = "Remove the prctl call, or start the program from one that does not make it."
        steps.insert(0, Remedy(f"{text} That alone is not enough." if steps else text))
    commands = tuple(command for step in steps for command in step.commands)
    return Remedy(" ".join(step.text for step in steps), commands)

"""Generates the C source of a run's BPF program, specialized for its key and its filter.

The source is a list of #defines, the structs that Python shares, and the files of bpf/. Only
numbers and the field table's own expressions are inserted, never text from a user or a target.
Values that change from run to run, such as pids, go in maps, so that the compiled code can be
cached.
"""

import mmap
import os
import re
import sys
from collections.abc import Iterable, Mapping

from memtrace.capture import state
from memtrace.capture.layout import BUCKET, WAYS, KeyLayout, index_buckets
from memtrace.capture.sideband import mremap
from memtrace.capture.target import fatal_signals, membership
from memtrace.kernel.bpf import features
from memtrace.kernel.bpf.bcc import C_FOLDER
from memtrace.kernel.bpf.btf import kernel_btf
from memtrace.kernel.proc import tasks
from memtrace.kernel.topology import cpu_limit, system_ram
from memtrace.model.fields import COMM_LENGTH, FIELDS, SAMPLED, closure
from memtrace.model.machine.topology import Topology
from memtrace.model.perf import records
from memtrace.model.perf.stackcopies import MAX_FRAMES
from memtrace.model.query import Query, Target
from memtrace.model.samples import NA
from memtrace.model.sources import PAGE_FIELDS
from memtrace.model.structs import SAMPLE, Struct, c_enum
from memtrace.model.text import CUT_FRAME
from memtrace.model.waiting import ProbeFlag
from memtrace.runtimes import table as runtimes
from memtrace.sources.plan import Plan
from memtrace.unwind.live import stacks

_ALWAYS_READ = ("event", "cpu", "ip", "period")  # The program itself uses these.
_WORDS_ON_STACK = 12  # the widest key that fits on the BPF stack; see bpf/key.c
_COMMON_FILES = (
    *("common", "task", "membership", "fatal_signals", "cpu_coverage", "event"),
    *("pages", "folios", "stack", "probe", "mremap", "runtimes"),
)
_OFFSET = re.compile(r"\bOFFSET\((\w+), (\w+)\)")


def _any_of(tests: Iterable[str]) -> str:
    return f"({' || '.join(tests) or '0'})"


def _comm_test(name: str) -> str:
    """A C condition that compares a comm with `name`, as two 64-bit numbers."""
    padded = os.fsencode(name)[:COMM_LENGTH].ljust(16, b"\0")
    low, high = (int.from_bytes(padded[i : i + 8], sys.byteorder) for i in (0, 8))
    return f"comm[0] == {low:#x}ULL && comm[1] == {high:#x}ULL"


def _node_lookup(topology: Topology) -> str:
    """A C expression for the NUMA node of the physical address `a`."""
    ranges = (f"a >= {s:#x}ULL && a < {e:#x}ULL ? {node:d} : " for s, e, node in topology.memory)
    return f"({''.join(ranges)}{NA:#x}ULL)"


def _ram_test(ranges: list[tuple[int, int]]) -> str:
    """A C condition for whether the physical address `a` lies in one of `ranges`."""
    return _any_of(f"(a) >= {start:#x}ULL && (a) < {end:#x}ULL" for start, end in ranges)


def follows_threads(plan: Plan, target: Target) -> bool:
    """Whether events are opened on the target's threads, so that only the target pays."""
    return bool(target.pids or target.tids) and not plan.per_cpu


def walks_pages(plan: Plan, needed: Iterable[str]) -> bool:
    """Whether the program walks the page tables itself."""
    if plan.source.finds_own_address:  # Such a source checks each page before it reads from it.
        return True
    return not PAGE_FIELDS.isdisjoint(needed) and not features.prepares_samples()


def takes_stacks(needed: Iterable[str]) -> bool:
    """Whether the program records call stacks."""
    return "frames" in needed or "alloc_origin" in needed


def shows_stacks(query: Query) -> bool:
    """Whether whole stacks are wanted, and not only a search of them for the program's own code."""
    return not {"frames", "stack", "stack_with_places"}.isdisjoint(query.fields)


def unwinds(needed: Iterable[str]) -> bool:
    """Whether the program unwinds user stacks itself, and does not use frame pointers."""
    return takes_stacks(needed) and stacks.can_unwind()


def _stack_code(needed: Iterable[str]) -> tuple[list[str], tuple[str, ...]]:
    """The C declarations and files for user stacks. The unwinder is compiled only if it is used."""
    if not unwinds(needed):
        return [stacks.STACK.c], ("frame_pointers",)
    from memtrace.unwind.live.layout import declarations

    return [stacks.STACK.c, *declarations()], ("mappings", "unwind")


def _target_defines(plan: Plan, target: Target) -> dict[str, object]:
    return {
        "IN_PID_NAMESPACE": bool(tasks.pid_namespace()),
        "EVENTS_PER_CPU": not follows_threads(plan, target),
        "MAY_DUPLICATE": follows_threads(plan, target) and bool(target.pids) and not target.command,
        "FILTER_BY_ID": plan.per_cpu and bool(target.pids or target.tids),
        "TARGET_HAS_IDS": bool(target.pids or target.tids),
        "KILLED_SLOTS": fatal_signals.SLOTS,
        "ROLE_PAGES": membership.ROLE_PAGES,
        "ROLES_PER_PAGE": membership.ROLES_PER_PAGE,
        "FILTER_BY_COMM": bool(target.comms),
        "IS_TARGET_COMM(comm)": _any_of(map(_comm_test, target.comms)),
        "FILTER_BY_CGROUP": bool(target.cgroup),
    }


def _rss_defines() -> dict[str, int]:
    """Where a process's RSS counters are. Linux 6.2 made them per-CPU counters, from atomics."""
    btf, cpus = kernel_btf(), cpu_limit()
    is_per_cpu = not btf.size("mm_rss_stat")
    return {
        "RSS_STRIDE": btf.size("percpu_counter") if is_per_cpu else 8,
        "RSS_COUNT": btf.members("percpu_counter")["count"] if is_per_cpu else 0,
        "RSS_SLACK": 3 * cpus * max(64, 2 * cpus),  # percpu_counter_batch, for three counters
        "HUGETLB_USAGE": btf.members("mm_struct").get("hugetlb_usage", 0),
        "PAGE_BYTES": mmap.PAGESIZE,
    }


def c_file(name: str) -> str:
    """The text of a file in bpf/."""
    return (C_FOLDER / f"{name}.c").read_text()


def needed_fields(plan: Plan, query: Query, layout: KeyLayout) -> set[str]:
    """The fields that the program must read or compute."""
    needed = set(closure((*layout.key, *query.filter.fields)))
    if layout.weights:
        needed.add("local_weight")
    if layout.times:
        needed.add("time")
    return needed - (SAMPLED.keys() - plan.fields) | {*_ALWAYS_READ, *plan.needs}


def program_text(
    plan: Plan,
    target: Target,
    query: Query,
    layout: KeyLayout,
    topology: Topology,
    map_entries: int,
) -> str:
    """The C source of the whole program. It has a function on_event_N for each event."""
    needed = needed_fields(plan, query, layout)
    walks = walks_pages(plan, needed)
    reads = (f"READ({name}, {each.read});" for name, each in SAMPLED.items() if each.read)
    words = [word for name in layout.key for word in FIELDS[name].c]
    defines: dict[str, object] = {f"NEED_{name}": name in needed for name in FIELDS}
    defines |= {
        "READ_FIELDS": " ".join(reads),
        "STORE_KEY": " ".join(f"key->words[{i}] = {word};" for i, word in enumerate(words)),
        "SUM_WEIGHTS": layout.weights,
        "KEEP_TIMES": layout.times,
        "FILTER": query.filter.c(),
        "BUCKET": f"{query.bucket:d}ULL",
        "NODE_OF(a)": _node_lookup(topology),
        "MAP_ENTRIES": map_entries,
        "INDEX_BUCKETS": index_buckets(map_entries),
        "WAYS": WAYS,
        "CPU_LIMIT": cpu_limit(),
        "MODE_KERNEL": records.MODE_KERNEL,
        "MODE_USER": records.MODE_USER,
        "MAY_THROTTLE": not plan.samples_all,
        "WALK_PAGES": walks,
        "STRUCT_PAGE_SIZE": kernel_btf().size("page"),
        "TAKES_STACKS": takes_stacks(needed),
        "SHOWS_STACKS": shows_stacks(query),
        "UNWINDS": unwinds(needed),
        "MAX_FRAMES": MAX_FRAMES,
        "CHECKS_LONG_LOOPS": unwinds(needed) and features.checks_long_loops(),
        "CUT_FRAME": f"{CUT_FRAME:#x}ULL",
        "READS_SAMPLE_DATA": plan.source.uses_pmu or bool(PAGE_FIELDS & needed and not walks),
        "FLAGS_SAMPLE_FIELDS": features.flags_sample_fields(),
        "INSTRUCTION_POINTER": features.instruction_pointer_offset(),
        **{f"PROBE_{flag.name}": flag.value for flag in ProbeFlag},
        "IS_WIDE": plan.side_channel is not None or len(words) > _WORDS_ON_STACK,
        "IS_RAM(a)": _ram_test(system_ram() if "probe" in needed else []),
        **_target_defines(plan, target),
        **_rss_defines(),
        **runtimes.DEFINES,
        **plan.defines,
    }
    structs = (SAMPLE, *state.STRUCTS, layout.key_struct, layout.row, BUCKET, *plan.structs)
    structs += (runtimes.PROCESS, runtimes.REQUEST)
    storage_files = ("key", "emit" if layout.emits else "count")
    stack_declarations, stack_files = _stack_code(needed)
    files = (*_COMMON_FILES, *stack_files, plan.source.name, *plan.files, *storage_files, "main")
    return "\n".join(
        [
            *(f"#define {k} {int(v) if isinstance(v, int) else v}" for k, v in defines.items()),
            c_enum(state.Disposition),
            c_enum(membership.TaskRole),
            membership.ROLE_PAGE.c,
            fatal_signals.KILLED_PROCESS.c,
            mremap.C_DECLARATIONS,
            *(struct.c for struct in structs),
            *stack_declarations,
            *(_OFFSET.sub(_offset, c_file(name)) for name in files),
            *(
                f"int on_event_{index}(void *ctx) {{ return on_sample(ctx, {index}); }}"
                for index in range(len(plan.events))
            ),
        ]
    )


def runtime_program_text(
    defines: Mapping[str, int | str], structs: list[Struct], files: list[str]
) -> str:
    """The C source of a language runtime's program, which shares only the page walk with ours."""
    unused = ("UNWINDS", *(f"NEED_{name}" for name in ("folio_size", *sorted(PAGE_FIELDS))))
    defines = {"CPU_LIMIT": cpu_limit(), "WALK_PAGES": 1, **dict.fromkeys(unused, 0), **defines}
    return "\n".join(
        [
            *(f"#define {name} {value}" for name, value in defines.items()),
            *(struct.c for struct in (SAMPLE, *state.STRUCTS, *structs)),
            *(_OFFSET.sub(_offset, c_file(name)) for name in ("common", "pages", *files)),
        ]
    )


def _offset(match: re.Match[str]) -> str:
    """Expand one OFFSET(). A member that this kernel lacks fails only if the run uses it."""
    return str(kernel_btf().members(match[1]).get(match[2], f'MISSING("{match[1]}.{match[2]}")'))

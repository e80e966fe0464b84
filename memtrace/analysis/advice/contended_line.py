"""The `contended_line` finding: cache lines that bounce between CPUs, by false or true sharing.

The evidence depends on the source. Hardware samples report HITM loads, which found the line
modified in another core's cache, as in `perf c2c`. The timer's probes infer the same from a slow
read of a line that was just used. Without either, concurrent writers are only a suspicion.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from memtrace.analysis.advice.finding import Finding, new_finding, top_values
from memtrace.analysis.advice.gain import Saving, speedup_without
from memtrace.analysis.result import EventRows, by_event
from memtrace.analysis.tally import group
from memtrace.model.fields import value_of
from memtrace.model.groupby import GroupBy, groups
from memtrace.model.perf import datasrc
from memtrace.model.samples import NA, Mask, Samples
from memtrace.model.stream import Info
from memtrace.model.text import ANONYMOUS
from memtrace.model.units import format_duration

LINE = 64
MAX_LINES = 10
MIN_HITM, MIN_HITM_SHARE = 3, 0.01  # for a line in hardware samples
MIN_TIMER_SAMPLES, MIN_TIMER_SHARE = 20, 0.01  # for a line in timer samples
# This is assumed. A CPU makes several accesses each time that it has the line, and a locked one is
# slow even on a private line, so the latency of a transfer overstates the gain.
_MAX_SPEEDUP = 5.0
_MIN_WRITES = 2  # A single sample can have a wrong address.
_PRIVATE_MAPPINGS = (ANONYMOUS, "[heap]", "[stack]")
_SNOOP_HITM, _LOCK_LOCKED = 16, 2  # PERF_MEM_SNOOP_HITM and PERF_MEM_LOCK_LOCKED
_PAD_REMEDY = (
    "Give each thread's data a line of its own: align it to 64 bytes (alignas(64)), or keep it in "
    "a local variable and store the result at the end."
)
_SPLIT_REMEDY = (
    "Padding will not help where threads use the same bytes: keep a copy for each thread and "
    "combine them rarely, or split the lock."
)
_EVIDENCE_AND_REMEDY = {
    "false": ("False sharing: the threads use different bytes of the line.", _PAD_REMEDY),
    "true": ("True sharing: the threads use the same bytes.", _SPLIT_REMEDY),
    "both": (
        "False and true sharing: some bytes are one thread's, some are shared.",
        f"{_PAD_REMEDY} {_SPLIT_REMEDY}",
    ),
    None: (
        "The other side was not sampled, so false and true sharing cannot be told apart.",
        "Sample stores too (-t load,store), and every process that maps this memory.",
    ),
}


def _has_flag(rows: Samples, column: str, flag: int) -> Mask:
    mask: Mask = (rows[column] != NA) & (rows[column] & np.uint64(flag) != 0)
    return mask


def _with_line_ids(rows: Samples) -> Samples:
    """Add the columns `line`, which identifies the cache line, and `offset` within it.

    The id is the physical line number if any sample has one, so that processes that share the line
    agree on it. Otherwise it is unique to the process and the virtual address.
    """
    rows = rows.take(rows["cacheline"] != NA)
    virtual = GroupBy(rows["pid"], rows["cacheline"])
    ids = np.arange(len(virtual), dtype=np.uint64) | np.uint64(1 << 63)
    known = rows["phys_addr"] != NA
    np.minimum.at(ids, virtual.ids[known], rows["phys_addr"][known] // np.uint64(LINE))
    extra = {"line": ids[virtual.ids], "offset": rows["addr"] % np.uint64(LINE)}
    return Samples(rows.columns | extra)


def is_hitm(rows: Samples) -> Mask:
    """Mark the loads that found their line modified in another core's cache."""
    return _has_flag(rows, "mem_snoop", _SNOOP_HITM) & ~_has_flag(rows, "mem_op", datasrc.STORE)


def _writes(rows: Samples) -> Samples:
    is_store = _has_flag(rows, "mem_op", datasrc.STORE)
    return rows.take(is_store | _has_flag(rows, "mem_lock", _LOCK_LOCKED))


def _classify_sharing(line: Samples, stalled: Samples, writes: Samples) -> str | None:
    """Return "false", "true" or "both", or None if only one side was sampled.

    A stalled access is true sharing if other threads make a tenth of the writes to its offset.
    """
    writes = group(writes, ["offset", "tid"])
    if not len(writes) or len(np.unique(line["tid"])) < 2:
        return None
    truly_shared = 0
    for offset, chosen in groups(stalled["offset"]):
        here, stalls = writes.take(writes["offset"] == offset), group(stalled.take(chosen), ["tid"])
        writes_by_tid = dict(zip(here["tid"].tolist(), here["samples"].tolist(), strict=True))
        total = here.total()
        for tid, count in zip(stalls["tid"].tolist(), stalls["samples"].tolist(), strict=True):
            if total - writes_by_tid.get(tid, 0) >= max(_MIN_WRITES, total / 10):
                truly_shared += count
    share = truly_shared / stalled.total()
    return "false" if share < 0.1 else "true" if share > 0.9 else "both"


def _offset_table(line: Samples, hitms: Mask) -> list[dict[str, Any]]:
    """Count the accesses by offset, thread and function, with the most contended first."""
    masks = {
        "hitm": hitms,
        "loads": _has_flag(line, "mem_op", datasrc.LOAD),
        "stores": _has_flag(line, "mem_op", datasrc.STORE),
    }
    keys = ("offset", "pid", "tid", "sym", "data_sym")
    table: dict[tuple[int, ...], dict[str, int]] = {}
    for name, mask in masks.items():
        sums = group(line.take(mask), keys)
        for *key, count in zip(*(sums[k].tolist() for k in (*keys, "samples")), strict=True):
            table.setdefault(tuple(key), dict.fromkeys(masks, 0))[name] = count
    ordered = sorted(table.items(), key=lambda item: ([-n for n in item[1].values()], item[0]))
    return [
        {"offset": key[0]}
        | {name: value_of(name, value) for name, value in zip(keys[1:], key[1:], strict=True)}
        | counts
        for key, counts in ordered
    ]


def _finding(
    info: Info, rows: Samples, line: Samples, hitms: Mask, sharing: str | None, evidence: str
) -> Finding:
    """`line` may mix events. The finding's share is that of the event with the most HITMs."""
    name = top_values(line.take(hitms) if hitms.any() else line, ["event"], 1)[0]["event"]
    event, in_line = (
        next(each for each in by_event(info, part) if each.event.name == name)
        for part in (rows, line)
    )
    finding = new_finding("contended_line", info, event, in_line.rows, 0, 0)
    finding.start = int(line["cacheline"][line["pid"] == finding.pid][0])
    finding.end = finding.start + LINE
    verdict, finding.remedy = _EVIDENCE_AND_REMEDY[sharing]
    finding.evidence = [evidence, verdict]
    finding.details = {
        "sharing": sharing,
        "offsets": _offset_table(line, hitms),
        "hitm": line.take(hitms).total(),
        "suspected": False,
        "members": [each["member"] for each in finding.top_known("member")],
    }
    if len(finding.pids) > 1:
        pids = ", ".join(map(str, finding.pids))
        finding.evidence.append(f"It is in memory that the processes {pids} share.")
    return finding


def _busiest_lines(counted: Samples, rows: Samples, min_samples: float) -> Iterator[Samples]:
    """Yield all the `rows` of each line that has `min_samples` in `counted`, busiest first."""
    lines = group(counted, ["line"])
    lines = lines.take(lines["samples"] >= min_samples)
    rows = rows.take(np.isin(rows["line"], lines["line"]))
    for index in np.argsort(~lines["samples"], kind="stable"):
        yield rows.take(rows["line"] == lines["line"][index])


def _find_by_hitm(info: Info, rows: Samples) -> Iterator[Finding]:
    hitms = rows.take(is_hitm(rows))
    for line in _busiest_lines(hitms, rows, max(MIN_HITM, MIN_HITM_SHARE * hitms.total())):
        stalled = line.take(is_hitm(line))
        evidence = (
            f"{stalled.total():,} loads found the line modified in another core's cache (HITM), "
            f"of {hitms.total():,} such loads in all."
        )
        sharing = _classify_sharing(line, stalled, _writes(line))
        yield _finding(info, rows, line, is_hitm(line), sharing, evidence)


def _likely_writes(line: Samples) -> Samples:
    """The timer rarely samples a store that does not stall; the load before it gets the samples.

    So every access to an offset that was seen to be written counts as a write. If no store was
    sampled at all, every access does.
    """
    written = _writes(line)["offset"]
    return line.take(np.isin(line["offset"], written)) if len(written) else line


def _find_by_probes(info: Info, event: EventRows) -> Iterator[Finding]:
    rows = event.rows
    min_samples = max(MIN_TIMER_SAMPLES, MIN_TIMER_SHARE * rows.total())
    moved = rows.take(_has_flag(rows, "mem_snoop", _SNOOP_HITM))
    for line in _busiest_lines(moved, rows, min_samples):
        hitms = _has_flag(line, "mem_snoop", _SNOOP_HITM)
        stalled, threads = line.take(hitms), group(line, ["tid"])
        has_one_user = (threads["samples"] >= _MIN_WRITES).sum() < 2
        if has_one_user and top_values(line, ["mapping"], 1)[0]["mapping"] in _PRIVATE_MAPPINGS:
            continue  # Only another thread of this process could contend, and none was sampled.
        sharing = None if has_one_user else _classify_sharing(line, stalled, _likely_writes(line))
        latency = stalled.total("probe_ns") / max(stalled.total("probed_samples"), 1)
        evidence = (
            f"Probed: the line moves between CPUs. Just after a thread had used it, a read of it "
            f"took {format_duration(latency)} on average."
        )
        finding = _finding(info, rows, line, hitms, sharing, evidence)
        if time_ns := max(int(line.get(name).sum()) for name in ("period", "wait_ns")):
            speedup = speedup_without(int(line.get("wait_ns").sum()) / time_ns)
            finding.saving = Saving.by_speedup(time_ns, min(speedup, _MAX_SPEEDUP))
        yield finding


def _concurrent_writers(line: Samples) -> int:
    """Return the most writers whose periods of activity overlap.

    Threads do not contend if they follow each other, as on a reused stack, or share one CPU.
    """
    writes = group(_writes(line), ["tid"])
    writers = writes["tid"][writes["samples"] >= _MIN_WRITES]
    accesses = line.take(np.isin(line["tid"], writers))
    threads, cpus = group(accesses, ["tid"]), np.unique(accesses["cpu"])
    if len(writers) < 2 or (len(cpus) == 1 and cpus[0] != NA):
        return 0
    begun = np.searchsorted(np.sort(threads["since"]), threads["since"], side="right")
    ended = np.searchsorted(np.sort(threads["until"]), threads["since"])
    return int((begun - ended).max())


def _find_suspects(info: Info, event: EventRows) -> Iterator[Finding]:
    rows = event.rows
    for line in _busiest_lines(rows, rows, max(MIN_TIMER_SAMPLES, MIN_TIMER_SHARE * rows.total())):
        if (writers := _concurrent_writers(line)) > 1:
            evidence = (
                f"Suspected: {writers} threads wrote this hot line over the same time. It takes "
                "the probes or the hardware source to see a line move between cores."
            )
            sharing = _classify_sharing(line, line, _writes(line))
            finding = _finding(info, rows, line, is_hitm(line), sharing, evidence)
            finding.details |= {"hitm": None, "suspected": True}
            for offset in finding.details["offsets"]:
                offset["hitm"] = None
            yield finding


def find(info: Info, rows: Samples, probed: bool) -> Iterator[Finding]:
    """Yield the most contended lines first. `rows` has all events, as loads and stores interact."""
    rows = _with_line_ids(rows)
    if not probed and np.any(rows["mem_snoop"] != NA):
        yield from _find_by_hitm(info, rows)
        return
    for event in by_event(info, rows):
        yield from (_find_by_probes if probed else _find_suspects)(info, event)

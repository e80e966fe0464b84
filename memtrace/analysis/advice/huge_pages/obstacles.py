"""Lists the conditions that keep the kernel from using transparent huge pages for a mapping.

Several can hold at once, and a remedy only works if it removes all of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from memtrace.model.program.residence import HugePageSettings, SmapsEntry
from memtrace.model.text import SHARED_ANONYMOUS
from memtrace.model.units import format_size

_SHARED_MEMORY = ("/dev/shm/", "/SYSV", "/memfd:", SHARED_ANONYMOUS, "[anon_shmem:")


class ThpObstacle(NamedTuple):
    """One such condition. `name` appears in JSON, and `text` in the finding's evidence."""

    name: str
    text: str


_FILE = ThpObstacle(
    "file_mapping", "it maps a file, which gets huge pages only on some file systems"
)
_SHMEM = ThpObstacle("shared_memory", "it is shared memory, which has a THP setting of its own")
_NOT_COLLAPSED = ThpObstacle(
    "not_collapsed",
    "no setting; it was filled in pieces, before its madvise, or when no huge page was free",
)


def obstacles_from_name(mapping: str) -> tuple[ThpObstacle, ...]:
    """Return what the mapping's name alone reveals, for use when smaps was not read."""
    if mapping.startswith(_SHARED_MEMORY):
        return (_SHMEM,)
    return (_FILE,) if mapping.startswith("/") else ()


def _obstacles(
    entry: SmapsEntry, mapping: str, thp: HugePageSettings, thp_disabled: bool
) -> Iterator[ThpObstacle]:
    size, is_shmem = format_size(thp.size), mapping.startswith(_SHARED_MEMORY)
    if thp_disabled:
        text = "the process, or one that started it, called prctl(PR_SET_THP_DISABLE)"
        yield ThpObstacle("prctl", text)
    if "nh" in entry.flags:
        yield ThpObstacle("nohugepage", "the range is under madvise(MADV_NOHUGEPAGE)")
    if mapping.startswith("/dev/shm/"):
        yield _SHMEM._replace(text="it is on a tmpfs, whose option huge= decides its page size")
    elif is_shmem:
        yield _SHMEM._replace(text=f"{_SHMEM.text} (shmem_enabled is {thp.shmem_mode})")
    elif not entry.is_anonymous:
        yield _FILE
    if thp.mode == "never" and not is_shmem:
        yield ThpObstacle("thp_mode", f"the THP mode for {size} pages is never")
    if entry.end - entry.start < thp.size:
        yield ThpObstacle("size", f"each of its mappings is under {size}")
    elif -(-entry.start // thp.size) >= entry.end // thp.size:
        yield ThpObstacle("alignment", f"none of its mappings holds an aligned {size}")
    is_private = entry.is_anonymous and not is_shmem
    if is_private and thp.mode == "madvise" and "hg" not in entry.flags:
        text = "the THP mode is madvise, and nothing called madvise(MADV_HUGEPAGE) on the range"
        yield ThpObstacle("no_madvise", text)


def obstacles_in(
    entry: SmapsEntry, mapping: str, thp: HugePageSettings, thp_disabled: bool
) -> tuple[ThpObstacle, ...]:
    """Return every obstacle for an entry of smaps, the most fundamental first.

    `thp_disabled` says that the process runs under PR_SET_THP_DISABLE.
    """
    if not thp.mode:
        return (ThpObstacle("thp_mode", "this kernel has no transparent huge pages"),)
    return tuple(_obstacles(entry, mapping, thp, thp_disabled)) or (_NOT_COLLAPSED,)

"""Which remedy is printed for which software and obstacles. test_remedies.py runs them."""

import pytest

from memtrace.analysis.advice.huge_pages.causes import SmallPageCause
from memtrace.analysis.advice.huge_pages.obstacles import obstacles_in
from memtrace.analysis.advice.huge_pages.remedies import RemedyContext, remedy_for
from memtrace.analysis.advice.owners import MemoryOwner
from memtrace.model.program.residence import HugePageSettings, SmapsEntry
from memtrace.model.program.software import Software

MALLOC, GLIBC = MemoryOwner.MALLOC, Software.GLIBC
REDIS = Software.JEMALLOC | Software.REDIS | Software.REDIS_THP_OPTION
STEPS = {
    "prctl": "Remove the prctl call",
    "replace": "Replace that madvise call",
    "arena": "one large arena",
    "copy": "Read the data into anonymous memory",
    "glibc": "glibc.malloc.hugetlb=1",
    "madvise": "echo madvise |",
    "always": "echo always |",
    "shmem": "echo within_size |",
    "redis": "--disable-thp no",
    "go": "disablethp",
}


@pytest.mark.parametrize(
    ("owner", "software", "mapping", "mode", "conditions", "steps"),
    [
        (MALLOC, GLIBC, "anon", "madvise", "", "glibc"),
        (MALLOC, GLIBC, "anon", "madvise", "prctl", "prctl glibc"),
        (MALLOC, GLIBC, "anon", "never", "prctl", "prctl madvise glibc"),
        (MALLOC, GLIBC, "anon", "madvise", "prctl hg", "prctl"),
        (MALLOC, GLIBC, "anon", "never", "prctl nh", "prctl replace madvise"),
        (None, GLIBC, "anon", "madvise", "prctl", "prctl always"),
        (None, GLIBC, "anon", "always", "prctl", "prctl"),
        (None, GLIBC, "anon", "never", "hg", "madvise"),
        (None, GLIBC, "anon", "never", "small", "arena madvise"),
        (None, GLIBC, "anon", "madvise", "nh small", "replace arena"),
        (None, GLIBC, "shared_anon", "never", "prctl nh", "prctl replace shmem"),
        (None, GLIBC, "/data/index", "never", "prctl", "prctl copy madvise"),
        (MemoryOwner.GO_HEAP, Software.GO, "anon", "madvise", "nh", "go always"),
        (MemoryOwner.GO_HEAP, Software.GO, "anon", "madvise", "prctl", "prctl always"),
        (MemoryOwner.POSTGRES_BUFFERS, Software.POSTGRES, "shared_anon", "never", "prctl", ""),
        (MALLOC, REDIS, "anon", "always", "prctl", "redis"),
        (MALLOC, REDIS, "anon", "madvise", "prctl", "prctl redis"),
        (MALLOC, Software.JEMALLOC | Software.REDIS, "anon", "madvise", "prctl", "prctl"),
        (MALLOC, Software.JEMALLOC | Software.OLD_JEMALLOC, "anon", "madvise", "", "always"),
    ],
)
def test_there_is_one_step_for_each_obstacle(owner, software, mapping, mode, conditions, steps):
    conditions, settings = frozenset(conditions.split()), HugePageSettings(mode=mode)
    size = 1 << 20 if "small" in conditions else 64 << 20
    entry = SmapsEntry(0, size, size, 0, conditions & {"nh", "hg"}, mapping == "anon")
    obstacles = obstacles_in(entry, mapping, settings, "prctl" in conditions)
    context = RemedyContext(software, settings, size)
    text, commands = remedy_for(SmallPageCause(owner, obstacles, 5, entry), mapping, context)
    printed = "\n".join([text, *commands])
    assert {step for step, words in STEPS.items() if words in printed} == set(steps.split())
    assert sum("COMMAND" in command for command in commands) <= 1

"""The values of the `software` column: the runtimes and allocators that a process contains.

The advisor uses them to print a remedy that fits the program. symbolize/software.py detects them.
"""

from enum import IntFlag, auto


class Software(IntFlag):
    """A process can have several flags, as when CPython runs with jemalloc preloaded over glibc."""

    GLIBC = auto()
    JEMALLOC = auto()
    TCMALLOC = auto()
    CPYTHON = auto()
    JVM = auto()
    NODE = auto()
    GO = auto()
    POSTGRES = auto()
    REDIS = auto()

    # These flags describe the version or the build of one of the above.
    OLD_GLIBC = auto()  # before 2.35, so without the tunable glibc.malloc.hugetlb
    OLD_JEMALLOC = auto()  # before 5.1, so without the option thp:always
    PREFIXED_JEMALLOC = auto()  # built with the prefix je_, as Redis's bundled copy is
    RUST_JEMALLOC = auto()  # built with the prefix _rjem_, as in the jemallocator crates
    FREE_THREADED_CPYTHON = auto()  # It allocates with mimalloc, and rejects PYTHONMALLOC=malloc.
    REDIS_THP_OPTION = auto()  # Redis 6.2 or later, which has the option disable-thp


# In these, the machine code and the layout of objects are the runtime's, and not the user's.
MANAGED_RUNTIMES = Software.CPYTHON | Software.JVM | Software.NODE

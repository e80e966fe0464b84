"""Shows a program under the name by which it was started.

The kernel reports the file behind a symbolic link. Debian's redis-server is a link to
redis-check-rdb, which no user would recognise. The overview and memtop use the link's name instead;
the keys `dso` and `mapping` keep the file's, as perf does.
"""

import os
from functools import lru_cache

import numpy as np

from memtrace.model.fields import as_comm
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Samples, map_distinct
from memtrace.model.text import LABELS, intern_evictable


@lru_cache(4096)
def _invoked_path(path: str, comm: str) -> str:
    """The link named `comm` that lies beside `path` and leads to it, or else `path` itself."""
    if not path.startswith("/") or "\0" in path + comm or as_comm(os.path.basename(path)) == comm:
        return path
    link = os.path.join(os.path.dirname(path), os.path.basename(comm))
    return link if os.path.islink(link) and os.path.realpath(link) == path else path


def _renamed(samples: Samples, comm: int, path: str, link: str) -> Samples:
    """Rename one program's file, and the "file+offset" that stands for its unnamed code."""
    old_place, new_place = (os.path.basename(each) + "+0x" for each in (path, link))

    def rename(code: int) -> int:
        text = LABELS[code]
        if text.startswith(old_place):
            return intern_evictable(new_place + text.removeprefix(old_place))
        return intern_evictable(link) if text == path else code

    is_own = samples["process_comm"] == comm
    columns = {
        key: np.where(is_own, map_distinct(samples[key], rename), samples[key])
        for key in ("dso", "mapping", "sym")
        if key in samples
    }
    return Samples(samples.columns | columns)


def with_invoked_names(samples: Samples) -> Samples:
    """Rename the programs in a batch that has `dso` and `process_comm`."""
    if len(samples):
        pairs = GroupBy(samples["dso"], samples["process_comm"], method="hash")
        for dso, comm in zip(*(key.tolist() for key in pairs.keys), strict=True):
            if NA not in (dso, comm):
                path = LABELS[dso]
                if (link := _invoked_path(path, LABELS[comm])) != path:
                    samples = _renamed(samples, comm, path, link)
    return samples

"""Workloads whose pages have a known popularity, and the working sets that follow from it."""

import contextlib

import numpy as np

from tests.support.harness import running, workload

PAGES_IN_A_MIB = 256
TABLE_ENTRIES = 1 << 24  # enough for 10 s of long visits, none of which then comes round again


def uniform(mib):
    return np.full(mib * PAGES_IN_A_MIB, 1 / (mib * PAGES_IN_A_MIB))


def two_level(hot_mib, cold_mib, hot_share):
    return np.concatenate([uniform(hot_mib) * hot_share, uniform(cold_mib) * (1 - hot_share)])


def zipf(mib, exponent):
    weights = np.arange(1.0, mib * PAGES_IN_A_MIB + 1) ** -exponent
    return weights / weights.sum()


def true_bytes(popularity, share):
    """The fewest bytes that have so much of the popularity."""
    taken = np.cumsum(np.sort(popularity)[::-1])
    return 4096 * (int(np.searchsorted(taken, share * taken[-1] * (1 - 1e-9))) + 1)


def places(pages, region_mib, run, random):
    """The page index of each rank: contiguous if `run` is 0, else in randomly placed runs."""
    room = region_mib * PAGES_IN_A_MIB
    if not run:
        return np.arange(pages) + (room - pages) // 3
    return (random.permutation(room // run)[:, None] * run + np.arange(run)).ravel()[:pages]


def draws(popularity, count, random):
    """Sample `count` page ranks independently from the popularity distribution."""
    ranks = np.repeat(
        np.arange(len(popularity), dtype=np.uint32), random.multinomial(count, popularity)
    )
    random.shuffle(ranks)
    return ranks


def in_proportion(popularity, count, random):
    """Shuffled ranks with exactly their expected counts, for a table that is reused."""
    due = np.diff(np.round(np.cumsum(popularity) * count).astype(int), prepend=0)
    return random.permutation(np.repeat(np.arange(len(popularity), dtype=np.uint32), due))


@contextlib.contextmanager
def visiting(folder, region_mib, table, how, memory="small", workers=1):
    """Yields the pid of workloads/popular.c, once all its workers are at work."""
    np.asarray(table, np.uint32).tofile(folder / "table")
    with running(
        workload("popular"), region_mib, folder / "table", how, memory, workers
    ) as process:
        for _ in range(workers):
            assert process.stdout.readline() == "ready\n"
        yield process.pid


def table_of(popularity, region_mib, run, seed, entries):
    """A table for `visiting`."""
    random = np.random.default_rng(seed)
    where = places(len(popularity), region_mib, run, random).astype(np.uint32)
    return where[draws(popularity, entries, random)]

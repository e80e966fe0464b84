"""GroupBy, against the same sums made with a dictionary."""

import statistics
from collections import defaultdict

import numpy as np
import pytest

from memtrace.model.groupby import GroupBy, groups


@pytest.mark.parametrize("method", ["sort", "hash"])
@pytest.mark.parametrize(("length", "kinds"), [(0, 1), (1, 1), (50, 1), (300, 4)])
def test_every_reduction_agrees_with_a_dictionary(method, length, kinds):
    random = np.random.default_rng(length)
    first, second = random.integers(kinds, size=(2, length)).astype(np.uint64)
    values = random.integers(1 << 54, size=length).astype(np.uint64)
    expected = defaultdict(list)
    for row, key in enumerate(zip(first.tolist(), second.tolist(), strict=True)):
        expected[key].append(row)

    grouped = GroupBy(first, second, method=method)
    keys = list(zip(*(column.tolist() for column in grouped.keys), strict=True))
    assert (keys if method == "sort" else sorted(keys)) == sorted(expected)
    for number, (key, rows) in enumerate(zip(keys, grouped.rows(), strict=True)):
        own = values[expected[key]].tolist()
        assert sorted(np.arange(length)[rows]) == expected[key]
        assert np.flatnonzero(grouped.ids == number).tolist() == expected[key]
        assert (grouped.sizes[number], int(grouped.sum(values)[number])) == (len(own), sum(own))
        assert grouped.mean(values)[number] == pytest.approx(statistics.mean(own))
        assert int(grouped.median(values)[number]) == statistics.median_low(own)


def test_means_and_medians_ignore_nan():
    grouped, values = GroupBy(np.array([1, 1, 1, 2])), np.array([4, np.nan, 2, np.nan])
    np.testing.assert_array_equal(grouped.mean(values), [3, np.nan])
    np.testing.assert_array_equal(grouped.median(values), [2, np.nan])


def test_adjacent_groups_are_runs_and_sorted_groups_keep_the_order_of_rows():
    column = np.array([7, 7, 3, 7])
    assert GroupBy(column, method="adjacent").sizes.tolist() == [2, 1, 1]
    assert [(key, rows.tolist()) for key, rows in groups(column)] == [(3, [2]), (7, [0, 1, 3])]

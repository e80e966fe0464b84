"""A consumer that has fallen behind gets merged batches, and after SIGTERM only one more."""

import pytest

from memtrace.capture import backlog
from memtrace.capture.backlog import Backlog
from memtrace.model.samples import Samples, constant
from memtrace.model.stream import Accounting, Batch

ROWS = 20_000


def filled(count, may_merge=True):
    queue = Backlog(may_merge)
    for number in range(1, count + 1):
        counts = Accounting(seen=ROWS + 3, counted=ROWS, not_memory=2, lost={"map_full": 1})
        samples = Samples.single({"pid": constant(number, ROWS)}, ROWS)
        queue.put(Batch(samples, [], counts, number == count, number, (number - 1, number)))
    queue.put(None)
    return queue


def total(batches):
    counts = Accounting()
    for batch in batches:
        counts.add(batch.accounting)
    assert counts.seen == counts.counted + counts.not_memory + counts.total_lost
    assert counts.counted == sum(batch.samples.total() for batch in batches)
    return counts


def test_a_consumer_that_keeps_up_gets_each_batch():
    assert [len(batch.samples) for batch in filled(10)] == [ROWS] * 10


@pytest.mark.parametrize(("may_merge", "sizes"), [(True, [4, 4, 2]), (False, [1] * 10)])
def test_old_batches_are_merged_if_that_is_allowed(monkeypatch, may_merge, sizes):
    monkeypatch.setattr(backlog, "MAX_DELAY", -1)
    batches = list(filled(10, may_merge))
    assert [len(batch.samples) // ROWS for batch in batches] == sizes
    assert batches[0].span == (0, sizes[0]) and batches[-1].ends_interval
    assert total(batches).counted == 10 * ROWS


@pytest.mark.parametrize(("count", "kept"), [(3, 3), (200, 4)])
def test_after_the_grace_period_the_rest_of_a_long_backlog_is_lost(monkeypatch, count, kept):
    monkeypatch.setattr(backlog, "_GRACE_SECONDS", 0)
    queue = filled(count)
    queue.start_grace_period()
    (last,) = queue
    counts = total([last])
    assert last.ends_interval and counts.seen == count * (ROWS + 3)
    assert counts.counted == kept * ROWS and counts.lost["map_full"] == count
    assert counts.lost.get("unprocessed", 0) == (count - kept) * (ROWS + 2)


def test_the_collectors_error_reaches_the_consumer():
    queue = Backlog(may_merge=False)
    queue.put(OSError("the drain failed"))
    with pytest.raises(OSError, match="the drain failed"):
        list(queue)

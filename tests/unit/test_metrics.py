"""Which series a full table of metrics keeps."""

from unittest import mock

from memtrace.live.metrics import IDLE_SECONDS, Metrics
from memtrace.model.stream import Accounting
from memtrace.model.text import label
from tests.support.batches import batch_of, example


def counts_after(arrivals, max_series):
    """Samples by label, after one of each (time, command) pair."""
    metrics = Metrics(example()[0], ("comm",), max_series)
    for time, name in arrivals:
        columns = {"event": [label("timer")], "page_size": [4096], "node": [0], "times": [1]}
        with mock.patch("time.monotonic", return_value=time):
            metrics.add(batch_of(process_comm=[label(name)], **columns))
    (family,) = (each for each in metrics.collect() if each.name == "memtrace_samples")
    return {sample.labels["comm"]: sample.value for sample in family.samples}


def test_a_program_named_other_is_not_counted_with_the_rest():
    assert counts_after([(1, "other"), (2, "late")], 1) == {"\\x6fther": 1, "other": 1}


def test_a_series_makes_room_only_once_it_has_been_idle():
    busy = [(1, "old"), (IDLE_SECONDS, "old")]
    assert counts_after([*busy, (IDLE_SECONDS + 9, "new")], 1) == {"old": 2, "other": 1}
    assert counts_after([*busy, (2 * IDLE_SECONDS + 9, "new")], 1) == {"new": 1}


def test_multiplexing_shows_only_where_its_times_are_known():
    def seconds_after(accounting):
        metrics = Metrics(example()[0], ("comm",), 9)
        columns = {"event": [label("timer")], "page_size": [4096], "node": [0], "times": [1]}
        metrics.add(batch_of(accounting=accounting, process_comm=[label("a")], **columns))
        values = {each.name: each.value for family in metrics.collect() for each in family.samples}
        return [values.get(f"memtrace_{name}_seconds_total") for name in ("enabled", "running")]

    assert seconds_after(Accounting(time_enabled=4 * 10**9, time_running=10**9)) == [4, 1]
    assert seconds_after(Accounting()) == [None, None]

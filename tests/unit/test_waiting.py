"""The statistics behind the estimate of waiting, on made-up samples whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.model.fields import PATTERNS
from memtrace.model.perf import datasrc
from memtrace.model.query import Query
from memtrace.model.samples import NA, Samples, constant
from memtrace.model.stream import Accounting, Batch
from memtrace.model.waiting import PROBE_INPUTS, ProbeFlag, Waiting, waiting_of
from memtrace.render.waiting import as_json, headline
from memtrace.timer.waiting.evidence import Evidence
from memtrace.timer.waiting.measures import measures_of
from memtrace.timer.waiting.motion import pile_up
from memtrace.timer.waiting.peers import Peers
from memtrace.timer.waiting.popularity import Popularity
from memtrace.timer.waiting.stage import with_waiting
from memtrace.timer.waiting.words import Calibration

MACHINE = Calibration(0.3, 1.3, 4, 100, 4, 512, 8192)
COUNT = 4000
EVERY = np.ones(COUNT, bool)


def column(values):
    return np.asarray(values).astype(np.uint64)


def one_group():
    return Peers(constant(1, COUNT))


def hits_among_512(items):
    """A second kind of item, of which there is only one, must not affect the first."""
    popularity = Popularity([items, constant(7, COUNT)], one_group(), EVERY)
    ((hits, others),) = popularity.hit_probabilities(np.full((1, 2, COUNT), 512.0))
    assert (others == 1).all()
    return hits


@given(st.lists(st.tuples(st.integers(0, 4), st.none() | st.integers(0, 99)), min_size=1))
def test_groups_agree_with_plain_python(rows):
    groups = Peers(column([key for key, _ in rows]))
    values = np.array([value for _, value in rows], float)
    with np.errstate(invalid="ignore"):
        means, medians = groups.mean(values), groups.quantile(values, 0.5)
    for at, (key, _) in enumerate(rows):
        known = sorted(value for other, value in rows if other == key and value is not None)
        if known:
            assert means[at] == pytest.approx(sum(known) / len(known))
            assert medians[at] == known[(len(known) - 1) // 2]
        else:
            assert np.isnan(means[at]) and np.isnan(medians[at])


@pytest.mark.parametrize(("lines", "kept"), [(200, 1), (4096, 1 / 8), (10**6, 0)])
def test_a_cache_keeps_its_share_of_equally_popular_lines(lines, kept):
    items = column(np.random.default_rng(1).integers(lines, size=COUNT))
    hits = hits_among_512(items)
    assert hits.mean() == pytest.approx(kept, abs=0.06)


def test_a_cache_keeps_the_hot_lines_among_cold_ones():
    random = np.random.default_rng(2)
    is_hot = random.random(COUNT) < 0.5
    items = np.where(is_hot, random.integers(64, size=COUNT), random.integers(10**6, size=COUNT))
    kept = hits_among_512(column(items))
    assert kept[is_hot].mean() > 0.95 and kept[~is_hot].mean() < 0.05


@pytest.mark.parametrize("waiting", [0, 0.3, 0.8])
def test_the_samples_that_pile_up_in_a_line_are_its_waiting(waiting):
    random = np.random.default_rng(3)
    words = np.where(random.random(COUNT) < waiting, 0, random.integers(8, size=COUNT))
    addresses = column(64 * random.integers(10**6, size=COUNT) + 8 * words)
    share = pile_up(addresses, one_group(), np.full(COUNT, 8))
    assert share[0] == pytest.approx(waiting, abs=0.03)


def near_probes(own_ns, again_ns, neighbour_ns=0):
    """Of one line, on a clock that moves in steps of 10 ns and a core that is at times slower."""
    random = np.random.default_rng(4)
    own_last = random.random(COUNT) < 0.5
    hit = 120 + 40 * (np.arange(COUNT) // 200 % 2)
    extras = ((neighbour_ns, own_ns), (own_ns, neighbour_ns), (again_ns, 0))
    first, second, third = (
        column((hit + np.where(own_last, *extra) + random.random(COUNT) * 10) // 10 * 10)
        for extra in extras
    )
    columns = {"pid": constant(7, COUNT), "tid": constant(7, COUNT), "addr": constant(4096, COUNT)}
    columns["time"] = column(np.arange(COUNT))
    columns["probe"] = first | second << np.uint64(16) | third << np.uint64(32)
    columns["probe_addr"] = column(4096 + own_last * ProbeFlag.NEIGHBOUR_FIRST.value)
    columns["data_src"] = constant(datasrc.STORE, COUNT)
    return Samples.single(dict.fromkeys(PROBE_INPUTS, constant(NA, COUNT)) | columns, COUNT)


@np.errstate(invalid="ignore", divide="ignore")
def transfer_ns(samples):
    return Evidence(samples, MACHINE).transfer_ns


@pytest.mark.parametrize(
    ("own_ns", "again_ns", "latency"),
    [(0, 0, 0), (12, 0, 0), (35, 0, 35), (20, 20, 20), (130, 130, 130)],
)
def test_a_line_is_contended_even_if_it_is_taken_again_at_once(own_ns, again_ns, latency):
    samples = near_probes(own_ns, again_ns)
    found = transfer_ns(samples)
    assert found[0] == pytest.approx(latency, abs=2)


def test_a_line_is_not_contended_if_it_is_pushed_out_with_its_neighbour():
    samples = near_probes(35, 0, neighbour_ns=100)
    assert not transfer_ns(samples).any()


@pytest.mark.parametrize(("one_in", "latency"), [(10, MACHINE.l2_ns), (500, 0)])
def test_a_line_that_often_changes_is_contended_however_fast_it_reads(one_in, latency):
    samples = near_probes(0, 0)
    samples["probe_addr"][::one_in] |= np.uint64(ProbeFlag.CHANGED)
    assert transfer_ns(samples)[0] == latency


@pytest.mark.parametrize(("operation", "waiting"), [(datasrc.LOAD, 0.05), (datasrc.STORE, 0.96)])
def test_a_load_that_polls_a_line_waits_only_when_the_line_is_written(operation, waiting):
    samples = near_probes(130, 0)
    samples["probe_addr"][::20] |= np.uint64(ProbeFlag.CHANGED)
    words = dict(zip(("calibration_low", "calibration_high"), MACHINE.pack(), strict=True))
    words |= {"data_src": operation, "thread_samples": 1, "period": 1000}
    samples.columns |= {name: constant(word, COUNT) for name, word in words.items()}
    measures = measures_of(samples)
    assert (measures["pattern_code"] == PATTERNS["contended"]).all()
    assert measures["wait_ns"].mean() / 1000 == pytest.approx(waiting, abs=0.03)


def test_hot_lines_stay_cached_in_the_short_intervals_of_a_lowered_rate():
    """Each interval has too few samples to see that the hot lines repeat, without earlier ones."""
    random, period = np.random.default_rng(5), 16_000_000
    is_hot = random.random(COUNT) < 0.5
    lines = np.where(is_hot, random.integers(128, size=COUNT), random.integers(10**7, size=COUNT))
    samples = near_probes(0, 0)
    samples["addr"], samples["time"] = column(64 * lines), column(period * np.arange(1, COUNT + 1))
    samples["period"], samples["thread_samples"] = constant(period, COUNT), constant(1, COUNT)
    samples["data_src"] = constant(datasrc.LOAD, COUNT)
    for name, word in zip(("calibration_low", "calibration_high"), MACHINE.pack(), strict=True):
        samples[name] = constant(word, COUNT)
    starts = range(0, COUNT, 62)
    batches = (Batch(samples.take(slice(at, at + 62)), ends_interval=True) for at in starts)
    estimated = with_waiting(batches, Query(("mem",), interval=1), is_live=True)
    data_src = Samples.concatenate([batch.samples for batch in estimated])["data_src"]
    is_in_l1 = np.array([*map(datasrc.LVL_NUM.of, data_src.tolist())]) == datasrc.LEVELS["l1"]
    late = slice(COUNT // 2, None)
    assert is_in_l1[late][is_hot[late]].mean() > 0.99 and not is_in_l1[~is_hot].any()


def test_a_calibration_comes_back_from_its_words():
    for scale in np.linspace(1, 1.5, 50):
        machine = Calibration(*(value * scale for value in MACHINE))
        assert Calibration.unpack(*machine.pack()) == pytest.approx(machine, rel=0.011)


def test_the_words_have_room_for_a_large_core():
    large = Calibration(0.4, 2, 6, 170, 15, 768, 32768)
    assert Calibration.unpack(*large.pack()) == pytest.approx(large, rel=0.011)


def test_a_calibration_that_is_off_the_scale_is_not_taken_for_none():
    assert max(Calibration(*[1e9] * len(MACHINE)).pack()) < NA


def estimate(samples, others, wait, error):
    totals = {"samples": samples, "period": samples * 1000, "cpu_ns": samples * 1000}
    totals |= {"wait_ns": wait * samples * 1000, "wait_error_ns": error * samples * 1000}
    rows = Samples({name: column([total]) for name, total in totals.items()})
    return waiting_of(rows, Accounting(counted=samples, not_memory=others))


def test_the_share_is_of_all_the_cpu_time():
    assert estimate(1000, 3000, 0.8, 0).wait_share == pytest.approx(0.2)


def test_fewer_samples_have_a_wider_error():
    few, many = (estimate(samples, 0, 0.5, 0).wait_error for samples in (400, 4 * 10**6))
    assert (few**2 - many**2) ** 0.5 == pytest.approx(2 * 0.5 / 400**0.5, rel=0.01)


@pytest.mark.parametrize(
    ("waiting", "words"),
    [(estimate(50, 50, 0.9, 0), "Too few samples"), (estimate(900, 0, 0.5, 0.5), "Cannot tell")],
)
def test_what_cannot_be_told_is_null(waiting, words):
    assert as_json(waiting) is None and headline(waiting).startswith(words)


def test_a_small_share_with_a_wide_error_is_not_called_none():
    assert headline(Waiting("probe", 0.01, 0.02)).startswith("Does not wait for memory")
    assert headline(Waiting("probe", 0.01, 0.2)).startswith("Waits for memory 0% to 21%")

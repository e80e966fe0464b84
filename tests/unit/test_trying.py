"""What advise --try rests on: the room in a cgroup, and a program's progress from its registers."""

import numpy as np
import pytest

from memtrace.analysis.advice.huge_pages.trial import Trial, TrialPhase
from memtrace.kernel.proc.memory_limits import headroom_for
from memtrace.timer.progress import speedup

MIB = 1 << 20
V2 = ("0::/a/b", "cgroup2", "memory.max", "memory.current", "inactive_file")
V1 = ("4:memory:/a/b", "cgroup", "memory.limit_in_bytes", "memory.usage_in_bytes")


@pytest.mark.parametrize("version", [V2, (*V1, "total_inactive_file")])
@pytest.mark.parametrize(("available", "room", "where"), [(9000, 150, "/a"), (600, 100, "machine")])
def test_the_room_is_that_of_the_tightest_limit(version, available, room, where, tmp_path):
    """The limit is on the parent of the process's cgroup, and 5% of each limit is left free."""
    membership, kind, limit, usage, cache = version
    files = {
        "meminfo": f"MemTotal: {10_000 << 10} kB\nMemAvailable: {available << 10} kB",
        "5/cgroup": membership,
        "self/mountinfo": f"30 20 0:26 / {tmp_path}/groups rw - {kind} none rw",
        f"groups/a/{limit}": 1000 * MIB,
        f"groups/a/{usage}": 900 * MIB,
        "groups/a/memory.stat": f"anon 1\n{cache} {100 * MIB}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = headroom_for(5, tmp_path)
    assert found.size == room * MIB and found.where.endswith(where)


def interval(seed, cpu_share, *registers):
    """4,000 samples of a thread. Each of `registers` maps (work, CPU ns, wall ns) to its values.

    The other registers are random. Now and then the thread is off the CPU.
    """
    random = np.random.default_rng(seed)
    rows = random.integers(0, 1 << 62, (4000, 18)).astype(np.uint64)
    rows[:, 8] = random.choice([0, 0x1000, 0x1008], 4000)
    cpu = 503_000 * np.arange(4000)
    pauses = (np.arange(4000) % 400 < 200) * random.exponential(1006e3 * (1 / cpu_share - 1), 4000)
    rows[:, 17] = wall = (seed * 10**10 + cpu + pauses.cumsum()).astype(np.int64)
    work, age = random.poisson(3000, 4000).cumsum(), random.integers(0, 100_000, 4000)
    for number, register in enumerate(registers):
        rows[:, number] = register(work, cpu - age, wall - age).astype(np.int64)
    return {7: rows}


def counter(speed, reset_at=1 << 62):
    return lambda work, cpu, wall: work * speed % reset_at


CLOCKS = {
    "the TSC": lambda work, cpu, wall: wall * 2.6,
    "the TSC's low half": lambda work, cpu, wall: wall * 2.6 % (1 << 32),
    "nanoseconds": lambda work, cpu, wall: wall,
    "tv_nsec": lambda work, cpu, wall: wall % 10**9,
    "a thread's CPU time": lambda work, cpu, wall: cpu,
    "ticks of 1,024 ns": lambda work, cpu, wall: wall >> 10,
    "jiffies": lambda work, cpu, wall: wall // 4_000_000,
    "ticks of 40 ms": lambda work, cpu, wall: wall // 40_000_000,
    "a deadline": lambda work, cpu, wall: wall * 0.024 + 10**6,
    "the time left": lambda work, cpu, wall: 10**12 - wall * 3.1,
}


@pytest.mark.parametrize("reset_at", [1 << 62, 1 << 18])
@pytest.mark.parametrize("faster", [0.8, 1.05, 1.5])
def test_a_counter_gives_the_speed_up(faster, reset_at):
    before, after = interval(1, 1, counter(1, reset_at)), interval(2, 1, counter(faster, reset_at))
    assert speedup(before, after, [7]).value == pytest.approx(faster, rel=0.03)


def test_random_registers_and_an_unchanged_rate_give_none():
    assert speedup(interval(1, 1), interval(2, 1), [7]) is None
    assert speedup(interval(1, 1, counter(1)), interval(2, 1, counter(1)), [7]) is None


@pytest.mark.parametrize("cpu_shares", [(1, 1), (0.5, 0.8)])
@pytest.mark.parametrize("clock", CLOCKS.values(), ids=CLOCKS)
def test_a_clock_is_not_progress(clock, cpu_shares):
    first, second = cpu_shares
    assert speedup(interval(1, first, clock), interval(2, second, clock), [7]) is None
    before, after = interval(1, first, clock, counter(1)), interval(2, second, clock, counter(1.4))
    assert speedup(before, after, [7]).value == pytest.approx(1.4, rel=0.03)


def test_the_same_work_per_second_in_less_cpu_time_is_progress():
    ratio = speedup(interval(1, 0.7, counter(1)), interval(2, 0.5, counter(1.4)), [7])
    assert ratio.value == pytest.approx(1.4, rel=0.03)


def test_a_sum_of_latencies_loses_to_a_counter():
    before = interval(1, 1, lambda work, cpu, wall: 0.8 * cpu, counter(1))
    after = interval(2, 1, lambda work, cpu, wall: 0.72 * cpu, counter(1.4))
    assert speedup(before, after, [7]).value == pytest.approx(1.4, rel=0.03)


@pytest.mark.parametrize(
    ("in_ranges", "progress", "method", "expected"),
    [
        ((4950, 4940), (1.4, 0.01), "progress", 1.4),
        ((3000, 2500), (1.25, 0.01), "progress+time", 1.25),
        ((3000, 2500), None, "time", 1.25),
        ((4950, 4940), None, "latency", 1 / (1 - 0.8 / 4)),
    ],
)
def test_a_trial_takes_the_most_direct_measure_that_it_has(in_ranges, progress, method, expected):
    trial = Trial(0, [5], MIB, MIB, 0)
    before, after = (
        TrialPhase(5000, in_ranges[0], 0, 0.8, 200),
        TrialPhase(5000, in_ranges[1], 1, 0.7, 150),
    )
    trial.conclude(before, after, progress)
    assert (trial.method, trial.measured.speedup) == (method, pytest.approx(expected))


def test_a_machine_that_slows_down_does_not_turn_a_gain_into_a_loss():
    """The counters say 0.85, and the share of the other work's time says 1.25."""
    trial = Trial(0, [5], MIB, MIB, 0)
    trial.conclude(
        TrialPhase(5000, 3000, 0, 0.6, 200), TrialPhase(5000, 2500, 1, 0.5, 150), (0.85, 0.05)
    )
    assert 1 < trial.measured.low < trial.measured.speedup < 1.25


def test_accesses_without_an_address_are_not_taken_for_other_work():
    trial = Trial(0, [5], MIB, MIB, 0)
    before, after = (
        TrialPhase(5000, 1800, 0, 0.9, 200, 2200),
        TrialPhase(5000, 1700, 1, 0.9, 150, 2100),
    )
    trial.conclude(before, after, None)
    assert (trial.method, trial.measured.speedup) == ("time", pytest.approx(1.2))

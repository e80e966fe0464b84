"""The experiment that gives the true shares of waiting, and records the program meanwhile.

The true `wait_share` is the time that a step saves on 16 KB of data, and the true `tlb_share` is
what it saves on 2M pages. A machine's speed drifts from one second to the next, so the programs
that are compared take turns of a few milliseconds on one CPU.
"""

import contextlib
import re
import signal
import statistics
from collections.abc import Iterator
from pathlib import Path

from tests.support import on_demand
from tests.support.corpus import Truth
from tests.support.harness import sampling, workload
from tests.support.on_demand import Program

SMALL = 16 << 10
SIZES = {"16K": SMALL, "256K": 256 << 10, "4M": 4 << 20, "256M": 256 << 20}
# The parameters are fitted on the first four programs, and never on the last two.
FITTED_SETS = ("loops", "other_loops", "application_loops", "application_code")
HELD_OUT_SETS = ("held_out_loops", "held_out_code")
KEYS_OF_PROGRAMS = {"cpython": 2_000_000, "redis": 2_000_000, "sqlite": 2_000_000, "jvm": 4_000_000}
_FEW_KEYS = 100
_TURN, _SHORT_TURN = 0.03, 0.005  # seconds
_TURNS_ON_HUGE_PAGES = 10


def cpu_name() -> str:
    """A guest's model name is often vague, so this adds the numbers of the family and the model."""
    facts = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{facts['model name']}, family {facts['cpu family']} model {facts['model']}"


def _step_ns(program: Program, seconds: float) -> float:
    steps, nanoseconds = program.work(seconds)
    return nanoseconds / steps


def _saving(pairs: list[tuple[float, float]]) -> float:
    """The share of the time that is saved, from the step times of adjacent turns."""
    return round(max(1 - statistics.mean(after / before for before, after in pairs), 0), 4)


def _saving_on_huge_pages(real: Program, huge: Program) -> float:
    def warm_step_ns(program: Program) -> float:
        program.work(_TURN / 3)  # The other program has evicted its data.
        return _step_ns(program, _TURN)

    return _saving([(warm_step_ns(real), warm_step_ns(huge)) for _ in range(_TURNS_ON_HUGE_PAGES)])


def _measure(
    name: str, folder: Path, seconds: float, programs: list[Program], turn: float = _TURN
) -> Truth:
    """Record the first program. The second has little data, and a third is on 2M pages."""
    real, small, *huge = programs
    for program in programs:
        program.work(turn)
    options = ("-e", "timer", "-o", folder / f"{name}.data", "-p", real.pid)
    with sampling("record", *options) as recorder:
        pairs = [
            (_step_ns(real, turn), _step_ns(small, turn * _SHORT_TURN / _TURN))
            for _ in range(round(seconds / turn))
        ]
        recorder.send_signal(signal.SIGINT)
        errors = recorder.communicate()[1]
        assert recorder.returncode == 0, errors
    noise = statistics.stdev(after / before for before, after in pairs) / len(pairs) ** 0.5
    tlb_share = _saving_on_huge_pages(real, *huge) if huge else None
    step_ns = statistics.harmonic_mean([before for before, _ in pairs])
    return Truth(name, cpu_name(), round(step_ns, 2), _saving(pairs), round(noise, 4), tlb_share)


def loops_program(name: str) -> Path:
    """Build one of the sets of loops."""
    return workload(name, compiler="g++" if name.endswith("_code") else "gcc")


def measure_loop(program: Path, loop: str, size: str, folder: Path, seconds: float) -> Truth:
    """Record one loop at one of the SIZES into `folder`."""
    setups = [(SIZES[size], "4K"), (SMALL, "4K"), (SIZES[size], "2M")]
    with contextlib.ExitStack() as stack:
        programs = [stack.enter_context(on_demand.loop(loop, *each, program)) for each in setups]
        return _measure(f"{program.name}-{loop}-{size}", folder, seconds, programs)


def measure_program(name: str, folder: Path, seconds: float) -> Iterator[Truth]:
    """Record a real program that looks up few keys, and then many."""
    start = getattr(on_demand, name)
    (folder / "twin").mkdir(exist_ok=True)
    with start(folder / "twin", _FEW_KEYS) as small:
        for label, keys in (("few", _FEW_KEYS), ("many", KEYS_OF_PROGRAMS[name])):
            with start(folder, keys) as real:
                for program in (real, small):
                    program.work(0.3)  # A JIT compiler needs this time.
                yield _measure(f"programs-{name}-{label}", folder, seconds, [real, small], 0.2)

"""The corpus in tests/corpus: short recordings whose true shares of waiting are known."""

import contextlib
import json
import lzma
import statistics
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import memtrace
from tests.support.harness import ROOT

CORPUS = ROOT / "tests" / "corpus"


@dataclass(frozen=True)
class Truth:
    """What the experiment showed. `noise` is the standard error of `wait_share`."""

    name: str
    cpu: str
    step_ns: float
    wait_share: float
    noise: float
    tlb_share: float | None

    @property
    def is_held_out(self):
        """Whether the parameters of the estimate must never be fitted on it."""
        return self.name.startswith(("held_out", "programs"))


def store(truth, recording, folder):
    """Add a recording and its truth to a folder of the corpus."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{truth.name}.data.xz").write_bytes(lzma.compress(recording.read_bytes()))
    others = [each for each in truths_in(folder) if each.name != truth.name]
    rows = sorted(json.dumps(asdict(each)) + "\n" for each in (*others, truth))
    (folder / "truth.jsonl").write_text("".join(rows))


def truths_in(folder):
    index = folder / "truth.jsonl"
    lines = index.read_text().splitlines() if index.exists() else []
    return [Truth(**json.loads(line)) for line in lines]


@contextlib.contextmanager
def unpacked(folder, truth):
    """The path of a case's perf.data file."""
    with tempfile.NamedTemporaryFile() as file:
        compressed = (folder / f"{truth.name}.data.xz").read_bytes()
        Path(file.name).write_bytes(lzma.decompress(compressed))
        yield file.name


@dataclass(frozen=True)
class Outcome:
    """A truth, beside the `memory` member that memtrace gave for its recording."""

    truth: Truth
    memory: dict

    @classmethod
    def of(cls, truth, recording):
        return cls(truth, memtrace.read(recording, "wait_ns").memory or {})

    def error(self, share="wait_share"):
        """In points. An estimate that is N/A is as wrong as can be."""
        estimate = self.memory.get(share)
        return 100 if estimate is None else 100 * abs(estimate - getattr(self.truth, share))

    @property
    def half_width(self):
        """Of the stated interval, in points."""
        return 100 * self.memory.get("wait_error", 0)

    def __str__(self):
        return f"{self.truth.name}: true {self.truth.wait_share:.2f}, said {self.memory}"


@dataclass(frozen=True)
class Accuracy:
    """The figures by which the estimate is judged. The shares of cases are in percent."""

    within_10: float
    within_5: float
    worst: Outcome
    covered: float
    median_half_width: float
    tlb_within_10: float

    @classmethod
    def of(cls, outcomes):
        def percent(holds):
            return 100 * statistics.mean(list(holds) or [True])

        with_tlb = [each for each in outcomes if each.truth.tlb_share is not None]
        return cls(
            percent(each.error() <= 10 for each in outcomes),
            percent(each.error() <= 5 for each in outcomes),
            max(outcomes, key=Outcome.error),
            percent(each.error() <= each.half_width for each in outcomes),
            statistics.median(each.half_width for each in outcomes),
            percent(each.error("tlb_share") <= 10 for each in with_tlb),
        )

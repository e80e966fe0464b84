"""Fit the parameters of the estimate of waiting on the corpus, and print them.

The cases that are held out are never read. The search changes one parameter at a time by ever
smaller factors, first to bring the estimates close to the truth, and then to size the intervals.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from memtrace.model.samples import Column, Floats, Samples
from memtrace.model.waiting import ERROR_FLOOR, PROBE_INPUTS
from memtrace.perfdata.reader import PerfDataReader
from memtrace.timer.waiting.estimators import estimate
from memtrace.timer.waiting.evidence import Evidence
from memtrace.timer.waiting.measures import calibration_of
from memtrace.timer.waiting.parameters import FITTED, Parameters
from memtrace.timer.waiting.patterns import classify
from tests.support import corpus

_ROWS = 100  # of each case, which are enough once the evidence has been gathered from all
_FACTORS = (2, 1.4, 1.15, 1.4, 1.15, 1.05)
_SMALL_ERROR = 0.05  # The loss grows with the square of an error below this, and linearly above.
_MISS_RATE = 0.06  # of the intervals


class Case(NamedTuple):
    """One recording of the corpus."""

    truth: corpus.Truth
    evidence: Evidence
    patterns: Column
    ticks: int  # all of its samples, including those at no access

    @property
    def rows(self) -> slice:
        return slice(None, None, max(len(self.patterns) // _ROWS, 1))


def _read_case(folder: Path, truth: corpus.Truth) -> Case | None:
    with corpus.unpacked(folder, truth) as path:
        reader = PerfDataReader(path)
        batches = list(reader.batches(frozenset((*PROBE_INPUTS, "period")), False, True))
        reader.close()
    samples = Samples.concatenate([batch.samples for batch in batches])
    if not (machine := calibration_of(samples)):
        return None  # It has so few samples at accesses that there is nothing to estimate.
    evidence = Evidence(samples, machine)
    return Case(truth, evidence, classify(evidence), sum(each.accounting.seen for each in batches))


class Stacked:
    """A proxy for one object per case, whose arrays are concatenated over the cases."""

    def __init__(self, cases: list[Case], objects: list[Any]) -> None:
        self._cases, self._objects = cases, objects

    def __getattr__(self, name: str) -> Any:
        values = [getattr(each, name) for each in self._objects]
        stacked: Any = Stacked(self._cases, values)
        if isinstance(values[0], np.ndarray | float | bool):
            pairs = zip(values, self._cases, strict=True)
            stacked = np.concatenate([np.resize(v, len(c.patterns))[c.rows] for v, c in pairs])
        setattr(self, name, stacked)
        return stacked


def _search(start: Parameters, names: list[str], loss: Callable[[Parameters], float]) -> Parameters:
    best, least = start, loss(start)
    for factor in (each for size in _FACTORS for each in (size, 1 / size)):
        for name in names:
            trial = best._replace(**{name: getattr(best, name) * factor})
            while (found := loss(trial)) < least - 1e-5:
                best, least = trial, found
                trial = best._replace(**{name: getattr(best, name) * factor})
    return best


def fit(cases: list[Case]) -> Parameters:
    """The parameters that suit these cases best."""
    stacked = Stacked(cases, list(cases))
    sizes = [len(case.patterns[case.rows]) for case in cases]
    ids = np.repeat(np.arange(len(cases)), sizes)
    scale = np.array([len(case.patterns) / case.ticks for case in cases]) / sizes
    waits = np.array([case.truth.wait_share for case in cases])
    translations = np.array([case.truth.tlb_share or 0 for case in cases])

    def shares(parameters: Parameters) -> list[Floats]:
        columns = estimate(stacked.evidence, stacked.patterns, parameters)
        return [np.minimum(np.bincount(ids, column) * scale, 1) for column in columns]

    def estimate_loss(parameters: Parameters) -> float:
        waiting, _, translating = shares(parameters)
        return float(np.hypot([waiting - waits, translating - translations], _SMALL_ERROR).mean())

    def interval_loss(parameters: Parameters) -> float:
        """The interval score, which is least when _MISS_RATE of the truths lie outside."""
        waiting, error, translating = shares(parameters)
        widths = np.hypot([error, translating * parameters.translation_error], ERROR_FLOOR)
        outside = np.maximum(np.abs([waiting - waits, translating - translations]) - widths, 0)
        return float((widths + outside / _MISS_RATE).mean())

    errors = [name for name in Parameters._fields if name.endswith("error")]
    others = [name for name in Parameters._fields if name not in errors]
    return _search(_search(FITTED, others, estimate_loss), errors, interval_loss)


@np.errstate(invalid="ignore", divide="ignore")
def main() -> None:
    """Fit on the folders that are named, or else on all those of the corpus."""
    folders = list(map(Path, sys.argv[1:])) or sorted(corpus.CORPUS.glob("*/"))
    cases = [
        case
        for folder in folders
        for truth in corpus.truths_in(folder)
        if not truth.is_held_out and (case := _read_case(folder, truth))
    ]
    for name, value in fit(cases)._asdict().items():
        print(f"{name}: float = {float(f'{value:.3g}'):g}")


if __name__ == "__main__":
    main()

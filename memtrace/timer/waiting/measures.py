"""From the samples of one time window to their measures of waiting.

The steps are: gather the `evidence`, classify each instruction's pattern, and apply that pattern's
estimator. All of them work on the samples' own columns, so a recording gives the same answer.
"""

import numpy as np

from memtrace.model.samples import NA, Column, Samples
from memtrace.timer.waiting.estimators import estimate
from memtrace.timer.waiting.evidence import Evidence, thread_samples
from memtrace.timer.waiting.levels import with_levels
from memtrace.timer.waiting.parameters import FITTED
from memtrace.timer.waiting.patterns import as_shown, classify
from memtrace.timer.waiting.words import Calibration


def calibration_of(samples: Samples) -> Calibration | None:
    """The latest measurements of the machine that the samples carry."""
    calibrated = np.flatnonzero(samples["calibration_low"] != NA)
    if not len(calibrated):
        return None
    words = (samples[name][calibrated[-1]] for name in ("calibration_low", "calibration_high"))
    return Calibration.unpack(*map(int, words))


@np.errstate(invalid="ignore", divide="ignore")  # NaN stands for "not measured".
def measures_of(samples: Samples) -> dict[str, Column]:
    """The OPTIONAL_MEASURES, `pattern_code` and a new `data_src`. They need a calibration."""
    period = samples["period"]
    columns = {"cpu_ns": thread_samples(samples).astype(np.uint64) * period}
    machine = calibration_of(samples)
    if machine is None:
        return columns
    evidence = Evidence(samples, machine)
    patterns = classify(evidence)
    waiting, error, translating = estimate(evidence, patterns, FITTED)
    # The page size of an access whose address was never recovered is unknown.
    translation_error = FITTED.translation_error * np.where(
        evidence.is_unseen, waiting, translating
    )
    is_probed = evidence.readings.is_valid & ~evidence.data.has_locality
    nanoseconds = {
        "wait_ns": waiting * period,
        "wait_error_ns": error * period,
        "tlb_wait_ns": translating * period,
        "tlb_error_ns": translation_error * period,
        "probe_ns": np.where(is_probed, evidence.latency_ns + machine.l1_ns, 0),
        "probed_samples": is_probed,
    }
    columns |= {name: np.rint(each).astype(np.uint64) for name, each in nanoseconds.items()}
    shown = as_shown(patterns, evidence.traits)
    return columns | {"pattern_code": shown, "data_src": with_levels(evidence, patterns)}

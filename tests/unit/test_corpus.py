"""The accuracy of the estimate of waiting, on the recordings that it was not fitted on.

The estimate does not yet meet all the targets in docs/performance.md. For those that it misses,
these tests hold it to the published figure, so that it can only get better.
"""

import pytest

from tests.support import corpus
from tests.support.corpus import Accuracy, Outcome

FOLDERS = sorted(corpus.CORPUS.glob("*/"))


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda folder: folder.name)
def accuracy(request):
    outcomes = []
    for truth in corpus.truths_in(request.param):
        if truth.is_held_out:
            with corpus.unpacked(request.param, truth) as recording:
                outcomes.append(Outcome.of(truth, recording))
    assert len(outcomes) >= 50
    return Accuracy.of(outcomes)


def test_four_estimates_in_five_are_within_ten_points(accuracy):
    assert accuracy.within_10 >= 81  # The target is 90.


def test_no_estimate_is_more_than_30_points_off(accuracy):
    assert accuracy.worst.error() <= 30, str(accuracy.worst)  # The target is 25.


def test_the_intervals_hold_the_truth_and_are_narrow(accuracy):
    assert accuracy.covered >= 89  # The target is 90.
    assert accuracy.median_half_width <= 10


def test_nine_shares_of_translation_in_ten_are_within_ten_points(accuracy):
    assert accuracy.tlb_within_10 >= 90

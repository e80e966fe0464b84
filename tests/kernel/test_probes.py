"""What the probes read, and what they must not."""

import pytest

from memtrace.model.query import Query, Target
from memtrace.model.samples import NA, Samples
from memtrace.model.waiting import PROBE_INPUTS, ProbeFlag
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support.faults import REGION
from tests.support.harness import workload

PART = 8 << 20


@pytest.fixture(scope="module")
def given_back(tmp_path_factory):
    """The samples, and what the program printed."""
    printed = tmp_path_factory.mktemp("probes") / "printed"
    command = ("sh", "-c", '"$0" >"$1"', str(workload("given_back")), str(printed))
    with Run(Target(command=command, as_root=True), Sampling("timer")) as run:
        run.start(Query(PROBE_INPUTS, each=True, probe=True))
        samples = Samples.concatenate([batch.samples for batch in run])
    return samples.take((samples["addr"] - REGION) < 3 * PART), printed.read_text()


def parts(addresses):
    return ((addresses - REGION) // PART).astype(int)


def test_a_page_that_is_gone_is_neither_read_nor_brought_back(given_back):
    samples, printed = given_back
    probed = samples.take(samples["probe"] != NA)
    later = probed.take(parts(probed["addr"]) == 1)
    assert (later["probe_addr"] & ProbeFlag.LATE.value != 0).any()
    assert set(parts(later["probe_addr"])) == {1}
    assert printed == "0\n"


def test_a_page_that_is_marked_as_a_device_is_not_read(given_back):
    samples, _ = given_back
    assert (parts(samples["addr"]) == 2).sum() > 100
    assert set(parts(samples["probe_addr"][samples["probe"] != NA])) == {0, 1}

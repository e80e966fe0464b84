"""What release 0.2.0 added keeps working, and its recordings open whole."""

import json
import shlex

import pytest

import memtrace
from tests.compat.comparing import assert_holds, assert_same_shape
from tests.compat.running import RECORDINGS_0_2, SYMFS, frozen, output_of, plain, status_with

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ANSWERS = frozen("0.2.0/answers")
OPTIONS = frozen("0.2.0/options")
USAGE = 2
# A better method may change the values of these members, but not their names or types.
ESTIMATES = {
    *("memory", "wait_ns", "latency_ns", "probed_samples", "share_of_waiting", "curve"),
    *("findings", "negligible", "not_checked"),
}
# The release showed the reading machine's caches here, which was wrong.
CORRECTED = {"caches", "tlb_reach"}


def without(names, value):
    """A JSON value without the members of these names, and with its rows in a fixed order."""
    if isinstance(value, dict):
        return {name: without(names, item) for name, item in value.items() if name not in names}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return sorted((without(names, item) for item in value), key=identity)
    return value


def identity(row):
    return [row.get(name) or 0 for name in ("offset", "samples")], str(list(row.values())[:3])


@pytest.mark.parametrize("line", ANSWERS)
def test_the_answer_is_the_released_one(line):
    now, then = json.loads(output_of(line)), ANSWERS[line]
    assert_holds(without(ESTIMATES, now), without(ESTIMATES | CORRECTED, then))
    assert set(then) <= set(now)
    for name in ("memory", "curve"):
        assert_same_shape(now.get(name), then.get(name), name)
    for row in then.get("rows", [])[:1]:
        assert set(row) <= set(now["rows"][0])


def test_each_released_finding_keeps_its_members():
    line = "advise -i @probes --symfs @symfs --json"
    advice = json.loads(output_of(line))
    now = {finding["kind"]: finding for finding in advice["findings"] + advice["negligible"]}
    for then in ANSWERS[line]["findings"]:
        assert_same_shape(now[then["kind"]], then, then["kind"])


def test_the_recording_with_probes_still_gives_a_headline():
    """It is of a walk through a shuffled list of 64 MB, which does little but wait."""
    memory = json.loads(output_of("report -i @probes --symfs @symfs --json"))["memory"]
    assert memory["wait_share"] > 0.8
    assert "Waits for memory" in output_of("report -i @probes --symfs @symfs --sort sym")


@pytest.mark.parametrize("command", OPTIONS)
def test_every_new_option_is_accepted(command):
    options = [shlex.join([name, *value]) for names, value in OPTIONS[command] for name in names]
    refused = [option for option in options if status_with(command, option) == USAGE]
    # --try needs a running process, so it is refused here for another reason than its spelling.
    assert refused == (["--try"] if command == "advise" else [])


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("name", RECORDINGS_0_2)
def test_every_field_of_every_sample(name, is_copied):
    path, then = RECORDINGS_0_2[name], frozen("0.2.0/samples")[name]
    if is_copied:
        output_of(f"record -i @{name} -o {(path := 'copy.data')}")
    assert_holds(plain(memtrace.read(path, list(then["columns"]), symfs=SYMFS)), then, name)

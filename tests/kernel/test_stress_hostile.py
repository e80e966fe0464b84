"""A target that lays traps where its symbols should be, and a tracer that is not root."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.faults import IN_REGION, PAGE_COUNTS, REGION, attached
from tests.support.harness import checked, memtrace, memtrace_json, samples_by, workload

HIST = (
    "hist",
    "-e",
    "faults",
    "--filter",
    f"addr >= {REGION}, addr < {REGION + (1 << 20)}",
    "--by",
    "sym",
)
SECRET = f"{REGION + (2 << 20):x} 10 a_secret\n"
NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
TWO_CAPABILITIES = ("setpriv", "--bounding-set=-all,+bpf,+perfmon")


def lay(trap, path, secret):
    path.unlink(missing_ok=True)
    if trap == "fifo":
        os.mkfifo(path)
    elif trap == "symlink":
        path.symlink_to(secret)
    elif trap == "hard link":
        path.hardlink_to(secret)
    elif trap == "device":
        path.symlink_to("/dev/zero")
    elif trap == "huge":
        path.write_text(SECRET)
        os.truncate(path, 1 << 40)
    elif trap == "another user's":
        path.write_text(SECRET)
        os.chown(path, 1, 1)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "trap", ["fifo", "symlink", "hard link", "device", "huge", "another user's"]
)
def test_in_place_of_a_perf_map(trap, tmp_path):
    (secret := tmp_path / "secret").write_text(SECRET)
    laid = []

    def target(pid):
        laid.append(Path(f"/tmp/perf-{pid}.map"))
        lay(trap, laid[0], secret)
        return ("-p", pid)

    try:
        report, _ = attached(HIST, *NOBODY, workload("hostile"), "/etc/passwd", target=target)
    finally:
        laid[0].unlink()
    assert samples_by(report, "sym") == {None: 24}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("trap", ["fifo", "symlink", "device", "huge", "deleted"])
def test_in_place_of_the_binary(trap, tmp_path):
    """The mapped file is what counts, whatever now has its name or that name and "(deleted)"."""
    program = Path(shutil.copy(workload("pages"), tmp_path / "program"))

    def target(pid):
        for path in (program, tmp_path / "program (deleted)"):
            lay(trap, path, workload("named"))
        return ("-p", pid)

    report, _ = attached(("hist", *IN_REGION, "--by", "sym"), program, target=target)
    assert samples_by(report, "sym") == {"touch": 1022}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("damage", ["cut", "sections", "sparse"])
def test_a_corrupt_elf(damage, tmp_path):
    data = bytearray(workload("named").read_bytes())
    table = int.from_bytes(data[40:48], "little")
    for header in range(table, len(data), 64) if damage != "cut" else ():
        data[header + 32 : header + 40] = (1 << (62 if damage == "sections" else 39)).to_bytes(
            8, "little"
        )
    (tmp_path / "elf").write_bytes(data[:100] if damage == "cut" else data)
    if damage == "sparse":
        os.truncate(tmp_path / "elf", 1 << 40)
    report, _ = attached(HIST, workload("hostile"), tmp_path / "elf")
    assert samples_by(report, "sym") == {None: 24}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("trap", ["fifo", "symlink"])
def test_in_place_of_a_recorded_binary(trap, tmp_path):
    program = Path(shutil.copy(workload("pages"), tmp_path / "program"))
    memtrace("record", "-N", *IN_REGION, "-o", tmp_path / "a", "--", program, input="")
    lay(trap, program, workload("named"))
    report = memtrace_json("hist", "--by", "sym", "-i", tmp_path / "a")
    assert samples_by(report, "sym") == {None: 1022}


def test_two_capabilities_are_enough_to_count():
    options = ("hist", *IN_REGION, "-W", "--by", "page_size,sym")
    report, _ = attached(options, *TWO_CAPABILITIES, workload("pages"), before=TWO_CAPABILITIES)
    assert samples_by(report, "page_size") == PAGE_COUNTS
    assert samples_by(report, "sym") == {"touch": 1022}


def test_and_what_needs_more_is_not_available_with_the_capability_named():
    options = ("hist", "--json", "-e", "timer", "--by", "addr,phys_addr,page_size")
    done = memtrace(*options, "--", workload("moving"), before=TWO_CAPABILITIES, input="")
    report = checked(json.loads(done.stdout))
    assert {*samples_by(report, "phys_addr", "page_size")} == {(None, None)}
    assert len(samples_by(report, "addr")) > 50 and "CAP_SYS_ADMIN" in done.stderr

    options = ("hist", *IN_REGION, "--all-kernel", "--by", "sym")
    report, said = attached(options, *TWO_CAPABILITIES, workload("named"), before=TWO_CAPABILITIES)
    assert samples_by(report, "sym") == {None: 3} and "CAP_SYSLOG" in said

    options = ("hist", *IN_REGION, "--by", "sym")
    report, said = attached(options, *NOBODY, workload("pages"), before=TWO_CAPABILITIES)
    # Newer kernels show another user's maps to CAP_PERFMON.
    assert samples_by(report, "sym") == {None if "CAP_SYS_PTRACE" in said else "touch": 1022}

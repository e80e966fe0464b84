"""What `tools/test --distros` does when it cannot build a chroot."""

import subprocess
import sys

from tests.support.harness import ROOT


def test_a_distribution_that_cannot_be_fetched_is_reported_and_fails(tmp_path):
    offline = ("unshare", "--net", sys.executable, "-m", "tests.distros.run")
    command = (*offline, "--cache", tmp_path, "trixie")
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Debian trixie: NOT FETCHED (debootstrap said: " in done.stdout
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]

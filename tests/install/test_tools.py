"""The scripts in tools/, with a prefix and a link folder of their own."""

import os
import re
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def tool(clone, home):
    def run(name, *args, status=0, **settings):
        places = {"MEMTRACE_PREFIX": f"{home}/prefix", "MEMTRACE_LINKS": f"{home}/links"}
        command, env = [clone / "tools" / name, *args], os.environ | places | settings
        done = subprocess.run(command, capture_output=True, text=True, env=env, umask=0o077)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_setup_installs_a_copy_once_and_follows_changes(tool, clone, home):
    tool("setup")
    assert tool("setup").stderr == ""
    assert subprocess.check_output([home / "links/memtrace", "--version"]).startswith(b"memtrace ")
    (copy,) = home.glob("prefix/lib/*/site-packages/memtrace/bpf/main.c")
    assert copy.stat().st_mode & copy.parent.stat().st_mode & 0o004, "other users must read it"
    with open(clone / "bpf/main.c", "a") as source:
        source.write("/* changed */\n")
    assert "installing memtrace" in tool("setup").stderr
    assert copy.read_text().endswith("/* changed */\n")
    status = subprocess.check_output(["git", "-C", clone, "status", "--porcelain"], text=True)
    assert status == " M bpf/main.c\n"


def test_setup_installs_man_pages_and_completion_beside_its_links(tool, home):
    tool("setup", MEMTRACE_LINKS=f"{home}/local/bin")
    tool("setup")
    for links, share in (
        (home / "local/bin", home / "local/share"),
        (home / "links", home / "links/share"),
    ):
        env = {"PATH": f"{links}:/usr/bin:/bin"}
        assert "--pprof FILE" in subprocess.check_output(["man", "memtrace"], env=env, text=True)
        for name in ("bash-completion/completions/memtrace", "zsh/site-functions/_memtrace"):
            assert "app_line" in (share / name).read_text()
            assert (share / name).stat().st_mode & 0o004, "other users must read it"


def test_the_demo_names_both_walks_and_counts_the_pages(tool):
    said = tool("demo").stdout
    assert re.search(r"walk_small_pages.*table_on_4k_pages", said), said
    assert "walk_huge_pages" in said
    assert re.search(r"\b4K\b", said.partition("hist -e faults")[2])


def test_memtop_runs_the_checkout_and_nothing_from_the_current_folder(tool, tmp_path):
    tool("setup")
    (tmp_path / "argparse.py").write_text("raise SystemExit('imported from the current folder')")
    assert "usage:" in tool("memtop", "--help").stdout


def test_setup_overwrites_nothing_that_is_not_its_own(tool, tmp_path):
    (tmp_path / "memtrace").write_text("mine")
    assert "holds other files" in tool("setup", status=1, MEMTRACE_PREFIX=str(tmp_path)).stderr
    assert "is in the way" in tool("setup", status=1, MEMTRACE_LINKS=str(tmp_path)).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_unknown_option_gets_the_usage(tool):
    assert tool("setup", "--all", status=2).stderr.startswith("usage: sudo tools/setup")


def test_the_vagrantfile_is_valid(clone, tmp_path):
    if not shutil.which("vagrant"):
        pytest.skip("needs vagrant")
    shutil.copy(clone / "Vagrantfile", tmp_path)
    quiet = {"VAGRANT_HOME": str(tmp_path / "home"), "VAGRANT_CHECKPOINT_DISABLE": "1"}
    said = subprocess.check_output(["vagrant", "validate"], env=os.environ | quiet, text=True)
    assert "validated successfully" in said

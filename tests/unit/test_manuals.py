"""The generated man pages in man, and the completion scripts in bash and in an interactive zsh."""

import os
import shlex
import subprocess
import sys

import pytest

from memtrace.cli.main import COMMANDS, build_parser
from memtrace.model.fields import KEYS

# Each line is completed at its end, in a folder that has only the file `run.data`.
COMPLETIONS = {
    "memtrace adv": "advise",
    "memtrace --ht": "--html",
    "memtrace -p 1 --dur": "--duration",
    "memtrace advise --tr": "--try",
    "memtrace diff --max-i": "--max-increase",
    "memtrace hist --by memb": "member",
    "memtrace report --sort sym,app_l": "sym,app_line",
    "memtrace report --order w": "wait",
    "memtrace record -e ti": "timer",
    "memtrace record --alloc": "--allocations",
    "memtrace report -i ru": "run.data",
    "memtrace diff ru": "run.data",
    "memtrace help ke": "keys",
    "memtrace -- sha256s": "sha256sum",
    "memtrace advise -- sha256s": "sha256sum",
    "memtop --view li": "lines",
}
# zsh completes only in its line editor, so each line is typed into a pseudo-terminal.
ZSH_DRIVER = r"""
zmodload zsh/zpty
zpty shell zsh -f -i
zpty -w shell "fpath=(${(q)1} \$fpath); autoload -U compinit; compinit -u -D; bindkey -e"
zpty -w shell 'show() { print -r -- "<""<$BUFFER>"">"; BUFFER= }; zle -N show; bindkey "^T" show'
zpty -w shell 'print REA""DY'
zpty -r shell seen '*READY*'
for line in "${@:2}"; do
    zpty -wn shell "$line"$'\t\C-t'
    zpty -r shell seen '*<<*>>*'
    print -r -- "${${seen##*<<}%%>>*}"
done
zpty -d shell
"""


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    subprocess.run([sys.executable, "-m", "memtrace.cli.manuals", folder], check=True)
    return folder


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run.data").touch()
    return tmp_path


def test_each_page_has_every_option_and_formats_without_a_warning(share):
    def page(name):
        settings = {"MANWIDTH": "1000", "MANPATH": str(share / "man"), "LC_ALL": "C.UTF-8"}
        command = ["man", "--warnings", name]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    names = {"memtrace": None, "memtop": "top"} | {f"memtrace-{each}": each for each in COMMANDS}
    for name, command in names.items():
        text = page(name)
        shown = (a for a in build_parser(command)._actions if a.help != "==SUPPRESS==")
        options = {option for action in shown for option in action.option_strings}
        assert [option for option in options - {"-h", "--help"} if option not in text] == []
        assert "SYNOPSIS" in text
    text = page("memtrace")
    assert "sudo memtrace -- ./program" in text
    assert [word for word in (*KEYS, *COMMANDS) if word not in text] == []


def test_bash(share, folder):
    lines = COMPLETIONS | {"memtrace report --sort = memb": "member"}  # bash splits at the `=`.
    script = ""
    for line in lines:
        program, *rest = line.split()
        script += f"""
            source {shlex.quote(f"{share}/bash-completion/completions/{program}")}
            COMP_WORDS=({line}) COMP_CWORD={len(rest)}
            "$(complete -p {program} | awk '{{print $(NF - 1)}}')"
            printf '%s\\n' "${{COMPREPLY[@]}}" | sort -u | xargs
        """
    said = subprocess.check_output(["bash", "-c", script], cwd=folder, text=True)
    assert dict(zip(lines, said.splitlines(), strict=True)) == lines


def test_zsh(share, folder):
    command = ["zsh", "-fc", ZSH_DRIVER, "driver", share / "zsh/site-functions", *COMPLETIONS]
    said = subprocess.check_output(command, cwd=folder, text=True, timeout=120)
    words = [line.split()[-1].rstrip(",") for line in said.splitlines()]
    assert dict(zip(COMPLETIONS, words, strict=True)) == COMPLETIONS

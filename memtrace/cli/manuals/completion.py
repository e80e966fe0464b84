"""Completion scripts for bash and zsh. shtab generates them from annotated copies of the parsers.

What an option's value completes to follows from its metavar, so a new option needs nothing here.
The scripts are static: pressing Tab never starts memtrace.
"""

import argparse
from argparse import Action, ArgumentParser
from string import Template

import shtab

from memtrace.cli.main import COMMANDS, build_parser
from memtrace.model.fields import KEYS
from memtrace.model.sources import event_choices

_FILE_METAVARS = ("FILE", "BEFORE", "AFTER")
_KEY_LIST = {"bash": "_memtrace_keys", "zsh": "_sequence compadd - " + " ".join(KEYS)}
_PIDS = {"bash": "_memtrace_pids", "zsh": "_pids"}
_PROGRAM = {"bash": "_shtab_compgen_files", "zsh": "_normal"}

# shtab knows nothing of lists with commas, of `--option=value`, or of the command after `--`.
_BASH_EXTRAS = Template(r"""
_memtrace_keys() {
  local last=$${1##*,}
  compgen -P "$${1%"$$last"}" -W "$keys" -- "$$last"
}

_memtrace_pids() {
  (cd /proc && compgen -G "[0-9]*" -X "!$$1*")
}

_${prog}_complete() {
  local words=() at typed=$${COMP_WORDS[COMP_CWORD]}
  for ((at = 0; at < COMP_CWORD; at++)); do
    if [[ $${COMP_WORDS[at]} == -- ]]; then
      COMPREPLY=()
      compopt -o default -o filenames 2>/dev/null
      ((at + 1 < COMP_CWORD)) || mapfile -t COMPREPLY < <(compgen -c -- "$$typed")
      return 0
    fi
    [[ $${COMP_WORDS[at]} == = ]] || words+=("$${COMP_WORDS[at]}")
  done
  words+=("$${typed#=}")
  local COMP_WORDS=("$${words[@]}") COMP_CWORD=$$(($${#words[@]} - 1))
  _shtab_$prog
}

complete -o bashdefault -F _${prog}_complete $prog
""")
_ZSH_EXTRAS = """
if (( ${words[(i)--]} < ${CURRENT:-0} )); then
  (( CURRENT -= ${words[(i)--]} ))
  shift ${words[(i)--]} words
  _normal
  return
fi
"""


def _completer(action: Action) -> shtab.CompleteType | None:
    metavar = str(action.metavar)
    if action.nargs == argparse.REMAINDER:
        return dict(_PROGRAM)
    if metavar in _FILE_METAVARS:
        return shtab.FILE
    if metavar == "DIR":
        return shtab.DIRECTORY
    if metavar.startswith("KEY"):
        return dict(_KEY_LIST)
    return dict(_PIDS) if metavar.startswith("PID") else None


def _choices(action: Action) -> list[str] | None:
    if str(action.metavar).startswith("{"):
        return str(action.metavar).strip("{}").split(",")
    by_dest = {
        "event": [name for name in event_choices() if name.isalpha()],
        "type": ["load", "store"],
        "filter": list(KEYS),
        "topic": [*COMMANDS, "keys"],
    }
    return by_dest.get(action.dest)


def _annotated(command: str | None) -> ArgumentParser:
    parser = build_parser(command)
    for action in parser._actions:
        # `--allocations[=MIN_SIZE]` is spelled that way for --help.
        action.option_strings = [name.partition("[")[0] for name in action.option_strings]
        action.nargs = None if action.nargs == "?" and action.option_strings else action.nargs
        action.choices = _choices(action)
        if completer := _completer(action):
            vars(action)["complete"] = completer
    return parser


def _memtrace_parser() -> ArgumentParser:
    """Plain `memtrace`, with subcommands in the place of the command to launch."""
    parser = _annotated(None)
    parser._actions[:] = [action for action in parser._actions if action.option_strings]
    subcommands = parser.add_subparsers(prog="memtrace")
    for name, summary in COMMANDS.items():
        subcommands.add_parser(name, help=summary)
        subcommands.choices[name] = _annotated(name)
    return parser


def completion_scripts() -> dict[str, str]:
    """The text of each script, by its path under a `share` folder."""
    scripts = {}
    for prog, parser in {"memtrace": _memtrace_parser(), "memtop": _annotated("top")}.items():
        parser.prog = prog
        extras = _BASH_EXTRAS.substitute(prog=prog, keys=" ".join(KEYS))
        scripts[f"bash-completion/completions/{prog}"] = (
            f"{shtab.complete(parser, 'bash')}\n{extras}"
        )
        scripts[f"zsh/site-functions/_{prog}"] = shtab.complete(parser, "zsh", preamble=_ZSH_EXTRAS)
    return scripts

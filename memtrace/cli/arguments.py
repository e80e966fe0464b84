"""Runs argparse on a command line, after repairing what the shell has split apart.

People type `--by pid, sym` and `--bucket 2 MB` without quotes. argparse would take the second
word of each for the start of the command to launch, so such words are rejoined first. The words
of the launched command itself are never changed.
"""

import argparse
import re
from argparse import ArgumentParser, Namespace

from memtrace.cli import values

# The `dest` of each option that takes a comma-separated list, and of each that takes a quantity.
_LISTS = {"pid", "tid", "comm", "cpu", "type", "by", "sort", "fields", "filter"}
_QUANTITIES = {"duration", "interval", "delay", "freq", "ldlat"}
_QUANTITIES |= {"bucket", "ring_size", "allocations"}
_SIZE = re.compile(r"[0-9.][0-9.,_]*\s*([kmgt]i?)?(b|bytes?)?|0x[0-9a-f]+", re.IGNORECASE)


def _continues(dest: str, value: str, word: str) -> bool:
    """Whether `word` is the rest of an option's value, which so far is `value`."""
    if dest in _QUANTITIES:
        return value[-1:].isdigit() and values.is_unit(word)
    is_item = not word.startswith("-") and "/" not in word
    return dest in _LISTS and is_item and (value.endswith(",") or word.startswith(","))


def _rejoin(parser: ArgumentParser, words: list[str]) -> list[str]:
    """Return `words` with long options in lower case, and each option's value in one word."""
    actions = parser._option_string_actions
    takes_command = any(action.nargs == argparse.REMAINDER for action in parser._actions)
    done, pending = [], list(words)
    while pending and (pending[0].startswith("-") or not takes_command):
        word = pending.pop(0)
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = name.lower() if name.lower() in actions else name
            prefix = name + equals
        else:  # In a cluster such as -gp12, the first option that takes a value takes the rest.
            end = 2
            while end < len(word) and getattr(actions.get(f"-{word[end - 1]}"), "nargs", 1) == 0:
                end += 1
            prefix, value = word[:end], word[end:]
            name = f"-{prefix[-1]}" if word.startswith("-") and word != "-" else ""
        action = actions.get(name)
        if name == prefix == "--allocations":  # Its value is optional, which argparse cannot say.
            has_size = pending and _SIZE.fullmatch(pending[0])
            prefix, value = f"{name}=", pending.pop(0) if has_size else "0"
        elif action and action.nargs != 0 and not value and not prefix.endswith("="):
            if not pending or (pending[0].startswith("-") and pending[0] != "-"):
                done.append(prefix)  # The value is missing, and argparse will report that.
                continue
            done.append(prefix)
            prefix, value = "", pending.pop(0)
        while action and pending and _continues(action.dest, value, pending[0]):
            value += f" {pending.pop(0)}"
        done.append(prefix + value)
    return done + pending


def parse(parser: ArgumentParser, words: list[str]) -> Namespace:
    """Parse the words of a command line that come before any `--`."""
    return parser.parse_args(_rejoin(parser, words))

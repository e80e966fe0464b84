"""Merges the frames of a language with the native call stack of the same sample."""

import itertools
import re

from memtrace.model.program.runtimes import RuntimeCode
from memtrace.model.text import CUT

# How a frame in generated code is shown, which has no symbol and lies in no file.
_UNNAMED = re.compile(r"\[unknown\]|\[cut\]|0x[0-9a-f]+|(anon|perf-\d+\.map)\b.*")


def _calls_of_evaluator(code: RuntimeCode) -> list[list[str]]:
    """The functions that each call of the evaluator is running, innermost first."""
    calls: list[list[str]] = [[]]
    for frame in code.frames:
        calls[-1].append(frame.function)
        if frame.is_entry:
            calls.append([])
    return [call for call in calls if call]


def _replace_evaluator(native: tuple[str, ...], code: RuntimeCode) -> list[str]:
    """Put each call's functions in the place of its native frame.

    If the native stack is whole, the two are matched from their outer ends. The innermost call may
    be missing from either: from the native stack if it is in a cold part that has no symbol, and
    from the language's if it has not yet pushed its frame.
    """
    calls = _calls_of_evaluator(code)
    positions = [at for at, name in enumerate(native) if name.startswith(code.evaluator)]
    stack = [[name] for name in native]
    is_cut = code.is_cut or native[-1:] == (CUT,) or not positions
    if not is_cut:
        positions = [0] * (len(calls) - len(positions)) + positions[-len(calls) :]
    for position, call in zip(positions, calls, strict=False):
        is_evaluator = stack[position][0].startswith(code.evaluator)
        stack[position] = call if is_evaluator else stack[position] + call
    if len(calls) > len(positions):  # The native stack ends early.
        stack = [names for names in stack if names != [CUT]] + calls[len(positions) :] + [[CUT]]
    return [name for names in stack for name in names]


def merge_stacks(native: tuple[str, ...], code: RuntimeCode) -> tuple[str, ...]:
    """One stack of function names, innermost first."""
    if code.evaluator:
        return tuple(_replace_evaluator(native, code))
    # The runtime walked its own frames, which begin where the native ones reach generated code.
    callees = (
        () if code.symbol else itertools.takewhile(lambda n: not _UNNAMED.fullmatch(n), native)
    )
    return (*callees, *(frame.function for frame in code.frames), *([CUT] if code.is_cut else []))

"""Sums samples by call stack, for the pprof profile and the flame graph.

A native stack comes from debug information. In a Python or Java program, the language's frames
take the place of the interpreter's or of the generated code's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from memtrace.analysis.tally import Tally
from memtrace.model.groupby import GroupBy
from memtrace.model.program.runtimes import RUNTIME_CODE, RuntimeCode
from memtrace.model.program.source_stacks import SOURCE_STACKS, SourceFrame, SourceStack, split_line
from memtrace.model.samples import NA, Column, Samples
from memtrace.model.text import LABELS, UNKNOWN
from memtrace.runtimes.stacks import merge_stacks

# `stack` is not read, but asking for it makes a live run take whole stacks in every language.
FIELDS = ("source_stack", "stack", "runtime_code", "app_sym", "app_line")
MAX_ROWS = 100_000
OVERFLOW = "(other)"  # the only frame of the samples in the rarest rows, past MAX_ROWS
_MIN_NODE_SHARE = 0.0005  # A narrower node would be less than a pixel wide.


def _with_runtime_frames(native: SourceStack, code: RuntimeCode) -> SourceStack:
    """Merge by name, as the key `stack` does, and then give each frame its line again."""
    calls = [frame for frame in native if not frame.is_inlined]
    by_name = {frame.function: frame._replace(is_app=False) for frame in reversed(calls)}
    pending, frames = list(reversed(code.frames)), []
    for name in merge_stacks(tuple(frame.function for frame in calls), code):
        if pending and pending[-1].function == name:
            own = pending.pop()
            frames.append(SourceFrame(name, own.file, own.line, own.is_app))
        else:
            frames.append(by_name.get(name) or SourceFrame(name))
    return tuple(frames)


def _with_app_line(stack: SourceStack, function: str, place: str) -> SourceStack:
    """Use `app_line` in the user's innermost frame. It is known even where the line is 0."""
    for at, frame in enumerate(stack):
        if frame.function == function and frame.is_app:
            file, line = split_line(place)
            return (*stack[:at], frame._replace(file=file, line=line), *stack[at + 1 :])
    return stack


def _whole_stack(native: int, runtime: int, app_sym: int, app_line: int) -> int:
    stack = (SourceFrame(UNKNOWN),) if native == NA else SOURCE_STACKS[native]
    if runtime != NA and RUNTIME_CODE[runtime].frames:
        stack = _with_runtime_frames(stack, RUNTIME_CODE[runtime])
    elif NA not in (app_sym, app_line):
        stack = _with_app_line(stack, LABELS[app_sym], LABELS[app_line])
    return SOURCE_STACKS.code(stack, evictable=True)


def stack_of(code: int) -> SourceStack:
    """The frames for a value of `source_stack` in the rows of a StackCounts."""
    return (SourceFrame(OVERFLOW),) if code == NA else SOURCE_STACKS[code]


class StackCounts:
    """Sums batches that have the FIELDS, by `source_stack` and by more `keys`."""

    def __init__(self, keys: Sequence[str] = (), max_rows: int = MAX_ROWS) -> None:
        self._tally = Tally(("source_stack", *keys), max_rows)
        self.rows = self._tally.rows

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        if not len(samples):
            return
        parts = ("source_stack", "runtime_code", "app_sym", "app_line")
        distinct = GroupBy(*map(samples.get, parts), method="hash")
        stacks = list(map(_whole_stack, *(key.tolist() for key in distinct.keys)))
        whole = {"source_stack": np.array(stacks, np.uint64)[distinct.ids]}
        self._tally.add(Samples(samples.columns | whole))


@dataclass
class CallNode:
    """A function in a call tree. Its amount includes those of its callees."""

    function: str = ""
    is_app: bool = False
    amount: int = 0
    lines: dict[tuple[str, int], int] = field(default_factory=dict)  # the amount at each line
    callees: dict[str, "CallNode"] = field(default_factory=dict)

    def walk(self) -> Iterator[tuple[int, int, "CallNode"]]:
        """The depth, start and node of each box of a flame graph, with callers first.

        Callees are ordered by amount, and those too narrow to see are left out.
        """
        pending = [(0, 0, self)]
        while pending:
            depth, start, node = pending.pop()
            yield depth, start, node
            for callee in sorted(node.callees.values(), key=lambda c: (-c.amount, c.function)):
                if callee.amount >= _MIN_NODE_SHARE * self.amount:
                    pending.append((depth + 1, start, callee))
                start += callee.amount


def call_tree(stacks: Column, amounts: Column) -> CallNode:
    """Merge the `source_stack` column of a StackCounts from the outermost frames inwards."""
    root = CallNode()
    for code, amount in zip(stacks.tolist(), amounts.tolist(), strict=True):
        node = root
        root.amount += amount
        for frame in reversed(stack_of(code)) if amount else ():
            if frame.function not in node.callees:
                node.callees[frame.function] = CallNode(frame.function, frame.is_app)
            node = node.callees[frame.function]
            node.amount += amount
            if frame.line:
                place = frame.file, frame.line
                node.lines[place] = node.lines.get(place, 0) + amount
    return root

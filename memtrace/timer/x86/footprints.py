"""Finding the `Footprint` of an access: the nearby bytes that the surrounding code also uses.

The advice uses footprints to tell how much of each fetched cache line a loop needs. The code is
executed symbolically, and accesses whose addresses differ only by a constant count as one object.
"""

from iced_x86 import Instruction, MemorySizeExt

from memtrace.model.perf.datasrc import PREFETCH
from memtrace.model.program.footprint import (
    IRREGULAR,
    LINE,
    MAX_RANGES,
    REACH,
    SOME_STRIDE,
    Footprint,
)
from memtrace.timer.waiting import words
from memtrace.timer.x86.strides import InductionVariables
from memtrace.timer.x86.symbolic import SymbolicExecutor
from memtrace.x86.branches import falls_through, is_direct_jump, is_sequential
from memtrace.x86.cfg import ControlFlowGraph, graph_of_window
from memtrace.x86.effects import is_rep_string, memory_accesses
from memtrace.x86.loops import loop_iteration

_CONTEXT = 40  # instructions to examine on each side of an access that is not in a simple loop
_MAX_UNROLL_FACTOR = 64
_SMALL_GAP = 16  # If there are too many runs, gaps of up to so many bytes count as used.


def _straight_line_code(graph: ControlFlowGraph, access: Instruction) -> list[Instruction]:
    """The instructions that must precede an access, and those after it if no branch is taken."""
    code = [*graph.run_before(access, _CONTEXT), access]
    for _ in range(_CONTEXT):
        after = graph.instructions.get(code[-1].next_ip)
        if not (after and falls_through(after) and (is_sequential(after) or is_direct_jump(after))):
            break
        code.append(after)
    return code


def _offsets_used(code: list[Instruction], at: int) -> set[int]:
    """The bytes that `code` accesses at a constant distance from the access at the address `at`."""
    executor, uses = SymbolicExecutor(0), []
    for instruction in code:
        for access in memory_accesses(instruction):
            if access.kind != PREFETCH:
                width = MemorySizeExt.size(instruction.memory_size) or 8
                uses.append((instruction.ip, executor.address(access.operand), width))
        executor.execute(instruction)
    own = next(address for ip, address, _ in uses if ip == at)
    return {
        offset
        for _, address, width in uses
        if not (distance := address.plus(own, -1)).terms
        for offset in range(distance.constant, distance.constant + width)
    }


def _undo_unrolling(offsets: set[int], stride: int) -> tuple[set[int], int]:
    """The offsets used in one array element, and the size of that element.

    An unrolled loop uses the same bytes of several elements in each iteration. So the element size
    is the shortest period of the offsets that divides the stride.
    """
    offsets = {offset % stride for offset in offsets}
    for factor in range(min(len(offsets), _MAX_UNROLL_FACTOR), 1, -1):
        period = stride // factor
        if stride % factor == 0 and all((each + period) % stride in offsets for each in offsets):
            stride = period
            break
    return {(offset + stride // 2) % stride - stride // 2 for offset in offsets}, stride


def element_offsets(body: list[Instruction], at: int, stride: int) -> tuple[set[int], int]:
    """The bytes that a loop uses of each element, relative to an access, and the element's size."""
    return _undo_unrolling(_offsets_used(body, at), stride)


def _runs(offsets: set[int], max_gap: int) -> list[range]:
    """Merge offsets into ranges of at most a cache line, those nearest to the access first."""
    runs: list[range] = []
    for offset in sorted(offsets):
        if runs and offset - runs[-1].stop <= max_gap and offset - runs[-1].start < LINE:
            runs[-1] = range(runs[-1].start, offset + 1)
        else:
            runs.append(range(offset, offset + 1))
    return sorted(runs, key=lambda run: (0 not in run, min(abs(run.start), abs(run.stop))))


def footprint_at(code: bytes, at: int) -> Footprint | None:
    """The footprint of the instruction at an offset of `code`, if it makes one ordinary access."""
    graph = graph_of_window(code, at)
    access = graph.instructions.get(at)
    kinds = [each.kind for each in memory_accesses(access)] if access else []
    if not access or len(kinds) != 1 or kinds == [PREFETCH] or is_rep_string(access):
        return None
    body = loop_iteration(graph, at)
    offsets = _offsets_used(body or _straight_line_code(graph, access), at)
    stride = InductionVariables(body).streams[at].stride if body else words.IRREGULAR
    if stride == words.UNKNOWN_STRIDE:
        stride = SOME_STRIDE
    elif stride != words.IRREGULAR:
        offsets, stride = _undo_unrolling(offsets, stride)
        stride = stride if stride < SOME_STRIDE else IRREGULAR
    offsets = {offset for offset in offsets if -REACH <= offset < REACH}
    runs = _runs(offsets, 0)
    runs = runs if len(runs) <= MAX_RANGES else _runs(offsets, _SMALL_GAP)
    return Footprint(stride, bool(body), tuple(runs[:MAX_RANGES]))

"""Finding the loop around an instruction.

A window of code has no known entry, so there are no dominators to define natural loops. A loop is
instead the range of addresses from the target of a backward jump to that jump, which is how
compilers lay out nearly all hot loops.
"""

from iced_x86 import Instruction

from memtrace.x86.branches import is_direct_jump, is_sequential
from memtrace.x86.cfg import ControlFlowGraph

_INNER_ITERATIONS = 8  # a guess for a nested loop; the estimates depend little on it
_MAX_INSTRUCTIONS = 1000


def innermost_loop(graph: ControlFlowGraph, address: int) -> list[Instruction]:
    """The instructions of the shortest loop that contains an address, or none."""
    loops = [
        range(each.near_branch_target, each.next_ip)
        for each in graph.instructions.values()
        if is_direct_jump(each) and each.near_branch_target in graph.instructions
    ]
    span = min((loop for loop in loops if address in loop), key=len, default=range(0))
    return [each for each in graph.instructions.values() if each.ip in span]


def loop_iteration(graph: ControlFlowGraph, address: int) -> list[Instruction]:
    """One iteration of the innermost loop around an address, as straight-line code.

    Both sides of a conditional are included, and loops nested in it are unrolled. The result is
    empty if there is no loop, if it is too long, or if it has a call, a return or an indirect jump.
    """
    body = innermost_loop(graph, address)
    if not all(is_sequential(each) or is_direct_jump(each) for each in body):
        return []
    unrolled: list[Instruction] = []
    for each in body:
        unrolled.append(each)
        if each is not body[-1] and is_direct_jump(each) and each.near_branch_target >= body[0].ip:
            inner = [other for other in body if each.near_branch_target <= other.ip <= each.ip]
            unrolled += inner * (_INNER_ITERATIONS - 1)
    return unrolled if len(unrolled) <= _MAX_INSTRUCTIONS else []

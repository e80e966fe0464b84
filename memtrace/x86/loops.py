"""Finding the loop around an instruction.

A window of code has no known entry, so there are no dominators to define natural loops. A loop is
instead the range of addresses from the target of a backward jump to that jump, which is how
compilers lay out nearly all hot loops.
"""

from iced_x86 import Instruction, Mnemonic, OpKind

from memtrace.x86.branches import is_direct_jump, is_sequential
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.effects import GPR

_USUAL_TRIP_COUNT = 8  # a guess for a nested loop whose count is not a constant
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


def _trip_count(outer: list[Instruction], inner: list[Instruction]) -> int:
    """How often a nested loop repeats, if it counts a register down from a constant."""
    counter = next((each for each in reversed(inner) if each.rflags_modified), inner[0])
    register = GPR.get(counter.op0_register)
    for setup in reversed([each for each in outer if each.ip < inner[0].ip]):
        if register is not None and GPR.get(setup.op0_register) == register:
            is_constant = setup.mnemonic == Mnemonic.MOV and setup.op1_kind == OpKind.IMMEDIATE32
            if is_constant and counter.mnemonic in (Mnemonic.DEC, Mnemonic.SUB):
                step = counter.immediate8 if counter.mnemonic == Mnemonic.SUB else 1
                return max(min(setup.immediate32 // max(step, 1), _MAX_INSTRUCTIONS), 1)
            break
    return _USUAL_TRIP_COUNT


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
            unrolled += inner * (_trip_count(body, inner) - 1) if inner else []
    return unrolled if len(unrolled) <= _MAX_INSTRUCTIONS else []

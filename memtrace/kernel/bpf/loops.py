"""Rewrites BPF bytecode so that the back edge of every loop is a jump.

The verifier of Linux 6.1 rejects a back edge that is a fall-through from one instruction to the
next. Whether clang lays a loop out that way depends on its version, so the bytecode is fixed after
compilation.
"""

import bisect
import struct

_INSTRUCTION = struct.Struct("=BBhi")  # opcode, registers, offset, immediate
_JUMP_CLASSES, _GOTO, _CALL, _EXIT = (5, 6), 0x05, 0x85, 0x95
Instruction = tuple[int, int, int, int]


def _is_jump(opcode: int) -> bool:
    return opcode & 7 in _JUMP_CLASSES and opcode not in (_CALL, _EXIT)


def _successors(index: int, instruction: Instruction) -> list[int]:
    """The instructions that can run next, in the verifier's order: the fall-through first."""
    opcode, _, offset, _ = instruction
    fall_through = [] if opcode in (_GOTO, _EXIT) else [index + 1]
    return [*fall_through, index + 1 + offset] if _is_jump(opcode) else fall_through


def _fall_through_back_edges(instructions: list[Instruction]) -> list[int]:
    """The indices of the non-jump instructions whose fall-through is a back edge.

    This repeats the verifier's depth-first search, in which an edge is a back edge if it leads to
    an instruction on the current path.
    """
    found, path, is_on_path = set(), [0], {0: True}
    while path:
        index = path[-1]
        for successor in _successors(index, instructions[index]):
            if successor not in is_on_path:
                path.append(successor)
                is_on_path[successor] = True
                break
            if is_on_path[successor] and not _is_jump(instructions[index][0]):
                found.add(index)
        else:
            is_on_path[path.pop()] = False
    return sorted(found)


def with_loops_closed_by_jumps(code: bytes) -> bytes:
    """Insert `goto +0` at each fall-through back edge, and adjust all jump offsets to match."""
    instructions = list(_INSTRUCTION.iter_unpack(code))
    back_edges = _fall_through_back_edges(instructions)

    def new_index(index: int) -> int:
        return index + bisect.bisect_left(back_edges, index)

    rewritten = []
    for index, (opcode, registers, offset, immediate) in enumerate(instructions):
        distance = (
            new_index(index + 1 + offset) - new_index(index) - 1 if _is_jump(opcode) else offset
        )
        rewritten.append(_INSTRUCTION.pack(opcode, registers, distance, immediate))
        if index in back_edges:
            rewritten.append(_INSTRUCTION.pack(_GOTO, 0, 0, 0))
    return b"".join(rewritten)

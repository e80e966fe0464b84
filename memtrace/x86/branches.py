"""How a single instruction transfers control. The control-flow graph is built from these rules."""

from iced_x86 import FlowControl, Instruction, Mnemonic

_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
_DIRECT_JUMPS = (FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH)
_NO_FALL_THROUGH = (
    FlowControl.UNCONDITIONAL_BRANCH,
    FlowControl.INDIRECT_BRANCH,
    FlowControl.RETURN,
    FlowControl.EXCEPTION,  # `ud2`, and bytes that are no valid instruction
)


def is_sequential(instruction: Instruction) -> bool:
    """Whether it transfers no control, so that the next instruction always runs straight after."""
    return instruction.flow_control == FlowControl.NEXT


def is_call(instruction: Instruction) -> bool:
    """Whether it is a direct call, an indirect call or `syscall`."""
    return instruction.flow_control in _CALLS


def runs_other_code(instruction: Instruction) -> bool:
    """Whether it is a call or a software interrupt, so that unseen code runs before the next."""
    return is_call(instruction) or instruction.flow_control == FlowControl.INTERRUPT


def is_return(instruction: Instruction) -> bool:
    """Whether it returns to the caller."""
    return instruction.flow_control == FlowControl.RETURN


def is_direct_jump(instruction: Instruction) -> bool:
    """Whether it is a jump, conditional or not, to its `near_branch_target`."""
    return instruction.flow_control in _DIRECT_JUMPS


def is_indirect_jump(instruction: Instruction) -> bool:
    """Whether it jumps through a register or memory, as a `switch` or a tail call may."""
    return instruction.flow_control == FlowControl.INDIRECT_BRANCH


def falls_through(instruction: Instruction) -> bool:
    """Whether the next instruction can run after it. A call is assumed to return."""
    is_padding = instruction.mnemonic == Mnemonic.INT3
    return instruction.flow_control not in _NO_FALL_THROUGH and not is_padding


def successors(instruction: Instruction) -> list[int]:
    """The addresses at which its function can continue: a jump's target, then the fall-through."""
    if instruction.flow_control == FlowControl.NEXT:
        return [instruction.next_ip]
    targets = [instruction.near_branch_target] if is_direct_jump(instruction) else []
    return [*targets, instruction.next_ip] if falls_through(instruction) else targets

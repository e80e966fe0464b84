"""Identifying the function that a call instruction reaches, by its ELF symbol."""

import re

from iced_x86 import Instruction, OpKind

from memtrace.elf.file import Elf

# The symbols of functions in the C, C++ and Rust libraries that never return. The code after a call
# to one belongs to another path, so the control-flow graph must have no edge there.
NO_RETURN = re.compile(
    r"^(abort|_?exit|_?longjmp|__longjmp_chk|__assert_fail|__stack_chk_fail|_Unwind_Resume)$"
    r"|^__cxa_(re)?throw|^_ZSt\d+(__throw_|terminate)"
    r"|4core9panicking|(unwrap|expect)_failed|7raw_vec12handle_error|handle_alloc_error"
    r"|5slice5index\d+\w+_fail|panic_already"
)


def called_symbol(call: Instruction, elf: Elf) -> str:
    """The callee's symbol, looking through the PLT and the GOT, or "" for a function pointer."""
    if call.op0_kind == OpKind.NEAR_BRANCH64:
        return elf.callee_name(call.near_branch_target)
    return elf.got_slot_name(call.memory_displacement) if call.is_ip_rel_memory_operand else ""

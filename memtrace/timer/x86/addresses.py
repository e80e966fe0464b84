"""Recipe steps that compute the address of an access from the registers of a nearby sample.

Each function returns no steps if the address cannot be recovered. `ip` is the sample's offset in
the window of code.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from iced_x86 import Instruction
from iced_x86 import Register as IcedRegister

from memtrace.timer.recipe import Operation, RecipeStep
from memtrace.timer.x86.symbolic import SymbolicExecutor
from memtrace.timer.x86.values import compile_steps
from memtrace.x86 import effects
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.effects import GPR, MemoryOperand
from memtrace.x86.registers import PT_REGS_SLOT

RecipeSteps = tuple[RecipeStep, ...]

_NEAR_START = 64  # So many bytes at the start of a node are about to be accessed anyway.


def current_address(operand: MemoryOperand, ip: int) -> RecipeSteps:
    """The address of an operand whose registers are intact at the sample."""
    return _intact_address(operand, ip if operand.is_rip_relative else 0)


@lru_cache(4096)  # Most code uses the same few operands, such as `[rbx + 8]`, again and again.
def _intact_address(operand: MemoryOperand, ip: int) -> RecipeSteps:
    executor = SymbolicExecutor(ip)
    address = executor.address(operand)
    used = sorted(address.origins, key=PT_REGS_SLOT.__getitem__)
    return compile_steps(address, {register: executor.registers[register] for register in used})


def past_address(
    before: Sequence[Instruction], operand: MemoryOperand, since: Sequence[Instruction], ip: int
) -> RecipeSteps:
    """The address that an operand of `since[0]` had, once `before` and then `since` have run.

    If `since` overwrote a register of the operand, `before` may show how that register was computed
    from others that are still intact.
    """
    if not before:
        own = {GPR.get(operand.base), GPR.get(operand.index)}
        if all(own.isdisjoint(effects.gprs_used(each)[1]) for each in since):
            return current_address(operand, ip)
    executor = SymbolicExecutor(ip)
    for instruction in before:
        executor.execute(instruction)
    address = executor.address(operand)
    for instruction in since:
        executor.execute(instruction)
    return compile_steps(address, executor.registers)


def next_node_address(
    graph: ControlFlowGraph, load: Instruction, operand: MemoryOperand, ip: int
) -> RecipeSteps:
    """A substitute for the lost address of a pointer-chasing load such as `mov rax, [rax + 8]`.

    The substitute is in the next node of the same structure. It is found by executing forwards from
    the sample, around the loop and back to the load.
    """
    executor = SymbolicExecutor(ip)
    at_sample = dict(executor.registers)
    loaded = GPR.get(load.op0_register)
    path = graph.shortest_path(ip, load.ip)
    if not path and (following := graph.instructions.get(ip)) and following == load:
        path = [following]  # The loop is unrolled further than the window shows.
    dependent = []
    for instruction in path:
        accesses = effects.memory_accesses(instruction)
        addresses = (executor.address(access.operand) for access in accesses)
        dependent += [address for address in addresses if loaded in address.origins]
        if instruction is not path[-1]:
            executor.execute(instruction)
    if not dependent or loaded not in executor.address(operand).origins:
        return ()
    # The load's own next address is best, as it is in the same member as the one that was lost.
    candidates = [executor.address(operand), dependent[0]]
    if GPR.get(operand.base) == loaded and 0 <= operand.displacement < _NEAR_START:
        # In `node->child[key > node->key]`, the index is not known yet, but element 0 will do.
        candidates.insert(1, executor.address(replace(operand, index=IcedRegister.NONE)))
    for address in candidates:
        steps = compile_steps(address, at_sample)
        # A load could read stale data, since the stores on the path have not happened yet.
        if steps and not any(step.operation == Operation.LOAD for step in steps):
            return steps
    return ()

"""Dependency analysis of a loop: which instructions wait for which loads, and its critical path.

A few iterations are simulated on an ideal CPU that has unlimited execution units and whose loads
all hit the L1 cache. The cycles that the last iteration adds are the loop-carried critical path.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic

from memtrace.model.perf.datasrc import LOAD, STORE
from memtrace.x86 import effects
from memtrace.x86.effects import DWARF_NUMBER, MemoryAccess
from memtrace.x86.registers import RSP, Register

_ITERATIONS = 4  # enough for a value to reach every instruction that it feeds
_MNEMONIC_NAMES = {
    number: name.lower().removeprefix("v")
    for name, number in vars(Mnemonic).items()
    if name.isupper()
}
# Latencies in cycles, by the prefix of the mnemonic. They are about the same on Intel and AMD.
_LATENCIES = {
    ("div", "idiv", "sqrt"): 15,
    ("cvt", "fm", "fnm", "pmul", "pmadd", "aes"): 4,
    ("mul", "imul", "popcnt", "crc32", "bsf", "bsr", "comis", "ucomis", "perm"): 3,
    ("adds", "addp", "subs", "subp", "min", "max"): 3,
}
LOAD_CYCLES = 4
_LOCKED_CYCLES = 15


class Dependence(NamedTuple):
    """What a value had to wait for."""

    ready: int = 0  # the cycle in which it can be used
    loads: frozenset[int] = frozenset()  # the addresses of the loads that it depends on


@dataclass(frozen=True)
class LoopDataflow:
    """A loop in its steady state. Instructions are identified by their addresses."""

    addresses: dict[int, Dependence]  # for the accesses whose address changes in the loop
    conditions: dict[int, Dependence]  # for the conditional branches
    free_cycles: int  # as in LoopShape
    fed_cycles: int


@cache
def _latency(mnemonic: int) -> int:
    name = _MNEMONIC_NAMES[mnemonic]
    for prefixes, cycles in _LATENCIES.items():
        if name.startswith(prefixes):
            return cycles
    return 0 if name.startswith(("mov", "nop")) else 1


def _after(inputs: Sequence[Dependence], cycles: int = 0) -> Dependence:
    ready, loads = 0, frozenset[int]()
    for each in inputs:
        ready, loads = max(ready, each.ready), loads | each.loads
    return Dependence(ready + cycles, loads)


class _DataflowNode:
    """One instruction. It reads and writes registers, the flags, and fixed memory locations."""

    def __init__(self, instruction: Instruction, changing: set[int]) -> None:
        self.instruction = instruction
        read, written = effects.registers_used(instruction)
        self.reads: set[Hashable] = set(read)
        self.writes: set[Hashable] = set(written)
        self.cycles = _latency(instruction.mnemonic)
        self.moving: list[MemoryAccess] = []  # its accesses whose address changes in the loop
        self.pointers: set[int] = set()  # the registers in their addresses
        if instruction.rflags_read:
            self.reads.add(Register.FLAGS)
        if instruction.rflags_modified:
            self.writes.add(Register.FLAGS)
        for access in effects.memory_accesses(instruction):
            operand = access.operand
            pointers = {DWARF_NUMBER[r] for r in (operand.base, operand.index) if r in DWARF_NUMBER}
            if access.is_locked:
                self.cycles += _LOCKED_CYCLES
            if pointers & changing - {RSP}:
                self.moving.append(access)
                self.pointers |= pointers
                continue
            if access.kind & LOAD:
                self.reads.add(operand)
            if access.kind & STORE:
                self.writes.add(operand)
                self.cycles += LOAD_CYCLES  # for store-to-load forwarding


def _latest(values: dict[Hashable, Dependence], is_fed: bool) -> int:
    return max((each.ready for each in values.values() if bool(each.loads) == is_fed), default=0)


def analyze_dataflow(body: Sequence[Instruction]) -> LoopDataflow:
    """Simulate the straight-line code of one iteration, several times over."""
    changing = set().union(*(effects.registers_used(each)[1] for each in body))
    nodes = [_DataflowNode(instruction, changing) for instruction in body]
    values: dict[Hashable, Dependence] = {}
    addresses, conditions, free, fed = {}, {}, [], []
    for _ in range(_ITERATIONS):
        for node in nodes:
            at = node.instruction.ip
            inputs = [values[location] for location in node.reads if location in values]
            if node.moving:
                addresses[at] = _after([values[each] for each in node.pointers if each in values])
                if any(access.kind & LOAD for access in node.moving):
                    loaded = Dependence(0, frozenset([at]))
                    inputs.append(_after([addresses[at], loaded], LOAD_CYCLES))
            if node.instruction.is_jcc_short_or_near:
                conditions[at] = _after(inputs)
            values |= dict.fromkeys(node.writes, _after(inputs, node.cycles))
        free.append(_latest(values, is_fed=False))
        fed.append(_latest(values, is_fed=True))
    return LoopDataflow(
        addresses, conditions, max(free[-1] - free[-2], 0), max(fed[-1] - fed[-2], 0)
    )

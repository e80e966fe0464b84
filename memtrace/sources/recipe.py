"""Recipes: how the registers of a timer sample give its data address.

A recipe is a few steps on one accumulator, `address = address OPERATION (register * scale +
constant)`. An ordinary operand takes one or two additions; the other operations redo the work
of a register that has been overwritten. bpf/timer.c follows recipes, and so does `follow`.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from memtrace.model import datasrc
from memtrace.model.fields import ATTRIBUTIONS
from memtrace.model.samples import NA, Column

# Recipes are a function of the window: the aligned block that holds ip, and a margin either side.
BLOCK, MARGIN = 128, 128
WINDOW = BLOCK + 2 * MARGIN
MAX_STEPS = 6
SLOTS, WAYS = 1 << 17, 8  # a recipe is in one of WAYS slots in a row
SLOT_WORDS = 2 + MAX_STEPS

# struct pt_regs, then what the program adds to it.
Register = IntEnum(
    "Register",
    "R15 R14 R13 R12 RBP RBX R11 R10 R9 R8 RAX RCX RDX RSI RDI ORIG_RAX RIP CS FLAGS RSP SS "
    "FS GS ZERO",
    start=0,
)
# END is 0, as unused steps are. The two extensions take the number of high bits to replace.
Operation = IntEnum("Operation", "END ADD MUL AND OR XOR SHR ZERO_EXTEND SIGN_EXTEND LOAD", start=0)

# A sample's situation is four of its flags and a random bit. Sets of situations are bit masks.
CARRY, ZERO, SIGN, OVERFLOW, COIN = 1, 2, 4, 8, 16
SITUATIONS = 32
ALWAYS = (1 << SITUATIONS) - 1

EXACT, INFERRED, UNKNOWN = (ATTRIBUTIONS[name] for name in ("exact", "inferred", "unknown"))
LOCKED = 0x80  # beside the op bits of data_src
_DATA_SRC = datasrc.NOT_AVAILABLE & ~(datasrc.OP.mask | datasrc.LOCK.mask)
_LOWEST, _HIGHEST = 4096, 1 << 56  # no user mapping lies outside these

DEFINES = {
    "CODE_BLOCK": BLOCK,
    "CODE_MARGIN": MARGIN,
    "MAX_STEPS": MAX_STEPS,
    "RECIPE_SLOTS": SLOTS,
    "RECIPE_WAYS": WAYS,
    "REGISTERS": len(Register),
    "KIND_LOCKED": LOCKED,
    "BARE_DATA_SRC": _DATA_SRC,
    "LOWEST_ADDRESS": _LOWEST,
    "HIGHEST_ADDRESS": _HIGHEST,
    "ATTRIBUTION_UNKNOWN": UNKNOWN,
    **{f"REG_{each.name}": each.value for each in Register},
    **{f"STEP_{each.name}": each.value for each in Operation},
}
_HEAD, _STEP = struct.Struct("=IhBB"), struct.Struct("=BBhi")


class Step(NamedTuple):
    """`struct step` of bpf/timer.c."""

    operation: Operation
    register: Register = Register.ZERO
    scale: int = 1
    constant: int = 0

    @property
    def fits(self) -> bool:
        """Whether its numbers can be stored."""
        return -(1 << 15) <= self.scale < 1 << 15 and -(1 << 31) <= self.constant < 1 << 31


class Recipe(NamedTuple):
    """What a sample at some ip was doing. The default is no access."""

    kind: int = 0  # LOAD, STORE and PREFETCH of data_src, and LOCKED
    attribution: int = 0
    distance: int = 0  # from ip to the instruction that made the access
    steps: tuple[Step, ...] = ()

    def pack(self, situations: int) -> bytes:
        """`struct recipe` of bpf/timer.c: a slot without its key."""
        head = _HEAD.pack(situations, self.distance, self.kind, self.attribution)
        steps = b"".join(_STEP.pack(*step) for step in self.steps)
        return head + steps.ljust(_STEP.size * MAX_STEPS, b"\0")


def _signed(words: Column, shift: int, bits: int) -> Column:
    return ((words << (64 - shift - bits)).view(np.int64) >> (64 - bits)).view(np.uint64)


def follow(recipes: Column, registers: Column) -> dict[str, Column]:
    """The fields of samples, from a packed recipe and the registers in each row.

    `data_src` is NA where there was no access. An address that takes a LOAD is unknown, as
    memory has moved on since the sample.
    """
    rows = np.arange(len(recipes))
    address, lost = np.zeros(len(recipes), np.uint64), np.zeros(len(recipes), bool)
    for step in recipes[:, 1:].T:
        operation = (step & 0xFF).astype(np.intp)
        operand = registers[rows, step >> 8 & 0xFF] * _signed(step, 16, 16) + _signed(step, 32, 32)
        bits = operand & 63
        raised = address << bits
        extended = (raised.view(np.int64) >> bits.view(np.int64)).view(np.uint64)
        results = [address, address + operand, address * operand, address & operand]
        results += [address | operand, address ^ operand, address >> bits, raised >> bits]
        address = np.choose(operation, [*results, extended, address])
        lost |= operation == Operation.LOAD
    lost |= (address < _LOWEST) | (address >= _HIGHEST)
    head = recipes[:, 0]
    kind = head >> 48 & 0xFF
    data_src = _DATA_SRC | kind & datasrc.OP.mask | kind // LOCKED << datasrc.LOCK.shift + 1
    return {
        "ip": registers[:, Register.RIP] + _signed(head, 32, 16),
        "addr": np.where(lost, np.uint64(NA), address),
        "data_src": np.where(kind == 0, np.uint64(NA), data_src),
        "attribution_code": np.where(lost, np.uint64(UNKNOWN), head >> 56),
    }

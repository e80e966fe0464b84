"""Recipes: small programs that compute a timer sample's data address from its registers.

A recipe is a few steps on one accumulator, each of the form

    address = address OPERATION (register * scale + constant)

An ordinary memory operand takes one or two additions. The other operations recompute a register
that has been overwritten since the access. This module defines the format that Python and
bpf/timer.c share. Both evaluate recipes, and the two `evaluate` functions must agree.
"""

import struct
from enum import IntEnum
from itertools import starmap
from typing import NamedTuple

import numpy as np

from memtrace.model.fields import ATTRIBUTIONS
from memtrace.model.perf import datasrc
from memtrace.model.samples import NA, Column
from memtrace.model.structs import Struct, Structs

# A recipe depends only on a window of code: the aligned block that contains the sample's ip, and a
# margin on each side. The sizes are in bytes.
BLOCK, MARGIN = 128, 128
WINDOW = BLOCK + 2 * MARGIN
MAX_STEPS = 10
SLOTS, WAYS = 1 << 17, 8  # A key can be in any of WAYS adjacent slots of the table.
REGISTERS = 24  # the length of a sample's array of registers
NO_REGISTER = REGISTERS - 1  # This last element is always 0.

# END is 0, so the unused steps of a recipe end it. The operand of the two extensions is the number
# of high bits to replace.
Operation = IntEnum(
    "Operation", "END ADD MUL AND OR XOR SHR ZERO_EXTEND SIGN_EXTEND REMAINDER LOAD", start=0
)

# One ip can have several recipes, and a sample's *flag state* selects among them. It has four bits
# of the flags register, which show which way a branch went, and a random bit, which splits samples
# between two equally likely accesses. A set of flag states is a mask with a bit for each state.
CARRY, ZERO, SIGN, OVERFLOW, RANDOM_BIT = 1, 2, 4, 8, 16
FLAG_STATES = 32
ALL_STATES = (1 << FLAG_STATES) - 1

EXACT, INFERRED, UNKNOWN = (ATTRIBUTIONS[name] for name in ("exact", "inferred", "unknown"))
LOCKED = 0x80  # a bit of `Recipe.kind`, above the operation bits of data_src
_DATA_SRC = datasrc.NOT_AVAILABLE & ~(datasrc.OP.mask | datasrc.LOCK.mask)
_DATA_SRC_LOCKED = 2 << datasrc.LOCK.shift
_LOWEST, _HIGHEST = 4096, 1 << 56  # Every user mapping lies between these addresses.

DEFINES = {
    "CODE_BLOCK": BLOCK,
    "CODE_MARGIN": MARGIN,
    "MAX_STEPS": MAX_STEPS,
    "RECIPE_SLOTS": SLOTS,
    "RECIPE_WAYS": WAYS,
    "REGISTERS": REGISTERS,
    "KIND_LOCKED": LOCKED,
    "DATA_SRC_LOCKED": _DATA_SRC_LOCKED,
    "BARE_DATA_SRC": _DATA_SRC,
    "LOWEST_ADDRESS": _LOWEST,
    "HIGHEST_ADDRESS": _HIGHEST,
    "ATTRIBUTION_UNKNOWN": UNKNOWN,
    **{f"STEP_{each.name}": each.value for each in Operation},
}
STEP = Struct("step", operation="u8", reg="u8", scale="s16", constant="s32")
RECIPE = Struct(
    "recipe",
    flag_states="u32",
    distance="s16",
    kind="u8",
    attribution="u8",
    steps=(STEP, MAX_STEPS),
)
SLOT = Struct("slot", key="u64", recipe=RECIPE)
_RECIPE_HEAD, _STEP = struct.Struct("=IhBB"), struct.Struct("=BBhi")  # the same, for `Recipe.pack`


class RecipeStep(NamedTuple):
    """One step of a recipe. `register` indexes the sample's array of registers."""

    operation: Operation
    register: int = NO_REGISTER
    scale: int = 1
    constant: int = 0

    @property
    def fits(self) -> bool:
        """Whether its scale and constant fit in a STEP."""
        return -(1 << 15) <= self.scale < 1 << 15 and -(1 << 31) <= self.constant < 1 << 31


class Recipe(NamedTuple):
    """The access that samples at some ip are charged to. The default means that there is none."""

    kind: int = 0  # LOAD, STORE and PREFETCH of data_src, and LOCKED
    attribution: int = 0
    distance: int = 0  # in bytes, from ip to the instruction that made the access
    steps: tuple[RecipeStep, ...] = ()

    def pack(self, flag_states: int) -> bytes:
        """The bytes of a RECIPE that applies to a mask of flag states."""
        head = _RECIPE_HEAD.pack(flag_states, self.distance, self.kind, self.attribution)
        steps = b"".join(starmap(_STEP.pack, self.steps))
        return (head + steps).ljust(RECIPE.dtype.itemsize, b"\0")


Recipes = dict[Recipe, int]  # each with the mask of the flag states that it applies to


def evaluate(recipes: Structs, registers: Column, instruction_pointer: int) -> dict[str, Column]:
    """Compute the fields of samples, given a RECIPE and an array of registers for each.

    `data_src` is NA where there was no access. A recipe with a LOAD step gives an unknown address
    here, because the target's memory may have changed since the sample.
    """
    rows = np.arange(len(recipes))
    address, lost = np.zeros(len(recipes), np.uint64), np.zeros(len(recipes), bool)
    for step in recipes["steps"].T:
        if not step["operation"].any():  # Every recipe has ended.
            break
        scaled = registers[rows, step["reg"]] * step["scale"].astype(np.uint64)
        operand = scaled + step["constant"].astype(np.uint64)
        bits = operand & 63
        shifted_left = address << bits
        extended = (shifted_left.view(np.int64) >> bits.view(np.int64)).view(np.uint64)
        # The result of every operation, in the order of `Operation`.
        results = [address, address + operand, address * operand, address & operand]
        results += [address | operand, address ^ operand, address >> bits, shifted_left >> bits]
        remainder = address % np.maximum(operand, 1)
        address = np.choose(step["operation"], [*results, extended, remainder, address])
        lost |= (step["operation"] == Operation.REMAINDER) & (operand == 0)
        lost |= step["operation"] == Operation.LOAD
    lost |= (address < _LOWEST) | (address >= _HIGHEST)
    kind = recipes["kind"].astype(np.uint64)
    data_src = _DATA_SRC | kind & datasrc.OP.mask
    data_src[kind & LOCKED != 0] |= _DATA_SRC_LOCKED
    return {
        "ip": registers[:, instruction_pointer] + recipes["distance"].astype(np.uint64),
        "addr": np.where(lost, np.uint64(NA), address),
        "data_src": np.where(kind == 0, np.uint64(NA), data_src),
        "attribution_code": np.where(lost, UNKNOWN, recipes["attribution"]).astype(np.uint64),
    }

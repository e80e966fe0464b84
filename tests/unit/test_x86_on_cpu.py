"""The timer's arithmetic against the CPU's own, and the C recipe evaluator against Python's."""

import random
from collections import Counter

import numpy as np
from iced_x86 import Decoder

from memtrace.model.perf.datasrc import LOAD
from memtrace.model.samples import NA
from memtrace.timer import recipe
from memtrace.timer.recipe import (
    ALL_STATES,
    CARRY,
    EXACT,
    OVERFLOW,
    SIGN,
    ZERO,
    Operation,
    Recipe,
    RecipeStep,
)
from memtrace.timer.x86 import addresses
from memtrace.timer.x86.conditions import states_after
from memtrace.x86 import effects
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_window
from memtrace.x86.registers import PtRegsSlot
from tests.support.native_code import Native, assemble

# Few registers, so that instructions often use each other's results. Each in all its widths.
NAMES = [
    {"q": "rax", "d": "eax", "w": "ax", "b": "al"},
    {"q": "rcx", "d": "ecx", "w": "cx", "b": "cl"},
    {"q": "rsi", "d": "esi", "w": "si", "b": "sil"},
    {"q": "r9", "d": "r9d", "w": "r9w", "b": "r9b"},
]
# x and y are registers. Their width `n` is 32 or 64 bits, the same throughout an instruction.
ARITHMETIC = [
    *(f"{name} {{x[n]}}, {{y[n]}}" for name in ("mov", "add", "sub", "and", "or", "xor", "imul")),
    *(f"{name} {{x[n]}}, {{number}}" for name in ("mov", "add", "sub", "and", "or", "xor")),
    *(f"{name} {{x[n]}}, {{shift}}" for name in ("shl", "shr", "sar")),
    *("inc {x[n]}", "dec {x[n]}", "imul {x[n]}, {y[n]}, {number}", "lea {x[n]}, {operand}"),
    *("movzx {x[n]}, {y[b]}", "movzx {x[n]}, {y[w]}", "movsx {x[n]}, {y[b]}"),
    *("movsx {x[n]}, {y[w]}", "movsxd {x[q]}, {y[d]}", "cdqe", "movabs {x[q]}, {large}"),
    "or r9, 1; mov rax, {y[q]}; xor edx, edx; div r9; mov {x[q]}, rdx; xor edx, edx",
]
# The timer does not follow these, so it must not mistake them for something that it does follow.
NOT_FOLLOWED = [
    *("neg {x[n]}", "bswap {x[n]}", "xchg {x[n]}, {y[n]}", "cmovz {x[n]}, {y[n]}", "imul {x[n]}"),
    *("shl {x[n]}, cl", "add {x[w]}, {y[w]}", "mov {x[b]}, {y[b]}", "movzx eax, ch"),
]
STACK = [
    *("mov {x[n]}, {slot}", "add {x[n]}, {slot}", "movsxd {x[q]}, dword ptr {slot}"),
    *("movzx {x[n]}, word ptr {slot}", "movsx {x[n]}, byte ptr {slot}", "mov {slot}, {x[n]}"),
    "and esi, 3; mov {x[n]}, [rsp + rsi*4]",  # from a table
    *("mov {slot}, {x[b]}", "movups {slot}, xmm0", "push {x[q]}", "pop {x[q]}"),
]
OPERANDS = [
    *("[{x[q]}]", "[{x[q]} + {number}]", "[{x[q]} + {y[q]}*{scale} + {number}]"),
    *("[{x[q]} + {y[q]}*{scale}]", "[{x[q]}*{scale} + {number}]", "[{x[d]} + {y[d]} + {number}]"),
]


def filled(form, rng, **given):
    width = rng.choice("qqd")
    x, y = rng.choices(NAMES, [12, 1, 1, 1])[0], rng.choice(NAMES)  # x is mostly rax
    x, y = (names | {"n": names[width]} for names in (x, y))
    return form.format(
        x=x,
        y=y,
        number=rng.choice([1, 8, -8, 255, -16, 70_000, rng.randrange(-(1 << 31), 1 << 31)]),
        large=rng.getrandbits(47),
        shift=rng.choice([1, 3, 12, 31, 32, 40]),
        scale=rng.choice([1, 2, 4, 8]),
        slot=f"[rsp + {rng.choice([0, 4, 8, 16])}]",
        **given,
    )


def random_instruction(rng, forms):
    return filled(rng.choice(forms), rng, operand=filled(rng.choice(OPERANDS), rng))


def random_words(rng, count):
    """Most are small enough to add up to a possible address, and some of those are negative."""
    widths = rng.choices([8, 31, 32, 32, 40, 47, 64], k=count)
    return [rng.getrandbits(width) * rng.choice([1, 1, 1, -1]) % (1 << 64) for width in widths]


class Case:
    """Some instructions, a load that often overwrites a register of its address, and some more."""

    def __init__(self, rng):
        forms = rng.choice([ARITHMETIC, ARITHMETIC + NOT_FOLLOWED, ARITHMETIC + STACK * 4])
        first = random_instruction(rng, rng.choice([["mov {x[n]}, {y[n]}"], STACK, forms]))
        self.before = [first, *(random_instruction(rng, forms) for _ in range(rng.randrange(4)))]
        after = [random_instruction(rng, forms) for _ in range(rng.choice([0, 0, 1, 2]))]
        self.before, after = (
            [each for line in lines for each in line.split("; ")] for lines in (self.before, after)
        )
        operand = filled(rng.choice(OPERANDS), rng)
        self.lines = [*self.before, f"mov rax, {operand}", *after]
        # The address need not be mapped, so the CPU only computes it, and r15 is what is "loaded".
        stand_in = [f"lea rax, {operand}", "mov [rip + answer], rax", "mov rax, r15"]
        self.runnable = [*self.before, *stand_in, *after]


def follow_in_python(packed, registers):
    recipes = np.frombuffer(packed, recipe.RECIPE.dtype)
    return int(recipe.evaluate(recipes, registers[None], PtRegsSlot.RIP)["addr"][0])


def test_a_rebuilt_address_is_the_one_that_the_cpu_computed(tmp_path):
    rng = random.Random(1)
    cases = [Case(rng) for _ in range(4000)]
    native = Native([case.runnable for case in cases], tmp_path)
    decoder = Decoder(64, assemble([line for case in cases for line in case.lines], tmp_path))
    proved = Counter()
    for number, case in enumerate(cases):
        instructions = [decoder.decode() for _ in case.lines]
        before, since = instructions[: len(case.before)], instructions[len(case.before) :]
        steps = addresses.past_address(before, effects.memory_operand(since[0]), since, ip=0)
        packed = Recipe(LOAD, EXACT, 0, steps).pack(ALL_STATES)
        for _ in range(4 if steps else 0):
            native.registers[: PtRegsSlot.ORIG_RAX] = random_words(rng, PtRegsSlot.ORIG_RAX)
            native.stack[-40:-20] = random_words(rng, 20)
            address = native.run(number)
            is_possible = 4096 <= address < 1 << 56
            assert native.follow(packed) == (address if is_possible else NA), case.lines
            if is_possible:
                proved.update({step.operation for step in steps})
    assert min(proved[each] for each in Operation if each != Operation.END) >= 25, proved


def test_follow_in_c_and_in_python_agree(tmp_path):
    rng, native = random.Random(2), Native([], tmp_path)
    operations = [each for each in Operation if each != Operation.END]
    known = Counter()
    for _ in range(2000):
        steps = [
            RecipeStep(
                operation,
                rng.randrange(recipe.REGISTERS),
                rng.choice([1, 8, -1, rng.randrange(-(1 << 15), 1 << 15)]),
                rng.choice([0, 32, rng.randrange(-(1 << 31), 1 << 31)]),
            )
            for operation in [Operation.ADD, *rng.choices(operations, k=rng.randrange(5))]
        ]
        if rng.random() < 0.7:  # which makes a possible address of any number, from either end
            steps.append(RecipeStep(rng.choice([Operation.SHR, Operation.ZERO_EXTEND]), constant=8))
        native.registers[:-1] = random_words(rng, recipe.REGISTERS - 1)
        packed = Recipe(LOAD, EXACT, 0, tuple(steps)).pack(ALL_STATES)
        address = native.follow(packed)
        assert address == follow_in_python(packed, native.registers), steps
        if address != NA:
            known.update({step.operation for step in steps})
    assert min(known[each] for each in operations if each != Operation.LOAD) >= 50, known


def test_a_branch_is_taken_in_the_flag_states_in_which_the_cpu_takes_it(tmp_path):
    conditions = ("o", "no", "b", "ae", "e", "ne", "be", "a", "s", "ns", "l", "ge", "le", "g")
    flags = {CARRY: 1 << 0, ZERO: 1 << 6, SIGN: 1 << 7, OVERFLOW: 1 << 11}
    bodies = [["push rax", "popfq", f"set{each} [rip + answer]"] for each in conditions]
    native = Native(bodies, tmp_path)
    for number, condition in enumerate(conditions):
        code = assemble([f"j{condition} 1f", "ret", "1: nop"], tmp_path)
        (edge,) = ControlFlowGraph(decode_window(code, 0)).edges_into(len(code) - 1)
        for state in range(recipe.FLAG_STATES):
            native.registers[PtRegsSlot.RAX] = sum(flags[bit] for bit in flags if state & bit)
            assert states_after(edge) >> state & 1 == native.run(number), (condition, state)

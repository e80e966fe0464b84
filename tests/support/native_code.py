"""Running x86-64 code on this CPU, and the recipe evaluator of bpf/timer.c as ordinary C."""

import ctypes
import re
import subprocess

import numpy as np

from memtrace.timer import recipe
from memtrace.x86.registers import PtRegsSlot
from tests.support.harness import ROOT

GENERAL = [each.name.lower() for each in PtRegsSlot if each <= PtRegsSlot.RDI]
STACK_BYTES = 1 << 17  # with room for a signal's frame below the stack pointer
_CALLEE_SAVED = ("rbx", "rbp", "r12", "r13", "r14", "r15")
_C = """
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
typedef uint8_t u8; typedef int16_t s16; typedef uint32_t u32; typedef int32_t s32;
typedef uint64_t u64; typedef int64_t s64;
#define NA (~0ULL)
#define ONCE(x) (x)
{declarations}
struct control;
struct snapshot {{ u64 regs[REGISTERS]; struct recipe recipe; }};
u64 registers[REGISTERS], answer, own_stack;
char stack[{stack_bytes}];

static bool read_user_word(struct control *control, u64 address, u64 *word)
{{
    return address - (u64)stack <= sizeof(stack) - 8 && memcpy(word, (void *)address, 8);
}}

{follow}

u64 follow_in_c(const struct recipe *recipe)
{{
    struct snapshot snapshot = {{ .recipe = *recipe }};

    memcpy(snapshot.regs, registers, sizeof(registers));
    return evaluate_recipe(0, &snapshot);
}}
"""


def _function(name, body):
    """It runs `body` with the values in `registers`, and leaves the new ones there."""
    slots = {
        each: f"[rip + registers + {8 * PtRegsSlot[each.upper()]}]" for each in [*GENERAL, "rsp"]
    }
    return [
        f".globl {name}; {name}:",
        *(f"push {each}" for each in _CALLEE_SAVED),
        "mov [rip + own_stack], rsp",
        *(f"mov {each}, {slot}" for each, slot in slots.items()),
        *body,
        *(f"mov {slot}, {each}" for each, slot in slots.items()),
        "mov rsp, [rip + own_stack]",
        *(f"pop {each}" for each in reversed(_CALLEE_SAVED)),
        "ret",
    ]


def _intel(lines):
    return "\n".join([".intel_syntax noprefix", *lines, ""])


def assemble(lines, folder):
    """The machine code."""
    subprocess.run(["as", "-o", folder / "a.o"], input=_intel(lines), text=True, check=True)
    extract = ["objcopy", "-O", "binary", "-j", ".text", folder / "a.o", folder / "a"]
    subprocess.run(extract, check=True)
    return (folder / "a").read_bytes()


class Native:
    """Each of `bodies` is a list of instructions, which may store a word at [rip + answer]."""

    def __init__(self, bodies, folder):
        defines = (f"#define {name} {value:d}ULL" for name, value in recipe.DEFINES.items())
        timer = (ROOT / "bpf/timer.c").read_text()
        source = _C.format(
            declarations="\n".join([*defines, recipe.STEP.c, recipe.RECIPE.c]),
            stack_bytes=STACK_BYTES,
            follow=re.search(r"^static u64 evaluate_recipe\(.*?^}", timer, re.M | re.S)[0],
        )
        lines = [line for at, body in enumerate(bodies) for line in _function(f"body_{at}", body)]
        (folder / "follow.c").write_text(source)
        (folder / "bodies.s").write_text(_intel(lines))
        options = ("-shared", "-fPIC", "-Wl,-Bsymbolic,-z,noexecstack", "-o", "native.so")
        subprocess.run(["gcc", *options, "follow.c", "bodies.s"], cwd=folder, check=True)
        self._library = ctypes.CDLL(str(folder / "native.so"))
        self._library.follow_in_c.restype = ctypes.c_uint64
        self.registers = self._words("registers", recipe.REGISTERS)
        self.stack = self._words("stack", STACK_BYTES // 8)
        self._answer = self._words("answer", 1)

    def _words(self, name, count):
        return np.ctypeslib.as_array((ctypes.c_uint64 * count).in_dll(self._library, name))

    def run(self, number):
        """Run a body on `registers`, 256 bytes below the top of `stack`. Returns its answer."""
        self.registers[PtRegsSlot.RSP] = self.stack.ctypes.data + STACK_BYTES - 256
        self._library[f"body_{number}"]()
        return int(self._answer[0])

    def follow(self, packed):
        """The address that the C gives for a recipe and `registers`. It can only read `stack`."""
        return self._library.follow_in_c(packed)

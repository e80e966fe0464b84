"""The register numbering that all analyses share, and the System V calling convention.

Registers have their DWARF numbers (System V AMD64 ABI, "DWARF Register Number Mapping"), so a
number from debug information or from .eh_frame needs no translation. `PT_REGS_SLOT` maps them to
the order in which the kernel saves them, and `effects.DWARF_NUMBER` maps the decoder's numbers to
them. This module does not import the decoder, so it can be used on any architecture.
"""

from enum import IntEnum


class Register(IntEnum):
    """A 64-bit register, by its DWARF number."""

    RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP = 0, 1, 2, 3, 4, 5, 6, 7
    R8, R9, R10, R11, R12, R13, R14, R15 = 8, 9, 10, 11, 12, 13, 14, 15
    RIP = 16
    FLAGS = 49
    FS, GS = 58, 59  # the base addresses of these segments, not their selectors


GPR_COUNT = 16  # The general-purpose registers (GPRs) have the numbers below this.
GPRS = tuple(Register)[:GPR_COUNT]
RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP = GPRS[:8]

ARGUMENT_REGISTERS = (RDI, RSI, RDX, RCX, Register.R8, Register.R9)
CALLER_SAVED = frozenset({RAX, *ARGUMENT_REGISTERS, Register.R10, Register.R11})

# The members of the kernel's struct pt_regs in order, followed by the two segment bases, which the
# kernel keeps in struct thread_struct. bpf/timer.c stores a sample's registers in this order.
PtRegsSlot = IntEnum(
    "PtRegsSlot",
    "R15 R14 R13 R12 RBP RBX R11 R10 R9 R8 RAX RCX RDX RSI RDI ORIG_RAX RIP CS FLAGS RSP SS FS GS",
    start=0,
)
PT_REGS_SLOT = {register: PtRegsSlot[register.name] for register in Register}

"""The parts of the timer that depend on the instruction set. Only x86-64 is supported.

Functions are named by their path, so that the decoder is imported only when it is first needed.
"""

import platform
from dataclasses import dataclass
from enum import IntEnum

from memtrace.sources.plan import SourceUnavailable
from memtrace.x86.registers import PtRegsSlot


@dataclass(frozen=True)
class Architecture:
    """The register layout and the code analyses of one instruction set."""

    registers: type[IntEnum]  # the indexes of the array in which bpf/timer.c saves them
    instruction_pointer: int  # its index in that array
    general_registers: int  # This many registers at the start of the array can point at data.
    decoder: str  # makes the recipes for a window of code
    loop_analysis: str  # describes the loop around an access
    origin_analysis: str  # finds where the address of an access comes from
    footprint_finder: str  # finds the nearby bytes that the code around an access uses
    traits_finder: str  # finds what that code shows about the possible fixes
    calibrator: str  # measures the latencies of this machine
    microbenchmark: str  # times a model of a loop at each cache level


_ARCHITECTURES = {
    "x86_64": Architecture(
        PtRegsSlot,
        PtRegsSlot.RIP,
        PtRegsSlot.FS,
        "timer.x86.attribution.recipes_in",
        "timer.x86.loops.describe_loop",
        "timer.x86.slices.address_origin",
        "timer.x86.footprints.footprint_at",
        "timer.x86.traits.access_traits",
        "timer.x86.microbenchmarks.calibrate",
        "timer.x86.microbenchmarks.measure_slowdowns",
    ),
}


def this_architecture() -> Architecture:
    """The architecture of this machine. Raises SourceUnavailable if it is not supported."""
    machine = platform.machine()
    if machine not in _ARCHITECTURES:
        raise SourceUnavailable(
            f"the timer decodes x86-64 code only, and this is {machine}; use -e faults"
        )
    return _ARCHITECTURES[machine]

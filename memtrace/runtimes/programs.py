"""A runtime's BPF program, and the table that tells the main program which processes run it.

Each runtime is a program of its own, which the main program reaches by a tail call. It is compiled
and loaded when the first such process appears, so other targets pay nothing for it.
"""

import importlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memtrace.kernel.barrier import memory_barrier
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.kernel.topology import online_cpus
from memtrace.model.samples import NA
from memtrace.model.structs import Struct, Structs
from memtrace.runtimes.interface import RuntimeModule
from memtrace.runtimes.table import PROCESS, PROCESS_SLOTS, PROCESS_WAYS, REQUEST, RUNTIMES, Runtime
from memtrace.x86.registers import GPR_COUNT, PtRegsSlot

_APP_CODE_SLOTS = 8191  # a prime, since the ids may be aligned addresses
_APP_CODE = Struct("app_code", id="u64")
_RING_BUDGET, _MIN_RING = 16 << 20, 1 << 19  # bytes for all CPUs, and for each
_WAKE_AT_MESSAGES = 256  # on one CPU, which is a quarter of a second at the timer's full rate
_START_TIME, _START_CODE, _START_STACK, _START_BRK = 22, 26, 28, 47


class MainProgram(NamedTuple):
    """What a runtime's program needs from the capture that it joins."""

    module: Module
    control: Structs
    takes_stacks: bool
    defers_addresses: bool  # whether some samples get their address only in Python
    # Compiles declarations and files of bpf/ into a module that can walk the page tables.
    compile: Callable[[Mapping[str, int | str], list[Struct], list[str]], Module]


class LoadedProgram:
    """The program of one runtime, with its maps and ring buffers."""

    def __init__(self, runtime: Runtime, main: MainProgram) -> None:
        """Raises MemtraceError."""
        self.runtime = runtime
        self.implementation: RuntimeModule = importlib.import_module(
            f"memtrace.runtimes.{runtime.name}.runtime"
        )
        program = self.implementation.program(main.takes_stacks)
        objects = GPR_COUNT if main.defers_addresses else 1
        self._message = Struct(
            "message", request=REQUEST, code=program.code, objects=(program.object, objects)
        )
        defines = {
            **{f"REG_{slot.name}": slot.value for slot in PtRegsSlot},
            **{f"REG_{slot.name[1:]}": slot.value for slot in PtRegsSlot if slot.name[-1] in "XPI"},
            "STACKS": int(main.takes_stacks),
            "OBJECTS": objects,
            "PROCESS_SLOTS": PROCESS_SLOTS,
            "APP_CODE_SLOTS": _APP_CODE_SLOTS,
            **program.defines,
        }
        structs = [*program.structs, program.settings, program.code, program.object]
        self._module = module = main.compile(
            defines,
            [REQUEST, _APP_CODE, *structs, self._message],
            ["runtime_reader", runtime.name, "runtime_main"],
        )
        try:
            self._settings = module.shared("process_settings", program.settings, PROCESS_SLOTS)
            self._app_code = module.shared("app_code_ids", _APP_CODE, _APP_CODE_SLOTS)["id"]
            cpus = online_cpus()
            size = max(_RING_BUDGET // len(cpus), _MIN_RING)
            wake_at = min(_WAKE_AT_MESSAGES * self._message.dtype.itemsize, size // 8)
            self.rings = module.output("messages", cpus, size, wake_at)
            entry = module.load("on_runtime_sample")
            main.module.store_descriptor("runtime_programs", RUNTIMES.index(runtime), entry)
        except BaseException:
            module.close()
            raise

    def configure(self, slot: int, settings: Mapping[str, int]) -> None:
        """Store the settings of the processes in a slot of the ProcessTable."""
        packed = np.zeros((), self._settings.dtype)
        for name, value in settings.items():  # They come from the target, and may not fit.
            packed[name] = np.uint64(value & NA).astype(packed[name].dtype)
        self._settings[slot] = packed

    def mark_app_code(self, code_id: int) -> None:
        """Make is_app_code() true for an id, until another id takes its place."""
        self._app_code[code_id % _APP_CODE_SLOTS] = code_id

    def read(self) -> Structs:
        """Consume the pending messages."""
        return self.rings.structs(self._message)

    def renew_ring(self, cpu: int) -> None:
        """Give a new ring buffer to a CPU that has come online."""
        if self.rings.renew(cpu):
            self._module.store_descriptor("messages", cpu, self.rings.by_cpu[cpu].fd)

    def close(self) -> None:
        """Release the program and its maps."""
        self._module.close()


def _stat(pid: int, *numbers: int) -> list[int]:
    """Some fields of /proc/PID/stat, as proc(5) numbers them. Raises OSError."""
    after_name = Path(tasks.folder(pid), "stat").read_bytes().rpartition(b")")[2].split()
    return [int(after_name[number - 3]) for number in numbers]


def start_time_ns(pid: int) -> int:
    """The wall time at which a process started, rounded up to a clock tick. Raises OSError."""
    (ticks,) = _stat(pid, _START_TIME)
    boot_time = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return boot_time + (ticks + 1) * 10**9 // os.sysconf("SC_CLK_TCK")


def exec_key(pid: int) -> int:
    """The key of a process in the ProcessTable, as exec_key() in bpf/runtimes.c computes it.

    It is a hash of three addresses that an exec chooses and a fork keeps. So a forked worker is
    found from its first sample, and a process that has called exec no longer is. Raises OSError.
    """
    key = 0
    for address in _stat(pid, _START_CODE, _START_STACK, _START_BRK):
        key = (key ^ address) * 0x9E3779B97F4A7C15 & NA
        key ^= key >> 29
    return key


class ProcessTable:
    """The set-associative table in which the main program looks up each sampled process."""

    def __init__(self, main: MainProgram) -> None:
        self._control = main.control
        self._slots = main.module.shared("runtime_processes", PROCESS, PROCESS_SLOTS)
        self._last_used = np.zeros(PROCESS_SLOTS, np.int64)
        self._clock = 0

    def touch(self, slot: int) -> None:
        """Note that a slot is in use, so that it is the last of its set to be evicted."""
        self._clock += 1
        self._last_used[slot] = self._clock

    def add(self, key: int, program: LoadedProgram, settings: Mapping[str, int]) -> int:
        """Send the samples of the processes with this key to `program`. Returns their slot."""
        first = key % (PROCESS_SLOTS - PROCESS_WAYS)
        ways = range(first, first + PROCESS_WAYS)
        slot = min(
            ways, key=lambda way: (int(self._slots[way]["key"]) != key, self._last_used[way])
        )
        self._slots[slot] = (0, RUNTIMES.index(program.runtime))
        memory_barrier()
        program.configure(slot, settings)
        memory_barrier()  # The key publishes the settings.
        self._slots[slot]["key"] = key
        self._control["has_runtimes"] = 1
        self.touch(slot)
        return slot

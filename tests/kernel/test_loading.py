"""Loading programs: where the kernel keeps their stacks, and signals that arrive meanwhile."""

import ctypes
import os
import platform
import re
import signal
import struct

import pytest

from memtrace.kernel.bpf import syscall as bpf

EXIT = [(0xB7, 0, 0, 0), (0x95, 0, 0, 0)]  # r0 = 0; exit
# movabs r9, ADDRESS; add r9, gs:[...], by which x86-64 code finds a stack that is the CPU's
STACK_OF_THE_CPU = re.compile(rb"\x49\xb9.{8}\x65\x4c\x03", re.S)


def encoded(instructions):
    """Each instruction is its operation, registers, offset and number."""
    return b"".join(struct.pack("=BBhi", *each) for each in instructions + EXIT)


def load(kind, code):
    return bpf.load_program("test", kind, code, "GPL", bpf.LoadOptions())


def machine_code(fd):
    code = ctypes.create_string_buffer(4096)
    info = ctypes.create_string_buffer(struct.pack("=16xI4xQ", 4096, ctypes.addressof(code)), 32)
    bpf.call(15, struct.pack("=IIQ", fd, 32, ctypes.addressof(info)))
    os.close(fd)
    return code.raw.rstrip(b"\0")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="--allocations is for x86-64")
def test_a_uprobes_program_does_not_share_its_stack_with_a_run_that_preempts_it():
    # *(u64 *)(r10 - 256) = 7; r0 = *(u64 *)(r10 - 256)
    deep = [(0x7A, 10, -256, 7), (0x79, 10 << 4, -256, 0)]
    code = machine_code(load("KPROBE", encoded(deep)))
    assert struct.pack("=ii", -256, 7) in code
    assert not STACK_OF_THE_CPU.search(code)


def test_a_slow_verification_outlasts_a_stream_of_signals():
    long = [(0xB7, 0, 0, 0)] + [(0x07, 0, 0, 1)] * 20_000  # r0 = 0; r0 += 1; r0 += 1; ...
    code = encoded(long)
    arrived = []
    handler = signal.signal(signal.SIGALRM, lambda *_: arrived.append(1))
    timer = signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)  # pytest-timeout's
    try:
        os.close(load("PERF_EVENT", code))
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
    assert arrived

"""`struct perf_event_attr` and its constants, as in the kernel's linux/perf_event.h."""

import struct
from dataclasses import dataclass, fields
from enum import IntFlag, auto

TYPE_HARDWARE, TYPE_SOFTWARE, TYPE_TRACEPOINT, TYPE_HW_CACHE, TYPE_RAW, TYPE_BREAKPOINT = range(6)
SW_CPU_CLOCK, SW_PAGE_FAULTS, SW_MINOR_FAULTS, SW_MAJOR_FAULTS = 0, 2, 5, 6
SW_DUMMY, SW_BPF_OUTPUT = 9, 10


class Sample(IntFlag):
    """The PERF_SAMPLE_* bits of sample_type, which say what each sample record contains."""

    IP = auto()
    TID = auto()
    TIME = auto()
    ADDR = auto()
    READ = auto()
    CALLCHAIN = auto()
    ID = auto()
    CPU = auto()
    PERIOD = auto()
    STREAM_ID = auto()
    RAW = auto()
    BRANCH_STACK = auto()
    REGS_USER = auto()
    STACK_USER = auto()
    WEIGHT = auto()
    DATA_SRC = auto()
    IDENTIFIER = auto()
    TRANSACTION = auto()
    REGS_INTR = auto()
    PHYS_ADDR = auto()
    AUX = auto()
    CGROUP = auto()
    DATA_PAGE_SIZE = auto()
    CODE_PAGE_SIZE = auto()
    WEIGHT_STRUCT = auto()


class Flag(IntFlag):
    """The attr's one-bit flags, in the order that a little-endian machine gives them."""

    DISABLED = 1 << 0
    INHERIT = 1 << 1
    PINNED = 1 << 2
    EXCLUDE_USER = 1 << 4
    EXCLUDE_KERNEL = 1 << 5
    EXCLUDE_HV = 1 << 6
    EXCLUDE_IDLE = 1 << 7
    MMAP = 1 << 8
    COMM = 1 << 9
    FREQ = 1 << 10
    ENABLE_ON_EXEC = 1 << 12
    TASK = 1 << 13
    WATERMARK = 1 << 14
    MMAP_DATA = 1 << 17
    SAMPLE_ID_ALL = 1 << 18
    EXCLUDE_HOST = 1 << 19
    EXCLUDE_GUEST = 1 << 20
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    USE_CLOCKID = 1 << 25
    BUILD_ID = 1 << 34
    CGROUP = 1 << 32


PRECISE_SHIFT = 15  # precise_ip is two bits of `flags`, starting at this one.
_LAYOUT = "IIQQQQQIIQQQQIiQIH2xI4xQ"


@dataclass(frozen=True)
class Attr:
    """The configuration of a perf event. It has the first 128 bytes, all that perf 6.1 accepts."""

    type: int = 0
    size: int = 128
    config: int = 0
    sample_period: int = 0  # a frequency in Hz if FREQ is set
    sample_type: int = 0
    read_format: int = 0
    flags: int = 0
    wakeup_events: int = 0  # a number of bytes if WATERMARK is set
    bp_type: int = 0
    config1: int = 0  # a breakpoint's address
    config2: int = 0  # a breakpoint's length
    branch_sample_type: int = 0
    sample_regs_user: int = 0
    sample_stack_user: int = 0
    clockid: int = 0
    sample_regs_intr: int = 0
    aux_watermark: int = 0
    sample_max_stack: int = 0
    aux_sample_size: int = 0
    sig_data: int = 0

    @property
    def precise_ip(self) -> int:
        """The requested skid constraint, from 0 (any skid) to 3 (none)."""
        return self.flags >> PRECISE_SHIFT & 3

    @property
    def counts_faults(self) -> bool:
        """Whether it is one of the events for page faults."""
        faults = (SW_PAGE_FAULTS, SW_MINOR_FAULTS, SW_MAJOR_FAULTS)
        return self.type == TYPE_SOFTWARE and self.config in faults

    def pack(self) -> bytes:
        """Serialise it in this machine's byte order."""
        return struct.pack("=" + _LAYOUT, *(getattr(self, field.name) for field in fields(self)))

    @classmethod
    def unpack(cls, data: bytes, order: str = "=") -> "Attr":
        """Parse an attr of any size. `flags` keeps the bit order of the machine that wrote it."""
        return cls(*struct.unpack_from(order + _LAYOUT, data.ljust(128, b"\0")))

    def describe(self) -> str:
        """One line that lists the members that are set."""
        words = []
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "flags":
                words += [f"{flag.name}".lower() for flag in Flag if value & flag]
                if self.precise_ip:
                    words.append(f"precise_ip={self.precise_ip}")
            elif field.name == "sample_type" and value:
                words.append("sample_type=" + "|".join(f"{b.name}" for b in Sample if value & b))
            elif field.name == "sample_period" and self.flags & Flag.FREQ:
                words.append(f"sample_freq={value}")
            elif value or field.name in ("type", "config"):
                words.append(f"{field.name}={hex(value) if 'config' in field.name else value}")
        return " ".join(words)

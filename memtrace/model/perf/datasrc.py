"""Decoding `union perf_mem_data_src`, the word that says how a memory access was served.

The `*_PART` objects extract its parts as numbers, for filters. The `*_label` functions give the
text that current versions of `perf mem report` print.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from memtrace.model.samples import NA, Column

NOT_AVAILABLE = 0x1E05080021  # Every part is N/A. Files also use 0 and 0x5080021 for this.
LOAD, STORE, PREFETCH, EXEC = 2, 4, 8, 16
LOCKED = 2
_HIT, _MISS = 2, 4  # These flags are the same in mem_lvl and mem_dtlb.


@dataclass(frozen=True)
class Bits:
    """One bit field of data_src."""

    shift: int
    width: int

    @property
    def mask(self) -> int:
        """The mask of the field's bits within the word."""
        return ((1 << self.width) - 1) << self.shift

    def of(self, data_src: int) -> int:
        """Extract the field's value."""
        return (data_src & self.mask) >> self.shift

    def equals(self, value: int) -> tuple[int, int]:
        """The (mask, bits) that match when the field holds `value`."""
        return self.mask, value << self.shift

    def has(self, flags: int) -> tuple[int, int]:
        """The (mask, bits) that match when all of `flags` are set in the field."""
        return flags << self.shift, flags << self.shift


OP, LVL, SNOOP, LOCK, DTLB = Bits(0, 5), Bits(5, 14), Bits(19, 5), Bits(24, 2), Bits(26, 7)
LVL_NUM, REMOTE, SNOOPX, BLK, HOPS = Bits(33, 4), Bits(37, 1), Bits(38, 2), Bits(40, 3), Bits(43, 3)
REGION = Bits(46, 5)

LEVELS = {"l1": 1, "l2": 2, "l3": 3, "l4": 4, "l2_mhb": 5, "msc": 6, "l0": 7, "uncached": 8}
LEVELS |= {"cxl": 9, "io": 10, "any_cache": 11, "lfb": 12, "ram": 13, "pmem": 14}
# The access missed a level, and the level that served it is not given. This number compares as
# greater than every level, and equal to none.
MISSED = 16
_LEVEL_LABELS = (
    *("", "L1", "L2", "L3", "L4", "L2 MHB", "Memory-side Cache", "L0", "Uncached", "CXL"),
    *("I/O", "Any cache", "LFB/MAB", "RAM", "PMEM", ""),
)
# The flags of the older mem_lvl field, from bit 3 up, each with its equivalent in mem_lvl_num.
_LVL_FLAGS = {
    "L1": "l1",
    "LFB/MAB": "lfb",
    "L2": "l2",
    "L3": "l3",
    "Local RAM": "ram",
    "Remote RAM (1 hop)": "ram",
    "Remote RAM (2 hops)": "ram",
    "Remote Cache (1 hop)": "any_cache",
    "Remote Cache (2 hops)": "any_cache",
    "I/O": "io",
    "Uncached": "uncached",
}
_REMOTE_RAM, _REMOTE_CACHE = (0x100, 0x200), (0x400, 0x800)
_HOPS = ("", "core, same node", "node, same socket", "socket, same board", "board", "", "", "")
_REGIONS = (
    *("", "Reserved", "Local shared cache", "Local non-shared cache", "Other I/O"),
    *("Other shared cache", "Other non-shared cache", "MMIO"),
    *(f"Memory region {number}" for number in range(8)),
)


@dataclass(frozen=True)
class Component:
    """A number that is decoded from data_src by rules, which run both in BPF and in numpy.

    A rule is ((mask, bits), result), and the first that matches gives the result. If none does, the
    result is the fields in `otherwise` concatenated, lowest first, or NA if there are none.
    """

    rules: Sequence[tuple[tuple[int, int], int]]
    otherwise: Sequence[Bits] = ()

    def _all_rules(self) -> list[tuple[tuple[int, int], int]]:
        return [((NA, NA), NA), ((NA, 0), NA), *self.rules]

    def _shifted_fields(self) -> list[tuple[Bits, int]]:
        fields = self.otherwise
        return [(bits, sum(b.width for b in fields[:i])) for i, bits in enumerate(fields)]

    def c(self) -> str:
        """The rules as a C expression over `struct sample *s`."""
        rules = "".join(
            f"(s->data_src & {mask:#x}ULL) == {bits:#x}ULL ? {result:#x}ULL : "
            for (mask, bits), result in self._all_rules()
        )
        fields = (
            f"(s->data_src & {b.mask:#x}ULL) >> {b.shift} << {shift}"
            for b, shift in self._shifted_fields()
        )
        return f"({rules}{' | '.join(fields) or 'NA'})"

    def evaluate(self, data_src: Column) -> Column:
        """Apply the rules to a column."""
        result = np.full(len(data_src), 0 if self.otherwise else NA, dtype=np.uint64)
        for field, shift in self._shifted_fields():
            result |= (data_src & field.mask) >> field.shift << shift
        for (mask, bits), value in reversed(self._all_rules()):
            result[data_src & mask == bits] = value
        return result


def _flags_part(field: Bits) -> Component:
    return Component([(field.has(1), NA), (field.equals(0), NA)], [field])


OP_PART, DTLB_PART = _flags_part(OP), _flags_part(DTLB)
LOCK_PART = Component([(LOCK.has(1), NA)], [LOCK])
BLK_PART = _flags_part(BLK)
HOPS_PART = Component([(HOPS.equals(0), NA)], [HOPS])
SNOOP_PART = Component(
    [((SNOOP.mask | SNOOPX.mask, flags << SNOOP.shift), NA) for flags in (0, 1)], [SNOOP, SNOOPX]
)
LEVEL_PART = Component(
    [
        ((LVL.has(_HIT | _MISS)[0], _MISS << LVL.shift), MISSED),
        # Before Skylake, one encoding of remote RAM also sets mem_lvl_num to L3.
        *((LVL.has(flag), LEVELS["ram"]) for flag in _REMOTE_RAM),
        *((LVL_NUM.equals(number), number) for number in LEVELS.values()),
        *((LVL.has(8 << bit), LEVELS[name]) for bit, name in enumerate(_LVL_FLAGS.values())),
    ]
)
REMOTE_PART = Component(
    [
        (REMOTE.has(1), 1),
        *((LVL.has(flag), 1) for flag in (*_REMOTE_RAM, *_REMOTE_CACHE)),
        (LVL.has(_HIT), 0),
        ((LVL_NUM.mask, 0), NA),
        (LVL_NUM.equals(15), NA),
    ],
    [REMOTE],
)


def _set_flag_names(flags: int, names: Sequence[str]) -> list[str]:
    return [name for bit, name in enumerate(names) if flags >> bit & 1]


def _hit_or_miss(flags: int) -> str:
    return " hit" if flags & _HIT else " miss" if flags & _MISS else ""


def op_label(data_src: int) -> str | None:
    """LOAD, STORE, PFETCH or EXEC; "LOAD or STORE" for an access that is both."""
    return (
        " or ".join(_set_flag_names(OP.of(data_src) >> 1, ("LOAD", "STORE", "PFETCH", "EXEC")))
        or None
    )


def level_label(data_src: int) -> str | None:
    """The Memory access column, such as "L1 hit" or "Remote RAM hit"."""
    flags, name = LVL.of(data_src), _LEVEL_LABELS[LVL_NUM.of(data_src)]
    if name == "L3" and flags & sum(_REMOTE_RAM):
        name = "RAM"
    if name:
        words = ("Remote" if REMOTE.of(data_src) else "", _HOPS[HOPS.of(data_src)], name)
        return " ".join(filter(None, words)) + _hit_or_miss(flags)
    names = _set_flag_names(flags >> 3, list(_LVL_FLAGS))
    return " or ".join(names) + _hit_or_miss(flags) if names else None


def snoop_label(data_src: int) -> str | None:
    """The Snoop column, such as "None" or "HitM"."""
    names = _set_flag_names(SNOOP.of(data_src) >> 1, ("None", "Hit", "Miss", "HitM"))
    return " or ".join(names + _set_flag_names(SNOOPX.of(data_src), ("Fwd", "Peer"))) or None


def tlb_label(data_src: int) -> str | None:
    """The TLB access column, such as "L1 or L2 hit"."""
    flags = DTLB.of(data_src)
    levels = " or ".join(_set_flag_names(flags >> 3, ("L1", "L2", "Walker", "Fault")))
    return (levels or "N/A") + _hit_or_miss(flags) if flags >> 1 else None


def lock_label(data_src: int) -> str | None:
    """The Locked column: "Yes" or "No"."""
    flags = LOCK.of(data_src)
    return None if flags & 1 or not data_src else "Yes" if flags else "No"


def blocked_label(data_src: int) -> str | None:
    """The Blocked column: "Data", "Addr" or both."""
    flags = BLK.of(data_src)
    return None if flags & 1 else " ".join(_set_flag_names(flags >> 1, ("Data", "Addr"))) or None


def region_label(data_src: int) -> str | None:
    """Which cache or memory region served the access, on CPUs that say."""
    region = REGION.of(data_src)
    return _REGIONS[region] if 0 < region < len(_REGIONS) else None

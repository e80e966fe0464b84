"""Parsing and formatting of sizes, counts, durations and CPU lists."""

import re

MAX_CPUS = 1 << 16
_SIZE = re.compile(
    r"(?:(?P<hex>0x[0-9a-f]{1,20})|(?P<decimal>[0-9]{1,24}(?:\.[0-9]{0,24})?|\.[0-9]{1,24}))"
    r"\s*(?:(?P<prefix>[kmgt])i?)?(?:b|bytes?)?"
)
_CPU_RANGE = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")


def parse_size(text: str) -> int:
    """Parse a decimal or hex number with an optional binary unit: 4096, 0x1000, 4K, 1.5 MB.

    A fraction of a unit is rounded to whole bytes, so whatever `format_size` prints is accepted.
    """
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if not match:
        raise ValueError(f"{text!r} is not a number or a size such as 4096, 0x1000 or 1.5M")
    shift = 10 * " kmgt".index(match["prefix"] or " ")
    if match["hex"]:
        value = int(match["hex"], 16) << shift
    else:
        whole, _, fraction = match["decimal"].partition(".")
        if not shift and fraction.strip("0"):
            raise ValueError(f"{text!r} is not a whole number; a fraction needs a unit, as in 1.5M")
        scale = 10 ** len(fraction)  # Integer arithmetic keeps 64-bit addresses exact.
        value = ((int(whole + fraction) << shift) + scale // 2) // scale
    if value >> 64:
        raise ValueError(f"{text!r} does not fit in 64 bits")
    return value


def format_size(size: int) -> str:
    """Format bytes as 4K, 2M or 1G, with one decimal if they are not a whole number of units."""
    for power, unit in ((40, "T"), (30, "G"), (20, "M"), (10, "K")):
        if size >> power:
            whole = size % (1 << power) == 0
            return f"{size >> power}{unit}" if whole else f"{size / (1 << power):.1f}{unit}"
    return f"{size}B"


def format_count(count: float) -> str:
    """Format a count in full below 10,000, and above that to three digits with k, M or G."""
    for scale, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= max(0.9995 * scale, 1e4):
            return f"{count / scale:.3g}{unit}"
    return f"{count:.1f}" if 0 < count < 1 else f"{count:.0f}"


def format_duration(nanoseconds: float) -> str:
    """Format a duration to three significant digits, in ns, us, ms or s."""
    for scale, unit in ((1e9, "s"), (1e6, "ms"), (1e3, "us")):
        value = nanoseconds / scale
        if value >= 0.9995:
            return f"{value:.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"
    return f"{nanoseconds:.0f}ns"


def parse_cpus(text: str) -> frozenset[int]:
    """Parse a CPU list such as 0-3,8, which is also the format that sysfs uses."""
    cpus: set[int] = set()
    for part in "-".join(map(str.strip, text.split("-"))).replace(",", " ").split():
        match = _CPU_RANGE.fullmatch(part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_CPUS:
            raise ValueError(f"{text!r} is not a CPU list such as 0-3,8")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)

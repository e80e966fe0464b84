"""Sizes, durations and CPU lists, as people type and read them."""

import re

_SIZE = re.compile(r"(0x[0-9a-f]{1,20}|[0-9]{1,24}) ?(?:([kmgt])(?:i?b)?)?", re.IGNORECASE)
_CPU_RANGE = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")
MAX_CPUS = 1 << 16


def parse_size(text: str) -> int:
    """Read a decimal or hex number with an optional binary suffix: 4096, 0x1000, 4K, 2MiB."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a number or a size such as 4096, 0x1000 or 2M")
    digits, suffix = match[1].lower(), (match[2] or " ").upper()
    value = int(digits, 16 if digits.startswith("0x") else 10) << 10 * " KMGT".index(suffix)
    if value >> 64:
        raise ValueError(f"{text!r} does not fit in 64 bits")
    return value


def format_size(size: int) -> str:
    """4K, 2M, 1G; one decimal where the size is not a whole number of its unit."""
    for power, unit in ((40, "T"), (30, "G"), (20, "M"), (10, "K")):
        if size >> power:
            whole = size % (1 << power) == 0
            return f"{size >> power}{unit}" if whole else f"{size / (1 << power):.1f}{unit}"
    return f"{size}B"


def format_count(count: float) -> str:
    """Whole below ten thousand; then three significant digits of k, M or G."""
    for scale, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= max(0.9995 * scale, 1e4):
            return f"{count / scale:.3g}{unit}"
    return f"{count:.1f}" if 0 < count < 1 else f"{count:.0f}"


def format_duration(nanoseconds: float) -> str:
    """Three significant digits of ns, us, ms or s."""
    for scale, unit in ((1e9, "s"), (1e6, "ms"), (1e3, "us")):
        value = nanoseconds / scale
        if value >= 0.9995:
            return f"{value:.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"
    return f"{nanoseconds:.0f}ns"


def parse_cpus(text: str) -> frozenset[int]:
    """Read a list such as 0-3,8, which is also how sysfs writes one."""
    cpus: set[int] = set()
    for part in text.replace(",", " ").split():
        match = _CPU_RANGE.fullmatch(part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_CPUS:
            raise ValueError(f"{text!r} is not a CPU list such as 0-3,8")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)

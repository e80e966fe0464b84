"""The system's huge page settings: transparent huge pages (THP) in sysfs, and the hugetlb pool."""

import re
from pathlib import Path

from memtrace.model.program import residence
from memtrace.model.program.residence import HugePageSettings

THP = Path(residence.THP)
_HUGETLB_POOL = Path("/proc/sys/vm/nr_hugepages")


def _selected_mode(file: Path) -> str | None:
    """The bracketed word in a file such as "always [madvise] never", or None without the file."""
    return re.findall(r"\[(.*)\]", file.read_text())[0] if file.exists() else None


def huge_page_settings(folder: Path = THP) -> HugePageSettings:
    """Read the current settings. Since Linux 6.8 each size can override the global mode."""
    pool = int(_HUGETLB_POOL.read_text()) if _HUGETLB_POOL.exists() else 0
    if not (global_mode := _selected_mode(folder / "enabled")):
        return HugePageSettings(pool=pool)
    size = int((folder / "hpage_pmd_size").read_text())
    modes = {}
    for file in folder.glob("hugepages-*kB/enabled"):
        kilobytes = int(file.parent.name.strip("hugepas-kB"))
        modes[kilobytes << 10] = str(_selected_mode(file)).replace("inherit", global_mode)
    smaller = tuple(sorted(n for n, mode in modes.items() if n < size and mode != "never"))
    mode_file = folder / f"hugepages-{size >> 10}kB" / "enabled"
    if _selected_mode(mode_file) in (None, "inherit"):
        mode_file = folder / "enabled"
    shmem_mode = _selected_mode(folder / "shmem_enabled")
    mode = modes.get(size, global_mode)
    return HugePageSettings(size, mode, shmem_mode, smaller, str(mode_file), pool)

"""What a kernel function is doing, as far as its name tells.

The first screen labels the top kernel functions with this, and `diff` sums the time of paging.
"""

import re

# Each pattern is searched for in a name, and the first that is found decides.
_OTHER_WORK = {
    r"rep_movs|copy_(to_|from_)?user(_|$)|copy_\w*(to|from)_iter|^_*mem(cpy|move)": "copying data",
    r"clear_user$|rep_stos|^_*memset": "zeroing memory",
    r"do_syscall|entry_SYSCALL|syscall_(enter|exit)": "system calls",
    r"finish_task_switch|schedule$": "context switches",
}
_PAGING = {
    r"clear_(huge_|high)?page|folio_zero|kernel_init_pages": "zeroing new pages",
    r"copy_(high)?page|wp_page": "copying pages",
    r"_fault$|do_anonymous_page|filemap_map_pages|lock_vma|pte_offset_map": "page faults",
    r"alloc_\w*pages|rmqueue|page_from_freelist|charge|lru_add|add_\w*rmap": "allocating pages",
    r"zap_|unmap_(page|vma)|free_unref|free_\w*pages|release_pages|folios_put|remove_rmap": (
        "freeing pages"
    ),
    r"flush_tlb": "TLB flushes",
}


def activity_of(function: str) -> str:
    """A few words for a well-known function, and otherwise nothing."""
    activities = (_OTHER_WORK | _PAGING).items()
    return next((text for names, text in activities if re.search(names, function)), "")


def paging_share(functions: dict[str, int]) -> float:
    """A lower bound on the share of these samples that map, zero and free pages."""
    paging = (n for name, n in functions.items() if activity_of(name) in _PAGING.values())
    return sum(paging) / (sum(functions.values()) or 1)

"""Start-up for the x86-64 page table walk in bpf/pages.c and the folio lookup in bpf/folios.c.

Both need addresses that KASLR randomizes: the base of the direct map (page_offset_base) and that
of the `struct page` array (vmemmap_base). Many kernels export neither symbol and have no
/proc/kcore. Trying candidates is not an option, because reading the wrong physical page can crash
a confidential VM, or one with unplugged virtio-mem memory. So each base is computed from an object
whose virtual and physical addresses are both known, and is checked before anything is read
through it.
"""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import struct
from pathlib import Path

from memtrace.kernel.bpf import syscall as bpf
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.bpf.btf import kernel_btf
from memtrace.kernel.perf.ring import Ring
from memtrace.kernel.privilege import Capability, has
from memtrace.kernel.proc.pagemap import physical_address
from memtrace.kernel.topology import zones
from memtrace.model.perf.attr import SW_MINOR_FAULTS, TYPE_SOFTWARE, Attr, Sample
from memtrace.model.structs import Structs

FOLIO_FIELDS = frozenset({"folio_size"})
WALK_FAILED = "the page walk failed its self-test on this kernel"
VMEMMAP_NOT_FOUND = "the kernel's array of `struct page` was not found"

_KASLR_ALIGNMENT = 1 << 30
_KERNEL_START = {4: 0xFFFF_8000_0000_0000, 5: 0xFF00_0000_0000_0000}  # by paging levels
_ATTEMPTS = 3  # The kernel can migrate the test page at any moment.
_XEN_GUEST_TYPE = Path("/sys/hypervisor/guest_type")
_PERF_REG_X86_SI = 4
_FAULT_EVENT = Attr(
    TYPE_SOFTWARE,
    config=SW_MINOR_FAULTS,
    sample_period=1,
    sample_type=Sample.ADDR | Sample.REGS_INTR | Sample.PHYS_ADDR,
    sample_regs_intr=1 << _PERF_REG_X86_SI,
)
_FAULT_SAMPLE = struct.Struct("=Q8xQQ")  # addr, the registers' ABI (skipped), rsi, phys_addr


def why_no_page_fields() -> str | None:
    """Why the walk cannot report physical addresses and page sizes here, or None if it can."""
    if platform.machine() != "x86_64":
        return "it takes a page walk here, which memtrace has for x86-64 only"
    if not has(Capability.SYS_ADMIN):
        return "it takes a page walk here, and checking that against pagemap needs CAP_SYS_ADMIN"
    return None


def why_no_folios() -> str | None:
    """Why folio sizes are unavailable here, or None if they are available."""
    if "stack_vm_area" not in kernel_btf().members("task_struct"):
        return "it takes a kernel that was built with CONFIG_VMAP_STACK"
    reason = why_no_page_fields()
    return reason and f"a folio is found from its physical address: {reason}"


def paging_levels(direct_map: int) -> int | None:
    """The paging levels that a base of the direct map implies, or None if it cannot be one.

    With 5 levels the direct map starts at an address that is not canonical with 4.
    """
    if direct_map % _KASLR_ALIGNMENT:
        return None
    return next((levels for levels, start in _KERNEL_START.items() if direct_map >= start), None)


def _sample_test_page(stack: contextlib.ExitStack) -> tuple[int, int, int]:
    """Map a page, and return its user, direct-map and physical addresses; zeros on failure.

    We read a one-page memfd into an untouched mapping of that same page. The kernel copies from
    the page's direct-map address, which x86's copy_to_user() keeps in rsi, and faults on the
    destination. perf's sample of that fault holds both rsi and the page's physical address.
    """
    fd = ctypes.CDLL(None).memfd_create(b"memtrace", 1)  # MFD_CLOEXEC; conda's Python lacks it
    os.pwrite(fd, bytes(mmap.PAGESIZE), 0)
    stack.callback(os.close, fd)
    page = stack.enter_context(mmap.mmap(fd, mmap.PAGESIZE))
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    with contextlib.closing(Ring(_FAULT_EVENT, 0, -1, 4 * mmap.PAGESIZE)) as ring:
        os.readv(fd, [page])
        samples = map(_FAULT_SAMPLE.unpack, ring.samples())
        return next((sample for sample in samples if sample[0] == address), (0, 0, 0))


def _physical_address_mask() -> int:
    """The address bits of a page table entry. Higher bits are flags, such as encryption."""
    match = re.search(r"(\d+) bits physical", Path("/proc/cpuinfo").read_text())
    return (1 << int(match[1] if match else 52)) - mmap.PAGESIZE


def enable_walk(module: Module, control: Structs) -> bool:
    """Store the walk's constants in `control` and test it. If that fails, the walk stays off."""
    # The page tables of a Xen PV guest hold the host's frames, which the direct map does not use.
    is_xen_pv = _XEN_GUEST_TYPE.exists() and _XEN_GUEST_TYPE.read_text().strip() == "PV"
    if platform.machine() != "x86_64" or is_xen_pv:
        return False
    self_test = module.load("check_page_walk", "RAW_TRACEPOINT")
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            user, direct, physical = _sample_test_page(stack)
            # Without CAP_SYS_ADMIN pagemap hides frames. The walk then only guards memory reads.
            if has(Capability.SYS_ADMIN) and physical_address(os.getpid(), user) != physical:
                continue
            if physical and (levels := paging_levels(direct - physical)):
                control["direct_map"], control["levels"] = direct - physical, levels
                control["address_mask"] = _physical_address_mask()
                control["memory_end"] = max(end for _, end, _ in zones())
                if bpf.run(self_test, struct.pack("=QQ", user, physical)):
                    return True
    control["levels"] = control["memory_end"] = 0
    return False


def enable_folios(module: Module, control: Structs) -> bool:
    """Let the BPF program locate the `struct page` array. If it cannot, folio sizes stay off."""
    if not (control["levels"] or enable_walk(module, control)):
        return False
    locate = module.load("locate_vmemmap", "RAW_TRACEPOINT")
    return bool(bpf.run(locate, struct.pack("=Q", _KASLR_ALIGNMENT)))

"""The programs that probes could crash."""

import os
import re
from pathlib import Path

from memtrace.allocations.allocators import defined_functions
from memtrace.elf.file import Elf
from memtrace.elf.headers import X86_64
from memtrace.kernel.bpf.btf import kernel_btf

_GO_SECTIONS = (b".go.buildinfo", b".note.go.buildid", b".gopclntab", b".go_export")
_GO = "Go moves and walks its stacks, and dies of a return address that a probe has replaced"
_TRANSLATOR = "it runs a copy of the program's code, and would take a probe for a breakpoint"
_BY_NAME = {
    r"libgo\.so.*": _GO,
    r"valgrind(\.bin)?|\w+-amd64-linux|vgpreload_.*": _TRANSLATOR,
    r"qemu-(x86_64|i386)(-static)?": _TRANSLATOR,
    r"libdynamorio\.so.*|drrun|pinbin|rr|librrpreload\.so": _TRANSLATOR,
}
_SANITIZERS = ("__asan_init", "__tsan_init", "__msan_init", "__lsan_init", "__hwasan_init")


def danger_in(elf: Elf, path: str) -> str | None:
    """Why a process that maps this file must get no probes; None if it may."""
    if elf.machine != X86_64 or not elf.wide:
        return "it is not x86-64 code"
    if any(name in elf.named for name in _GO_SECTIONS):
        return _GO
    for pattern, reason in _BY_NAME.items():
        if re.fullmatch(pattern, os.path.basename(path)):
            return reason
    if defined_functions([elf], _SANITIZERS):
        return "a sanitizer walks the stack inside malloc, where a probe has changed it"
    return None


def survives_return_probes(pid: int) -> bool:
    """Whether the kernel may replace this process's return addresses.

    From 6.11 such a probe makes a system call, for which a seccomp filter killed the process
    until commit cf6cb56ef244 (6.14). That left no trace in the types, so this trusts only the
    kernels with the later system call `uprobe`. A shadow stack needs 6.11.
    """
    status = Path(f"/proc/{pid}/status").read_bytes()
    if not kernel_btf().has_function("__x64_sys_uretprobe"):
        return not re.search(rb"^x86_Thread_features:.*shstk", status, re.M)
    is_confined = re.search(rb"^Seccomp:\s*[12]", status, re.M)
    return not is_confined or kernel_btf().has_function("__x64_sys_uprobe")

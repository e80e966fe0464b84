"""Every allocator that Debian ships, by its own entry points, and why a site can be N/A."""

import json
import subprocess

import pytest

from tests.support.allocation_sites import KEYS, WORKLOADS, verdicts
from tests.support.harness import checked, memtrace, samples_by, workload

HIST = ("hist", "--json", "-e", "faults")
STANDARD = (
    "malloc:s: realloc:ps:free calloc:ns:free memalign:as:free posix_memalign:ras:free "
    "aligned_alloc:as:free valloc:s:free "
)
CXX = "_Znwm:s:_ZdlPv _Znam:s:_ZdaPv "
TCMALLOC = (
    "tc_malloc:s: tc_realloc:ps:tc_free tc_calloc:ns:tc_cfree tc_memalign:as:tc_free "
    "tc_posix_memalign:ras:tc_free tc_new:s:tc_delete tc_newarray:s:tc_deletearray "
    "tc_new_nothrow:s0:tc_delete_nothrow tc_malloc_skip_new_handler:s:tc_free"
)
CALLS = {
    "libc.so.6": STANDARD + "reallocarray:pns:free",
    "libjemalloc.so.2": STANDARD + CXX + "mallocx:s0: rallocx:ps0:dallocx",
    "libtcmalloc_minimal.so.4": STANDARD + CXX + TCMALLOC,
    "libtcmalloc.so.4": STANDARD + CXX + TCMALLOC,
    "libmimalloc.so.2": STANDARD
    + CXX
    + "mi_malloc:s: mi_realloc:ps: mi_reallocn:pns: mi_rezalloc:ps: mi_recalloc:pns:mi_free "
    "mi_zalloc:s: mi_reallocarr:rns:mi_free mi_mallocn:ns:mi_free mi_malloc_aligned:sa: "
    "mi_realloc_aligned:psa:mi_free mi_calloc_aligned:nsa:mi_free mi_new:s:mi_free "
    "mi_new_n:ns:mi_free mi_strdup:t:mi_free mi_heap_strdup:ht:mi_free mi_heap_malloc:hs: "
    "mi_heap_realloc:hps:mi_free mi_heap_calloc:hns:mi_heap_destroy",
    "libtbbmalloc.so.2": "scalable_malloc:s: scalable_realloc:ps:scalable_free "
    "scalable_calloc:ns:scalable_free scalable_posix_memalign:ras:scalable_free "
    "scalable_aligned_malloc:sa: scalable_aligned_realloc:psa:scalable_aligned_free",
    "libtbbmalloc_proxy.so.2": STANDARD + CXX,
}


def run(*words):
    done = memtrace(*HIST, *words)
    return checked(json.loads(done.stdout)), done.stderr


def built_with_musl(folder, source, *flags):
    macros = ("-D_GNU_SOURCE", "-DRTLD_DEEPBIND=0")  # musl lacks the second.
    command = ["musl-gcc", "-O2", "-g", *macros, source, "-o", folder / "program", *flags]
    subprocess.run(command, check=True)
    return folder / "program"


@pytest.mark.parametrize("library", CALLS)
def test_each_entry_point_has_its_site_and_size_until_it_is_freed(library):
    calls = CALLS[library].split()
    program = workload("entry_points", "-Wl,--no-as-needed", f"-l:{library}")
    options = ("--by", "sym,alloc_site,alloc_size", "--filter", "sym ~ touch_*")
    report, errors = run(*options, "--", program, library, *calls)
    expected = {("touch_live", "make_block", 5 * 4096 + 64 * i): 1 for i in range(len(calls))}
    expected["touch_freed", None, None] = sum(not call.endswith(":") for call in calls)
    assert samples_by(report, "sym", "alloc_site", "alloc_size") == expected
    assert "no probe saw" not in errors


@pytest.mark.parametrize("how", ["alone", "shell", "fork"])
@pytest.mark.parametrize("flags", [(), ("-static",)], ids=["dynamic", "static"])
def test_musl(tmp_path, flags, how):
    program = built_with_musl(tmp_path, WORKLOADS / "owners.c", *flags)
    command = {
        "alone": (program, 30, "faults"),
        "shell": ("sh", "-c", f"{program} 30 faults; true"),
        "fork": ("env", "OWNERS_FAULT=1", program, 30, "fork"),
    }[how]
    counts = verdicts(run(*KEYS, "--", *command)[0])
    assert counts["right"] >= 0.98 * counts["all"] > 100 and not counts["wrong"], counts


WRAPPED = r"""
#include <stdlib.h>
#include <string.h>
char *volatile block;
__attribute__((noipa)) void *xmalloc(size_t size) { return block = malloc(size); }
int main(void) { memset(xmalloc(4 << 20), 1, 4 << 20); return *block - 1; }
"""
IN_ASSEMBLY = r"""
#include <string.h>
void *xmalloc(size_t size);
asm(".text; .type xmalloc, @function; xmalloc: push %rbx; mov %rsp, %rbx; and $-32, %rsp;"
    "call malloc@plt; mov %rbx, %rsp; pop %rbx; ret; .size xmalloc, . - xmalloc");
int main(void) { return *(volatile char *)memset(xmalloc(4 << 20), 1, 4 << 20) - 1; }
"""
BY_POINTER = r"""
#include <string.h>
static char heap[1 << 22], *next = heap;
static void *bump(size_t size) { return (next += size) - size; }
void *(*volatile backend)(size_t) = bump;
__attribute__((noipa)) void *malloc(size_t size) { return backend(size); }
void free(void *block) {}
int main(void) { for (int i = 0; i < 100; i++) *(volatile char *)malloc(4096) = 1; }
"""


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        (IN_ASSEMBLY, (), "their call stacks are cut in program"),
        (WRAPPED, ("-s",), "program has no symbol for the function"),
        (WRAPPED, ("-s", "-static"), "a static program needs its symbols"),
        (BY_POINTER, ("-fno-builtin",), "allocations are N/A, as no probe saw them return"),
    ],
    ids=["no unwind tables", "stripped", "stripped and static", "unknown tail call"],
)
def test_a_warning_says_why_sites_are_missing(tmp_path, source, flags, reason):
    command = ["gcc", "-O2", "-xc", "-", "-o", tmp_path / "program", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    report, errors = run("--by", "alloc_site", "--", tmp_path / "program")
    assert "main" not in samples_by(report, "alloc_site")
    assert reason in errors

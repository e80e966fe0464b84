"""Where allocators get their probes, and what is made of damaged files and recordings."""

import contextlib
import json
import random
import re
import subprocess

import numpy as np
import pytest

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError
from memtrace.model.program.allocations import SITES, Site
from memtrace.model.samples import NA
from memtrace.perfdata.extras import Extras
from memtrace.perfdata.format import CorruptRecording
from tests.support.harness import workload

pytest.importorskip("iced_x86")
from memtrace.allocations import wrappers
from memtrace.allocations.call_graph import CallGraph
from memtrace.allocations.functions import Prototype, find_functions
from memtrace.allocations.probe_points import EXIT_PROGRAM, plan_probes
from memtrace.allocations.tables import Operation
from memtrace.allocations.unsafe_targets import why_unsafe
from memtrace.x86.registers import RDI

LIBRARIES = "/usr/lib/x86_64-linux-gnu/"
# Each calls malloc once. Those that are named w_ are wrappers.
FUNCTIONS = r"""
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
extern void *kept, use(void *);
extern long total;
void *w_checks(size_t n) { void *p = malloc(n); if (!p) abort(); return p; }
void *w_counts(int tag, size_t n) { void *p = malloc(n); total += n + tag; return p; }
void *w_multiplies(size_t a, size_t b) { return malloc(a * b + 1); }
void *w_fills_bytes(size_t n) { return memset(malloc(n), 0x55, n); }
void *w_header(size_t n) { size_t *p = malloc(n + 16); p[0] = n; kept = p; return p + 2; }
void *w_aligns(size_t n) {
    void *p = malloc(n + 72), **q = (void **)(((uintptr_t)p + 72) & -64);
    q[-1] = p;
    return q;
}
void *fixed_size(int flag) { total = flag; return malloc(48); }
void *size_from_memory(size_t *n) { return malloc(*n); }
long *fills(size_t n) { long *p = malloc(n); p[1] = 7; return p; }
void *keeps(size_t n) { return kept = malloc(n); }
void only_uses(size_t n) { void *p = malloc(n); use(p); free(p); }
"""


def elf_of(path):
    with open(path, "rb") as file:
        return Elf.in_memory(file.read())


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_machine_code_tells_wrappers_from_owners(tmp_path, compiler, level):
    command = [compiler, level, "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "some.so"]
    subprocess.run(command, input=FUNCTIONS, text=True, check=True)
    elf = elf_of(tmp_path / "some.so")
    names = re.findall(r"^\w+ \*?(\w+)\(", FUNCTIONS, re.M)
    stubs = {name: address for address, name in elf.plt_imports.items()}
    verdicts = {}
    for call in CallGraph(elf).call_sites(stubs["malloc"]):
        convention = wrappers.SizeConvention(frozenset({RDI}))
        flow = wrappers.trace_block(
            elf, call, convention, lambda it: it.near_branch_target == stubs["memset"]
        )
        verdicts[elf.symbol_at(call).name] = flow.returns_block and bool(flow.size_arguments)
    assert verdicts == {name: name.startswith("w_") for name in names}


def planned(elf):
    found = find_functions(elf, "a.so", "/").items()
    return [plan_probes(elf, name, *key) for key, name in found]


@pytest.mark.parametrize("name", ["libc.so.6", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_frees_come_first_and_probes_are_on_instructions_that_objdump_sees(name):
    listing = subprocess.check_output(["objdump", "-d", LIBRARIES + name], text=True)
    starts = {int(at, 16) for at in re.findall(r"^ +(\w+):\t[^\t\n]*\t", listing, re.M)}
    elf = elf_of(LIBRARIES + name)
    functions = planned(elf)
    assert functions[0].role.operation == Operation.FREE
    for function in functions:
        assert {elf.code_address(point.offset, 1) for point in function.points} <= starts
        allocates = isinstance(function.role, Prototype) and "s" in function.role.arguments
        assert allocates == any(point.program == EXIT_PROGRAM for point in function.points)


def test_only_sanitizers_that_fix_the_layout_of_memory_are_refused():
    assert "sanitizer" in why_unsafe(elf_of(LIBRARIES + "libtsan.so.2"), "libtsan.so.2")
    assert not why_unsafe(elf_of(LIBRARIES + "libasan.so.8"), "libasan.so.8")
    assert not why_unsafe(elf_of(workload("pairs")), "pairs")


def test_a_damaged_file_gives_probes_or_is_corrupt():
    with open(LIBRARIES + "libtcmalloc_minimal.so.4", "rb") as file:
        whole = file.read()
    chance, survivors = random.Random(1), 0
    for _ in range(150):
        data = bytearray(whole)
        for _ in range(8):
            region = chance.choice([(0, 700), (0, 30_000), (len(data) - 2000, len(data))])
            data[chance.randrange(*region)] = chance.choice([0, 255, chance.randrange(256)])
        with contextlib.suppress(ElfError):
            elf = Elf.in_memory(bytes(data))
            if not why_unsafe(elf, "a.so"):
                survivors += bool(planned(elf))
    assert survivors > 30


def read_line(**content):
    extras = Extras()
    extras.add(b"memtrace" + json.dumps(content).encode() + b"\n")
    return extras


def test_a_recordings_sites():
    codes = read_line(site=[7, "f", None, "f"]).site_codes(np.array([7, 8, NA], np.uint64)).tolist()
    assert (SITES[codes[0]], codes[1:]) == (Site("f", None, "f"), [NA, NA])


@pytest.mark.parametrize(
    "line", [{"site": []}, {"site": ["x", 1, 2, 3]}, {"site": [1]}, {"allocations": {"calls": "a"}}]
)
def test_a_recordings_damaged_lines(line):
    with pytest.raises(CorruptRecording):
        read_line(**line)

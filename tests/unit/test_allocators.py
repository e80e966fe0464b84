"""Where allocators get their probes, and what is made of damaged files and recordings."""

import contextlib
import json
import random
import re
import subprocess

import numpy as np
import pytest

from memtrace.elf.file import Elf
from memtrace.elf.headers import Corrupt
from memtrace.model.program.allocations import SITES, Site
from memtrace.model.samples import NA
from memtrace.perfdata.extras import Extras
from memtrace.perfdata.format import Damaged
from tests.support.harness import workload

pytest.importorskip("iced_x86")
from memtrace.allocations import allocators, flow, runtimes
from memtrace.allocations.machinecode import ARGUMENTS, MachineCode
from memtrace.allocations.tables import ENDS_AT_EXIT, Action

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
    code, names = MachineCode(elf), re.findall(r"^\w+ \*?(\w+)\(", FUNCTIONS, re.M)
    stubs = {name: address for address, name in code.stubs.items()}
    named = {start: name for name, start in allocators.defined_functions([elf], names).items()}
    verdicts = {}
    for call in code.calls_of(stubs["malloc"]):
        passing = flow.Passing(frozenset(ARGUMENTS[:1]))
        does = flow.handling(
            code, call, passing, lambda it: it.near_branch_target == stubs["memset"]
        )
        verdicts[named[code.extent(call).start]] = does.passes_block and bool(does.size_arguments)
    assert verdicts == {name: name.startswith("w_") for name in names}


@pytest.mark.parametrize("name", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_new_gets_no_return_probe_and_frees_are_probed_first(name):
    elf = elf_of(LIBRARIES + name)
    code, probes = MachineCode(elf), allocators.find_probes(elf, name, "/", True)
    new = allocators.defined_functions([elf], ["_Znwm"])["_Znwm"]
    entry = code.offset_of(code.cheapest_entry(new, 1))
    assert (entry, Action.MALLOC | ENDS_AT_EXIT) in probes.entries
    assert entry not in dict(probes.returns)
    assert {elf.bytes_at(offset, 1) for offset, _ in probes.exits} == {b"\xc3"}
    assert probes.entries[0][1] == Action.FREE
    assert not allocators.find_probes(elf, name, "/", False).returns


def test_a_sanitized_program_is_refused():
    assert "sanitizer" in runtimes.danger_in(elf_of(LIBRARIES + "libasan.so.8"), "libasan.so.8")
    assert not runtimes.danger_in(elf_of(workload("pairs")), "pairs")


def test_a_damaged_file_gives_probes_or_is_corrupt():
    with open(LIBRARIES + "libtcmalloc_minimal.so.4", "rb") as file:
        whole = file.read()
    chance, survivors = random.Random(1), 0
    for _ in range(150):
        data = bytearray(whole)
        for _ in range(8):
            region = chance.choice([(0, 700), (0, 30_000), (len(data) - 2000, len(data))])
            data[chance.randrange(*region)] = chance.choice([0, 255, chance.randrange(256)])
        with contextlib.suppress(Corrupt):
            elf = Elf.in_memory(bytes(data))
            if not runtimes.danger_in(elf, "a.so"):
                survivors += bool(allocators.find_probes(elf, "a.so", "/", True).entries)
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
    with pytest.raises(Damaged):
        read_line(**line)

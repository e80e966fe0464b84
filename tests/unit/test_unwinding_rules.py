"""The rules of .eh_frame against binutils, damaged ones, and the mending of BPF loops."""

import contextlib
import random
import re
import struct
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.kernel.bpf.loops import with_loops_closed_by_jumps
from memtrace.unwind.frame_analysis import analyze_function
from memtrace.unwind.rules import PAGE, FrameKind, FrameSlot, RegisterRule
from memtrace.unwind.tables import Tables, code_pages
from tests.support.binaries import binary_at
from tests.support.harness import workload

LIBC = Path("/usr/lib/x86_64-linux-gnu/libc.so.6")


@pytest.fixture
def tables():
    made = Tables()
    yield made
    made.reader.close()


def rule_at(tables, binary, address):
    page, place = divmod(address - binary.code_shift, PAGE)
    return tables.rules[tables.page_of(binary, page)[place]]


def test_once_the_run_is_overdue_only_known_pages_have_rules():
    binary, is_overdue = binary_at(LIBC), False
    with contextlib.closing((tables := Tables(is_overdue=lambda: is_overdue)).reader):
        assert tables.page_of(binary, 200).any()
        is_overdue = True
        assert tables.page_of(binary, 200).any() and not tables.page_of(binary, 201).any()
        is_overdue = False
        assert tables.page_of(binary, 201).any()


def rows_by_readelf(path):
    """The address of each row of the table, and its columns."""
    command = ["readelf", "--debug-dump=frames-interp,no-follow-links", path]
    text = subprocess.run(command, capture_output=True, text=True).stdout
    for end, titles, rows in re.findall(r"FDE.*\.\.(\w+)\n +LOC(.*)\n((?:.+\n)+)", text):
        cells = {int(row[:16], 16): re.sub(r" \(\w+\)", "", row[16:]) for row in rows.splitlines()}
        for address in cells.keys() - {int(end, 16)}:
            yield address, dict(zip(titles.split(), cells[address].split(), strict=True))


def test_the_c_librarys_rules_are_those_that_readelf_prints(tables):
    binary, checked = binary_at(LIBC), 0
    for address, columns in rows_by_readelf(LIBC):
        rule = rule_at(tables, binary, address)
        if columns["ra"] == "u":
            assert rule.kind == FrameKind.ENTRY
        elif cfa := re.fullmatch(r"r(sp|bp|bx)\+(\d+)", columns["CFA"]):
            assert rule.cfa == RegisterRule(FrameSlot[cfa[1].upper()], int(cfa[2])), hex(address)
            for name, place in (("ra", rule.return_address), ("rbp", rule.bp), ("rbx", rule.bx)):
                if saved := re.fullmatch(r"c([-+]\d+)", columns.get(name, "")):
                    assert place == RegisterRule(FrameSlot.CFA, int(saved[1]), True), hex(address)
            checked += 1
    assert checked > 10_000


@pytest.mark.parametrize(
    ("compiler", "flags"), [("gcc", ()), ("gcc", ("-gz",)), ("clang", ("-gdwarf64",))]
)
def test_debug_frame_gives_the_rules_that_eh_frame_would(tables, compiler, flags):
    plain = binary_at(workload("calls", *flags, compiler=compiler))
    without = ("-fno-asynchronous-unwind-tables", "-fno-unwind-tables")
    debug = binary_at(workload("calls", *flags, *without, compiler=compiler))
    assert b".debug_frame" in debug.elf.named and b".debug_frame" not in plain.elf.named

    def runs(binary, name):
        (start,) = binary.elf.addresses_named(name, 1)
        end = start + binary.elf.symbol_at(start).size
        return tables.reader.runs(binary, binary.elf, start, end)

    for name in ("touch", "large_frame", "variable_frame", "realigned_frame"):
        assert runs(debug, name) == runs(plain, name)
        assert all(rule.kind == FrameKind.CALL for _, rule in runs(debug, name))


def test_rules_derived_from_code_agree_with_the_compilers(tables):
    binary, checked = binary_at(LIBC), 0
    for start in random.Random(1).sample(binary.elf.function_starts.tolist(), 200):
        if rule_at(tables, binary, start).cfa != RegisterRule(FrameSlot.SP, 8):
            continue  # This is the cold part of a function, which is not entered by a call.
        extent = binary.elf.function_extent(start)
        runs = tables.reader.runs(binary, binary.elf, start, extent.stop)
        if len({rule for _, rule in runs if rule}) == 1:
            continue  # Some of glibc's assembly has CFI that leaves out its pushes.
        for addresses, rule in analyze_function(binary.elf.read(start, len(extent)), start, True):
            stated = rule_at(tables, binary, addresses.start)
            if stated.kind == FrameKind.CALL and stated.cfa.base == rule.cfa.base:
                assert stated.cfa == rule.cfa, hex(addresses.start)
                checked += 1
    assert checked > 3000


def test_each_instruction_of_a_plt_stub(tables):
    """A stub jumps, pushes its number, and jumps again."""
    program = workload("calls", "-fcf-protection=none", "-Wl,-z,lazy")
    binary = binary_at(program)
    listing = subprocess.check_output(["objdump", "-d", "-j", ".plt", program], text=True)
    stubs = [int(each, 16) for each in re.findall(r"^(\w+) <\w+@plt>:", listing, re.M)]
    offsets = {
        tuple(rule_at(tables, binary, at + n).cfa.offset for n in (0, 6, 11)) for at in stubs
    }
    assert offsets == {(8, 8, 16)}


@pytest.mark.parametrize("flag", ["-fuse-ld=lld", "-fuse-ld=mold", "-static"])
def test_the_stubs_that_have_no_rules(tables, flag):
    program = workload("calls", flag)
    binary = binary_at(program)
    listing = subprocess.check_output(["objdump", "-d", "-j", ".text", program], text=True)
    sections = [each for name, each in binary.elf.named.items() if b"plt" in name]
    called = {int(each, 16) for each in re.findall(r"call +(\w+) <", listing)}
    stubs = {at for at in called for each in sections if 0 <= at - each.address < each.size}
    assert len(stubs) > 5
    assert {rule_at(tables, binary, at).cfa for at in stubs} == {RegisterRule(FrameSlot.SP, 8)}


def test_damaged_rules_stop_nothing(tables, tmp_path):
    program, chance = workload("calls"), random.Random(1)
    sections = binary_at(program).elf.named
    start, end = sections[b".eh_frame_hdr"].offset, sections[b".eh_frame"].offset
    end += sections[b".eh_frame"].size
    kinds = set()
    for number in range(60):
        data = bytearray(program.read_bytes())
        for _ in range(1 + number):
            data[chance.randrange(start, end)] = chance.randrange(256)
        (path := tmp_path / str(number)).write_bytes(data)
        binary = binary_at(path)
        for page in code_pages(binary)[0]:
            kinds |= {tables.rules[each].kind for each in set(tables.page_of(binary, page))}
    assert {FrameKind.NONE, FrameKind.CALL} <= kinds


ADD, IF, GOTO, EXIT = 0x07, 0x15, 0x05, 0x95


def trace(code, choices):
    """The additions that a program makes, as its branches go the given ways."""
    instructions, at, made = list(struct.iter_unpack("=BBhi", code)), 0, []
    for _ in range(400):
        opcode, _, offset, number = instructions[at]
        if opcode == EXIT or len(made) == 8:
            break
        made += [number] * (opcode == ADD)
        at += 1 + offset if opcode == GOTO or (opcode == IF and choices >> number & 1) else 1
    return made


def assembled(*steps):
    rows = [(op, 0, 0 if op == ADD else to - at - 1, at) for at, (op, to) in enumerate(steps)]
    return b"".join(struct.pack("=BBhi", *row) for row in (*rows, (EXIT, 0, 0, 0)))


@given(
    st.lists(
        st.tuples(st.sampled_from([ADD, IF, GOTO]), st.integers(0, 12)), min_size=12, max_size=12
    ),
    st.integers(0, 4095),
)
def test_mending_loops_changes_no_result(steps, choices):
    code = assembled(*steps)
    mended = with_loops_closed_by_jumps(code)
    assert trace(mended, choices) == trace(code, choices)
    assert with_loops_closed_by_jumps(mended) == mended


def test_a_loop_that_is_entered_in_its_middle_gets_a_jump():
    mended = with_loops_closed_by_jumps(assembled((GOTO, 2), (ADD, 0), (IF, 1)))
    assert list(mended[::8]) == [GOTO, ADD, GOTO, IF, EXIT]

"""The shared x86 package, on code that the system's assembler makes."""

import re
import subprocess
from types import SimpleNamespace

import iced_x86

from memtrace.x86.blocks import FunctionGraph
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_reachable, decode_window
from memtrace.x86.effects import DWARF_NUMBER, outputs
from memtrace.x86.loops import innermost_loop
from memtrace.x86.registers import GPRS, RAX, RCX, RDX, Register
from tests.support.assembly import assemble


def assembled(source, folder):
    """A function that reads the code, and the address of each label."""
    code, labels = assemble(source, folder)
    return lambda address, size: code[address : address + size], SimpleNamespace(**labels)


def addresses(instructions):
    return [instruction.ip for instruction in instructions]


def test_registers_have_the_dwarf_numbers_that_the_assembler_gives_them(tmp_path):
    names = [each.name for each in GPRS] + ["XMM0", "XMM15", "XMM16", "XMM31", "MM7", "K1"]
    expected = {name.lower(): DWARF_NUMBER[getattr(iced_x86.Register, name)] for name in names}
    expected |= {"rflags": Register.FLAGS, "fs.base": Register.FS, "gs.base": Register.GS}
    rules = [f".cfi_undefined {name}" for name in expected]
    assembled("\n".join([".cfi_startproc", "nop", *rules, ".cfi_endproc"]), tmp_path)
    frames = subprocess.check_output(["readelf", "-wf", tmp_path / "a.o"], text=True)
    assert list(map(int, re.findall(r"DW_CFA_undefined: r(\d+)", frames))) == [*expected.values()]


def test_recursive_descent_finds_the_exits_and_skips_data(tmp_path):
    source = """
        test edi, edi; jz zero
        cold: js other
        first: ret
        .byte 0xc3, 0xc3
        zero: call other
        tail: jmp other
        other: ret
    """
    read, at = assembled(source, tmp_path)
    graph = ControlFlowGraph(decode_reachable(read, 0, range(at.other), limit=100))
    assert addresses(graph.returns()) == [at.first]
    assert addresses(graph.tail_calls()) == [at.cold, at.tail]


def test_dataflow_reaches_a_fixed_point_around_a_loop(tmp_path):
    source = "mov eax, 1; head: mov edx, 2; mov ecx, 3; jnz head; last: ret; end:"
    read, at = assembled(source, tmp_path)
    graph = ControlFlowGraph(decode_reachable(read, 0, range(at.end), limit=100))

    def solve(max_steps):
        def add_written(written, instruction):
            return written | {*outputs(instruction).gprs}

        return graph.solve_forward(0, frozenset(), add_written, frozenset.union, max_steps)

    assert solve(100)[at.head] == solve(100)[at.last] == {RAX, RCX, RDX}
    assert solve(3) is None


def test_a_window_that_starts_inside_an_instruction_has_its_inner_loop(tmp_path):
    source = """
        movabs rax, 0x0606060606060606
        outer: inc rdx
        inner: add rax, [rdi]
        step: dec rcx
        back: jnz inner
        jmp outer
    """
    read, at = assembled(source, tmp_path)
    cut = 3
    graph = ControlFlowGraph(decode_window(read(cut, 100), at.step - cut))
    found = [address + cut for address in addresses(innermost_loop(graph, at.step - cut))]
    assert found == [at.inner, at.step, at.back]


def test_blocks_follow_a_jump_table_and_stop_at_a_call_that_never_returns(tmp_path):
    source = """
        lea rdx, [rip + table]; movsxd rax, dword ptr [rdx + rdi*4]; add rax, rdx; jmp rax
        fatal: call end
        one: inc esi; jmp done
        two: dec esi
        done: ret
        end: ud2
        table: .long fatal - table, one - table, two - table
    """
    read, at = assembled(source, tmp_path)
    elf = SimpleNamespace(read=read, is_fixed=False, relocation=lambda address: None)
    graph = FunctionGraph(elf, [(0, at.end)], can_return=lambda call: False)
    (dispatcher,) = graph.entry.successors
    assert [block.extent[0] for block in dispatcher.successors] == [at.fatal, at.one, at.two]
    assert graph.block_at(at.fatal).successors == []
    assert graph.block_at(at.done).dominator is dispatcher

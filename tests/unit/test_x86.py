"""Which access the timer blames, on code that the system's assembler makes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.model.perf import datasrc
from memtrace.model.samples import NA
from memtrace.timer import recipe
from memtrace.timer.recipe import ALL_STATES, EXACT, INFERRED, MARGIN, UNKNOWN, WINDOW, ZERO
from memtrace.timer.x86.attribution import recipes_at
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_window
from memtrace.x86.registers import PtRegsSlot
from tests.support.assembly import assemble

LOAD, STORE, PREFETCH = datasrc.LOAD, datasrc.STORE, datasrc.PREFETCH
RIP, RAX, RBX, RDI, RSI, RSP = 0x400000, 0x10000, 0x20, 0x7000000, 0x9000000, 0x7FFF0000
FS, GS = 0x7F0000000000, 0x7E0000000000
VALUES = {
    "RIP": RIP,
    "RAX": RAX,
    "RBX": RBX,
    "RDI": RDI,
    "RSI": RSI,
    "RSP": RSP,
    "FS": FS,
    "GS": GS,
}


def graph_of(code, anchor):
    return ControlFlowGraph(decode_window(code, anchor))


@pytest.fixture
def blamed(tmp_path):
    """The (op, address, attribution) of a sample at the label `ip`; None for no access."""

    def blame(source, flag_state=0):
        padded = f".fill {MARGIN},1,0x90\n{source}\n.fill {WINDOW},1,0x90"
        code, labels = assemble(padded, tmp_path)
        ip = labels["ip"]
        recipes = recipes_at(graph_of(code[:WINDOW], ip), ip)
        (packed,) = (each.pack(when) for each, when in recipes.items() if when >> flag_state & 1)
        registers = np.array([[VALUES.get(each.name, 0) for each in PtRegsSlot] + [0]], np.uint64)
        fields = recipe.evaluate(
            np.frombuffer(packed, recipe.RECIPE.dtype), registers, PtRegsSlot.RIP
        )
        data_src, address, how = (
            int(fields[n][0]) for n in ("data_src", "addr", "attribution_code")
        )
        blame.is_locked = datasrc.LOCK.of(data_src) == 2
        return None if data_src == NA else (datasrc.OP.of(data_src), address, how)

    return blame


@pytest.mark.parametrize(
    ("source", "op", "address"),
    [
        ("mov rcx, [rdi + rbx*8 + 24]", LOAD, RDI + RBX * 8 + 24),
        ("mov [rdi - 8], rax", STORE, RDI - 8),
        ("mov ecx, [rip + 0x1000]", LOAD, RIP + 0x1000),
        ("mov rcx, fs:[0x28]", LOAD, FS + 0x28),
        ("mov rcx, gs:[rbx]", LOAD, GS + RBX),
        ("vmovdqu ymm0, [rsi + 32]", LOAD, RSI + 32),
        ("vaddps zmm0, zmm1, [rsi + 128]", LOAD, RSI + 128),
        ("movntdq [rdi], xmm0", STORE, RDI),
        ("prefetcht0 [rsi + 256]", PREFETCH, RSI + 256),
        ("add qword ptr [rdi], 1", LOAD | STORE, RDI),
        ("push rbx", STORE, RSP),
        ("pop rcx", LOAD, RSP - 8),
    ],
)
def test_the_access_before_ip(blamed, source, op, address):
    assert blamed(f"{source}; ip: imul rdx, rdx") == (op, address, EXACT)
    assert not blamed.is_locked


@pytest.mark.parametrize("source", ["lock inc dword ptr [rdi]", "xchg [rdi], rcx"])
def test_locked(blamed, source):
    assert blamed(f"{source}; ip: imul rdx, rdx") == (LOAD | STORE, RDI, EXACT)
    assert blamed.is_locked


@pytest.mark.parametrize("source", ["lea rcx, [rdi + 8]", "nop dword ptr [rax]", "imul rcx, rcx"])
def test_no_access(blamed, source):
    assert blamed(f"{source}; ip: imul rdx, rdx") is None


def test_strings_are_interrupted_in_themselves(blamed):
    assert blamed("ip: rep stosb") == (STORE, RDI, EXACT)
    sides = {blamed("ip: rep movsb", coin) for coin in (0, recipe.RANDOM_BIT)}
    assert sides == {(LOAD, RSI, INFERRED), (STORE, RDI, INFERRED)}


def test_a_compare_that_is_fused_with_its_branch(blamed):
    not_taken = "cmp [rdi + 8], rax; je 1f; ip: imul rdx, rdx; 1:"
    taken = "cmp [rdi + 8], rax; je ip; ret; ip: imul rdx, rdx"
    assert blamed(not_taken) == blamed(taken, ZERO) == (LOAD, RDI + 8, EXACT)


def test_the_flags_tell_which_way_a_jump_target_was_reached(blamed):
    source = "cmp [rdi], rax; je ip; mov rcx, [rsi]; ip: imul rdx, rdx"
    assert blamed(source) == (LOAD, RSI, EXACT)
    assert blamed(source, ZERO)[2] == INFERRED  # either way is possible


def test_code_that_does_not_fall_through_is_not_blamed(blamed):
    assert blamed("mov rcx, [rdi]; jmp rax; ip: imul rdx, rdx") is None


def test_chains_name_the_next_link(blamed):
    loop = "1: {}; ip: dec rcx; jnz 1b"
    assert blamed(loop.format("mov rax, [rax + 8]")) == (LOAD, RAX + 8, INFERRED)
    assert blamed(loop.format("mov eax, [rdi + rax*4]")) == (LOAD, RDI + 4 * RAX, INFERRED)


def test_a_tree_names_the_next_nodes_children_and_not_its_key(blamed):
    step = "1: setg dl; movzx edx, dl; mov rax, [rax + rdx*8 + 8]"
    assert blamed(f"{step}; ip: cmp esi, [rax]; jne 1b") == (LOAD, RAX + 8, INFERRED)


def test_a_short_loop_waits_for_its_access_wherever_it_is_interrupted(blamed):
    loop = "1: add rax, [rdi]; {} add rdi, 8; cmp rdi, rdx; ip: jne 1b"
    assert blamed(loop.format("")) == (LOAD, RDI - 8, INFERRED)
    assert blamed(loop.format("imul rax, rax;")) is None
    assert blamed(loop.format("xor rcx, rax; shl rcx, 3;" * 3)) is None


def test_a_random_index_is_worked_out_again(blamed):
    scaled = "mov rax, rsi; shr rax, 2; imul rax, rbx; shr rax, 4; imul rax, rbx; shl rax, 3"
    load = "movzx eax, byte ptr [rax + rdi]; ip: ret"
    address = RDI + RBX + 8 * RBX * ((RSI >> 2) * RBX >> 4)
    assert blamed(f"{scaled}; add rax, rbx; {load}") == (LOAD, address, INFERRED)
    remainder = "mov rax, rsi; xor edx, edx; div rbx; mov rdx, [rdi + rdx*8]; ip: ret"
    assert blamed(remainder) == (LOAD, RDI + RSI % RBX * 8, INFERRED)
    assert blamed(f"mov eax, esi; shr eax, 3; xor eax, esi; {load}") == (
        LOAD,
        RDI + (RSI % 2**32 ^ RSI % 2**32 >> 3),
        INFERRED,
    )


def test_an_overwritten_address_is_worked_out_again_or_is_unknown(blamed):
    again = "lea rax, [rdi + rbx*2]; mov rax, [rax + 16]; ip: imul rdx, rdx"
    assert blamed(again) == (LOAD, RDI + 2 * RBX + 16, INFERRED)
    assert blamed("rdtsc; mov rax, [rax]; ip: ret") == (LOAD, NA, UNKNOWN)
    assert blamed("mov ecx, [eax + ebx]; ip: ret") == (LOAD, NA, UNKNOWN)  # the x32 ABI


@given(code=st.binary(min_size=WINDOW, max_size=WINDOW), place=st.integers(0, recipe.BLOCK - 1))
def test_any_bytes_give_one_recipe_for_each_flag_state(code, place):
    recipes = recipes_at(graph_of(code, MARGIN + place), MARGIN + place)
    assert sum(recipes.values()) == np.bitwise_or.reduce([*recipes.values()]) == ALL_STATES
    assert {len(each.pack(when)) for each, when in recipes.items()} == {
        recipe.RECIPE.dtype.itemsize
    }

"""What the code round an access says of how its misses overlap."""

import iced_x86
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.timer.waiting.code import CodeRegion
from memtrace.timer.waiting.words import IRREGULAR, UNKNOWN_STRIDE, LoopKind, LoopShape, LoopShapes
from memtrace.timer.x86.codegen import INSTRUCTIONS, encode
from memtrace.timer.x86.loops import describe_loop
from tests.support.assembly import assemble

RANDOM = "imul rbx, rsi; mov rcx, rbx; shr rcx, 40"


def shape_at(code, at):
    return describe_loop(CodeRegion(code, at))[0]


@pytest.fixture
def shape(tmp_path):
    """That of the instruction at the label `at`."""

    def of(source):
        code, labels = assemble(f".fill 64,1,0x90\n{source}\nret\n.fill 64,1,0x90", tmp_path)
        return shape_at(code, labels["at"])

    return of


@pytest.mark.parametrize(
    ("body", "kind", "stride"),
    [
        ("at: mov rax, [rax]", LoopKind.CHAIN, IRREGULAR),
        ("at: mov eax, [rdi + rax*4]", LoopKind.CHAIN, IRREGULAR),
        ("at: add rax, [rdi]; add rdi, 8", LoopKind.INDEPENDENT, 8),
        ("at: add rax, [rdi]; sub rdi, 320", LoopKind.INDEPENDENT, 320),
        ("at: add rax, [rdi + rcx*8]; add rcx, 4; and rcx, r8", LoopKind.INDEPENDENT, 32),
        ("at: add rax, [rdi]; add rdi, rsi", LoopKind.INDEPENDENT, UNKNOWN_STRIDE),
        (f"{RANDOM}; at: add rax, [rdi + rcx*8]", LoopKind.INDEPENDENT, IRREGULAR),
        (f"{RANDOM}; at: test byte ptr [rdi + rcx], 1; je 2f; inc rax; 2:", LoopKind.BRANCHING, 0),
    ],
)
def test_a_counted_loop(shape, body, kind, stride):
    found = shape(f"1: {body}; dec rdx; jne 1b")
    assert (found.kind, found.stride) == (kind, stride)


def test_a_list_that_ends_is_a_search(shape):
    assert shape("1: at: mov rax, [rax]; test rax, rax; jne 1b").kind == LoopKind.SEARCH


def test_work_that_the_load_feeds_is_told_from_work_beside_it(shape):
    fed = shape("1: at: mov rax, [rax]; imul rax, rbx; imul rax, rbx; dec rdx; jne 1b")
    beside = shape("1: at: mov rax, [rax]; imul rcx, rbx; imul rcx, rbx; dec rdx; jne 1b")
    assert (fed.fed_cycles, fed.free_cycles) == (4 + 6, 1)
    assert (beside.fed_cycles, beside.free_cycles) == (4, 6)


def test_code_outside_a_loop_says_nothing(shape):
    assert shape("at: mov rax, [rdi]") == LoopShape()


@given(st.binary(min_size=64, max_size=200), st.integers(0, 63))
def test_any_bytes_have_a_shape_that_fits_a_word(code, at):
    assert 0 <= shape_at(code, at).pack() < 1 << 63


@given(st.tuples(*(st.integers(0, most) for most in (3, 1, 4095, 2047, 2047, 31, UNKNOWN_STRIDE))))
def test_a_shape_comes_back_from_its_word(values):
    columns = LoopShapes(np.array([LoopShape(*values).pack()], np.uint64))
    assert tuple(int(column[0]) for column in vars(columns).values()) == values


@pytest.mark.parametrize("text", INSTRUCTIONS)
def test_the_microbenchmarks_run_the_instructions_that_they_name(text):
    (instruction,) = iced_x86.Decoder(64, encode(text, 1000))
    assert format(instruction, "i") == text.replace("N", "3E8h")

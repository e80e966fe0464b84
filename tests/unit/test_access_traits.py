"""What the machine code around an access shows about its possible fixes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.model.program.traits import UNKNOWN_STRIDE, AccessTraits, AddressForm
from memtrace.timer.waiting.code import CodeRegion
from memtrace.timer.x86.traits import access_traits
from memtrace.x86.registers import PT_REGS_SLOT, Register
from tests.support.assembly import assemble

TABLE = 0x7F00_0000_0000


@pytest.fixture
def traits(tmp_path):
    """Those of the instruction at the label `at`, which was sampled with the given registers."""

    def of(source, **registers):
        code, labels = assemble(f".fill 64,1,0x90\n{source}\nret\n.fill 64,1,0x90", tmp_path)
        values = [0] * (max(PT_REGS_SLOT.values()) + 1)
        for name, value in registers.items():
            values[PT_REGS_SLOT[Register[name.upper()]]] = value
        snapshots = [(labels["at"], values)] if registers else []
        return access_traits(CodeRegion(code, labels["at"], snapshots=snapshots))

    return of


def counted(body):
    return f"1: {body}; dec rdx; jne 1b"


@pytest.mark.parametrize(
    ("body", "form"),
    [
        ("at: mov rax, [rax]", "POINTER"),
        ("at: add rbx, [rax + 16]; mov rax, [rax + 8]", "POINTER"),
        (
            "at: cmp [rax], rsi; mov rcx, [rax+8]; cmovb rcx, [rax+16]; mov rax, rcx",
            "CHOSEN_POINTER",
        ),
        ("movzx ecx, byte ptr [rdi]; inc rdi; at: mov rax, [rax + rcx*8]", "CHOSEN_POINTER"),
        (
            "at: cmp [rax], rsi; jb 2f; mov rax, [rax+8]; jmp 3f; 2: mov rax, [rax+16]; 3:",
            "CHOSEN_POINTER",
        ),
        ("mov rax, [rdi]; add rdi, 8; at: add rbx, [rax + 24]", "POINTER_ARRAY"),
        ("mov rax, [rdi]; add rdi, 24; at: addss xmm0, [rax + rsi*4]", "ROW_TABLE"),
        ("lea rcx, [r8+r9]; shr rcx, 1; at: cmp [rdi + rcx*8], rsi; cmovb r8, rcx", "BISECTION"),
        ("at: cmp [rdi + rcx*4], esi; adc rcx, rcx", "BISECTION"),
        ("imul rax, rsi; shr rax, 40; at: mov rax, [rdi + rax*8]", "HASH"),
        ("mov rcx, rax; shr rcx, 40; imul rax, rsi; at: add rax, [rdi + rcx*8]", "HASH"),
        ("at: mov eax, [rdi + rax*4]", "OTHER"),
        ("mov eax, [rsi]; add rsi, 4; at: add ebx, [rdi + rax*4]", "OTHER"),
    ],
)
def test_the_form_of_an_address(traits, body, form):
    assert AddressForm(traits(counted(body)).form).name == form


def test_a_chain_that_starts_at_a_bucket(traits):
    walk = "mov rax, [rdi + rdx*8]; 1: at: cmp [rax+8], rsi; je 2f; mov rax, [rax]; jmp 1b; 2:"
    assert traits(f"div rcx; {walk}").form == AddressForm.BUCKET_CHAIN
    assert traits(f"inc rdx; {walk}").form == AddressForm.POINTER


def test_a_tree_whose_links_are_both_loaded_before_the_branch(traits):
    links = "at: mov rcx, [rax + 16]; mov rsi, [rax + 24]; cmp [rax + 32], rdi"
    tree = counted(f"{links}; jb 2f; mov rax, rcx; jmp 3f; 2: mov rax, rsi; 3:")
    assert traits(tree).form == AddressForm.CHOSEN_POINTER
    assert traits(counted(f"{links}; add rbx, rsi; mov rax, rcx")).form == AddressForm.POINTER


def test_only_its_value_tells_a_column_offset_from_a_table_of_bytes(traits):
    loop = counted("mov rax, [rdi]; add rdi, 8; at: add bl, [rax + rsi]")
    assert traits(loop, rsi=400).form == AddressForm.ROW_TABLE
    assert traits(loop, rsi=TABLE).form != AddressForm.ROW_TABLE


@pytest.mark.parametrize(
    "body",
    [
        "at: add rax, [rdi]; add rdi, rbx",
        "at: add rax, [r12]; call 2f; add r12, rbx; 2:",
        "mov rcx, r8; imul rcx, rbx; inc r8; at: add al, [rdi + rcx]",
        "at: add rax, [rdi]; add rax, [rdi + rbx]; lea rdi, [rdi + rbx*2]",
    ],
)
def test_a_row_length_in_a_register(traits, body):
    assert traits(counted(body), rbx=6000).stride == 6000
    assert traits(counted(body)).stride == UNKNOWN_STRIDE


def test_the_nearer_of_two_bounds_gives_the_trip_count(traits):
    tile = (
        "1: at: add rax, [rdi]; add rdi, 4000; inc rcx; cmp rcx, r8; jae 2f; cmp rcx, r9; jb 1b; 2:"
    )
    assert 16 <= traits(tile, rcx=112, r8=128, r9=3000).trip_count <= 64
    assert traits(tile, rcx=112, r8=3000, r9=3000).trip_count > 2000


def test_a_transpose_copies_and_a_sum_does_not(traits):
    column = "at: mov rax, [rdi]; add rdi, 8000"
    assert traits(counted(f"{column}; mov [rsi], rax; add rsi, 8")).is_copy
    assert not traits(counted(f"{column}; imul rax, [rsi]; add rsi, 8; add [rbx], rax")).is_copy


def test_what_keeps_misses_from_overlapping(traits):
    gather = "mov eax, [rsi]; add rsi, 4; cmp rax, r8; jae 3f; at: mov eax, [rdi + rax*4]"
    plain = traits(counted(f"{gather}; add ebx, eax") + "; 3:")
    assert not (plain.feeds_branch or plain.has_calls or plain.has_prefetch)
    assert traits(counted(f"{gather}; test eax, eax; je 2f; inc ebx; 2:") + "; 3:").feeds_branch
    assert traits(counted(f"{gather}; call 3f") + "; 3:").has_calls
    assert traits(counted(f"prefetcht0 [r9]; {gather}") + "; 3:").has_prefetch
    assert traits("at: mov eax, [rdi + rsi*4]").is_outside_loop


@pytest.mark.parametrize(("distance", "streams"), [(1 << 16, 12), ((1 << 16) + 64, 1)])
def test_arrays_at_the_same_offset_in_their_pages(traits, distance, streams):
    others = "; ".join(f"add eax, [rdi + {n * distance}]" for n in range(1, 12))
    assert traits(counted(f"at: mov eax, [rdi]; {others}; add rdi, 4")).same_set_streams == streams


def test_gaps_that_look_like_alignment_holes(traits):
    padded = "at: add al, [rdi]; add rbx, [rdi + 8]; add al, [rdi + 16]"
    assert traits(counted(f"{padded}; add rdi, 24")).hole_bytes == 14
    assert traits(counted(f"{padded}; add rdi, 40")).hole_bytes == 0  # It skips whole members.


@given(st.integers(0, (1 << 59) - 1))
def test_traits_survive_their_word(word):
    assert AccessTraits.unpack(word).pack() == word

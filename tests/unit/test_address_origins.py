"""Backward slicing tells addresses that are computed from those that wait for a load."""

import numpy as np
import pytest

from memtrace.timer.waiting.code import CodeRegion
from memtrace.timer.waiting.words import AddressOrigins, OriginKind
from memtrace.timer.x86.slices import address_origin
from tests.support.assembly import assemble

STATE = "[rip + state]"
GO_FUNCTION = (
    "1: cmp rsp, [r14 + 16]; jbe 2f; {}; ret; 2: mov [rsp + 8], rax; mov [rsp + 16], rbx; "
    "call other; mov rax, [rsp + 8]; mov rbx, [rsp + 16]; jmp 1b"
)
HASH = "imul rax, r8; shr rax, 40"


def origin_of(source, folder):
    code, labels = assemble(f"{source}\nret\nother: ret\nstate: .quad 0", folder)
    found = address_origin(CodeRegion(code, labels["at"]), lambda pid, address: [])
    return found, labels


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("1: at: mov rax, [rax + 8]; test rax, rax; jne 1b", OriginKind.LINKED),
        ("1: at: add rbx, [rax + 16]; mov rax, [rax]; test rax, rax; jne 1b", OriginKind.LINKED),
        ("1: mov rdi, rax; call other; at: add rbx, [rax + 32]; jne 1b", OriginKind.LINKED),
        (
            f"mov r8d, 5; mov rax, {STATE}; {HASH}; at: mov rax, [rbx + rax]; mov {STATE}, rax",
            OriginKind.LINKED,
        ),
        ("mov eax, [rbx + 4]; at: mov eax, [r12 + rax*4]; mov [rbx + 4], eax", OriginKind.LINKED),
        (
            f"mov r8d, 5; mov rax, {STATE}; {HASH}; mov {STATE}, rax; at: mov rax, [rbx + rax]",
            OriginKind.COMPUTED,
        ),
        ("1: mov eax, [rbx]; at: add r10, [r12 + rax*8]; add rbx, 4; jne 1b", OriginKind.LOADED),
        ("at: mov rax, [rdi]", OriginKind.UNKNOWN),
        (GO_FUNCTION.format("at: mov rax, [rax + 8]"), OriginKind.UNKNOWN),
        (
            GO_FUNCTION.format("lea rcx, [rip + state]; at: mov eax, [rcx + rbx]"),
            OriginKind.UNKNOWN,
        ),
    ],
)
def test_the_kind_of_origin(tmp_path, source, kind):
    assert origin_of(source, tmp_path)[0].kind == kind


def test_the_feeder_is_the_load_that_gave_the_address(tmp_path):
    found, labels = origin_of("feeder: mov rax, [rbx + r12*8]; at: mov rax, [rax + 8]", tmp_path)
    assert found.feeders == (labels["feeder"] - labels["at"],)
    assert AddressOrigins(np.array([found.pack()], np.uint64)).feeders[0] == found.feeders

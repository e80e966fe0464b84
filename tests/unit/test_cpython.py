"""The CPython resolver, on the memory of this very process, with the interpreter as the oracle."""

import argparse
import ast
import ctypes
import os
import struct
import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.analysis.advice.patterns import python_objects
from memtrace.model.program.layouts import LAYOUTS
from memtrace.model.program.runtimes import RuntimeCode, RuntimeFrame
from memtrace.model.samples import Samples, constant
from memtrace.runtimes.cpython import classes, code
from memtrace.runtimes.cpython.strings import read_str
from memtrace.runtimes.cpython.versions import TP_NAME, VERSIONS
from memtrace.runtimes.memory import BadMemory, ProcessMemory
from memtrace.runtimes.stacks import merge_stacks
from tests.support.python_programs import wrong_offsets

VERSION = VERSIONS[sys.version_info.minor]
MEMORY = ProcessMemory(os.getpid())
EVAL = "_PyEval_EvalFrameDefault"


def _code_objects(outer):
    yield outer
    for inner in outer.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _code_objects(inner)


def _read(each, fingerprint=None):
    if fingerprint is None:
        fingerprint = code.fingerprint(MEMORY.unpack("=3Q", id(each) + VERSION.co_filename))
    return code.read_code_object(MEMORY, VERSION, id(types.CodeType), id(each), fingerprint)


def _describe(kind, storage=classes.Storage.OBJECT):
    return classes.describe(MEMORY, VERSION, storage, id(kind), MEMORY.u64(id(kind) + TP_NAME))


def test_the_offsets_are_those_of_the_headers():
    assert wrong_offsets("/usr/bin/python3") == {}


@pytest.mark.parametrize("module", [argparse, ast])
def test_every_instruction_has_the_interpreters_line(module):
    with open(module.__file__) as source:
        compiled = compile(source.read(), "/src/größe.py", "exec")
    for each in _code_objects(compiled):
        found = _read(each)
        assert (found.function, found.file) == (
            getattr(each, "co_qualname", each.co_name),
            "/src/größe.py",
        )
        for start, end, line in each.co_lines():
            if line and end > start:
                assert found.lines.line_at(start) == found.lines.line_at(end - 2) == line


def test_another_code_object_at_the_address_is_not_taken_for_the_sampled_one():
    one, other = _read.__code__, _describe.__code__
    with pytest.raises(BadMemory):
        _read(other, code.fingerprint(MEMORY.unpack("=3Q", id(one) + VERSION.co_filename)))


@pytest.mark.parametrize("text", ["name", "größe", "名前", "🐍.py"])
def test_names_are_read_in_every_width(text):
    assert read_str(MEMORY, VERSION, id(text)) == text


def test_a_path_that_is_not_utf_8_is_escaped():
    path = os.fsdecode(b"/src/caf\xe9.py")
    assert read_str(MEMORY, VERSION, id(path)) == r"/src/caf\xe9.py"


@pytest.mark.parametrize(
    ("function", "file", "is_app"),
    [
        ("bfs", "/src/graph.py", True),
        ("bfs", "/home/ann/python3/graph.py", True),
        ("<module>", "<stdin>", True),
        ("f", "<ipython-input-3-5f1a>", True),
        ("main", "/usr/local/bin/report", True),
        ("<module>", "/srv/venv/bin/gunicorn", False),
        ("merge", "/srv/venv/lib/python3.12/site-packages/pandas/core/frame.py", False),
        ("load", "/usr/lib/python3/dist-packages/yaml/__init__.py", False),
        ("loads", "/usr/lib64/python3.11/json/__init__.py", False),
        ("_find_and_load", "<frozen importlib._bootstrap>", False),
    ],
)
def test_the_programs_own_code_is_told_from_libraries(function, file, is_app):
    assert code.is_app_code(function, file) == is_app


class Base:
    __slots__ = ("seen",)


class Node(Base):
    __slots__ = ("next", "weight")


def test_slots_are_where_the_interpreter_stores_them():
    node = Node()
    node.seen, node.next, node.weight = object(), object(), object()
    parts = {part.path: part.offset for part in _describe(Node).layout.parts}
    block = id(node) - parts["Node.ob_refcnt"]
    assert _describe(Node).layout.size == sys.getsizeof(node)
    for name in ("seen", "next", "weight"):
        assert MEMORY.u64(block + parts[f"Node.{name}"]) == id(getattr(node, name))


def test_attributes_are_in_the_order_in_which_they_were_first_set():
    class Order:
        def __init__(self):
            self.number = self.total = 1

    Order()
    parts = _describe(Order, classes.Storage.VALUES).layout.parts
    assert [(part.path, part.offset) for part in parts] == [("Order.number", 0), ("Order.total", 8)]


def test_a_tuples_items_follow_its_header():
    items, found = (None, Ellipsis), _describe(tuple)
    block = id(items) - found.layout.part_named("tuple.ob_refcnt").offset
    assert MEMORY.u64(block + found.items_at + found.item_size) == id(Ellipsis)


@given(st.lists(st.sampled_from([0, 1, 16, 24, 2**31, 2**63, 2**64 - 1, "self", "type", "name"])))
def test_a_forged_object_is_refused_or_read_within_bounds(words):
    """Its pointers lead to itself, to a real type or to nowhere."""
    forged = ctypes.create_string_buffer(1024)
    known = {"self": ctypes.addressof(forged), "type": id(type), "name": id("name")}
    words = [known.get(word, word) for word in ([1, "type", *words] * 128)[:128]]
    struct.pack_into("=128Q", forged, 0, *words)
    for storage in (classes.Storage.OBJECT, classes.Storage.VALUES):
        try:
            found = classes.describe(MEMORY, VERSION, storage, known["self"], words[TP_NAME // 8])
        except (BadMemory, ValueError):
            continue
        assert all(0 <= part.offset <= found.layout.size for part in found.layout.parts)


@given(st.binary(max_size=200), st.sampled_from(sorted(VERSIONS)), st.integers(-2, 4000))
def test_any_line_table_gives_a_line_or_is_refused(table, minor, offset):
    try:
        line = code.LineTable(minor, table, 1).line_at(offset)
    except (BadMemory, struct.error):
        return
    assert line >= 0


def _python(*calls, is_cut=False):
    frames = [
        RuntimeFrame(name, "a.py", 1, True, name == call.split()[-1])
        for call in calls
        for name in call.split()
    ]
    return RuntimeCode(tuple(frames), evaluator=EVAL, is_cut=is_cut)


@pytest.mark.parametrize(
    ("native", "python", "merged"),
    [
        (f"find {EVAL} sort {EVAL} main", _python("key", "f top"), "find key sort f top main"),
        # A cold part of the evaluator has no symbol, and a new call has no frame yet.
        (f"[unknown] sort {EVAL} main", _python("key", "top"), "[unknown] key sort top main"),
        (f"{EVAL} sort {EVAL} main", _python("top"), f"{EVAL} sort top main"),
        # Either stack can end early.
        (f"find {EVAL} sort [cut]", _python("key", "f top"), "find key sort f top [cut]"),
        (f"{EVAL} sort {EVAL} main", _python("key", is_cut=True), f"key sort {EVAL} main"),
        ("", _python("f top"), "f top [cut]"),
    ],
)
def test_python_frames_take_the_place_of_the_evaluator(native, python, merged):
    assert merge_stacks(tuple(native.split()), python) == tuple(merged.split())


def _remedy_for(*found):
    codes = [LAYOUTS.code(each.layout) for each in found]
    columns = {"layout": np.array(codes, np.uint64), "wait_ns": constant(10**6, len(codes))}
    rows = Samples.single(columns, len(codes))
    return python_objects._remedy(rows, [*python_objects._waiting_by_class(rows)])


def test_slots_are_advised_only_where_attributes_are_stored_apart():
    class Order:
        pass

    values = _describe(Order, classes.Storage.VALUES)
    assert "give Order __slots__" in _remedy_for(_describe(Order), values)
    assert "__slots__" not in _remedy_for(_describe(Node))
    assert _remedy_for(_describe(float)).startswith("Keep the numbers in an array")

"""HotSpot's encodings, bytecode and rules, without a JVM."""

import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.runtimes.hotspot import caches, code_cache, encodings
from memtrace.runtimes.hotspot.bytecode import Effect, MethodBody
from memtrace.runtimes.hotspot.encodings import FieldRecord, Unsigned5Stream
from memtrace.runtimes.hotspot.origins import is_application
from memtrace.runtimes.hotspot.vmstructs import VmStructs
from memtrace.runtimes.interface import Unsupported
from memtrace.runtimes.memory import BadMemory

U16, U32 = st.integers(0, 0xFFFF), st.integers(0, 0xFFFFFFFF)
BIAS = st.sampled_from([0, 1])


def unsigned5(value, bias):
    low_values, data = 192 - bias, b""
    while value >= low_values and len(data) < 4:
        value, digit = divmod(value - low_values, 64)
        data += bytes([192 + digit])
    return data + bytes([value + bias])


def signed5(value, bias):
    return unsigned5(value << 1 ^ value >> 31, bias)


@pytest.mark.parametrize(
    "data, bias, value",
    [(b"\xbf", 0, 191), (b"\xc0\x00", 0, 192), (b"\xbf", 1, 190), (b"\xc0\x01", 1, 191)],
)
def test_the_boundary_between_one_byte_and_two(data, bias, value):
    assert Unsigned5Stream(data, bias).unsigned() == value


@given(st.lists(U32), BIAS)
def test_integers_round_trip(values, bias):
    stream = Unsigned5Stream(b"".join(unsigned5(value, bias) for value in values), bias)
    assert [stream.unsigned() for _ in values] == values
    with pytest.raises(BadMemory):
        stream.unsigned()


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(1, 20)) | st.tuples(U16, U16)), BIAS)
def test_line_tables_round_trip(pairs, bias):
    data, previous = b"", (0, 0)
    for pair in pairs:
        bci, line = pair[0] - previous[0], pair[1] - previous[1]
        if 0 <= bci < 32 and 0 <= line < 8 and 0 < bci << 3 | line < 255:
            data += bytes([bci << 3 | line])
        else:
            data += b"\xff" + signed5(bci, bias) + signed5(line, bias)
        previous = pair
    expected = sorted(pairs, key=lambda pair: pair[0])
    assert encodings.decode_line_table(data + b"\0other tables", bias) == expected


RECORDS = st.builds(FieldRecord, U16, U16, st.integers(0, 1 << 20), st.booleans(), st.booleans())


@given(st.lists(st.tuples(RECORDS, st.booleans())))
def test_both_formats_of_fields_round_trip(fields):
    array, stream = b"", unsigned5(len(fields), 1) + unsigned5(0, 1)
    for (name, signature, offset, is_static, is_injected), is_generic in fields:
        access = 8 * is_static | 0x400 * is_injected | 0x800 * is_generic
        array += struct.pack("<4HI", access, name, signature, 0, offset << 2 | 1)
        numbers = [name, signature, offset, 8 * is_static, 2 * is_injected | 4 * is_generic]
        stream += b"".join(unsigned5(number, 1) for number in numbers + [7] * is_generic)
    array += b"\7\0" * sum(is_generic for _, is_generic in fields)
    expected = [record for record, _ in fields]
    assert encodings.decode_field_array(array) == encodings.decode_field_stream(stream) == expected


@pytest.mark.parametrize(
    "parse",
    [
        lambda data: encodings.decode_line_table(data, 1),
        encodings.decode_field_array,
        encodings.decode_field_stream,
        lambda data: encodings.class_name(encodings.decode_text(data)).encode(),
        code_cache.decode_pc_descs,
        code_cache.decode_null_checks,
        MethodBody,
    ],
)
@given(data=st.binary(max_size=200))
def test_any_bytes_are_parsed_or_refused(parse, data):
    with contextlib.suppress(BadMemory):
        assert parse(data) is not None


@pytest.mark.parametrize(
    "internal, name",
    [
        ("java/util/HashMap$Node", "java.util.HashMap$Node"),
        ("[J", "long[]"),
        ("[[Lcom/shop/Order;", "com.shop.Order[][]"),
        ("Shop$$Lambda+0x00007f2a8c000a00", "Shop$$Lambda"),
        ("J", "J"),
    ],
)
def test_class_names_are_as_java_writes_them(internal, name):
    assert encodings.class_name(internal) == name


def test_a_name_beyond_16_bits_is_one_character():
    assert encodings.decode_text(b"\xed\xa0\xb5\xed\xb1\xa5") == "\N{MATHEMATICAL ITALIC SMALL X}"


def test_bytecode_has_its_branches_loops_and_accesses():
    table_switch = b"\xaa\0\0" + struct.pack(">5i", 23, 0, 1, 26, 23)
    # iload_1; tableswitch; getfield 0x102; laload; wide iinc; goto 0; return
    code = b"\x1b" + table_switch + b"\xb4\2\1\x2f\xc4\x84\0\1\0\1\xa7\xff\xde\xb1"
    body = MethodBody(code)
    successors = {bci: each.successors for bci, each in body.instructions.items()}
    assert successors == {0: (1,), 1: (24, 27), 24: (27,), 27: (28,), 28: (34,), 34: (0,), 37: ()}
    assert body.instructions[24][:2] == (Effect.GET_FIELD, 0x102)
    assert body.instructions[27].element == "J"
    assert (body.loops, body.returns) == ([range(35)], [37])


@pytest.mark.parametrize(
    "name, location, launched, expected",
    [
        ("java.util.HashMap", "", "Shop", False),
        ("Shop", "/work/", "Shop", True),
        ("Shop", "", "", True),
        ("com.shop.Order", "/opt/shop/lib/model.jar", "com.shop.Main", True),
        ("com.shop.Order", "/opt/shop/lib/shop.jar", "lib/shop.jar", True),
        ("com.shop.Order", "/opt/shop/lib/model.jar", "shop/com.shop.Main", True),
        ("com.shop.Job", "/jobs/job.jar", "org.apache.spark.deploy.SparkSubmit", True),
        ("com.shop.Order", "/app.jar!/BOOT-INF/classes!/", "app.jar", True),
        ("org.other.Tree", "/app.jar!/BOOT-INF/lib/tree.jar!/", "app.jar", False),
        ("org.other.Tree", "/opt/shop/lib/tree.jar", "com.shop.Main", False),
        ("org.other.Tree", "/home/a/.m2/repository/org/other/1/tree-1.jar", "Shop", False),
        ("com.google.common.cache.Cache", "/shaded.jar", "shaded.jar", False),
        ("org.apache.lucene.Index", "/lucene/build/classes/", "org.apache.lucene.Main", True),
    ],
)
def test_which_classes_are_the_applications(name, location, launched, expected):
    assert is_application(name, location, launched) is expected


def test_metadata_at_a_reused_address_is_read_again():
    names, loads = {64: "Old"}, []
    cache = caches.MetadataCache(names.get, lambda at: loads.append(at) or names[at], 4)
    assert cache[64] == "Old"
    cache.expire()
    assert cache[64] == "Old" and len(loads) == 1
    names[64] = "New"
    cache.expire()
    assert cache[64] == "New"


def test_a_jvm_without_hotspots_tables_is_refused():
    with pytest.raises(Unsupported, match="OpenJ9"):
        VmStructs(None, lambda names: {})

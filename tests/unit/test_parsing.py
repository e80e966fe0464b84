"""Properties of everything small that is parsed: sizes, lists, filters, smaps and ELF."""

import contextlib
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError
from memtrace.elf.symbols import symbol_table
from memtrace.kernel.proc.smaps import parse_smaps
from memtrace.kernel.thp import huge_page_settings
from memtrace.model.errors import UsageError
from memtrace.model.filter_parser import TERMS, parse_filter
from memtrace.model.perf import datasrc
from memtrace.model.program.residence import HugePageSettings, SmapsEntry
from memtrace.model.samples import NA, Samples
from memtrace.model.text import SYMBOLIZED_STACKS, label, printable
from memtrace.model.units import format_count, format_duration, format_size, parse_cpus, parse_size
from tests.support.harness import workload

SIGNS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
SIGNS |= {"&": operator.and_}
NAMES = ("pid", "addr", "page_size")
COMPARISONS = st.tuples(st.sampled_from(NAMES), st.sampled_from([*SIGNS]), st.integers(0, 5))


@given(st.integers(1, 1023), st.sampled_from([10, 20, 30, 40]))
def test_sizes_read_back(count, power):
    assert parse_size(format_size(count << power)) == count << power


@pytest.mark.parametrize("text", ["2M", "2m", " 2 MiB ", "2048KB", "0x200000", "2097152"])
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == 2 << 20


def test_numbers_as_people_read_them():
    assert [*map(format_count, (0, 0.5, 9999, 12345, 999_600))] == [
        "0",
        "0.5",
        "9999",
        "12.3k",
        "1M",
    ]
    assert [*map(format_duration, (999, 1234, 999_600, 2.5e9))] == [
        "999ns",
        "1.23us",
        "1ms",
        "2.5s",
    ]


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 9)), min_size=1))
def test_cpu_lists(ranges):
    text = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in ranges)
    assert parse_cpus(text) == {first + n for first, more in ranges for n in range(more + 1)}


@given(
    clauses=st.lists(st.lists(COMPARISONS, min_size=1, max_size=3), min_size=1, max_size=3),
    rows=st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 5, NA])] * 3), min_size=1, max_size=8),
    gap=st.sampled_from(["", " ", "\t\n"]),
)
def test_filters_mean_what_they_say(clauses, rows, gap):
    text = ",".join("||".join(gap.join(("", *map(str, c), "")) for c in each) for each in clauses)
    samples = Samples.single(dict(zip(NAMES, np.array(rows, np.uint64).T, strict=True)), len(rows))
    expected = [
        all(any(row[n] != NA and SIGNS[sign](row[n], v) for n, sign, v in each) for each in clauses)
        for row in (dict(zip(NAMES, row, strict=True)) for row in rows)
    ]
    assert parse_filter(text).mask(samples).tolist() == expected


_VALUES = st.sampled_from(["7", "4K", "0x10", "na", "hitm", "load"]) | st.text(max_size=6).map(
    lambda text: f'"MARK{text}*/"'
)
_CONDITIONS = st.tuples(st.sampled_from([*TERMS]), st.sampled_from(["==", "!="]), _VALUES)


def test_any_filter_is_refused_or_puts_none_of_its_text_in_c():
    parsed = []

    @given(
        st.lists(_CONDITIONS.map(" ".join), min_size=1, max_size=2), st.sampled_from([",", "||"])
    )
    @settings(max_examples=400)
    def check(conditions, joiner):
        with contextlib.suppress(UsageError):
            early, late = parse_filter(joiner.join(conditions)).split()
            assert "MARK" not in early.c()
            parsed.append((bool(early.clauses), "MARK" in repr(late)))

    check()
    in_kernel, with_names = map(sum, zip(*parsed, strict=True))
    assert in_kernel > 30 and with_names > 5


def kept(text, field, names):
    code = SYMBOLIZED_STACKS.code if field == "stack" else label
    column = np.array([NA if name is None else code(name) for name in names], np.uint64)
    mask = parse_filter(text).mask(Samples.single({field: column}, len(names)))
    return [name for name, keeps in zip(names, mask, strict=True) if keeps]


FILES = ["/lib/libc.so.6", "/data/dump.rdb", "[heap]", "na", None]
FUNCTIONS = ["dictFind", "dictFindEx", "operator new", "map<int, long>::at", "vector<int>::at"]


@pytest.mark.parametrize(
    ("text", "field", "names", "expected"),
    [
        ("sym==dictFind", "sym", FUNCTIONS, ["dictFind"]),
        ("symbol ~ dict*", "sym", FUNCTIONS, FUNCTIONS[:2]),
        ("sym !~ *t*, sym != x", "sym", FUNCTIONS, []),
        ("sym == operator new || sym == vector<int>::at ", "sym", FUNCTIONS, FUNCTIONS[2::2]),
        ("sym == 'map<int, long>::at'", "sym", FUNCTIONS, FUNCTIONS[3:4]),
        ("dso == libc.so.6", "dso", FILES, FILES[:1]),
        ("dso == /lib/libc.so.6", "dso", FILES, FILES[:1]),
        ("dso != libc.so.6", "dso", FILES, FILES[1:4]),
        ('mapping ~ "*.rdb"', "mapping", FILES, FILES[1:2]),
        ("mapping ~ [heap]", "mapping", FILES, ["[heap]"]),
        ("mapping == na", "mapping", FILES, [None]),
        ("mapping == [unknown]", "mapping", FILES, [None]),
        ('mapping == "na"', "mapping", FILES, ["na"]),
        ("comm == systemd-journald", "comm", ["systemd-journal", "systemd"], ["systemd-journal"]),
        ("cgroup == a/b/", "cgroup", ["/a", "/a/b", "/b"], ["/a/b"]),
        ("stack == main", "stack", [("f", "main"), ("f", "g"), None], [("f", "main")]),
    ],
)
def test_filters_on_names(text, field, names, expected):
    assert kept(text, field, names) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sym == a and dso == b", "join comparisons"),
        ("sym == a && pid == 1", "expected ','"),
        ("sym == map<int, long>::at", "in quotes"),
        ('sym == "a', "not closed"),
        ("sym < a", "one of == != ~ !~"),
        ("pid ~ 1", "expected one of"),
        ("sym ==", "expected a name"),
    ],
)
def test_a_bad_filter_on_a_name(text, said):
    with pytest.raises(UsageError, match=said):
        parse_filter(text)


@pytest.mark.parametrize(
    ("text", "field", "values", "expected"),
    [
        ("op == store", "mem_op", [2, 4, 6, NA], [4, 6]),
        ("op == load", "mem_op", [2, 4, 6, NA], [2, 6]),
        ("op != store", "mem_op", [2, 4, 6, NA], [2]),
        ("op == 4", "mem_op", [2, 4, 6, NA], [4]),
        ("snoop == hitm", "mem_snoop", [2, 16, 16 | 64], [16, 16 | 64]),
        ("tlb == any_miss", "mem_dtlb", [10, 12, 20], [12, 20]),
        ("blocked == by_data", "mem_blk", [2, 4, 6], [2, 6]),
    ],
)
def test_a_word_matches_an_access_that_is_several_things(text, field, values, expected):
    samples = Samples.single({field: np.array(values, np.uint64)}, len(values))
    assert samples[field][parse_filter(text).mask(samples)].tolist() == expected


def test_a_bad_filter_points_at_the_place():
    with pytest.raises(UsageError) as error:
        parse_filter("pid == 1, page_sise > 4K")
    first, text, pointer = str(error.value).splitlines()
    assert "page_size" in first and text[pointer.index("^") : len(pointer)] == "page_sise"


@given(st.text())
def test_printable(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()


@pytest.mark.parametrize(
    ("data_src", "labels"),
    [
        (0x268100142, ("LOAD", "L1 hit", "None", "L1 or L2 hit", "No")),
        (0x668800842, ("LOAD", "L3 hit", "HitM", "L1 or L2 hit", "No")),
        (0x26A100142, ("LOAD", "L1 hit", "None", "L1 or L2 hit", "Yes")),
        (0x5080144, ("STORE", "L1 hit", None, None, None)),
        (datasrc.NOT_AVAILABLE, (None,) * 5),
    ],
)
def test_data_src(data_src, labels):
    describers = (datasrc.op_label, datasrc.level_label, datasrc.snoop_label, datasrc.tlb_label)
    assert tuple(f(data_src) for f in (*describers, datasrc.lock_label)) == labels


@given(name=st.binary(max_size=30), resident=st.integers(1, 1 << 40), huge=st.integers(0, 1 << 30))
def test_smaps_whatever_the_file_is_called(name, resident, huge):
    entry = (
        b"%x-%x rw-p 00000000 00:00 %d   %s\nRss: %d kB\nAnonHugePages: %d kB\nVmFlags: rd hg \n"
    )
    text = entry % (4096, 8192, 7, b"/" + name.replace(b"\n", b"\\012"), resident, huge)
    text += entry % (8192, 12288, 0, b"", 4, 0) + entry % (12288, 16384, 0, b"", 0, 0)
    flags = frozenset({"rd", "hg"})
    expected = [SmapsEntry(4096, 8192, resident << 10, huge << 10, flags, False)]
    expected += [
        SmapsEntry(8192, 12288, 4096, 0, flags, True),
        SmapsEntry(12288, 16384, 0, 0, flags, True),
    ]
    assert parse_smaps(text) == expected


def test_huge_page_settings(tmp_path):
    assert huge_page_settings(tmp_path).mode is None
    files = {"enabled": "always [madvise] never", "hpage_pmd_size": "2097152"}
    for size, mode in ((16, "never"), (64, "inherit"), (2048, "always")):
        (tmp_path / f"hugepages-{size}kB").mkdir()
        files[f"hugepages-{size}kB/enabled"] = f"[{mode}]"
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    settings, decisive = huge_page_settings(tmp_path), str(tmp_path / "hugepages-2048kB/enabled")
    expected = HugePageSettings(2 << 20, "always", None, (64 << 10,), decisive, settings.pool)
    assert settings == expected


@given(st.lists(st.tuples(st.integers(-2600, 900), st.integers(0, 255)), max_size=40))
def test_a_damaged_elf_is_called_corrupt_or_is_read(changes):
    """The headers are at the start, and the table of sections at the end."""
    data = bytearray(workload("named").read_bytes())
    for at, value in changes:
        data[at] = value
    with contextlib.suppress(*[ElfError] * bool(changes)):
        table = symbol_table(Elf(lambda offset, size: bytes(data[offset : offset + size])), None)
        names, _ = table.find(np.arange(0, 0x2000, 16, dtype=np.uint64))
        assert changes or len({*names.tolist()}) > 8

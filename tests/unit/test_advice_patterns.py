"""The findings that follow from access patterns, on made-up samples with known causes."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

from memtrace.analysis.advice.advisor import Advisor, fields_for
from memtrace.analysis.advice.gain import CpuTime, Saving
from memtrace.analysis.advice.languages import Language, language_of
from memtrace.analysis.advice.patterns.reordering import declaration, element_layout, reordered
from memtrace.analysis.advice.patterns.struct_padding import with_fewer_faults
from memtrace.model.field import Context
from memtrace.model.fields import PATTERNS, sampled_inputs
from memtrace.model.perf.attr import Attr
from memtrace.model.program.footprint import Footprint
from memtrace.model.program.layouts import LAYOUTS, Layout, Part
from memtrace.model.program.software import Software
from memtrace.model.program.traits import UNKNOWN_STRIDE, AccessTraits, AddressForm
from memtrace.model.resolver import resolve
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import label
from memtrace.model.waiting import waiting_of
from memtrace.render.advice import text
from memtrace.timer.waiting.patterns import as_shown
from memtrace.timer.waiting.words import AddressOrigin, LoopKind, LoopShape, OriginKind
from tests.support.batches import TOPOLOGY

MIB, BASE, PERIOD, COUNT = 1 << 20, 1 << 40, 250_000, 2000
LOAD, STORE, PREFETCH = (0x1E05080020 | kind for kind in (2, 4, 8))


def pick(limit, count=COUNT, seed=1):
    return np.random.default_rng([seed, limit]).integers(0, limit, count)


def access(offsets, pattern, traits=None, *, waits=0.9, line="/src/a.cc:7", used=8, **columns):
    """The samples of one instruction, at some offsets in a mapping."""
    count, traits = len(offsets), traits or AccessTraits()
    usual = {"event": label("timer"), "pid": 5, "tid": 5, "cpu": 0, "ip": 0x1000, "family": 1}
    usual |= {"mapping": label("anon"), "map_start": BASE, "map_end": 2 * BASE, "map_time": 0}
    usual |= dict.fromkeys(("in_bss", "software", "object_is_shared", "object_start"), 0)
    usual |= dict.fromkeys(("object", "member", "typeoff", "layout", "folio_size"), NA)
    usual |= dict.fromkeys(("data_sym", "inlined", "runtime_code"), NA)
    usual |= dict.fromkeys(("process_comm", "sym", "app_sym"), "work")
    usual |= dict.fromkeys(("srcline", "app_line"), line or NA) | {"dso": "/home/u/program"}
    usual |= {"page_size": 4096, "phys_addr": NA, "data_src": LOAD, "period": PERIOD}
    usual |= {"addr": BASE + offsets, "time": np.sort(pick(10**10, count))}
    usual |= {"pattern_code": PATTERNS[pattern], "access_traits": traits.pack()}
    usual |= {"footprint": Footprint(traits.stride, True, (range(used),)).pack()}
    usual |= {"loop_shape": LoopShape(LoopKind.INDEPENDENT, instructions=8, lines=1).pack()}
    usual |= {"address_origin": AddressOrigin(OriginKind.COMPUTED).pack()}
    usual |= {"cpu_ns": PERIOD, "wait_ns": waits * PERIOD, "tlb_wait_ns": waits * PERIOD / 5}
    usual |= {"wait_error_ns": 0, "tlb_error_ns": 0, "probe_ns": 100, "probed_samples": 1}
    values = {n: label(v) if isinstance(v, str) else v for n, v in (usual | columns).items()}
    return Samples.single(
        {n: np.broadcast_to(v, count).astype(np.uint64) for n, v in values.items()}, count
    )


def advice_on(*batches):
    source, samples = SOURCES["timer"], Samples.concatenate(batches)
    fields = fields_for(source, stacks=False, probes=True)
    info = Info(source, [Event("timer", None, Attr(1))], sampled_inputs(fields), {}, TOPOLOGY)
    advisor = Advisor(info, probed=True)
    resolve(samples, fields, frozenset(samples.columns), Context(TOPOLOGY))
    advisor.add(samples)
    return advisor.advice(None, waiting_of(samples))


def fixes(*batches):
    return [each for each in advice_on(*batches).findings if each.kind != "huge_pages"]


def struct(name, size, *members, alignment=8):
    """Each member is its name, type, offset and size."""
    parts = [
        Part("member", n, t, f"{name}.{n}", at, width, None, ()) for n, t, at, width in members
    ]
    return Layout("struct", name, size, alignment, tuple(parts))


def typed(layout, index=0):
    part = layout.parts[index]
    return {"layout": LAYOUTS.code(layout), "member": part.path, "typeoff": part.offset}


def chain(form=AddressForm.POINTER, size=256 * MIB, **columns):
    columns = {"address_origin": AddressOrigin(OriginKind.LINKED).pack()} | columns
    return access(pick(size // 32) * 32, "dependent", AccessTraits(form), **columns)


def lookups(count=COUNT, form=AddressForm.HASH, columns=(), **traits):
    offsets = pick(32 * MIB, count) * 8
    return access(offsets, "independent", AccessTraits(form, **traits), **dict(columns))


def columns_of(stride, rows, trips, start=0, columns=(), **traits):
    offsets = start + pick(rows) * stride + pick(stride // 8, seed=2) * 8
    traits = AccessTraits(stride=stride, trip_count=trips, **traits)
    return access(offsets, "strided", traits, **dict(columns))


LIST_NODE = struct("item", 24, ("next", "item *", 0, 8), ("prev", "item *", 8, 8))
TREE_NODE = struct("main.Node", 24, ("left", "*main.Node", 0, 8), ("right", "*main.Node", 8, 8))
PADDED = struct(
    "trade", 40, ("side", "char", 0, 1), ("price", "long", 8, 8), ("venue", "short", 16, 2),
    ("fee", "double", 24, 8), ("code", "char[3]", 32, 3),
)  # fmt: skip


@pytest.mark.parametrize(
    ("columns", "container", "words"),
    [
        ({"line": None}, "linked list", "an array"),
        (typed(LIST_NODE), "linked list", "std::vector"),
        (typed(TREE_NODE) | {"line": "/src/a.go:3"}, "tree", "sorted slice"),
        ({"form": AddressForm.CHOSEN_POINTER, "line": "/src/a.rs:3"}, "tree", "BTreeMap"),
        ({"srcline": "/usr/include/c++/12/bits/hashtable.h:9"}, "chained hash table", "flat_hash"),
        ({"sym": "std::_Rb_tree_increment", "dso": "/usr/lib/libstdc++.so.6"}, "tree", "btree_map"),
        ({"form": AddressForm.OTHER}, None, "several independent walks"),
    ],
)
def test_a_chain_leads_with_its_container_and_the_flat_one(columns, container, words):
    first, second = advice_on(chain(**columns)).findings
    assert (first.kind, second.kind) == ("pointer_chasing", "huge_pages")
    assert first.details["container"] == container and words in first.remedy
    assert first.gain.assumed and not second.gain.assumed


def test_the_buckets_and_the_chains_of_a_hash_table_are_one_finding():
    buckets = lookups(1000, columns={"ip": 0x0FF0}, feeds_branch=True, loads_word=True)
    (finding,) = fixes(chain(**typed(LIST_NODE)), buckets)
    assert (finding.details["container"], finding.samples) == ("chained hash table", 3000)


@pytest.mark.parametrize(
    "columns",
    [
        {"form": AddressForm.BISECTION},
        {"form": AddressForm.HASH},
        {"size": 16 << 10},
        {"waits": 0.1},
        {"sym": "runtime.scanobject", "line": "/usr/lib/go/src/runtime/mgcmark.go:9"},
        {"sym": "_int_malloc", "dso": "/usr/lib/libc.so.6", "line": None},
        {"sym": "lookdict", "dso": "/opt/py/bin/python3.12", "software": Software.CPYTHON},
        {"sym": "deflate", "dso": "/usr/lib/libz.so.1", "line": None},
    ],
)
def test_chains_for_which_the_user_has_no_container_to_change(columns):
    assert fixes(chain(**columns)) == []


@pytest.mark.parametrize("obstacle", ["feeds_branch", "has_calls", "is_outside_loop"])
def test_a_prefetch_where_misses_cannot_overlap(obstacle):
    (finding,) = fixes(lookups(**{obstacle: True}))
    assert finding.kind == "missing_prefetch" and "__builtin_prefetch" in finding.remedy
    assert f"{finding.details['distance']} iterations ahead" in finding.remedy


def test_no_prefetch_where_misses_overlap_or_the_address_is_not_known():
    assert fixes(lookups()) == []
    assert fixes(lookups(form=AddressForm.BISECTION, feeds_branch=True)) == []
    assert fixes(lookups(feeds_branch=True, has_prefetch=True)) == []
    prefetches = lookups(200, columns={"ip": 0x9000, "data_src": PREFETCH})
    assert fixes(lookups(feeds_branch=True), prefetches) == []


def test_go_is_not_told_to_prefetch():
    (finding,) = fixes(lookups(columns={"line": "/src/a.go:3"}, feeds_branch=True))
    assert "split the loop" in finding.remedy and "__builtin" not in finding.remedy


def test_an_array_of_pointers():
    (finding,) = fixes(lookups(form=AddressForm.POINTER_ARRAY))
    assert finding.details["container"] == "array of pointers" and "by value" in finding.remedy


def test_two_buffers_and_a_filter_s_taps_are_one_column_walk():
    taps = columns_of(6000, 5000, trips=5)
    stores = columns_of(6000, 5000, 4000, 64 * MIB, {"ip": 0x1020, "data_src": STORE})
    (finding,) = fixes(taps, stores)
    assert (finding.kind, finding.details["fix"], finding.share) == ("sparse_lines", "exchange", 1)
    assert fixes(taps) == []


def test_a_filter_s_taps_count_if_the_outer_loop_goes_down_the_columns():
    offsets = pick(5000) * 6000 + np.arange(COUNT) * 3
    (finding,) = fixes(access(offsets, "strided", AccessTraits(stride=6000, trip_count=5)))
    assert finding.details["fix"] == "exchange"


@pytest.mark.parametrize(
    "columns", [{"sym": "join(std::unordered_map<int, int>&)"}, {"line": "/src/hashtable.h:3"}]
)
def test_a_name_that_only_mentions_a_container(columns):
    assert fixes(lookups(columns=columns)) == []


def test_a_transpose_needs_tiles_and_then_nothing():
    (finding,) = fixes(columns_of(32000, 4000, trips=4000, is_copy=True))
    assert finding.details["fix"] == "tile" and finding.remedy.startswith("Work in tiles")
    assert fixes(columns_of(32000, 4000, trips=34, is_copy=True)) == []


def test_rows_that_are_allocated_separately():
    (finding,) = fixes(lookups(form=AddressForm.ROW_TABLE, trip_count=3000))
    assert (finding.details["fix"], finding.details["stride"]) == ("exchange", None)


def test_no_matrix_is_claimed_for_a_loop_that_runs_once_or_is_a_library_s():
    assert fixes(columns_of(8000, 4000, trips=2)) == []
    numpy = {"dso": "/v/site-packages/pandas/groupby.so", "software": Software.CPYTHON}
    assert fixes(columns_of(8000, 4000, trips=4000, columns=numpy)) == []


@pytest.mark.parametrize(
    ("stride", "used", "padding"), [(4096, 8, 64), (2048, 8, 64), (8192, 256, 256)]
)
def test_few_lines_in_few_sets(stride, used, padding):
    offsets = pick(160) * stride + pick(used)
    (finding,) = fixes(access(offsets, "independent", waits=0.5))
    assert finding.kind == "cache_conflicts" and not finding.gain.assumed
    assert (finding.details["stride"], finding.details["padding"]) == (stride, padding)
    assert fixes(access(pick(160) * (stride + padding) + pick(used), "independent")) == []


def test_no_conflict_where_padding_would_change_nothing():
    assert fixes(access(pick(1024) * 256, "strided", AccessTraits(stride=256))) == []
    unevenly_sampled = np.append(pick(1024), pick(100, 900))
    assert fixes(access(unevenly_sampled * 256, "strided", AccessTraits(stride=256))) == []
    assert fixes(access(pick(8) * 4096, "strided", AccessTraits(stride=4096))) == []


def test_a_short_column_is_padded_and_a_long_one_exchanged():
    assert [each.kind for each in fixes(columns_of(4096, 300, 300))] == ["cache_conflicts"]
    assert [each.kind for each in fixes(columns_of(4096, 9000, 4000))] == ["sparse_lines"]


def scan(layout, **columns):
    offsets = np.sort(pick(4_000_000)) * layout.size
    return access(offsets, "stream", AccessTraits(stride=layout.size), **typed(layout) | columns)


def test_padding_gets_the_new_declaration_and_no_second_finding(tmp_path):
    (finding,) = fixes(scan(PADDED))
    assert finding.kind == "struct_padding"
    assert (finding.details["size"], finding.details["new_size"]) == (40, 24)
    source = f'{finding.details["declaration"]}\n_Static_assert(sizeof(struct trade) == 24, "");'
    subprocess.run(["gcc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
    assert fixes(scan(PADDED, waits=0.02)) == []


def test_padding_without_debug_information():
    traits = AccessTraits(stride=40, hole_bytes=17)
    (finding,) = fixes(access(np.sort(pick(4_000_000)) * 40, "stream", traits, used=33, line=None))
    assert (finding.kind, finding.details["new_size"], finding.listing) == (
        "struct_padding",
        24,
        [],
    )


@pytest.mark.parametrize("name", ["runtime.bmap", "bucket<int,int>", "std::pair<char, long>"])
def test_the_types_of_libraries_are_left_alone(name):
    assert fixes(scan(PADDED._replace(name=name))) == []
    assert (
        fixes(scan(struct(name, 256, ("top", "long", 0, 8), ("rest", "char[248]", 8, 248)))) == []
    )


def test_what_cannot_be_reordered():
    assert reordered(struct("tight", 16, ("a", "long", 0, 8), ("b", "char", 8, 1))) is None
    assert reordered(PADDED._replace(size=64, alignment=64)) is None
    assert reordered(PADDED._replace(kind="union")) is None


def test_the_vtable_pointer_and_a_flexible_array_keep_their_places():
    members = [("_vptr.T", "int (**)()", 0, 8), ("a", "char", 8, 1), ("f", "int (*)(int)", 16, 8)]
    better = reordered(struct("T", 32, *members, ("b", "char", 24, 1), ("rest", "long[]", 32, 0)))
    lines = [line.strip() for line in declaration(better, Language.CPP)[1:-1]]
    assert (better.size, lines) == (24, ["int (*f)(int);", "char a;", "char b;", "long rest[];"])


def test_the_element_of_an_array_inside_a_struct():
    parts = [*PADDED.parts, Part("hole", "", "", "", 35, 5, None, ())]
    inner = tuple(part._replace(offset=part.offset + 8) for part in parts)
    array = Part("member", "all", "trade[900]", "book.all", 8, 36000, None, inner)
    element = element_layout(Layout("struct", "book", 36008, 8, (array,)), "book.all[].fee")
    assert (element.name, element.size, reordered(element).size) == ("trade", 40, 24)


def test_the_waiting_that_no_finding_explains():
    stream = access(np.arange(1000) * 8, "stream", waits=0.6, ip=0x9000, line="/src/b.c:2", sym="f")
    stream["tlb_wait_ns"] = 0 * stream["tlb_wait_ns"]
    advice = advice_on(chain(), stream).quoting({"/src/b.c:2": "sum += a[i];"}.get)
    assert advice.unexplained.wait_share == pytest.approx(0.2)
    assert advice.unexplained.app_lines == [{"app_line": "/src/b.c:2", "share": 1}]
    assert text.unexplained(advice) == [
        "No finding explains 20 points of the waiting. Most of that is at:",
        "   100% b.c:2  sum += a[i];",
    ]


def test_huge_pages_explain_only_the_translation():
    assert advice_on(lookups()).unexplained.wait_share == pytest.approx(0.72)


def test_huge_pages_do_not_hide_a_fix_that_may_gain_as_much():
    findings = advice_on(scan(PADDED, waits=0.5, tlb_wait_ns=0.45 * PERIOD)).findings
    assert [each.kind for each in findings] == ["struct_padding", "huge_pages"]
    assert findings[0].gain.speedup < findings[1].gain.speedup


def test_page_faults_save_no_more_than_the_time_in_the_kernel():
    cpu = CpuTime(access(pick(MIB), "stream"), 4 * COUNT * PERIOD, kernel_share=0.75)
    gain = cpu.gain(Saving(5 * COUNT * PERIOD, is_in_kernel=True), [5])
    assert gain.speedup == pytest.approx(4) and gain.high <= 3 * gain.low and gain.assumed


@pytest.mark.parametrize(
    ("share", "shown", "high"),
    [(0.75, "3.9x (at least 2.7, assumed)", 6.7), (0.93, "12.6x (at least 7.3, assumed)", 1000)],
)
def test_a_remedy_that_removes_work_is_shown_without_an_upper_end(share, shown, high):
    saving = Saving.by_speedup(share * 8000 * PERIOD, 100).open_ended() + Saving()
    gain = CpuTime(access(pick(MIB, 8000), "stream"), 0).gain(saving, [5])
    assert gain.high == pytest.approx(high, rel=0.01)
    finding = fixes(chain())[0]
    finding.gain = gain
    assert shown in text.headline(finding)


def test_long_template_names_are_shortened():
    name = f"std::_Rb_tree<{'std::pair<long, long>, ' * 9}int>::find(long const&)"
    finding = fixes(chain(sym=name))[0]
    assert text.parts(finding, {})["Code"] == ["100% std::_Rb_tree<…>::find(…) <- work"]


@pytest.mark.parametrize("share", [0.3, 0.9, 0.97, 1])
@pytest.mark.parametrize("speedup", [1.2, 2, 5, 12, 30, 200])
def test_an_interval_that_starts_below_10x_is_at_most_3x_wide(share, speedup):
    rows = access(pick(MIB, 8000), "stream")
    gain = CpuTime(rows, 0).gain(Saving.by_speedup(share * 8000 * PERIOD, speedup), [5])
    assert gain.low < gain.speedup <= gain.high
    assert gain.low >= 10 or gain.high <= 3 * gain.low


@pytest.mark.parametrize(
    ("line", "function", "language"),
    [
        ("/usr/include/c++/12/bits/move.h:205", "std::shuffle<S*>", Language.CPP),
        ("/src/table.h:9", "store::Table::find", Language.CPP),
        ("/src/table.h:9", "find", Language.C),
        ("", "Table::find", Language.CPP),
        ("", "std::sort<S*>", Language.CPP),
        ("", "store::Table::find", Language.RUST),
        ("", "<store::Table as core::ops::Index>::index", Language.RUST),
    ],
)
def test_the_language_of_a_header_or_of_a_bare_name(line, function, language):
    assert language_of(line, function, Software(0)) is language


def test_the_gain_of_an_exchange_counts_the_time_at_the_rest_of_the_loop():
    walk = columns_of(8000, 4000, 4000)
    beside = access(pick(500, 3 * COUNT) * 8, "stream", AccessTraits(stride=8), waits=0, ip=0x1008)
    elsewhere = access(pick(500, 3 * COUNT) * 8, "stream", waits=0, ip=0x9000)
    assert fixes(walk, beside)[0].gain.speedup > 3
    assert fixes(walk, elsewhere)[0].gain.speedup < 4 / 3


def test_a_column_of_separate_rows_is_shown_as_strided():
    forms = (AddressForm.ROW_TABLE, AddressForm.POINTER_ARRAY)
    traits = np.array([*(AccessTraits(form).pack() for form in forms), NA], np.uint64)
    shown = as_shown(np.full(3, PATTERNS["independent"], np.uint64), traits)
    assert shown.tolist() == [PATTERNS[name] for name in ("strided", *2 * ["independent"])]


def test_a_smaller_struct_also_saves_its_share_of_the_page_faults():
    (found,) = fixes(chain())
    details = {"size": 40, "new_size": 24}
    padding = replace(found, kind="struct_padding", details=details, saving=Saving(1000))
    churn = replace(found, kind="fault_churn", details={"time_ns": 500})
    elsewhere = replace(churn, start=found.end, end=found.end + MIB)
    assert with_fewer_faults(padding, [churn]).saving.likely == pytest.approx(1200)
    assert with_fewer_faults(padding, [elsewhere]).saving.likely == 1000


def test_every_row_of_an_unrolled_walk_is_in_one_finding_with_the_true_stride():
    def row(number, stride):
        offsets = (pick(500, seed=number) * 4 + number) * 8000 + times // 10**7
        traits = AccessTraits(stride=stride, trip_count=500)
        return access(offsets, "strided", traits, ip=0x1000 + 8 * number, time=times, footprint=NA)

    rows = []
    for number, stride in enumerate((UNKNOWN_STRIDE, UNKNOWN_STRIDE, UNKNOWN_STRIDE, 0)):
        times = np.sort(pick(10**10, seed=10 + number))
        rows.append(row(number, stride))
    (finding,) = fixes(*rows)
    assert (finding.details["stride"], finding.samples) == (8000, 4 * COUNT)


def test_a_function_is_listed_once_whatever_was_inlined_into_it():
    entries = [("scan", "scan", 0.3), ("sort", "sort", 0.4), ("scan", "key_of", 0.2)]
    code = [dict(zip(("sym", "app_sym", "share"), each, strict=True)) for each in entries]
    assert text._functions(code) == ["50% scan", "40% sort"]

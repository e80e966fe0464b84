"""The parts that find names, each against a plain model or a file made for it."""

import contextlib
import http.server
import os
import re
import struct
import subprocess
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError
from memtrace.elf.pclntab import go_functions
from memtrace.elf.symbols import symbol_table
from memtrace.files.untrusted import File, open_regular
from memtrace.model.perf.records import PROT_EXEC, PROT_READ, Mmap
from memtrace.model.samples import NA
from memtrace.model.text import AMBIGUOUS, LABELS
from memtrace.process.binary import Binary
from memtrace.process.image import Image, Mapping, MappingHistory
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.shorten import shortened
from memtrace.symbolize.buildid import cache
from memtrace.symbolize.buildid.cache import BuildIdCache
from memtrace.symbolize.jit import code_index
from memtrace.symbolize.jit.jitdump import JitDump
from memtrace.symbolize.jit.perf_map import PerfMap
from memtrace.symbolize.missing import MissingSymbols
from memtrace.symbolize.resolve import AddressLookup
from tests.support.harness import memtrace_json, samples_by, workload
from tests.support.perf_files import Builder

ENTRIES = st.lists(st.tuples(st.integers(0, 600), st.integers(0, 400), st.sampled_from("abc")))


def names_at(table, addresses, *times):
    columns = (np.array(each, np.uint64) for each in (addresses, *times))
    return [None if code == NA else LABELS[code] for code in table.find(*columns)[0].tolist()]


def latest(table, *addresses):
    return names_at(table, addresses, *[[NA] * len(addresses)] * 2)


def dump_of(entries, order="<"):
    """Entry n comes at time 10 * (n + 1)."""
    data = struct.pack(order + "6I2Q", 0x4A695444, 1, 40, 62, 0, 1, 0, 0)
    for n, (start, size, name) in enumerate(entries):
        fields = (0, 58, 10 * (n + 1), 1, 1, start, start, size, n)
        data += struct.pack(order + "IIQII4Q", *fields) + name.encode() + b"\0"
    return data


@given(ENTRIES, st.integers(0, 700), st.integers(0, 99), st.integers(0, 50), st.sampled_from("<>"))
def test_jitdump_times_settle_who_held_an_address(entries, address, first, length, order):
    dump = JitDump(File.in_memory([dump_of(entries, order)]), 0)
    dump.update()
    covering = [(10 * (n + 1), e[2]) for n, e in enumerate(entries) if 0 <= address - e[0] < e[1]]
    holders = {name for time, name in covering if first < time <= first + length}
    holders |= {*[name for time, name in covering if time <= first][-1:]}
    wanted = AMBIGUOUS if len(holders) > 1 else min(holders, default=None)
    assert names_at(dump, [address], [first], [first + length]) == [wanted]


@given(ENTRIES, st.lists(st.integers(0, 40)), st.lists(st.integers(0, 1000), min_size=1))
def test_a_perf_map_that_grows_in_any_pieces(entries, cuts, addresses):
    text = "".join(f"{start:x} {size:x} {name}{name}\n" for start, size, name in entries).encode()
    file, perf_map = File.in_memory([]), PerfMap()
    for size in (*cuts, len(text)):
        os.write(file.fd, text[:size])
        text = text[size:]
        perf_map.update(file, None)
    wanted = [
        next((name * 2 for start, size, name in entries[::-1] if 0 <= at - start < size), None)
        for at in addresses
    ]
    assert latest(perf_map, *addresses) == wanted
    assert latest(PerfMap.from_copy(File.in_memory(perf_map.copy())), *addresses) == wanted


@given(st.binary(max_size=300), st.sampled_from([b"", dump_of([(1, 2, "a")]), b"# times [[["]))
def test_jit_files_of_any_bytes(data, start):
    file = File.in_memory([start, data])
    dump = JitDump(file, 0)
    dump.update()
    assert len(latest(dump, 0, NA - 1)) == len(latest(PerfMap.from_copy(file), 0, NA - 1)) == 2


def test_a_name_that_a_full_buffer_cut_is_not_used():
    perf_map = PerfMap()
    perf_map.update(File.in_memory([b"10 10 whole\n".ljust(4086, b"\n"), b"20 10 half"]), None)
    assert latest(perf_map, 0x10, 0x20) == ["whole", None]


def test_code_that_ran_shows_how_far_the_map_was_written():
    perf_map = PerfMap()
    perf_map.update(File.in_memory([b"10 10 old\n10 10 new\n20 10 witness\n"]), None)
    times = [1, 2, 3]
    assert names_at(perf_map, [0x10, 0x20, 0x10], times, times) == [AMBIGUOUS, "witness", "new"]


def test_a_large_perf_map_takes_little_memory_and_is_sorted_few_times(monkeypatch):
    count, sorted_entries, sort = 100_000, [], code_index._Run.of
    monkeypatch.setattr(
        code_index._Run, "of", lambda *run: sorted_entries.append(len(run[0])) or sort(*run)
    )
    lines = [
        f"{n * 7919 % count << 8:x} 80 JS:*function{n} /srv/app/lib/module.js:{n}:1\n"
        for n in range(count)
    ]
    file, perf_map = File.in_memory([]), PerfMap()
    tracemalloc.start()
    for at in range(0, count, 500):
        os.write(file.fd, "".join(lines[at : at + 500]).encode())
        perf_map.update(file, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert latest(perf_map, 7919 << 8)[0].startswith("JS:*function1 ")
    assert peak < 1.5 * file.size and sum(sorted_entries) < 12 * count


def compiled(folder, source, *command):
    (folder / "in.c").write_text(source)
    subprocess.run([*command, "in.c", "-o", "out"], cwd=folder, check=True)
    return Elf.of(open_regular(str(folder / "out")))


@pytest.mark.parametrize(
    "flags",
    [
        ("--target=aarch64-linux-gnu",),
        ("--target=aarch64-linux-gnu", "-mbranch-protection=bti", "-Wl,-z,pac-plt"),
        ("--target=i386-linux-gnu",),
        ("--target=x86_64-linux-gnu", "-Wl,-z,retpolineplt"),
    ],
)
def test_stubs_of_other_machines(tmp_path, flags):
    source = "void one(void), two(void); void f(void) { two(); one(); }"
    link = ("clang", "-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld", "-Wl,--no-undefined-version")
    assert [*compiled(tmp_path, source, *link, *flags).plt_imports.values()] == ["two", "one"]


def test_code_with_no_size_ends_at_the_next_function(tmp_path):
    source = """asm(".globl label; label: ret");
        static __attribute__((noipa)) int hidden(int n) { return n * 3; }
        int shown(int n) { return hidden(n) + 1; }"""
    whole = compiled(tmp_path, source, "gcc", "-shared", "-fPIC", "-fno-toplevel-reorder")
    addresses = range(0x1000, 0x1200)
    names = names_at(symbol_table(whole, None), addresses)
    subprocess.run(["strip", tmp_path / "out", "-o", tmp_path / "bare"], check=True)
    left = names_at(symbol_table(Elf.of(open_regular(str(tmp_path / "bare"))), None), addresses)
    assert left[names.index("label")] == "label" and left[names.index("hidden")] is None


@pytest.mark.parametrize("page_size", [4 << 10, 16 << 10, 64 << 10])
def test_a_bss_lies_by_the_pages_of_the_machine_that_was_sampled(tmp_path, page_size):
    link = ("clang", "--target=aarch64-linux-gnu", "-nostdlib", "-fuse-ld=lld", "-static")
    elf = compiled(tmp_path, "int set = 1; char zeroed[200000]; void _start(void) {}", *link)
    binary = Binary(Mmap(1, 1, 1, 0, 0, 0, "/program", 0, 0))
    binary.elf, mappings = elf, []

    def add(start, end, offset, path, prot):
        low, high = start & -page_size, -(-end & -page_size)
        record = Mmap(1, 1, 1, low, high - low, offset & -page_size, path, prot, 0)
        mappings.append(Mapping(record, binary if path == "/program" else None))
        return high

    for load in elf.loads:
        prot = PROT_EXEC if load.is_code else PROT_READ
        end = add(load.address, load.address + load.file_size, load.offset, "/program", prot)
    end = add(end, load.address + load.size, 0, "//anon", PROT_READ)
    add(end, end + page_size, 0, "[heap]", PROT_READ)
    image, times = Image(0, MappingHistory(mappings)), np.full(2, 2, np.uint64)
    values = np.array([end - 1, end], np.uint64)
    names = AddressLookup(1, image, None, image.view, values, times, times).mappings()
    assert [LABELS[name] for name in names.tolist()] == ["/program", "[heap]"]


@pytest.mark.parametrize(
    ("file", "cure"),
    [
        ("libjvm.so", "Compiler.perfmap"),
        ("node", "--perf-basic-prof"),
        ("libcoreclr.so", "DOTNET_PerfMapEnabled=1"),
        ("libpython3.13.so.1.0", None),
        ("libllvmlite.so", "/tmp/perf-7.map"),
        ("luajit", "/tmp/perf-7.map"),
    ],
)
def test_each_runtime_is_told_how_to_name_its_code(file, cure):
    runtime = Mmap(1, 7, 7, 4096, 4096, 0, f"/opt/{file}", PROT_EXEC, 0)
    code = Mmap(1, 7, 7, 8192, 4096, 0, "//anon", PROT_EXEC, 0)
    (binary := Binary(runtime)).elf = None
    image, gaps = (
        Image(0, MappingHistory([Mapping(runtime, binary), Mapping(code, None)])),
        MissingSymbols(),
    )
    values = np.array([8192], np.uint64)
    for _ in range(2):
        gaps.note_code(AddressLookup(7, image, None, image.view, values, values, values))
    assert [cure in note for note in gaps.warnings.values()] == ([True] if cure else [])
    gaps.expects_runtime_names = True
    assert bool(gaps.warnings) == (cure not in (None, "Compiler.perfmap"))


def go_table(version):
    """The table of a Go older than 1.18, with two functions."""
    names = b"main.one\0main.two\0"
    if version == 2:
        head = struct.pack("<I4BQ5Q", 0xFFFFFFFB, 0, 0, 1, 8, 2, 0x10, 56, 0x20, 68, 0x30)
        return head + struct.pack("<QIQI", 0x10, 80, 0x20, 89) + names
    head = struct.pack("<I4B7Q", 0xFFFFFFFA, 0, 0, 1, 8, 2, 0, 128, 0, 0, 0, 64)
    return head + struct.pack("<5QQIQI", 0x10, 40, 0x20, 52, 0x30, 0x10, 0, 0x20, 9) + names


@pytest.fixture(scope="module", params=[2, 16])
def go_program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("go")
    (folder / "table").write_bytes(table := go_table(request.param))
    command = ("objcopy", "-S", "--add-section=.gopclntab=table", workload("named"), "program")
    subprocess.run(command, cwd=folder, check=True)
    data = (folder / "program").read_bytes()
    return data, data.index(table)


@given(st.lists(st.tuples(st.integers(0, 97), st.integers(0, 255)), max_size=3))
def test_tables_of_old_go_whole_or_damaged(go_program, changes):
    data = bytearray(go_program[0])
    for at, value in changes:
        data[go_program[1] + at] = value
    with contextlib.suppress(ElfError) if changes else contextlib.nullcontext():
        found = go_functions(Elf.in_memory(bytes(data)))
        names = [found[2](n) for n in range(len(found[0]))] if found else None
        assert changes or (names, found[1].tolist()) == (["main.one", "main.two"], [0x20, 0x30])


@pytest.mark.parametrize(
    ("name", "width", "wanted"),
    [
        ("std::map<int, std::vector<Row> >::find", 40, "std::map<int, std::vector<Row> >::find"),
        ("std::map<int, std::vector<Row> >::find", 36, "std::map<int, std::vector<…> >::find"),
        ("std::map<int, std::vector<Row> >::find", 20, "std::map<…>::find"),
        ("Table<long>::operator<< <unsigned long>", 9, "Table<…>::operator<< <…>"),
        ("Less<Row const&>::operator()", 9, "Less<…>::operator()"),
        (
            "(anonymous namespace)::f(Row*)::{lambda(int)#1}",
            9,
            "(anonymous namespace)::f(…)::{lambda(…)#1}",
        ),
        ("<alloc::Vec<T, A> as Drop>::drop", 9, "<alloc::Vec<…> as Drop>::drop"),
        ("core::ptr::drop_in_place::<Box<dyn Fn() -> u8>>", 9, "core::ptr::drop_in_place::<…>"),
        ("core::num::<impl u64>::pow", 9, "core::num::<impl u64>::pow"),
        ("void Cart.<init>(int, java.lang.String)", 9, "void Cart.<init>(…)"),
        ("main.(*table).fill", 9, "main.(*table).fill"),
        ("get<Row> <- Table<long>::find", 9, "get<…> <- Table<…>::find"),
    ],
)
def test_long_names_lose_their_arguments_first(name, width, wanted):
    assert shortened(name, width) == wanted


@given(st.text("<>()[]:a -", max_size=30), st.integers(1, 30))
def test_shortening_any_text(name, width):
    assert len(shortened(name, width)) <= len(name)


def test_only_a_terminal_shortens_names():
    name = "store::Table<std::basic_string<char, std::char_traits<char> > >::grow"
    column = TextColumn("Symbol", [name], elastic=True)
    assert lay_out([column], 24)[1] == ["store::Table<…>::grow"]
    assert lay_out([column], None)[1] == [name]


def add_to(folder, path="/bin/x", data=b"text"):
    own = BuildIdCache(str(folder), os.geteuid(), os.getegid())
    own.add(path, b"\xab" * 20, "elf", len(data), lambda: [data])
    return own.find(b"\xab" * 20, "elf").read(0, 99)


def test_a_copy_stays_inside_the_cache(tmp_path):
    assert add_to(tmp_path / "cache", "/memfd:/../../../x") == b"text"
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize("link", ["bin", ".build-id", ".build-id/ab/" + "ab" * 19])
def test_links_in_the_cache_are_not_followed(tmp_path, link):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "cache" / link).parent.mkdir(parents=True)
    (tmp_path / "cache" / link).symlink_to(elsewhere)
    with pytest.raises(OSError):
        add_to(tmp_path / "cache")
    assert not any(elsewhere.iterdir())


def test_a_file_past_the_cap_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_FILE", 3)
    with pytest.raises(OSError, match="limits"):
        add_to(tmp_path)
    assert not any(tmp_path.iterdir())


@contextlib.contextmanager
def debuginfod_server(files):
    """On loopback. Yields its address and the paths that were asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            body = files.get(self.path.rpartition("/")[2], b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.parametrize("case", ["stripped", "gone", "not asked", "another build"])
def test_debuginfod(tmp_path, case):
    program = workload("named", "-no-pie")
    elf = Elf.of(open_regular(str(program)))
    (code,) = (load for load in elf.loads if load.is_code)
    listing = subprocess.check_output(["nm", program], text=True).splitlines()
    (address,) = (int(line.split()[0], 16) for line in listing if line.endswith(" touch_region"))
    subprocess.run(["strip", program, "-o", bare := tmp_path / "bare"], check=True)
    served = workload("named", "-no-pie", "-DTOUCH=wrong") if case == "another build" else program
    files = {"debuginfo": served.read_bytes(), "executable": bare.read_bytes()}
    if case == "gone":
        bare.unlink()
    made, path = Builder(), os.fsencode(bare).ljust(256, b"\0")
    made.features[2] = made.record(67, made.pack("i", -1) + elf.build_id + bytes(4) + path, misc=2)
    body = made.pack("IIQQQ", 1, 1, code.address, code.size, code.offset) + path
    records = made.record(1, body + made.trailer(0), misc=2) + made.sample(ip=address, time=1)
    (tmp_path / "perf.data").write_bytes(made.file(records))
    with debuginfod_server(files) as (url, asked):
        variables = {"DEBUGINFOD_CACHE_PATH": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
        variables |= {} if case == "not asked" else {"DEBUGINFOD_URLS": url}
        report = memtrace_json("report", "-s", "sym", cwd=tmp_path, env=os.environ | variables)
    name = "touch_region" if case in ("stripped", "gone") else None
    assert samples_by(report, "sym") == {name: 1}
    assert len(asked) == {"not asked": 0, "gone": 2}.get(case, 1)


def test_a_build_id_outside_the_segments_of_notes():
    program = workload("named")
    (digits,) = re.findall(r"Build ID: (\w+)", subprocess.getoutput(f"readelf -n {program}"))
    data = bytearray(program.read_bytes())
    table, count = struct.unpack_from("=32xQ16xH", data)
    for header in range(table, table + 56 * count, 56):
        if struct.unpack_from("=I", data, header) == (4,):  # PT_NOTE
            struct.pack_into("=Q", data, header + 32, 0)
    assert Elf.in_memory(bytes(data)).build_id.hex() == digits

"""Lines, types and warnings for the kinds of binary that linkers and compilers really produce.

Each test builds a small program, and reads a made-up recording with samples at chosen addresses.
"""

import json
import os
import re
import subprocess
import zipfile

import pytest

from memtrace.cli.main import main
from memtrace.elf.file import Elf
from memtrace.model.perf.attr import Attr
from memtrace.model.perf.records import Mmap
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import label
from tests.support import known_types
from tests.support.batches import batch_of, write

BIAS, PAGE = 0x5500_0000_0000, 4096
LINKERS = ("bfd", "gold", "lld", "mold")


@pytest.fixture
def build(tmp_path):
    def compile_source(name, text, command):
        (tmp_path / name).write_text(text)
        compiler, *flags = command.split()
        usual = [] if compiler in ("go", "rustc") else ["-O2", "-g", "-fPIE", "-pie"]
        subprocess.run([compiler, *usual, *flags, "-o", "program", name], cwd=tmp_path, check=True)
        return tmp_path / "program"

    return compile_source


def symbol(program, name):
    listing = subprocess.check_output(["nm", program], text=True)
    return int(re.search(rf"^(\w+) \w {name}$", listing, re.MULTILINE)[1], 16)


def first_store(program, start):
    """The address of the first instruction from `start` on that stores through a register."""
    limits = [f"--start-address={start}", f"--stop-address={start + 64}"]
    code = subprocess.check_output(["objdump", "-d", *limits, program], text=True)
    return int(re.search(r"^ *(\w+):.*\tmov.*,\w*\(%r..\)$", code, re.MULTILINE)[1], 16)


@pytest.fixture
def report(tmp_path, capsys):
    """Runs a command on a sample at each link-time `ip`. Returns its JSON and its warnings."""

    def run(program, command, *ips, addr=None, archive=None):
        path, start = archive or (program, 0)
        elf, file, mappings = Elf.in_memory(program.read_bytes()), path.stat(), []
        identity = {"device": (os.major(file.st_dev), os.minor(file.st_dev)), "inode": file.st_ino}
        for load in elf.loads:
            slack, protection = load.address % PAGE, 5 if load.is_code else 3
            place = (BIAS + load.address - slack, (load.size + slack + PAGE - 1) & -PAGE)
            offset = start + load.offset - slack
            mappings.append(Mmap(0, 5, 5, *place, offset, str(path), protection, **identity))
        columns = {"event": [label("faults")], "pid": [5], "tid": [5], "cpumode": [2]}
        columns |= {"period": [1], "addr": [BIAS + addr if addr else PAGE]}
        columns = {name: values * len(ips) for name, values in columns.items()}
        columns["ip"] = [BIAS + ip for ip in ips]
        events = [Event("faults", None, Attr(1))]
        info = Info(SOURCES["faults"], events, frozenset({*columns, "time"}))
        write(tmp_path / "perf.data", info, [batch_of(mappings, times=[9] * len(ips), **columns)])
        assert main([*command.split(), "--json", "-i", str(tmp_path / "perf.data")]) == 0
        output = capsys.readouterr()
        return json.loads(output.out), output.err.splitlines()

    return run


@pytest.fixture
def describe(report):
    """The line and member of a function's first store, and the warnings."""

    def run(program, function, **options):
        ip = first_store(program, symbol(program, function))
        found, warnings = report(program, "hist --by srcline,member", ip, **options)
        (row,) = found["rows"]
        return row["srcline"] and row["srcline"].rpartition("/")[2], row["member"], warnings

    return run


def test_every_instruction_has_the_line_and_inlined_functions_of_addr2line(report, tmp_path):
    """That includes the start-up code and the PLT, where a live run has a sample only rarely."""
    program = known_types.build("station.c", "gcc", tmp_path / "station", "-fPIE", "-pie")
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", program], text=True)
    listed = re.findall(r"^ +(\w+):\t(.*)", code, re.MULTILINE)
    # The padding between functions never runs, and belongs to none of them.
    ips = [int(ip, 16) for ip, text in listed if not re.search("nop|xchg +%ax,%ax", text)]
    rows = report(program, "hist --by ip,srcline,inlined", *ips)[0]["rows"]
    found = {int(row["ip"], 16) - BIAS: (row["srcline"], row["inlined"]) for row in rows}
    assert found == known_types.addr2line(program, ips)
    assert found[symbol(program, "_init")] == (None, None)


SHOP = """struct invoice { long number; int net, tax; };
struct item { long id; int shelf, count; };
__attribute__((noinline)) void bill(struct invoice *i, int v) { i->tax = v ^ 0x1234; }
__attribute__((noinline)) void stock(struct item *i, int v) { i->count = v ^ 0x1234; }
int main(int n, char **v) { bill((void *)v[0], n); stock((void *)v[1], n); }
"""
STOCK = ("shop.c:4", "item.count", [])
SOUND_SHOP = SHOP.replace("i->tax", "i->net")


@pytest.mark.parametrize(
    "command",
    [f"gcc -fuse-ld={each}" for each in LINKERS]
    + ["gcc -gdwarf-3", "gcc -gdwarf64", "clang -fuse-ld=lld", "clang -gdwarf-4 -fuse-ld=gold"],
)
def test_a_discarded_function_does_not_hide_live_code(build, describe, command):
    unused = "".join(f"a[{i % 8}] += {i};\n" for i in range(700))
    text = f"{SOUND_SHOP}void unused(volatile long *a) {{\n{unused}}}\n"
    program = build("shop.c", text, f"{command} -ffunction-sections -Wl,--gc-sections")
    assert describe(program, "stock") == STOCK


@pytest.mark.parametrize(
    "command",
    [f"gcc -fno-ipa-icf -fuse-ld={each}" for each in LINKERS[1:]]
    + ["clang -fuse-ld=lld", "clang -gdwarf-4 -fuse-ld=gold"],
)
def test_folded_code_has_no_line_or_type_and_says_why(build, describe, command):
    program = build("shop.c", SHOP, f"{command} -ffunction-sections -Wl,--icf=all")
    assert symbol(program, "bill") == symbol(program, "stock")
    line, member, (warning,) = describe(program, "stock")
    assert (line, member) == (None, None) and "--icf=none" in warning


def test_functions_that_rustc_merged_have_no_type(build, describe):
    text = """#[repr(C)] pub struct Invoice { number: u64, tax: u32 }
    #[repr(C)] pub struct Item { id: u64, count: u32 }
    #[no_mangle] pub fn bill(i: &mut Invoice, v: u32) { i.tax = v }
    #[no_mangle] pub fn stock(i: &mut Item, v: u32) { i.count = v }"""
    program = build("shop.rs", text, "rustc -O -g -Adead_code --crate-type cdylib")
    assert symbol(program, "bill") == symbol(program, "stock")
    assert describe(program, "stock")[:2] == (None, None)


def test_an_alias_is_not_folded_code(build, describe):
    text = SOUND_SHOP + 'void restock(struct item *, int) __attribute__((alias("stock")));'
    assert describe(build("shop.c", text, "gcc"), "stock") == STOCK


def test_aliases_in_assembly_are_not_folded_code(build, describe):
    """This is how glibc defines memcpy and memmove."""
    text = """.globl main, stock; .type main, @function; .type stock, @function
    main: stock:
    mov %esi, 12(%rdi); ret
    .size main, . - main; .size stock, . - stock"""
    assert describe(build("shop.s", text, "gcc -gdwarf-5 -z noexecstack"), "stock")[0] == "shop.s:3"


def test_an_instruction_with_no_line_has_the_app_line_that_follows(build, report):
    """clang merges the two stores, which are on different lines, into one on line 0."""
    text = """void rare(void);
    void stock(int *count, int v) {
        if (v > 9) { rare();
            *count = v;
        } else
            *count = v;
        rare(); rare();
    }
    __attribute__((weak)) void rare(void) {} int main(void) {}"""
    program = build("shop.c", text, "clang")
    ip = first_store(program, symbol(program, "stock"))
    (row,) = report(program, "hist --by srcline,app_sym,app_line", ip)[0]["rows"]
    assert (row["srcline"], row["app_sym"]) == (None, "stock")
    assert row["app_line"].endswith("shop.c:7")


def members_of_task(build, report, declarations, command):
    text = f"""{declarations}
    extern "C" void finish(Task *t, long v) {{ t->done = v; }}
    int main() {{}}"""
    program = build("task.cc", text, command)
    found, _ = report(program, "types", first_store(program, symbol(program, "finish")))
    parts = found["types"][0]["members"]
    return [(part["name"] or part["kind"], part["size"]) for part in parts]


@pytest.mark.parametrize("command", ["g++", "g++ -gdwarf-3", "clang++"])
def test_pointers_to_members_have_their_sizes(build, report, command):
    task = """struct Task { void (Task::*run)(), (Task::*steps[2])(int) const;
        long Task::*field; decltype(nullptr) none; long done; };"""
    expected = [("run", 16), ("steps", 32), ("field", 8), ("none", 8), ("done", 8)]
    assert members_of_task(build, report, task, command) == expected


@pytest.mark.parametrize("command", ["g++", "clang++"])
def test_a_member_of_unknown_size_is_not_a_hole(build, report, command):
    """The compiler describes `Remote` only in the unit that defines its virtual function."""
    task = """struct Remote { virtual void run(); long a, b; };
        struct Task { int id; Remote remote; long done; };"""
    expected = [("id", 4), ("hole", 4), ("remote", None), ("done", 8)]
    assert members_of_task(build, report, task, command) == expected


def test_a_virtual_base_is_not_a_hole(build, report):
    task = """struct Shared { long a, b; };
        struct Task : virtual Shared { long done; }; Task made;"""
    assert members_of_task(build, report, task, "g++") == [("_vptr", 8), ("done", 8), ("base", 16)]


FORTRAN = """module sky
  type :: star
    real(8) :: x, mass
  end type
  type(star), save :: stars(3, -2:50)
end module
program main
  use sky
  integer :: counts(100)
  real(8) :: weights(100)
  common /shared/ counts, weights
  read *, stars, counts, weights
end
"""
GO = """package main
type star struct{ x, mass float64 }
var stars [500]star
func main() { stars[7].mass++; println(&stars) }
"""


@pytest.mark.parametrize(
    ("name", "text", "command", "expected"),
    [
        (
            "sky.f90",
            FORTRAN,
            f"gfortran -gdwarf-{version}",
            {("__sky_MOD_stars", 1608): "star.mass", ("shared_", 480): "real(kind=8)"},
        )
        for version in (4, 5)
    ]
    + [("sky.go", GO, "go build", {("main.stars", 1608): "main.star.mass"})],
    ids=["fortran-4", "fortran-5", "go"],
)
def test_static_arrays_have_their_members(build, report, name, text, command, expected):
    program = build(name, text, command)
    ip = symbol(program, "(?:main.)?main")
    for (variable, offset), member in expected.items():
        found, _ = report(program, "hist --by member", ip, addr=symbol(program, variable) + offset)
        assert found["rows"][0]["member"] == member


@pytest.mark.parametrize("kind", ["zstd", "zlib", "zlib-gnu"])
def test_compressed_sections_are_read(build, describe, kind):
    program = build("shop.c", SOUND_SHOP, f"gcc -Wl,--compress-debug-sections={kind}")
    assert describe(program, "stock") == STOCK


def test_a_library_inside_an_archive_is_not_called_damaged(build, describe, tmp_path):
    program, entry = build("shop.c", SOUND_SHOP, "gcc"), zipfile.ZipInfo("shop")
    padding = PAGE - 30 - len(entry.filename) - 4  # The local header takes 30 bytes.
    entry.extra = b"\xfe\xca" + padding.to_bytes(2, "little") + bytes(padding)
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr(entry, program.read_bytes())
    assert describe(program, "stock", archive=(tmp_path / "app.zip", PAGE)) == STOCK


@pytest.mark.parametrize(
    ("command", "line", "cause"),
    [
        ("gcc -g0", None, "there is no debug information; compile with -g"),
        ("gcc -g1", "shop.c:4", "line tables only"),
        ("clang -gline-tables-only", "shop.c:4", "line tables only"),
        ("clang -gsplit-dwarf", "shop.c:4", "compile without -gsplit-dwarf"),
    ],
)
def test_one_warning_gives_the_cause(build, describe, command, line, cause):
    found_line, member, (warning,) = describe(build("shop.c", SOUND_SHOP, command), "stock")
    assert (found_line, member) == (line, None) and cause in warning


def test_one_object_file_without_debug_information(build, describe):
    bare = build("shop.c", SOUND_SHOP, "gcc -g0 -c")
    bare.rename(bare.with_name("shop.o"))
    _, _, (warning,) = describe(build("other.c", "void other(void) {}", "gcc shop.o"), "stock")
    assert "compile all of it with -g" in warning

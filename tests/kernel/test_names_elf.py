"""Names from programs and libraries, however they were linked, stripped and loaded."""

import os
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from tests.kernel.test_pagewalk import reserved
from tests.support.faults import IN_REGION, attached
from tests.support.harness import ROOT, samples_by, workload
from tests.support.symbol_names import WAYS, sampled, side_by_side

CET = ("-fcf-protection", "-Wl,-z,ibtplt")
LINKERS = {
    "bfd": (),
    "bfd-now": ("-Wl,-z,now",),
    "bfd-ibt": CET,
    "gold": ("-fuse-ld=gold",),
    "lld": ("-fuse-ld=lld",),
    "lld-ibt": ("-fuse-ld=lld", "-fcf-protection", "-Wl,-z,force-ibt"),
    "mold": ("-fuse-ld=mold",),
}
LATE_CODE = ("-no-pie", "-DLATE_CODE", "-Wl,--section-start=.late=0x800000")
LIBRARY = ("-shared", "-fPIC", "-DLIBRARY", "-DLINKAGE=")
WIDE = ("-DWIDE", "-fno-toplevel-reorder", "-Wl,-z,max-page-size=0x200000,-z,noseparate-code")
GO = {"go": (), "go-pie": ("-buildmode=pie",), "go-external": ("-buildmode=pie",)}
NO_ID = "-Wl,--build-id=none"
TOUCHED = {"touch_region": 17}


def tool(*command, **options):
    done = subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, **options)
    return done.stdout


def split(folder, name, debug_name, *flags, debug_flags=()):
    """A stripped program that links to a debug file."""
    debug = folder / debug_name
    debug.parent.mkdir(exist_ok=True)
    tool("objcopy", "--only-keep-debug", workload("linked", *flags), debug)
    tool("objcopy", "-S", f"--add-gnu-debuglink={debug}", workload("linked", *flags), folder / name)
    if debug_flags:
        tool("objcopy", "--only-keep-debug", workload("linked", *flags, *debug_flags), debug)


def with_packed_symbols(folder, name):
    """As Fedora does it: the packed table lacks what the program exports."""
    program = workload("linked", "-rdynamic", "-DLINKAGE=")
    tool("objcopy", "--only-keep-debug", program, folder / "mini")
    tool("objcopy", "-S", "-K", "fill", folder / "mini")
    tool("xz", folder / "mini")
    tool("objcopy", "-S", f"--add-section=.gnu_debugdata={folder}/mini.xz", program, folder / name)


def archives(folder):
    """For each, the arguments that map a library from it. Both hold two, at page boundaries."""
    libraries = [workload("linked", *LIBRARY, f"-DTOUCH={name}") for name in ("first", "second")]
    with zipfile.ZipFile(folder / "app.apk", "w") as archive:
        for library, name in zip(libraries, ("a.so", "b.so"), strict=True):
            entry = zipfile.ZipInfo(name)
            entry.extra = bytes(-(archive.fp.tell() + 30 + len(name)) % 4096)
            archive.writestr(entry, library.read_bytes())
    with tarfile.open(folder / "app.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        (folder / "padding").write_bytes(bytes(4096 - 1024))
        archive.add(folder / "padding", "padding")
        archive.add(libraries[1], "b.so")
    (symbol,) = (
        line for line in tool("nm", libraries[1]).splitlines() if line.endswith(b" second")
    )
    entry = int(symbol.split()[0], 16)

    def place(archive, library):
        base = (folder / archive).read_bytes().index(library.read_bytes())
        return "archive", folder / archive, base + (entry & -4096), entry % 4096

    return {
        "zip-first": place("app.apk", libraries[0]),
        "zip-second": place("app.apk", libraries[1]),
        "tar": place("app.tar", libraries[1]),
    }


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder, arguments = tmp_path_factory.mktemp("programs"), {}

    def add(name, flags=(), *words):
        shutil.copy(workload("linked", *flags), folder / name)
        arguments[name] = words

    for name, flags in LINKERS.items():
        add(name, flags, "stubs")
    add("static", ("-static", "-DSTATIC"), "stubs")
    tool("strip", folder / "mold", "-o", folder / "mold-stripped")
    arguments["mold-stripped"] = ("stubs",)
    add("late-code", LATE_CODE)
    add("shared", (), "shared")
    for step in ("copy", "copy-memfd", "copy-hugetlb"):
        add(step, WIDE, step)
    add("copy-all", (), "copy-all")
    for step in ("library", "unloaded"):
        add(step, (), step, workload("linked", *LIBRARY, *WIDE, "-DTOUCH=in_library"))
    for name, words in archives(folder).items():
        add(name, (), *words)
    split(folder, "no-id", "no-id.debug", NO_ID)
    split(folder, "same-name", ".debug/same-name")
    split(folder, "same-no-id", ".debug/same-no-id", NO_ID)
    split(folder, "other-build", "other.debug", NO_ID, debug_flags=("-DTOUCH=wrong",))
    with_packed_symbols(folder, "packed")
    for name, flags in GO.items():
        linking = "-ldflags=-s -w" + (" -linkmode=external" if name == "go-external" else "")
        build = ("go", "build", *flags, linking, "-o", folder / name, "touch.go")
        cache = {"GOCACHE": "/var/tmp/memtrace-go-cache"}  # as the runtime takes long to compile
        tool(*build, cwd=ROOT / "tests" / "workloads", env=os.environ | cache)
    arguments |= dict.fromkeys(
        (*GO, "no-id", "same-name", "same-no-id", "other-build", "packed"), ()
    )
    return {name: (folder / name, *words) for name, words in arguments.items()}


@pytest.fixture(scope="module", params=WAYS)
def names(request, commands, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with reserved(2048, 1):
        return sampled(request.param, folder, side_by_side(commands.values()))


@pytest.mark.parametrize("linker", [*LINKERS, "mold-stripped", "static"])
def test_stubs(names, linker):
    counts = names.count(linker, "sym", in_region=False)
    wanted = {"getppid@plt": 29, "getpgrp@plt": 31, "chosen@plt": 37}
    if linker == "mold-stripped":  # only its symbol told which function that is
        del wanted["chosen@plt"]
    if linker == "static":  # the other two are called directly
        wanted = {"chosen@plt": 36}
    for stub, count in wanted.items():
        assert count - 1 <= counts.get(stub, 0) <= count + 1, counts


@pytest.mark.parametrize("program", ["bfd", "lld", "mold", "static", "late-code", "no-id"])
def test_bss(names, commands, program):
    counts = names.count(program, "sym", "mapping", "data_sym", in_region=False)
    assert counts["fill", str(commands[program][0]), "zeroed"] == 13
    assert names.count(program, "mapping") == {"anon": 17}


def test_shared_anonymous_memory(names):
    assert names.count("shared", "mapping") == {"shared_anon": 17}


@pytest.mark.parametrize("program", ["no-id", "same-name", "same-no-id", "packed"])
def test_symbols_from_elsewhere(names, program):
    assert names.count(program, "sym") == TOUCHED
    assert names.count(program, "sym", in_region=False)["fill"] == 13


def test_the_debug_file_of_another_build_is_not_used(names):
    assert names.count("other-build", "sym") == {None: 17}
    assert names.said.count("stripped") == 1


@pytest.mark.parametrize("program", GO)
def test_stripped_go(names, program):
    assert names.count(program, "sym") == {"main.(*table).fill": 17}


@pytest.mark.parametrize("program", ["copy", "copy-memfd", "copy-hugetlb", "copy-all"])
def test_copied_code(names, commands, program):
    assert names.count(program, "sym", "dso") == {("touch_region", str(commands[program][0])): 17}


def test_a_librarys_copied_code_but_not_what_takes_its_place(names):
    assert names.count("library", "sym") == {"in_library": 17}
    assert names.count("unloaded", "sym") == {None: 17}


@pytest.mark.parametrize("program", ["copy", "copy-all", "library"])
def test_code_that_was_copied_before_the_run(commands, program):
    report, _ = attached(("hist", "--by", "sym", *IN_REGION), *commands[program])
    assert samples_by(report, "sym") == ({"in_library": 17} if program == "library" else TOUCHED)


def test_libraries_in_archives(names):
    assert names.count("zip-first", "sym") == {"first": 17}
    assert names.count("zip-second", "sym") == names.count("tar", "sym") == {"second": 17}

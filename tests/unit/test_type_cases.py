"""The members that each function of a source touches, against the lists in that source."""

import re
import subprocess

import pytest

from memtrace.dwarf.worker.client import WorkerBinary, WorkerClient
from memtrace.dwarf.worker.protocol import DwarfQuery, SampleSkid
from memtrace.files.untrusted import open_regular
from tests.support import known_types

LIBRARY = ("std::", "__gnu_cxx::", "core::", "alloc::", "hashbrown::", "&", "(")
BUILDS = [
    *(f"cases.c gcc {flags}" for flags in ("", "-gdwarf-4 -no-pie -fno-pie", "-flto", "-O3")),
    *(f"cases.c clang {flags}" for flags in ("", "-gdwarf-4", "-fPIC -shared")),
    *("cases.c gcc -fPIC -shared", "cases.cc g++", "cases.cc clang++"),
    "cases.cc g++ -flto -gdwarf-4",
    "cases.cc g++ -fdebug-types-section",
    "cases.rs rustc --crate-type cdylib",
]


def listed(source):
    text = (known_types.SOURCES / source).read_text()
    cases = re.findall(
        r"^/\* (.*) \*/\n(?:CASE|#\[no_mangle\]\n).*? \*?(\w+)\(", text, re.MULTILINE
    )
    return {function: set(members.split()) - {"nothing"} for members, function in cases}


def touched(program, functions):
    """The members of the program's own types, by function. A compiler's copies count for it."""
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", program], text=True)
    client, subject = WorkerClient(), WorkerBinary(str(program), [open_regular(str(program))] * 2)
    found = {}
    for function, body in re.findall(r"^\w+ <(\w+)[.\w]*>:\n((?:.+\n)+)", code, re.MULTILINE):
        if function in functions:
            ips = [[int(line.partition(":")[0], 16), SampleSkid.AT] for line in body.splitlines()]
            answers = filter(None, client.ask(subject, DwarfQuery.ACCESS, ips))
            members = {member for *_, member, is_record in answers if is_record and member}
            found.setdefault(function, set()).update(
                m for m in members if not m.startswith(LIBRARY)
            )
    assert client.notes == []
    return found


@pytest.mark.parametrize("build", BUILDS)
def test_each_function_touches_the_listed_members(build, tmp_path):
    source, compiler, *flags = build.split()
    flags += [known_types.SOURCES / "cases_main.cc"] if source == "cases.cc" else []
    expected = listed(source)
    assert len(expected) >= 10
    assert (
        touched(known_types.build(source, compiler, tmp_path / "cases", *flags), expected)
        == expected
    )


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_static_function_has_the_types_that_all_its_callers_agree_on(compiler, tmp_path):
    program = known_types.build("cases.c", compiler, tmp_path / "cases")
    found = touched(program, ("peer_height", "cast_by_callee", "given_two_types"))
    assert found["peer_height"] - {"item.peer"} == {"item.at.z"}
    assert found["cast_by_callee"] == {"other.second"}
    assert found["given_two_types"] == set()

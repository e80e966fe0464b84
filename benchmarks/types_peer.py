"""perf 6.12's data-type profiling, run from a chroot of Debian 13, and how its names meet ours."""

import linecache
import re
import subprocess
from pathlib import Path

from benchmarks.types_programs import CACHE
from tests.distros.chroot import Chroot

_ROOT = CACHE / "trixie"
_LIBRARIES = _ROOT / "usr" / "lib" / "x86_64-linux-gnu"
PERF = (_LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", _LIBRARIES, _ROOT / "usr/bin/perf")
_INSTALL = "apt-get -qq update && apt-get -qq install --no-install-recommends linux-perf"
_TYPE_OFFSET = re.compile(r"(?:struct |union )?(.*) \+\w+ \((.*)\)")


def install() -> None:
    """Install perf 6.12 in a chroot, unless it is already there."""
    if not PERF[-1].exists():
        chroot = Chroot("trixie", _ROOT)
        chroot.fetch()
        assert chroot.run("sh", "-c", _INSTALL)


def _perf(*arguments: object) -> list[str]:
    command = list(map(str, (*PERF, *arguments)))
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines()


def types_by_ip(path: Path) -> dict[int, tuple[str | None, str | None]]:
    """The type and the member that perf gives each sampled instruction."""
    by_place = {}
    sort = ("-s", "typeoff,symoff", "-w", "10,300,300", "-t", "|")
    for line in _perf("report", "-i", path, "--stdio", "-q", *sort):
        if line:
            _, typeoff, place = map(str.strip, line.split("|"))
            name, member = _TYPE_OFFSET.fullmatch(typeoff).groups()
            named = None if name == "(unknown)" else name, None if member == "no field" else member
            by_place[place.removeprefix("[.] ")] = named
    places = (line.split() for line in _perf("script", "-i", path, "-F", "ip,sym,symoff"))
    return {int(ip, 16): by_place.get(place, (None, None)) for ip, place, *_ in places}


def names_in(path: str) -> list[str]:
    """The members on a path, without perf's widths of bit-fields."""
    return re.findall(r"[A-Za-z_]\w*", path)


def agree(ours: list[str], theirs: list[str]) -> bool:
    """Whether two paths are to the same member.

    One may start from a struct that is further out. perf goes on into the first member of a union,
    where we stop, and it stops at an array.
    """
    starts = [(ours[at:], theirs) for at in range(len(ours))]
    starts += [(ours, theirs[at:]) for at in range(len(theirs))]
    return any(all(a == b for a, b in zip(*pair, strict=False)) for pair in starts)


def source_says(srcline: str | None, ours: list[str], theirs: list[str]) -> bool:
    """Whether the line of source names our member, and not perf's."""
    path, _, number = (srcline or ":0").rpartition(":")
    named = re.findall(r"(?:->|\.)(\w+)", linecache.getline(path, int(number)))
    return ours[-1] in named and theirs[-1] not in named

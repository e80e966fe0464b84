"""Programs whose true member follows from a sample's address, and judging names against that."""

import bisect
import re
import subprocess
from collections import Counter

from tests.support.harness import ROOT

SOURCES = ROOT / "tests" / "workloads" / "typed"
COMPILERS = {".c": ("gcc", "clang"), ".cc": ("g++", "clang++"), ".rs": ("rustc",)}


def build(source, compiler, program, *flags):
    """Compile a file of tests/workloads/typed at -O2, with debug information."""
    if compiler == "rustc":
        options = ["--edition", "2021", "-C", "opt-level=2", "-g", "-A", "dead_code"]
    else:
        options = ["-O2", "-g", *(["-std=c++17"] if source.endswith(".cc") else [])]
    subprocess.run([compiler, *options, *flags, SOURCES / source, "-o", program], check=True)
    return program


def split_member(type_name, member):
    """A type's name without its namespaces and arguments, and the path that follows it."""
    bare = type_name
    while (shorter := re.sub(r"<[^<>]*>", "", bare)) != bare:
        bare = shorter
    return bare.rpartition("::")[2].replace(" ", ""), member[len(type_name) :]


class Truth:
    """The ground truth: the addresses and layouts that a program printed of its objects."""

    def __init__(self, printed):
        self._members, objects = {}, set()
        for kind, name, *rest in map(str.split, printed.splitlines()):
            if kind == "member":
                entry = rest[0].strip("-"), int(rest[1]), int(rest[2])
                self._members.setdefault(name, []).append(entry)
            else:
                objects.add((*map(int, rest), name))
        self._objects = sorted(objects)
        self._records = {name for name, members in self._members.items() if members[0][0]}

    def at(self, address):
        """The type and path there; a path of None for a member that was not described."""
        at = bisect.bisect(self._objects, (address + 1,)) - 1
        start, count, size, name = self._objects[at]
        if not 0 <= address - start < count * size:
            return None, None
        offset = (address - start) % size
        paths = (path for path, at, size in self._members[name] if at <= offset < at + size)
        return name, next(paths, None)

    def judge(self, address, type_name, member):
        """One of right, wrong and unnamed; or elsewhere, if the address is in no known object.

        A path from a base class, a nested struct or an enum around it is right. A plain type for
        a struct's member is wrong. A path that stops short, as at a union, is unnamed.
        """
        true_name, true_path = self.at(address)
        name, path = split_member(type_name, member) if member else (None, None)
        if true_path is None:
            is_misplaced = name in self._records and true_name is None
            return "wrong" if is_misplaced and self._describes(name, path) else "elsewhere"
        if member is None or member.startswith("["):
            return "unnamed"
        if (name, path) == (true_name, true_path):
            return "right"
        is_from_other = path and true_path and name not in self._records
        if is_from_other and (true_path.endswith(path) or path.endswith(true_path)):
            return "right"
        if name == true_name and true_path.startswith((f"{path}.", f"{path}[")):
            return "unnamed"
        return "wrong"

    def _describes(self, name, path):
        return any(path == described for described, _, _ in self._members[name])

    def verdicts(self, rows):
        """Count samples by verdict, from rows of --json with addr, mapping, type and member."""
        counts = Counter()
        for row in rows:
            if row["addr"] is not None:
                address = int(row["addr"], 16)
                # The stack has temporary copies of objects, which no program describes.
                is_copy = row["mapping"] == "[stack]" and not self.at(address)[0]
                verdict = self.judge(address, row["type"], row["member"])
                counts["elsewhere" if is_copy else verdict] += row["samples"]
        return counts


def addr2line(program, addresses, tool="llvm-addr2line"):
    """What addr2line says of each linked address: the line, and the functions inlined there.

    Both are None for code without debug information, such as `_init` and the PLT. LLVM's tool is
    the default, because binutils 2.40 can give a header's function the wrong file with DWARF 5.
    """
    command = [tool, "-a", "-f", "-i", "-e", program]
    printed = subprocess.check_output(command, input="\n".join(map(hex, addresses)), text=True)
    found = {}
    for answer in re.split(r"^0x", printed, flags=re.MULTILINE)[1:]:
        address, *lines = answer.splitlines()
        line = lines[1].partition(" (discriminator")[0]
        # Without DWARF the file is "??", or a bare name from the symbol table.
        is_described = not re.fullmatch(r"[^/]*:0|.*:\?", line)
        has_line = is_described and not line.endswith(":0")
        found[int(address, 16)] = line if has_line else None, lines[:-2:2] if is_described else None
    return found

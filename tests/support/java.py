"""Java programs whose comments say which lines and members are hot, and scoring against those."""

import functools
import re
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

from tests.support.harness import ROOT, _build_folder

KEYS = "comm,app_sym,app_line,member,addr"
_MARK = re.compile(r"// (\w+): ([\w.$]+) (.+)$")


@functools.cache
def classes(name):
    """Compile tests/workloads/NAME.java once, and return its class path."""
    folder = _build_folder() / f"java-{name}"
    source = ROOT / "tests" / "workloads" / f"{name}.java"
    subprocess.run(
        ["javac", "-J-XX:TieredStopAtLevel=1", "-XDignore.symbol.file", "-d", folder, source],
        check=True,
    )
    return folder


def command(name, *arguments, flags=(), java="java"):
    """The command that runs a workload. Its young generation is small, so it collects often."""
    heap = ("-Xmx512m", "-Xmn16m", "-XX:-UsePerfData")
    return [java, *heap, *flags, "-cp", classes(name), f"com.shop.{name}", *map(str, arguments)]


def short(name):
    """A name without the workloads' package."""
    return name and name.removeprefix("com.shop.")


class KnownLines:
    """The marks of a workload: for each loop, its lines with their function and members."""

    def __init__(self, name):
        self.loops = defaultdict(dict)
        text = Path(ROOT, "tests", "workloads", f"{name}.java").read_text()
        for number, line in enumerate(text.splitlines(), 1):
            if mark := _MARK.search(line):
                place = mark[2], f"com/shop/{name}.java:{number}"
                self.loops[mark[1]][place] = set(mark[3].split())

    def _members(self, loop):
        return set().union(*self.loops[loop].values())

    def _line_verdict(self, row, member):
        """The member comes from the object's header, so it shows which line made the access."""
        lines = self.loops[row["comm"]]
        if not row["app_line"]:
            return "unnamed"
        members = lines.get((short(row["app_sym"]), row["app_line"]))
        if members is None:
            return "wrong"
        is_of_other_line = member in self._members(row["comm"]) - members and "*" not in members
        return "wrong" if is_of_other_line else "right"

    def _member_verdict(self, loop, member):
        if not member:
            return "unnamed"
        # A check of an object's class reads its header, and a range check an array's length.
        owner, _, field = member.rpartition(".")
        owners = {each.rpartition(".")[0] or each for each in self._members(loop)}
        is_check = field in ("<header>", "length") and owner in owners
        return "right" if is_check or member in self._members(loop) else "wrong"

    def verdicts(self, rows, heap):
        """Count the loops' samples as right, wrong or unnamed: for lines, and for members.

        `rows` are by KEYS. The members are judged for the addresses in the range `heap`, and for
        those that were lost. A loop that calls the JDK accesses its classes too, and is left out.
        """
        lines, members = Counter(), Counter()
        for row in rows:
            if (loop := row["comm"]) in self.loops:
                member = short(row["member"])
                lines[self._line_verdict(row, member)] += row["samples"]
                in_heap = row["addr"] is None or int(row["addr"], 16) in heap
                if in_heap and "*" not in self._members(loop):
                    members[self._member_verdict(loop, member)] += row["samples"]
        return lines, members


def heap_range(log):
    """The addresses of the heap, from the output of -Xlog:pagesize."""
    size, unit, base = re.search(r" Heap:.* max=(\d+)([KMG]) base=(\w+)", log).groups()
    return range(int(base, 16), int(base, 16) + (int(size) << 10 * ("KMG".index(unit) + 1)))


def percent(verdicts, name):
    """The share of one verdict."""
    return 100 * verdicts[name] / max(verdicts.total(), 1)

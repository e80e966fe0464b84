"""What the arm64 guest runs. It has the installed memtrace and this file, but no compiler."""

import contextlib
import ctypes
import difflib
import io
import json
import mmap
import os
import platform
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

REGION, SMALL, HUGE = 0x1000_0000_0000, 4096, 2 << 20
MAP_FIXED = 0x10
IN_REGION = ("-e", "faults", "--filter", f"addr >= {REGION}, addr < {2 * REGION}")
READERS = (("hist", "--by", "event", "-W", "--json"), ("report",), ("dump",), ("advise", "--json"))


def touch(start, size, count):
    """Write to fresh pages, and print each one's thread, address, size and physical address."""
    map_memory = ctypes.CDLL(None).mmap
    map_memory.argtypes, map_memory.restype = [ctypes.c_long] * 6, ctypes.c_long
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
    assert map_memory(start, size * count, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == start
    advice = mmap.MADV_HUGEPAGE if size == HUGE else mmap.MADV_NOHUGEPAGE
    assert not ctypes.CDLL(None).madvise(ctypes.c_long(start), ctypes.c_long(size * count), advice)
    with open("/proc/self/pagemap", "rb") as pagemap:
        for address in range(start + 8, start + size * count, size):
            ctypes.c_char.from_address(address).value = b"x"
            entry = int.from_bytes(os.pread(pagemap.fileno(), 8, address // SMALL * 8), "little")
            physical = entry % (1 << 55) * SMALL + 8
            print("touched", threading.get_native_id(), address, size, physical, flush=True)


def workload():
    touch(REGION, SMALL, 503)
    touch(REGION + (1 << 30), HUGE, 7)
    thread = threading.Thread(target=touch, args=(REGION + (2 << 30), SMALL, 307))
    thread.start()
    thread.join()
    if not os.fork():
        touch(REGION + (3 << 30), SMALL, 101)
        os._exit(0)
    os.wait()


def memtrace(*words, status=0):
    done = subprocess.run(["memtrace", *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def check_faults(report, said):
    lines = (line.split()[1:] for line in said.splitlines() if line.startswith("touched"))
    touched = Counter(tuple(map(int, line)) for line in lines)
    assert sorted(Counter(tid for tid, *_ in touched).values()) == [101, 307, 510]
    counted = Counter()
    for row in report["rows"]:
        key = row["tid"], int(row["addr"], 16), row["page_size"], int(row["phys_addr"], 16)
        counted[key] += row["samples"]
    assert counted == touched, (counted - touched, touched - counted)
    assert not any(report["accounting"]["lost"].values()), report["accounting"]


def check_sampling():
    by_page = ("hist", "--json", "--by", "tid,addr,page_size,phys_addr")
    command = ("--", sys.executable, __file__, "workload")
    done = memtrace(*by_page, "-W", *IN_REGION, *command)
    check_faults(json.loads(done.stdout), done.stderr)
    print("counted in the kernel: all 918 faults, at pagemap's physical addresses")

    file = "/var/tmp/perf.data"
    fields = ("-g", "--phys-data", "--data-page-size")
    done = memtrace("record", *fields, "-o", file, *IN_REGION, *command)
    check_faults(json.loads(memtrace(*by_page, "-i", file).stdout), done.stdout)
    print("sent through the rings and recorded: the same")

    assert "x86-64" in memtrace("-e", "timer", "--", "true", status=1).stderr
    print("the timer says that it is for x86-64")


def readings(folder):
    """The status and output of each command that reads each recording."""
    from memtrace.cli.main import main  # which the workload need not wait for

    found = {}
    for file in sorted(folder.glob("*.data")):
        for words in READERS:
            output = io.TextIOWrapper(io.BytesIO(), "utf-8")
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
                status = main([*words, "-i", str(file)])
            output.seek(0)
            text = output.read().replace(str(folder), "").replace(sys.executable, "python")
            found[f"{words[0]} -i {file.name}"] = [f"status {status}", *text.splitlines()]
    return found


def check_recordings():
    theirs, ours = json.loads(Path("host.json").read_text()), readings(Path("recordings").resolve())
    differing = [command for command in theirs if ours[command] != theirs[command]]
    for command in differing:
        changes = difflib.unified_diff(theirs[command][:2000], ours[command][:2000], n=0)
        print(f"{command} differs from the host's:", *list(changes)[2:12], sep="\n")
    assert not differing
    assert all(lines[0] == "status 0" for lines in ours.values())
    lines = sum(map(len, ours.values()))
    print(f"{len(ours)} readings of recordings print the host's {lines:,} lines")


if __name__ == "__main__":
    if sys.argv[1:] == ["workload"]:
        workload()
    else:
        assert platform.machine() == "aarch64"
        check_sampling()
        check_recordings()

"""One run of a shell command in a QEMU guest, over a read-only view of a folder of this machine.

There is no KVM, so the paging and the results suit any host.
"""

import compileall
import contextlib
import os
import re
import select
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.guests import debian
from tests.support.harness import RECORDINGS, ROOT

# A real lock-up lasts for ever, so the detectors can wait longer than a busy host starves a guest.
# Such a guest's clocks also drift apart, which is not the kernel's fault.
KERNEL_OPTIONS = (
    "panic=-1 loglevel=5 console_msg_format=syslog mitigations=off cryptomgr.notests "
    "init_on_alloc=0 "
    "watchdog_thresh=60 softlockup_all_cpu_backtrace=1 rcupdate.rcu_cpu_stall_timeout=120 "
    "sysctl.kernel.hung_task_timeout_secs=240 workqueue.watchdog_thresh=240"
)
X86_OPTIONS = "console=ttyS0 tsc=reliable no_timer_check unknown_nmi_panic"
HEAP_CHECKS = "slub_debug=FZP,kmalloc-*"
STARTED = "memtrace's guest has started"
_EXITED = re.compile(r"(.*)the guest exits with (\d+)")
# What the kernel says of a slow interrupt, when it has coped with one. Emulation makes all slow.
_HARMLESS = re.compile(
    r"hrtimer: interrupt took|perf: interrupt took too long|sched: .* throttling"
)


@dataclass(frozen=True)
class Guest:
    release: str
    package: str  # the one that depends on the kernel's latest build
    levels: int = 4  # of paging
    architecture: str = "amd64"
    checks_heap: bool = False  # whether the kernel reports a double free at once, which is slower
    devices: tuple[str, ...] = ()  # more options for QEMU

    def machine(self, cache):
        """QEMU, and its options for the processor and the kernel."""
        if self.architecture == "arm64":
            processor = ["-machine", "virt", "-cpu", "neoverse-n1"]
            qemu = debian.emulator(cache, "qemu-system-arm", "qemu-system-aarch64")
            return [*qemu, *processor, "-append", KERNEL_OPTIONS]
        # QEMU's masked AVX2 loads fault on the lanes that are masked off, which crashes numpy's
        # sort. With ERMS the guest would copy and clear memory by `rep movsb`, which is slow there.
        five_levels = "on" if self.levels == 5 else "off"
        processor = ["-cpu", f"max,avx2=off,erms=off,fsrm=off,la57={five_levels}"]
        # A test reads the registers of this card. Its hub leads nowhere.
        card = ["-netdev", "hubport,id=none,hubid=0", "-device", "e1000,netdev=none,romfile="]
        options = f"{KERNEL_OPTIONS} {X86_OPTIONS} {HEAP_CHECKS if self.checks_heap else ''}"
        qemu = debian.emulator(cache, "qemu-system-x86", "qemu-system-x86_64")
        return [*qemu, *processor, *card, "-append", options]


# Only 6.1 walks page tables for every source, so it gets the rarer kind of paging.
GUESTS = {
    "6.1": Guest("bookworm", "linux-image-amd64", levels=5),
    "6.12": Guest("bookworm", "linux-image-6.12-amd64"),
    "sid": Guest("sid", "linux-image-amd64", checks_heap=True),
}


def in_checkout(command, **variables):
    """A script that runs `command` in the checkout, whose code `memtrace` and `python` then use."""
    compileall.compile_dir(ROOT / "memtrace", quiet=2)  # which would take a guest a minute
    variables |= {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": ROOT,
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTEST_ADDOPTS": "--color=no -p no:cacheprovider",
        "MEMTRACE_RECORDINGS": RECORDINGS,
        "HYPOTHESIS_STORAGE_DIRECTORY": "/var/tmp/hypothesis",
        "MEMTRACE_CACHE": "/run/memtrace",
        "HOME": "/var/tmp",
        "TMPDIR": "/var/tmp",
        "LANG": "C.UTF-8",
    }
    exports = shlex.join(f"{name}={value}" for name, value in variables.items())
    return f"export {exports}\ncd {shlex.quote(str(ROOT))} || exit\n{command}\n"


def _initial_files(kernel, script, scratch):
    folder = shutil.copytree(kernel / "initial", scratch / "initial")
    shutil.copy(Path(__file__).with_name("init"), folder)
    (folder / "command").write_text(f'echo "<4>{STARTED}" >/dev/kmsg\n{script}')
    pack = ["cpio", "--quiet", "--create", "--format=newc", "-O", scratch / "initrd"]
    subprocess.run(pack, input="\n".join(os.listdir(folder)), text=True, cwd=folder, check=True)
    return scratch / "initrd"


def _devices(root, console, monitor):
    options = ["-nodefaults", "-display", "none", "-no-reboot"]
    options += ["-smp", "2,sockets=2", "-m", "3G"]
    for node in (0, 1):
        options += ["-object", f"memory-backend-ram,id=node{node},size=1536M"]
        options += ["-numa", f"node,memdev=node{node},cpus={node}"]
    shared = f"local,path={root},mount_tag=root,security_model=none,readonly=on,multidevs=remap"
    options += ["-virtfs", shared, "-serial", f"file:{console}"]
    options += ["-chardev", "file,id=output,path=/dev/stdout", "-device", "virtio-serial-pci"]
    options += ["-device", "virtserialport,chardev=output"]
    return [*options, "-monitor", f"unix:{monitor},server,nowait"]


def _own_time(pid):
    """A clock that stands still while the process waits for one of this machine's CPUs."""
    waits = [0]
    for file in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            waits.append(int(file.read_text().split()[1]))
    return time.monotonic() - max(waits) / 1e9


def _lines(qemu, minutes, silence):
    """Raises TimeoutError after so many minutes in all, or so many seconds without a word.

    A guest that a busy host starves is not called silent.
    """
    deadline, unfinished = time.monotonic() + 60 * minutes, b""
    heard = _own_time(qemu.pid)
    while time.monotonic() < deadline:
        if select.select([qemu.stdout], [], [], 5)[0]:
            more = os.read(qemu.stdout.fileno(), 1 << 16)
            if not more:
                return
            heard = _own_time(qemu.pid)
            *whole, unfinished = (unfinished + more).split(b"\n")
            yield from (line.decode(errors="replace") for line in whole)
        elif _own_time(qemu.pid) - heard > silence:
            raise TimeoutError(f"silent for {silence:g} seconds")
    raise TimeoutError(f"stopped after {minutes:g} minutes")


def _show_where_it_is(qemu, monitor):
    """An NMI gets a backtrace on the console even from a CPU that has interrupts off."""
    with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(subprocess.TimeoutExpired):
        line.connect(str(monitor))
        line.sendall(b"nmi\n")
        qemu.wait(20)


def warnings_in(console):
    """What the kernel logged at warning level or worse, once it had booted."""
    lines = console.partition(STARTED)[2].splitlines()
    return [line for line in lines if re.match("<[0-4]>", line) and not _HARMLESS.search(line)]


def _boot(name, guest, script, cache, minutes, silence, root, console):
    """Returns the script's status, what kept it from ending, and the kernel's log."""
    kernel = debian.kernel(cache, guest.package, guest.release, guest.architecture)
    status, trouble = 1, ["the guest went down"]
    with tempfile.TemporaryDirectory(prefix="memtrace-guest-") as folder:
        scratch = Path(folder)
        console, monitor = console or scratch / "console", scratch / "monitor"
        console.write_text("")
        command = [*guest.machine(cache), *guest.devices, *_devices(root, console, monitor)]
        command += ["-accel", "tcg,tb-size=512,thread=multi"]
        command += ["-kernel", kernel / "vmlinuz"]
        command += ["-initrd", _initial_files(kernel, script, scratch)]
        tied = ["setpriv", "--pdeathsig", "KILL"]  # so that no guest outlives us
        with subprocess.Popen(
            [*tied, *command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as qemu:
            try:
                for line in _lines(qemu, minutes, silence):
                    if exited := _EXITED.fullmatch(line):
                        status, trouble = int(exited[2]), []
                        print(f"[{name}] {exited[1]}" if exited[1] else f"[{name}] done")
                        break
                    print(f"[{name}] {line}", flush=True)
            except TimeoutError as error:
                trouble = [str(error)]
                _show_where_it_is(qemu, monitor)
            finally:
                qemu.kill()
        return status, trouble, console.read_text(errors="replace")


def run(name, guest, script, cache, minutes, silence=float("inf"), root="/", console=None):
    """Print the script's output, and return its status; 1 if the kernel warned or it never ended.

    The kernel's console goes to the file `console`.
    """
    status, trouble, log = _boot(name, guest, script, cache, minutes, silence, root, console)
    if trouble or warnings_in(log):
        for line in (*log.splitlines()[-200:], *(trouble or ["the kernel warned"])):
            print(f"[{name}] {line}", flush=True)
        return 1
    return status

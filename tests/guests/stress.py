"""The guest's side of the soak: four memtraces at a time, started and killed at random.

Each is forked from this process, as importing memtrace and bcc takes an emulated CPU long.
"""

import argparse
import contextlib
import faulthandler
import importlib
import itertools
import math
import os
import pkgutil
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import memtrace
from memtrace.cli import main as cli
from memtrace.kernel.bpf.btf import kernel_btf
from tests.guests import compiling
from tests.support import sysfs
from tests.support.faults import REGION
from tests.support.on_demand import WORKLOADS

AT_ONCE = 4
# The highest rate that each takes. A guest has no PMU, so faults stand in for the hardware's.
SOURCES = {
    "timer": ("-e", "timer", "-c", "10000"),
    "faults": ("-e", "faults", "-c", "1"),
    "watchpoint": ("-e", f"mem:{REGION - 4096:#x}/8:w", "-c", "1"),
    "hardware": ("-e", "hardware", "-c", "1"),
}
COMMANDS = (
    ("report", "--phys-data"),
    ("hist", "-W", "--by", "page,page_size,code_page_size,node"),
    ("hist", "-g", "--by", "stack", "--interval", "1"),
    ("record", "-g", "--phys-data", "-o", "perf.data"),
    ("advise",),
    ("script",),
)
# These make the timer run the BPF programs of CPython and HotSpot.
RUNTIME_COMMANDS = (
    ("hist", "--by", "app_line,type,member"),
    ("hist", "-g", "--by", "stack,member", "--interval", "1"),
    ("record", "-g", "-o", "perf.data"),
    ("advise",),
)
RUNTIMES = ("Python", "Java")
ALLOCATIONS = ("--allocations", "--allocations=4K")  # for a command or -p
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
LONGEST_LIFE = 360  # seconds of sampling
PATIENCE = 900  # seconds for a starved guest's memtrace to start, or to end after its signal


def warm_up():
    for module in pkgutil.walk_packages(memtrace.__path__, "memtrace."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    kernel_btf()


def start_targets(workload, classes):
    """The programs that run throughout, by their language. `classes` is the folder of Ledger's."""
    commands = {
        "C": [workload],
        "Python": [sys.executable, WORKLOADS / "ledger.py", "10000"],
        "Java": ["java", "-Xmx64m", "-XX:+UseG1GC", "-cp", classes, "Ledger", "10000"],
    }
    targets = {"C": subprocess.Popen(["nice", *commands.pop("C")], start_new_session=True)}
    os.killpg(targets["C"].pid, signal.SIGSTOP)  # so that the others start sooner
    for language, command in commands.items():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        targets[language] = subprocess.Popen(["nice", *command], start_new_session=True, **pipes)
    for language in commands:
        assert targets[language].stdout.readline() == "ready\n"
        print(10**9, file=targets[language].stdin, flush=True)  # milliseconds of work
    return targets


class Tracer:
    """One memtrace, in a session and a folder of its own.

    One that may not end early samples for a while, even if the soak's time is up by then.
    """

    def __init__(self, source, language, workload, target_pid, chance, may_end_early):
        self.source, self.language, self._folder = source, language, tempfile.TemporaryDirectory()
        targets, commands = [("-p", str(target_pid))], RUNTIME_COMMANDS
        if language == "C":
            targets, commands = [("-a",), *targets, ("--", "nice", workload)], COMMANDS
        self.words = [*chance.choice(commands), *SOURCES[source], *chance.choice(targets)]
        if self.words[0] != "advise" and "-a" not in self.words and chance.random() < 0.4:
            self.words.insert(1, chance.choice(ALLOCATIONS))
        self._signal, self._luck = chance.choice(SIGNALS), chance.random()
        self._began, self._ends = time.monotonic(), math.inf
        self._spared_until = 0 if may_end_early else self._began + PATIENCE
        if may_end_early and chance.random() < 0.15:  # most likely before it samples
            self._ends = self._began + chance.uniform(0, 60)
        self._signalled = self._runs_before = None
        self.samples = 0
        self._errors = Path(self._folder.name, "errors")
        self._errors.touch()
        self.pid = os.fork()
        if not self.pid:
            self._become_memtrace()

    def _become_memtrace(self):
        try:
            os.setsid()
            os.chdir(self._folder.name)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(os.open(self._errors, os.O_WRONLY | os.O_APPEND), 2)
            faulthandler.enable(2)
            faulthandler.register(signal.SIGUSR1, 2)
            if self.source == "hardware":
                os.environ["SYSFS_PATH"] = str(sysfs.build(Path.cwd(), "pretend_pebs"))
            sys.argv = ["memtrace", *self.words]
            cli.run()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    @property
    def has_sampled(self):
        return self._runs_before is not None

    @property
    def is_sampling(self):
        return self.has_sampled and not self._signalled

    def _program_runs(self):
        """How often each of its programs has run, by the kernel's count."""
        runs = Counter()
        for info in Path(f"/proc/{self.pid}/fdinfo").glob("*"):
            with contextlib.suppress(OSError):
                for program, count in re.findall(
                    r"prog_id:\s*(\d+).*run_cnt:\s*(\d+)", info.read_text(), re.S
                ):
                    runs[program] = int(count)
        return runs

    def _end(self):
        if self.has_sampled:  # The starts of faults have a program too, so the runs are not added.
            self.samples = max((self._program_runs() - self._runs_before).values(), default=0)
        os.kill(self.pid, self._signal)
        self._signalled = time.monotonic()

    def _check(self, status):
        said = self._errors.read_text(errors="replace")
        crashed = status < 0 and -status != self._signal
        if crashed or not self._signalled or re.search("Traceback|memtrace: error", said):
            sys.exit(f"memtrace {' '.join(self.words)} ended with {status}:\n{said}")

    def _whereabouts(self):
        """Whether it works or waits, and the stacks of its threads."""
        os.kill(self.pid, signal.SIGUSR1)
        time.sleep(10)
        columns = "pid,tid,stat,time,wchan:30,args"
        processes = subprocess.check_output(["ps", "-eLo", columns, "--cols", "150"], text=True)
        return processes + self._errors.read_text(errors="replace")

    def is_over(self, deadline):
        """Take the next step of its life, if that is due."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            self._check(os.waitstatus_to_exitcode(status))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # its command outlives a SIGKILL
            self._folder.cleanup()
            return True
        now = time.monotonic()
        if self._signalled:
            if now > self._signalled + PATIENCE:
                what = f"memtrace {' '.join(self.words)} did not end on {self._signal.name}"
                sys.exit(f"{what}\n{self._whereabouts()}")
        elif not self.has_sampled and b"memtrace: sampling" in self._errors.read_bytes():
            self._runs_before = self._program_runs()
            self._spared_until = min(self._spared_until, now + 20)
            # A start is slow, so a life must be longer still for four to overlap.
            longest = min(5 * (now - self._began), LONGEST_LIFE)
            self._ends = min(self._ends, now + 3 + self._luck * longest)
        elif now > max(min(self._ends, deadline), self._spared_until):
            self._end()
        return False


def soak(workload, classes, sources, minutes, chance):
    """Returns the runs, those that sampled, and their samples, by source and by language."""
    totals = defaultdict(Counter)
    # Each kind of run comes once. After that most are timers, whose interrupts nothing else limits.
    kinds = [("timer", language) for language in RUNTIMES if "timer" in sources]
    kinds += [(source, "C") for source in sources]
    likely = kinds + [("timer", "C")] * ("timer" in sources)
    turns = itertools.chain(kinds, iter(lambda: chance.choice(likely), None))
    targets = start_targets(workload, classes)
    started, tracers, deadline = 0, [], math.inf
    began = said = looked = time.monotonic()
    seconds_with = Counter()  # so many sampling at once
    while tracers or time.monotonic() < deadline:
        while len(tracers) < AT_ONCE and time.monotonic() < deadline:
            source, language = next(turns)
            pid, may_end_early = targets[language].pid, started >= max(len(kinds), AT_ONCE)
            tracers.append(Tracer(source, language, workload, pid, chance, may_end_early))
            started += 1
        sampling = sum(tracer.is_sampling for tracer in tracers)
        if sampling:  # The minutes count from the first sample.
            deadline = min(deadline, time.monotonic() + 60 * minutes)
        for language, target in targets.items():  # Those that nobody samples stop, to save CPU.
            watchers = [each for each in tracers if language == each.language or "-a" in each.words]
            is_sampled = any(each.is_sampling for each in watchers)
            os.killpg(target.pid, signal.SIGCONT if is_sampled else signal.SIGSTOP)
        time.sleep(1)
        for tracer in [each for each in tracers if each.is_over(deadline)]:
            tracers.remove(tracer)
            for kind in (tracer.source, tracer.language):
                totals[kind].update(runs=1, sampled=tracer.has_sampled, samples=tracer.samples)
            words = " ".join(tracer.words)
            print(f"{tracer.samples:9,} samples ({tracer.language}): {words}", flush=True)
        now = time.monotonic()
        seconds_with[sampling] += now - looked
        looked = now
        if now > said + 60:
            said = now
            print(f"{now - began:.0f} s: {sampling} of {len(tracers)} are sampling", flush=True)
        for language, target in targets.items():
            if target.poll() is not None:
                sys.exit(f"the {language} workload ended with {target.returncode}")
    for target in targets.values():
        os.killpg(target.pid, signal.SIGKILL)
    shares = (f"{count} for {seconds:.0f} s" for count, seconds in sorted(seconds_with.items()))
    print("sampling at once:", ", ".join(shares))
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("classes")
    parser.add_argument("minutes", type=float)
    parser.add_argument("seed")
    parser.add_argument("sources", nargs="*", default=list(SOURCES))
    args = parser.parse_args()
    if "MEMTRACE_GUEST" not in os.environ:
        sys.exit("this tries to hang the kernel, so it is for guests only; use tools/test --soak")
    # Or each session would get an equal share of the CPUs, however nice the workloads are.
    Path("/proc/sys/kernel/sched_autogroup_enabled").write_text("0")
    Path("/proc/sys/kernel/bpf_stats_enabled").write_text("1")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until each memtrace sets its own
    warm_up()
    compiling.leave_to_host()
    totals = soak(args.workload, args.classes, args.sources, args.minutes, random.Random(args.seed))
    kinds = [*args.sources, *(RUNTIMES if "timer" in args.sources else ())]
    for source in kinds:
        runs, sampled, samples = (totals[source][key] for key in ("runs", "sampled", "samples"))
        print(f"{source}: {runs} runs, {sampled:d} got as far as sampling, {samples:,} samples")
    if idle := [source for source in kinds if not totals[source]["samples"]]:
        sys.exit(f"no samples from {', '.join(idle)}, so this shows nothing; soak for longer")


if __name__ == "__main__":
    main()

"""Explains why some addresses have no symbol, and what the user can do about it.

The symbolizer reports each look-up here. The result is one warning for each cause: a file that is
missing, damaged or stripped, or a JIT compiler that wrote no perf map.
"""

import os
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from memtrace.model.perf.records import PROT_EXEC
from memtrace.model.samples import NA
from memtrace.process.binary import Binary
from memtrace.process.image import Image
from memtrace.symbolize.buildid import debuginfod
from memtrace.symbolize.jit.symbols import map_path
from memtrace.symbolize.resolve import AddressLookup, is_anonymous_code

MAX_CAUSES, MAX_PATHS = 32, 1024  # Further causes, and further paths of a cause, are not counted.
_STRIPPED = "stripped"
_KERNEL_PROVIDED = ("[v", "[uprobes")  # Mappings of code that the kernel puts in a process.
_MAX_UNNAMED_JIT_SHARE = 0.1  # Even a runtime that writes a map leaves some stubs out.
_GENERIC_JIT_REMEDY = "have it write {path}, or a jitdump file"
# Each runtime is recognised by the name of a file that it maps.
_JIT_REMEDIES = {
    r"libjvm\.so": "run `jcmd {pid} Compiler.perfmap` while it is sampled, or start Java with "
    "-XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit",
    r"libcoreclr\.so": "start .NET with DOTNET_PerfMapEnabled=1, and with DOTNET_ReadyToRun=0 for "
    "its precompiled code",
    r"node(js)?|libnode\.so.*": "start Node with --perf-basic-prof",
    r"deno": "start Deno with --v8-flags=--perf-basic-prof",
    r"beam\.smp": "start Erlang with +JPperf true",
    r"llvmjit\.so": "set PostgreSQL's jit_profiling_support",
    r"(lib)?ruby[-\d.]*(\.so.*)?": "start Ruby with --yjit-perf",
    r"libllvmlite\.so": _GENERIC_JIT_REMEDY,  # Numba's compiler
    # No option of Python names the code that a module generates, such as ctypes' callbacks or
    # memtrace's own microbenchmarks. The trampolines of -X perf always come with a perf map.
    r"(lib)?python3[\w.]*": "",
}


def _jit_remedy(image: Image) -> str:
    files = {os.path.basename(each.binary.path) for each in image.view.mappings if each.binary}
    for pattern, remedy in _JIT_REMEDIES.items():
        if any(re.fullmatch(pattern, file) for file in files):
            return remedy
    return _GENERIC_JIT_REMEDY


@dataclass
class _JitCoverage:
    """How many of the sampled addresses in one runtime's JIT code had a name."""

    pid: int = 0  # The latest process with unnamed code.
    refusal: str = ""  # Why that process's perf map was not used, if it has one.
    named: int = 0
    unnamed: int = 0


def _summarize(paths: Counter[str]) -> str:
    ((busiest, _),) = paths.most_common(1)
    return f"{busiest} and {len(paths) - 1} more" if len(paths) > 1 else busiest


class MissingSymbols:
    """Counts unnamed addresses by cause and file, so that a warning can name the busiest file."""

    def __init__(self) -> None:
        self._paths_by_cause: dict[str, Counter[str]] = {}
        self._jit_by_remedy: dict[str, _JitCoverage] = {}
        # Set once a JVM's own tables have named some code. The rest then needs no perf map.
        self.has_runtime_names = False
        self.expects_runtime_names = False  # A JVM's tables are being read, or are about to be.

    def _count_unnamed(self, binary: Binary, rows: int) -> None:
        if not binary.path.startswith("/"):
            return
        if not binary.mapped:
            cause = binary.why_missing
        elif not binary.symbol_file or binary.symbol_file.damage:
            cause = binary.defect or _STRIPPED
        else:
            return
        if cause in self._paths_by_cause or len(self._paths_by_cause) < MAX_CAUSES:
            paths = self._paths_by_cause.setdefault(cause, Counter())
            if binary.path in paths or len(paths) < MAX_PATHS:
                paths[binary.path] += rows

    def note_code(self, lookup: AddressLookup) -> None:
        """Count the instructions of a look-up that got no name."""
        is_unnamed = lookup.functions[0] == NA
        named = unnamed = 0
        for code in lookup.code if is_unnamed.any() or lookup.is_jitted.any() else ():
            mapping, binary = code.mapping, code.mapping.binary
            if not mapping.record.prot & PROT_EXEC or mapping.name.startswith(_KERNEL_PROVIDED):
                continue
            flags = is_unnamed[code.rows]
            rows = int(np.count_nonzero(flags))
            if code.bias is None and (is_anonymous_code(mapping) or (binary and binary.mapped)):
                named, unnamed = named + len(flags) - rows, unnamed + rows
            elif rows and code.origin.binary:
                self._count_unnamed(code.origin.binary, rows)
        if named or unnamed:
            coverage = self._jit_by_remedy.setdefault(_jit_remedy(lookup.image), _JitCoverage())
            coverage.named += named
            coverage.unnamed += unnamed
            if unnamed:
                jit, coverage.pid = lookup.jit, lookup.pid
                coverage.refusal = jit.map_file.refusal if jit and jit.map_file else ""

    def note_data(self, lookup: AddressLookup) -> None:
        """Count the missing binaries whose variables a look-up may have hit."""
        hit = {mapping.name for mapping in lookup.hit if mapping.binary}
        for mapping in lookup.image.view.mappings if hit else ():
            binary, is_code = mapping.binary, mapping.record.prot & PROT_EXEC
            if not (binary and is_code and mapping.name in hit) or is_anonymous_code(mapping):
                continue
            if binary.elf.damage if binary.elf else not binary.mapped:
                self._count_unnamed(binary, 1)

    @property
    def warnings(self) -> dict[str, str]:
        """The warnings for the user, keyed by their cause so that each is shown only once."""
        found = {}
        for cause, paths in self._paths_by_cause.items():
            text = f"no symbols for {_summarize(paths)}: {cause}"
            if cause == _STRIPPED:
                text = (
                    f"some functions of {_summarize(paths)} have no name, as the symbols were "
                    f"stripped; install the debug package, or {debuginfod.advice()}"
                )
            found[f"symbols: {cause}"] = text
        reads_jvm = self.has_runtime_names or self.expects_runtime_names
        for remedy, jit in self._jit_by_remedy.items():
            is_needless = reads_jvm and remedy == _JIT_REMEDIES[r"libjvm\.so"]
            if is_needless or not (remedy or jit.refusal):
                continue
            if jit.unnamed > _MAX_UNNAMED_JIT_SHARE * (jit.named + jit.unnamed):
                how = remedy.format(pid=jit.pid, path=map_path(jit.pid))
                what = "some JIT code" if jit.named else "the JIT code"
                why = f"its perf map {jit.refusal}" if jit.refusal else how
                found[remedy] = f"{what} of process {jit.pid} has no names: {why}"
        return found

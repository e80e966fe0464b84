"""Performance monitoring units (PMUs), as /sys/bus/event_source/devices describes them.

A PMU's `events/` folder defines aliases, such as mem-loads = "event=0xcd,umask=0x1,ldlat=3". Its
`format/` folder says which bits of perf_event_attr's config words each of those terms occupies.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from memtrace.model.errors import MemtraceError, UsageError, unknown_name
from memtrace.model.units import parse_cpus

CONFIGS = ("config", "config1", "config2")
_FORMAT = re.compile(r"(config[12]?):(\d\d?(?:-\d\d?)?(?:,\d\d?(?:-\d\d?)?)*)")
_NUMBER = re.compile(r"0x[0-9a-f]{1,16}|[0-9]{1,19}", re.IGNORECASE)


def parse_number(term: str, text: str) -> int:
    """Parse the decimal or hexadecimal value of a term."""
    if not _NUMBER.fullmatch(text):
        raise UsageError(f"term {term!r} needs a decimal or hex number, not {text!r}")
    return int(text, 16 if "x" in text.lower() else 10)


@dataclass(frozen=True)
class Pmu:
    """One PMU, read from its sysfs folder on demand."""

    folder: Path

    @property
    def name(self) -> str:
        """The PMU's name, such as cpu, cpu_atom or ibs_op."""
        return self.folder.name

    def _read(self, name: str) -> str | None:
        path = self.folder / name
        return path.read_text().strip() if path.is_file() else None

    def _list_folder(self, folder: str) -> list[str]:
        return sorted(path.name for path in self.folder.glob(f"{folder}/*") if not path.suffix)

    @property
    def type(self) -> int:
        """The value of perf_event_attr.type that selects this PMU."""
        return int(self._read("type") or 0)

    @property
    def cpus(self) -> frozenset[int] | None:
        """The CPUs that have this PMU on a hybrid machine, or None if all do."""
        text = self._read("cpus")
        return None if text is None else parse_cpus(text)

    @property
    def max_precise(self) -> int | None:
        """The highest precise_ip: 0 without PEBS, and None if the PMU does not report one."""
        text = self._read("caps/max_precise")
        return None if text is None else int(text)

    @property
    def generation(self) -> str:
        """The driver's name for the microarchitecture, such as skylake or power10, if any."""
        return (self._read("caps/pmu_name") or "").lower()

    @property
    def events(self) -> list[str]:
        """The names of its event aliases."""
        return self._list_folder("events")

    @property
    def terms(self) -> list[str]:
        """The names of its format terms."""
        return self._list_folder("format")

    def event(self, name: str) -> dict[str, int]:
        """The terms of an event alias, except those whose value the user must supply (`?`)."""
        words = (word.partition("=") for word in (self._read(f"events/{name}") or "").split(","))
        return {term: parse_number(term, text or "1") for term, _, text in words if text != "?"}

    def _bits(self, term: str) -> tuple[str, list[int]]:
        """The config word that holds a term, and its bit positions, least significant first."""
        if term in CONFIGS:
            return term, list(range(64))
        if term not in self.terms:
            known = (*self.terms, *self.events, *CONFIGS)
            raise UsageError(unknown_name(f"{self.name} term", term, known))
        match = _FORMAT.fullmatch(self._read(f"format/{term}") or "")
        if not match:
            raise MemtraceError(f"{self.name} keeps {term} outside config to config2; leave it out")
        spans = ([*map(int, span.split("-"))] for span in match[2].split(","))
        return match[1], [bit for span in spans for bit in range(span[0], span[-1] + 1)]

    def encode(self, terms: Mapping[str, int]) -> tuple[int, int, int]:
        """Pack terms into config, config1 and config2. Where two overlap, the later one wins."""
        words = dict.fromkeys(CONFIGS, 0)
        for term, value in terms.items():
            word, bits = self._bits(term)
            if value >> len(bits):
                raise UsageError(f"{term} is at most {(1 << len(bits)) - 1} on {self.name}")
            for value_bit, bit in enumerate(bits):
                words[word] = words[word] & ~(1 << bit) | (value >> value_bit & 1) << bit
        return words["config"], words["config1"], words["config2"]


def all_pmus() -> dict[str, Pmu]:
    """This machine's PMUs by name. As in perf, the variable SYSFS_PATH overrides /sys."""
    devices = Path(os.environ.get("SYSFS_PATH") or "/sys", "bus/event_source/devices")
    return {path.parent.name: Pmu(path.parent) for path in sorted(devices.glob("*/type"))}

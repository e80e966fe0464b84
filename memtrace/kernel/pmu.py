"""Performance monitoring units, as sysfs describes them."""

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
    """The value of a term: decimal or hex."""
    if not _NUMBER.fullmatch(text):
        raise UsageError(f"term {term!r} needs a decimal or hex number, not {text!r}")
    return int(text, 16 if "x" in text.lower() else 10)


@dataclass(frozen=True)
class Pmu:
    """One folder of /sys/bus/event_source/devices."""

    folder: Path

    @property
    def name(self) -> str:
        """Such as cpu, cpu_atom or ibs_op."""
        return self.folder.name

    def _read(self, name: str) -> str | None:
        path = self.folder / name
        return path.read_text().strip() if path.is_file() else None

    def _listed(self, folder: str) -> list[str]:
        return sorted(path.name for path in self.folder.glob(f"{folder}/*") if not path.suffix)

    @property
    def type(self) -> int:
        """The `type` of its attrs."""
        return int(self._read("type") or 0)

    @property
    def cpus(self) -> frozenset[int] | None:
        """The CPUs that have it; None if all do."""
        text = self._read("cpus")
        return None if text is None else parse_cpus(text)

    @property
    def max_precise(self) -> int | None:
        """The highest precise_ip; 0 without PEBS, and None where the PMU has no such notion."""
        text = self._read("caps/max_precise")
        return None if text is None else int(text)

    @property
    def generation(self) -> str:
        """The driver's name for the design, such as skylake or power10; may be empty."""
        return (self._read("caps/pmu_name") or "").lower()

    @property
    def events(self) -> list[str]:
        """The events that it has names for."""
        return self._listed("events")

    @property
    def terms(self) -> list[str]:
        """The bit fields of its configs."""
        return self._listed("format")

    def event(self, name: str) -> dict[str, int]:
        """The terms of one of `events`, but for those that it leaves to the user (`?`)."""
        words = (word.partition("=") for word in (self._read(f"events/{name}") or "").split(","))
        return {term: parse_number(term, text or "1") for term, _, text in words if text != "?"}

    def _bits(self, term: str) -> tuple[str, list[int]]:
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
        """config, config1 and config2. Where terms overlap, the later one holds."""
        words = dict.fromkeys(CONFIGS, 0)
        for term, value in terms.items():
            word, bits = self._bits(term)
            if value >> len(bits):
                raise UsageError(f"{term} is at most {(1 << len(bits)) - 1} on {self.name}")
            for place, bit in enumerate(bits):
                words[word] = words[word] & ~(1 << bit) | (value >> place & 1) << bit
        return words["config"], words["config1"], words["config2"]


def all_pmus() -> dict[str, Pmu]:
    """This machine's PMUs by name; as for perf, SYSFS_PATH can stand in for /sys."""
    devices = Path(os.environ.get("SYSFS_PATH") or "/sys", "bus/event_source/devices")
    return {path.parent.name: Pmu(path.parent) for path in sorted(devices.glob("*/type"))}

"""A recording's metadata: its events, their names, its build ids and the machine's topology.

A file has these in its header and feature sections. A pipe has them in perf's own records.
"""

import struct
from collections import Counter
from dataclasses import replace

import numpy as np

from memtrace.model.fields import SAMPLED
from memtrace.model.machine.caches import Caches
from memtrace.model.machine.topology import Topology
from memtrace.model.perf.attr import PRECISE_SHIFT, TYPE_BREAKPOINT, Attr, Sample
from memtrace.model.sources import OTHER_EVENT, SOURCES, Source
from memtrace.model.stream import Event, Info
from memtrace.perfdata import features, naming
from memtrace.perfdata.extras import Extras
from memtrace.perfdata.features import SectionCursor
from memtrace.perfdata.format import (
    RECORD_HEADER,
    UPDATE_NAME,
    CorruptRecording,
    Feature,
    UserRecordType,
)

MAX_EVENTS, MAX_IDS = 4096, 1 << 20
ARM_SPE = "Arm SPE"
_AUX_TRACES = {1: "Intel PT", 2: "Intel BTS", 3: "Arm CoreSight", 4: ARM_SPE}
_WHY_SPE_LACKS = {
    "page_size": "Arm SPE does not record page sizes",
    "code_page_size": "Arm SPE does not record page sizes",
    "phys_addr": "it was not recorded; give the arm_spe event the term pa_enable=1",
}
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def sampled_fields(attr: Attr) -> frozenset[str]:
    """The sampled fields that an event's samples have."""
    names = {name for name, sampled in SAMPLED.items() if sampled.bit & attr.sample_type}
    if attr.sample_type & Sample.WEIGHT:
        names.add("local_weight")
    if attr.sample_type & Sample.IDENTIFIER:
        names.add("id")
    return frozenset(names | {"event", "period", "cpumode"})


def _why_missing(name: str) -> str:
    """Tell the user how to record a field that the recording lacks."""
    sampled = SAMPLED[name]
    if sampled.option and not sampled.bit:
        return f"it was not recorded; record with `memtrace record {sampled.option}`"
    if sampled.option:
        return f"it was not recorded; record with {sampled.option}"
    if sampled.perf_option:
        return f"it was not recorded; record with `perf record {sampled.perf_option}`"
    sources = [source.name for source in SOURCES.values() if name in source.gives]
    if len(sources) == 1:
        return f"only the {sources[0]} gives it; record with -e {sources[0]}"
    return "the recording does not hold it"


class RecordingMetadata:
    """Accumulates the metadata as it is read. `order` is the file's byte order for `struct`."""

    def __init__(self, order: str) -> None:
        self.order = order
        self.attrs: list[Attr] = []
        self.ids: dict[int, int] = {}  # the index in `attrs` of each event id
        self.build_ids: dict[str, bytes] = {}
        self.extras = Extras()
        self.trace: str | None = None  # the kind of AUX trace among the records, if any
        self.is_part_of_directory = False
        self.unreadable: dict[str, str] = {}  # the damaged feature sections, with the reasons
        self._names: dict[int, str] = {}
        self._topology = Topology()
        self._caches = Caches()
        self._spe_ids: dict[int, int] = {}  # the id of each event made from Arm SPE, by its index

    def add_event(self, packed: bytes, ids: bytes) -> None:
        """Add an event, from a perf_event_attr of any size and the ids that its samples carry."""
        attr = Attr.unpack(packed, self.order)
        if self.order == ">":  # Big-endian bit fields start from the top of each byte.
            attr = replace(
                attr, flags=int.from_bytes(packed[40:48].translate(_REVERSED_BITS), "little")
            )
        numbers = np.frombuffer(ids, self.order + "u8", len(ids) // 8)
        if len(self.attrs) == MAX_EVENTS or len(self.ids) + len(numbers) > MAX_IDS:
            raise CorruptRecording(f"it has more than {MAX_EVENTS} events or {MAX_IDS} event ids")
        known = len(self.ids)
        self.ids |= dict.fromkeys(numbers.tolist(), len(self.attrs))
        if len(numbers) - (len(self.ids) - known) > MAX_IDS // MAX_EVENTS:
            raise CorruptRecording("its events share their ids")
        if naming.is_from_arm_spe(attr, numbers.tolist()):
            self._spe_ids[len(self.attrs)] = int(numbers[0])
            attr = replace(attr, flags=attr.flags | 3 << PRECISE_SHIFT)  # SPE's ip is exact.
        self.attrs.append(attr)

    def add_feature(self, feature: int, data: bytes) -> None:
        """Parse a feature section. A damaged one is skipped, as the samples can do without it."""
        cursor = SectionCursor(data, self.order)
        try:
            if feature == Feature.EVENT_DESC:
                self._names |= zip(range(MAX_EVENTS), features.event_names(cursor), strict=False)
            elif feature == Feature.BUILD_ID:
                self.build_ids.update(features.build_ids(cursor))
            elif feature == Feature.NUMA_TOPOLOGY:
                self._topology = replace(self._topology, cpu_nodes=features.cpu_nodes(cursor))
            elif feature == Feature.MEM_TOPOLOGY:
                self._topology = replace(self._topology, memory=features.memory_ranges(cursor))
            elif feature == Feature.CACHE:
                self._caches = Caches(features.cache_sizes(cursor))
            self.is_part_of_directory |= feature == Feature.DIR_FORMAT
        except ValueError as error:
            self.unreadable[Feature(feature).name] = str(error)

    def add_record(self, record: bytes) -> None:
        """Parse one of perf's own records. Raises struct.error if it is too short."""
        kind, body = struct.unpack_from(self.order + RECORD_HEADER, record)[0], record[8:]
        if kind == UserRecordType.ATTR:
            size = struct.unpack_from(self.order + "I", body, 4)[0] or 64
            if not 64 <= size <= len(body):
                raise CorruptRecording(f"an event's attributes claim a size of {size} bytes")
            self.add_event(body[:size], body[size:])
        elif kind == UserRecordType.FEATURE:
            self.add_feature(struct.unpack_from(self.order + "Q", body)[0], body[8:])
        elif kind == UserRecordType.BUILD_ID:
            self.add_feature(Feature.BUILD_ID, record)
        elif kind == UserRecordType.EVENT_TYPE:
            self.extras.add(body)
        elif kind == UserRecordType.AUXTRACE_INFO:
            self.trace = _AUX_TRACES.get(struct.unpack_from(self.order + "I", body)[0], "hardware")
        elif kind == UserRecordType.EVENT_UPDATE:
            what, number = struct.unpack_from(self.order + "QQ", body)
            if what == UPDATE_NAME and number in self.ids:
                self._names[self.ids[number]] = features.c_string(body[16:])

    def names(self) -> list[str]:
        """A unique name for each event in `attrs`."""
        names: dict[str, None] = {}
        repeats: Counter[str] = Counter()
        for index, attr in enumerate(self.attrs):
            default = "arm_spe" if index in self._spe_ids else naming.default_name(attr)
            name = self._names.get(index) or default
            name = base = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
            while name in names:
                repeats[base] += 1
                name = f"{base}#{repeats[base] + 1}"
            names[name] = None
        return list(names)

    def _source_of(self, index: int, attr: Attr, name: str) -> Source:
        if index in self._spe_ids:  # Only the name tells SPE's branch samples from its accesses.
            return OTHER_EVENT if name.startswith("branch") else SOURCES["hardware"]
        return naming.source_of(attr, name) or OTHER_EVENT

    def info(self) -> Info:
        """Summarize the metadata as an Info, whose `build_ids` grow as more records are read."""
        everything = dict(enumerate(zip(self.attrs, self.names(), strict=True)))
        # A converted file still lists the event that took the trace, which has no samples.
        tracers = {self.ids.get(n - naming.SYNTHESIZED_ID_OFFSET) for n in self._spe_ids.values()}
        events = {
            index: (attr, name)
            for index, (attr, name) in everything.items()
            if not (naming.is_dummy(attr) or (index in tracers and attr.type > TYPE_BREAKPOINT))
        } or everything
        named = events.values()
        sources = {self._source_of(index, *event) for index, event in events.items()}
        sources.discard(OTHER_EVENT)
        present = frozenset().union(*(sampled_fields(attr) for attr, _ in named))
        reasons = _WHY_SPE_LACKS if self._spe_ids else {}
        info = Info(
            sources.pop() if len(sources) == 1 else OTHER_EVENT,
            [Event(name, naming.weight_unit(attr), attr) for attr, name in named],
            present,
            {name: reasons.get(name) or _why_missing(name) for name in SAMPLED.keys() - present},
            self._topology,
            self.build_ids,
            caches=self._caches,
        )
        self.extras.refine(info)
        return info

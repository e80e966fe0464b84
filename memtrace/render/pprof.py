"""The output of `--pprof`: a gzipped profile.proto, which `go tool pprof` and many viewers read.

The profile is fully symbolized, so a viewer needs no binaries. docs/sharing.md lists its sample
types and labels.
"""

import gzip
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from memtrace.analysis.result import Result
from memtrace.analysis.stacks import stack_of
from memtrace.model.field import Kind
from memtrace.model.fields import FIELDS
from memtrace.model.program.source_stacks import SourceFrame, SourceStack
from memtrace.model.samples import NA, Column
from memtrace.model.text import LABELS, label, printable
from memtrace.render.heading import accounting_line, source_line
from memtrace.render.values import text_of
from memtrace.render.waiting import head_lines

# The fields of profile.proto that are written, each with its number and type. A type in a list is
# repeated. Every name and unit is an index into `string_table`.
_SCHEMA: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Profile": {
        "sample_type": (1, ["ValueType"]),
        "sample": (2, ["Sample"]),
        "mapping": (3, ["Mapping"]),
        "location": (4, ["Location"]),
        "function": (5, ["Function"]),
        "string_table": (6, ["string"]),
        "period_type": (11, "ValueType"),
        "period": (12, "int64"),
        "comment": (13, ["int64"]),
        "default_sample_type": (14, "int64"),
    },
    "ValueType": {"type": (1, "int64"), "unit": (2, "int64")},
    "Sample": {"location_id": (1, ["uint64"]), "value": (2, ["int64"]), "label": (3, ["Label"])},
    "Label": {"key": (1, "int64"), "str": (2, "int64")},
    "Mapping": {
        "id": (1, "uint64"),
        "has_functions": (7, "bool"),
        "has_filenames": (8, "bool"),
        "has_line_numbers": (9, "bool"),
        "has_inline_frames": (10, "bool"),
    },
    "Location": {"id": (1, "uint64"), "mapping_id": (2, "uint64"), "line": (4, ["Line"])},
    "Line": {"function_id": (1, "uint64"), "line": (2, "int64")},
    "Function": {"id": (1, "uint64"), "name": (2, "int64"), "filename": (4, "int64")},
}
_UNITS = {"ns": "nanoseconds"}
_MAX_VALUE = (1 << 63) - 1


def _new_profile() -> Any:
    """An empty Profile message, of a class that is built from _SCHEMA."""
    field_class = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="profile.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared if isinstance(declared, str) else declared[0]
            field = message.field.add(name=name, number=number)
            if isinstance(declared, list):
                field.label = field_class.LABEL_REPEATED
            if kind in _SCHEMA:
                field.type, field.type_name = field_class.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_class.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Profile"))()


def _by_instruction(stack: SourceStack) -> Iterator[SourceStack]:
    """Split a stack after each frame that is not inlined. pprof calls each piece a location."""
    start = 0
    for end, frame in enumerate(stack, 1):
        if not frame.is_inlined:
            yield stack[start:end]
            start = end


class _ProfileBuilder:
    """Fills a Profile's tables, in which each string, function and location is stored once."""

    def __init__(self) -> None:
        self.profile = _new_profile()
        self._strings: dict[str, int] = {}
        self._functions: dict[tuple[str, str], int] = {}
        self._locations: dict[SourceStack, int] = {}
        self.string("")  # The format requires this at index 0.
        # One mapping for all code tells viewers that there is nothing left to symbolize.
        self.profile.mapping.add(**dict.fromkeys(_SCHEMA["Mapping"], True) | {"id": 1})

    def string(self, text: str) -> int:
        if text not in self._strings:
            self._strings[text] = len(self._strings)
            self.profile.string_table.append(printable(text))  # pprof prints names as they are.
        return self._strings[text]

    def value_type(self, name: str, unit: str) -> dict[str, int]:
        return {"type": self.string(name), "unit": self.string(unit)}

    def _function(self, frame: SourceFrame) -> int:
        if (key := (frame.function, frame.file)) not in self._functions:
            self._functions[key] = number = len(self._functions) + 1
            name, filename = map(self.string, key)
            self.profile.function.add(id=number, name=name, filename=filename)
        return self._functions[key]

    def _location(self, frames: SourceStack) -> int:
        if frames not in self._locations:
            self._locations[frames] = number = len(self._locations) + 1
            lines = [{"function_id": self._function(each), "line": each.line} for each in frames]
            self.profile.location.add(id=number, mapping_id=1, line=lines)
        return self._locations[frames]

    def add_sample(
        self, stack: SourceStack, values: Iterable[int], labels: Iterable[tuple[str, str]]
    ) -> None:
        locations = [self._location(frames) for frames in _by_instruction(stack)]
        sample = self.profile.sample.add(location_id=locations, value=values)
        for key, text in labels:
            sample.label.add(key=self.string(key), str=self.string(text))


def _period_type(result: Result) -> tuple[str, str]:
    is_time = result.info.source.shares_of == "time"
    return ("time", "nanoseconds") if is_time else ("events", "count")


def _sample_types(result: Result) -> dict[tuple[str, str], Column]:
    """The values for each name and unit. The last is the default."""
    rows, info = result.rows, result.info
    types = {("samples", "count"): rows["samples"], _period_type(result): rows["period"]}
    if info.source.shares_of != "time":
        for unit in dict.fromkeys(filter(None, (event.weight_unit for event in info.events))):
            events = [label(event.name) for event in info.events if event.weight_unit == unit]
            weights = np.where(np.isin(rows["event"], events), rows["weight"], np.uint64(0))
            if weights.any():
                types["weight", _UNITS.get(unit, unit)] = weights
    if result.waiting or "wait_ns" in rows:
        types["tlb_wait", "nanoseconds"] = rows.get("tlb_wait_ns")
        types["wait", "nanoseconds"] = rows.get("wait_ns")
    return types


def _label_text(key: str, value: int) -> str:
    return LABELS[value] if FIELDS[key].kind is Kind.PATH else text_of(key, value)


def as_pprof(result: Result) -> bytes:
    """The profile of the rows of a StackCounts. Each of the result's keys becomes a label."""
    builder, rows, keys = _ProfileBuilder(), result.rows, result.all_keys
    profile, types = builder.profile, _sample_types(result)
    for name, unit in types:
        profile.sample_type.add(**builder.value_type(name, unit))
    profile.default_sample_type = profile.sample_type[-1].type
    period_type = builder.value_type(*_period_type(result))
    profile.period_type.type, profile.period_type.unit = period_type.values()
    profile.period = min(rows.total("period") // max(rows.total(), 1), _MAX_VALUE)
    remarks = (source_line(result.info), accounting_line(result.accounting))
    profile.comment.extend(map(builder.string, (*head_lines(result.waiting), *remarks)))
    values = zip(*(np.minimum(each, _MAX_VALUE).tolist() for each in types.values()), strict=True)
    columns = (rows[name].tolist() for name in ("source_stack", *keys))
    for amounts, stack, *row in zip(values, *columns, strict=True):
        known = ((key, value) for key, value in zip(keys, row, strict=True) if value != NA)
        labels = ((key, _label_text(key, value)) for key, value in known)
        builder.add_sample(stack_of(stack), amounts, labels)
    return gzip.compress(profile.SerializeToString(), compresslevel=6, mtime=0)

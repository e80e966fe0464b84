"""The Python API: `memtrace.read` and `memtrace.sample`, as documented in docs/python.md.

Both drive a `Run` to its end, and return a row for each sample in columns that pandas accepts.
"""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memtrace.model.errors import UsageError, unknown_name
from memtrace.model.field import Field, Kind
from memtrace.model.fields import FIELDS, KEYS
from memtrace.model.filter import Filter
from memtrace.model.filter_parser import parse_filter
from memtrace.model.query import Query, Target
from memtrace.model.samples import NA, Column, Samples
from memtrace.model.stream import Accounting
from memtrace.model.text import LABELS, SYMBOLIZED_STACKS
from memtrace.model.waiting import PROBED_KEYS
from memtrace.render import waiting
from memtrace.render.heading import loss_warnings
from memtrace.run import Run
from memtrace.sources.plan import Sampling

_FIELDS = KEYS | {name: entry for name, entry in FIELDS.items() if entry.in_python}
_PROBE_MEASURES = ("wait_ns", "latency_ns")
_DEFAULT_FIELDS = (
    *("time", "event", "comm", "pid", "tid", "cpu", "period", "ip", "sym", "dso"),
    *("addr", "mapping", "op", "mem", "weight"),
)
_PAGE_FIELDS = ("phys_addr", "page_size", "code_page_size")
_ALLOCATION_FIELDS = ("alloc_site", "alloc_line", "alloc_size")
_EXACT_IN_FLOAT = 1 << 53

Path = str | os.PathLike[str]


class Columns(dict[str, NDArray[Any]]):
    """Arrays of equal length by field name. The attributes describe the run as a whole."""

    source: str | None
    weight_units: dict[str, str | None]
    accounting: dict[str, Any]
    allocations: dict[str, int] | None
    exit_status: int
    memory: dict[str, object] | None


def _to_array(column: Column, field: Field) -> NDArray[Any]:
    """Convert a column: labels become strings or None, and NA among numbers is masked."""
    if field.kind.is_text:
        table = SYMBOLIZED_STACKS if field.kind is Kind.STACK else LABELS
        codes, inverse = np.unique(column, return_inverse=True)
        texts = (None if code == NA else table[code] for code in codes.tolist())
        return np.fromiter(texts, object, len(codes))[inverse]
    unknown = column == NA
    values = np.where(unknown, np.uint64(0), column)
    # pandas converts integers with missing values to floats, which would round large ones.
    if unknown.any() and (field.kind is Kind.ADDRESS or values.max() > _EXACT_IN_FLOAT):
        return np.ma.masked_array(values.astype(object), unknown)
    return np.ma.masked_array(values != 0 if field.kind is Kind.FLAG else values, unknown)


def _collect(
    target: Target,
    sampling: Sampling,
    fields: str | Iterable[str] | None,
    expression: str | None,
    defaults: Sequence[str],
    may_probe: bool = True,
) -> Columns:
    """Run to the end. A default field that is unavailable is left out; a named one is an error."""
    words = fields.replace(",", " ").split() if isinstance(fields, str) else fields
    names = list(defaults if words is None else words)
    for name in names:
        if name not in _FIELDS and name not in _PROBE_MEASURES:
            raise UsageError(unknown_name("field", str(name), (*_FIELDS, *_PROBE_MEASURES)))
    measures = [name for name in names if name in _PROBE_MEASURES]
    names = [name for name in names if name in _FIELDS]
    wanted = tuple(dict.fromkeys(_FIELDS[name].name for name in names))
    selection = parse_filter(expression) if expression else Filter()
    accounting, pieces = Accounting(), [Samples.empty(wanted)]
    with Run(target, sampling) as run:
        needs_probes = bool(measures) or not PROBED_KEYS.isdisjoint((*wanted, *selection.fields))
        probe = may_probe and needs_probes
        weight = "local_weight" in wanted
        info = run.start(Query(wanted, selection, weight, each=True, ordered=True, probe=probe))
        if measures and not run.probes:
            raise UsageError(f"cannot give {measures[0]}: it takes the timer's probes")
        for name in list(names):
            if reason := info.why_not(_FIELDS[name].name):
                if fields is not None:
                    raise UsageError(f"cannot give {name}: {reason}")
                names.remove(name)
        try:
            for batch in run:
                accounting.add(batch.accounting)
                pieces.append(batch.samples.select(wanted))
        except KeyboardInterrupt:
            run.stop()
            raise
    for note in (*run.notes, *loss_warnings(accounting)):
        warnings.warn(note, RuntimeWarning, stacklevel=3)
    samples = Samples.concatenate(pieces)
    del pieces
    columns = Columns(
        {name: _to_array(samples[_FIELDS[name].name], _FIELDS[name]) for name in names}
    )
    for name in measures:
        column = waiting.row_columns(samples)[name]
        columns[name] = np.ma.masked_equal(column, NA)
    columns.memory = waiting.as_json(run.waiting(samples, accounting))
    columns.source, columns.exit_status = info.source.name or None, run.exit_status
    columns.weight_units = {event.name: event.weight_unit for event in info.events}
    columns.accounting = accounting.as_json()
    columns.allocations = dict(vars(info.allocations)) if info.allocations else None
    return columns


def read(
    path: Path,
    fields: str | Iterable[str] | None = None,
    *,
    event: str = "auto",
    filter: str | None = None,
    symfs: Path | None = None,
) -> Columns:
    """The samples of a perf.data file, in time order.

    `fields` are keys as for `hist --by`, or time, period, data_src, symoff, data_symoff,
    wait_ns and latency_ns; by default, the usual ones that the file has. `event`, `filter` and
    `symfs` are as -e, --filter and --symfs. Numbers come as masked arrays, and names as object
    arrays with None for N/A.
    """
    if not os.fspath(path):
        raise UsageError("the path is empty; name a perf.data file")
    target = Target(file=os.fspath(path), symfs=os.fspath(symfs) if symfs else None)
    return _collect(
        target,
        Sampling(event),
        fields,
        filter,
        (*_DEFAULT_FIELDS, *_PAGE_FIELDS, *_ALLOCATION_FIELDS),
    )


def sample(
    target: int | Sequence[Path],
    fields: str | Iterable[str] | None = None,
    *,
    event: str = "auto",
    filter: str | None = None,
    duration: float | None = None,
    period: int | None = None,
    freq: int | None = None,
    probe: bool = True,
    allocations: int | None = None,
) -> Columns:
    """Sample a pid, or a command given as a list, until it exits or for `duration` seconds.

    It needs root, or CAP_BPF and CAP_PERFMON. `period` and `freq` are as -c and --freq, and
    `probe=False` as --no-probe. `allocations` is the MIN_SIZE of --allocations, 0 for all blocks.
    The rest is as for `read`.
    """
    for name, value in (("duration", duration), ("period", period), ("freq", freq)):
        if value is not None and not 0 < value < (math.inf if name == "duration" else 1 << 63):
            raise UsageError(f"{name} must be a positive number, not {value}")
    if allocations is not None and not 0 <= allocations < 1 << 48:
        raise UsageError(f"allocations must be a size in bytes, not {allocations}")
    if period and freq:
        raise UsageError("give period or freq, not both")
    if isinstance(target, int | np.integer) and 0 < target < 1 << 31:
        if target == os.getpid() and not duration:
            raise UsageError("sampling this very process would never end; give a duration")
        chosen = Target(pids=(int(target),), duration=duration)
    elif isinstance(target, list | tuple) and target:
        chosen = Target(command=tuple(map(os.fspath, target)), duration=duration)
    else:
        raise UsageError(f"cannot sample {target!r}; give a pid, or a command such as ['ls', '-l']")
    sampling = Sampling(event, period=period and int(period), freq=freq and int(freq))
    if allocations is None:
        return _collect(chosen, sampling, fields, filter, _DEFAULT_FIELDS, probe)
    sampling = replace(sampling, allocations=int(allocations))
    return _collect(
        chosen, sampling, fields, filter, (*_DEFAULT_FIELDS, *_ALLOCATION_FIELDS), probe
    )

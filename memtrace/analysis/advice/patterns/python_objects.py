"""The `pointer_chasing` finding for Python: waiting on many small objects.

Every Python value is an object of its own, so the fixes are fewer objects, or smaller ones.
`tools/bench runtimes` measures both remedies, and docs/performance.md has the gains.
"""

from collections.abc import Iterator

from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.gain import Saving
from memtrace.analysis.advice.patterns.accesses import AccessScope, data_size, latency_ns
from memtrace.analysis.tally import group
from memtrace.model.program.layouts import LAYOUTS, Layout
from memtrace.model.program.runtimes import RUNTIME_CODE
from memtrace.model.samples import Samples, map_distinct
from memtrace.model.units import format_duration, format_size

_MIN_WAIT_SHARE, _MIN_SIZE = 0.1, 1 << 20
_MIN_ATTRIBUTES_SHARE = 0.15  # of the finding's waiting, for __slots__ to be worth suggesting
_ATTRIBUTES = "attributes of"  # the kind of layout of an instance's separate array of values
_NUMBERS = frozenset({"float", "int"})
# No column takes the place of these. The names of extensions' types have a dot.
_NOT_RECORDS = frozenset({"str", "bytes", "dict", "list", "set", "frozenset", "type", "code"})
# An array's item can still miss the cache, but the interpreter also has less to do for it.
_SAVED_SHARE = (0.9, 0.5, 1.2)  # of the waiting: likely, least and most

_COLUMNS = (
    "Keep each field that this loop reads in an array.array or a numpy array, indexed by the "
    "record's number, in place of a list of objects. With numpy, replace the loop too, by an "
    "operation on whole arrays."
)
_NUMBER_ARRAY = (
    "Keep the numbers in an array.array or a numpy array, in place of a list. With numpy, replace "
    "the loop too, by an operation on the whole array."
)


def _is_record(layout: Layout) -> bool:
    is_object = layout.kind in ("class", _ATTRIBUTES)
    return is_object and layout.name not in _NOT_RECORDS and "." not in layout.name


def _is_in_own_python(code: int) -> bool:
    """Whether the program's own Python code was running, and not a library's."""
    running = RUNTIME_CODE[code]
    return bool(running.evaluator) and running.frames[0].is_app


def _waiting_by_class(rows: Samples) -> dict[str, int]:
    """The waiting on each class, the most first."""
    sums, waits = group(rows, ["layout"]), dict[str, int]()
    for layout, wait in zip(sums["layout"].tolist(), sums["wait_ns"].tolist(), strict=True):
        waits[LAYOUTS[layout].name] = waits.get(LAYOUTS[layout].name, 0) + wait
    return dict(sorted(waits.items(), key=lambda item: -item[1]))


def _remedy(rows: Samples, classes: list[str]) -> str:
    if _NUMBERS.issuperset(classes):
        return _NUMBER_ARRAY
    # From 3.13, attributes are stored in the object, and __slots__ gains nothing.
    apart = rows.take(map_distinct(rows["layout"], lambda c: LAYOUTS[c].kind == _ATTRIBUTES) == 1)
    if not len(apart) or apart.total("wait_ns") < _MIN_ATTRIBUTES_SHARE * rows.total("wait_ns"):
        return _COLUMNS
    owner = next(iter(_waiting_by_class(apart)))
    return (
        f"{_COLUMNS} A smaller change, for a smaller gain, is to give {owner} __slots__, which "
        "puts its attributes in the object itself."
    )


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding if the program's own code waits for its records or numbers."""
    rows = scope.rows.take(map_distinct(scope.rows.get("runtime_code"), _is_in_own_python) == 1)
    rows = rows.take(map_distinct(rows.get("layout"), lambda c: _is_record(LAYOUTS[c])) == 1)
    if not (len(rows) and scope.matters(rows, _MIN_WAIT_SHARE) and data_size(rows) >= _MIN_SIZE):
        return
    waits = _waiting_by_class(rows)
    classes = [name for name, wait in waits.items() if wait >= 0.1 * rows.total("wait_ns")]
    classes = classes or [*waits][:3]
    finding = scope.new_finding("pointer_chasing", rows)
    finding.details = {"container": "Python objects", "type": classes[0]}
    cause = f"Each {' or '.join(classes[:3])} is an object of its own, so each is a cache miss."
    if latency := latency_ns(rows):
        cause += f" A load takes about {format_duration(latency)}."
    finding.evidence = [cause, f"The objects are spread over {format_size(data_size(rows))}."]
    finding.remedy = _remedy(rows, classes)
    saving = Saving.of(rows, "wait_ns", "wait_error_ns")
    finding.saving = saving and saving.scaled(*_SAVED_SHARE).open_ended()
    yield finding

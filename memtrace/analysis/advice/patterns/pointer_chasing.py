"""The `pointer_chasing` finding: cache misses whose address comes from the load before.

The fix is a container that keeps the data together. Chains that no container causes are left out:
a binary search, and a walk whose next address is a hash of the last value.
"""

from collections.abc import Iterator

from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.gain import Saving, speedup_without
from memtrace.analysis.advice.languages import Container, Language, flat_container
from memtrace.analysis.advice.patterns import missing_prefetch
from memtrace.analysis.advice.patterns.accesses import (
    AccessScope,
    HotAccess,
    clusters,
    data_size,
    latency_ns,
    rows_of,
    wait_share,
)
from memtrace.analysis.advice.patterns.containers import (
    container_of,
    is_in_flat_library_container,
    library_container,
)
from memtrace.model.program.software import MANAGED_RUNTIMES
from memtrace.model.program.traits import AddressForm
from memtrace.model.samples import Samples
from memtrace.model.units import format_duration, format_size
from memtrace.timer.waiting.words import LoopKind, OriginKind

_MIN_SIZE = 128 << 10
_MIN_OWN_WAIT_SHARE, _MIN_WAIT_SHARE = 0.3, 0.1  # of the instruction's time, and of all CPU time
_POINTERS = (AddressForm.POINTER, AddressForm.CHOSEN_POINTER, AddressForm.BUCKET_CHAIN)
# These constants are assumed. A search of a flat container still misses the cache, but less often.
_SEARCH_SPEEDUPS = {Container.TREE: 4.3, Container.HASH_TABLE: 2.4, None: 2.4}
# The time for each element of an array: at least, for each instruction, and in a loop with calls.
_ELEMENT_NS, _INSTRUCTION_NS, _CALLING_LOOP_NS = 0.6, 0.12, 4.0
_IN_ORDER_LIST_SPEEDUP = 4.0
_ARRAY_FACTOR = 0.8  # A scan of an array in RAM is nearly as fast as one in the L1 cache.

_REMEDIES = {
    Container.LIST: "Store the elements in {flat}, in the order of the walk. The CPU then fetches "
    "them ahead of time. If they must stay linked, allocate the nodes from a pool in that order.",
    Container.TREE: "Replace the tree with {flat}. The gain is for that. If the order of the keys "
    "is not needed, {hash_table} gains several times as much.",
    Container.HASH_TABLE: "Replace it with {flat}, so that a look-up misses the cache once. Keep "
    "short keys in the table itself, or their hashes beside the pointers.",
    Container.POINTER_ARRAY: "Store the objects by value, in {flat}. If they must stay where they "
    "are, sort the pointers by address, or prefetch the object that is 16 places ahead.",
    None: "Store the data that is reached through pointers or indexes in the object that refers to "
    "it, or in an array in the order of the walk. If the links must stay, advance several "
    "independent walks in turn, so that their misses overlap.",
}


def _follows_link(access: HotAccess) -> bool:
    form = access.traits.form
    if library_container(access):
        is_native = not access.software & MANAGED_RUNTIMES or access.is_in_own_binary
        return is_native and access.pattern not in ("stream", "strided", "contended")
    if not access.is_own_code or is_in_flat_library_container(access):
        return False
    if form == AddressForm.POINTER_ARRAY and access.pattern == "independent":
        return not missing_prefetch.blocks_overlap(access)
    if access.pattern != "dependent" or form in (AddressForm.BISECTION, AddressForm.HASH):
        return False
    # An index that is only looked up in another array, as in a[b[key]], makes no chain.
    is_chain = access.origin == OriginKind.LINKED or access.loop.kind[0] >= LoopKind.CHAIN
    return is_chain or form in _POINTERS or bool(access.layout and container_of(access))


def _is_chasing(access: HotAccess) -> bool:
    waits = wait_share(access.rows) >= _MIN_OWN_WAIT_SHARE
    return waits and _follows_link(access) and data_size(access.rows) >= _MIN_SIZE


def _is_one_structure(one: HotAccess, other: HotAccess) -> bool:
    containers = {container_of(one), container_of(other)} - {None}
    return one.is_near(other) or (len(containers) < 2 and one.shares_data_with(other))


def _bucket_loads(scope: AccessScope, links: list[HotAccess]) -> list[HotAccess]:
    """The loads beside a chain that index an array of pointers by a hash."""

    def loads_bucket(access: HotAccess) -> bool:
        is_hashed = access.traits.form == AddressForm.HASH
        return access.traits.loads_word and is_hashed and access.pattern == "independent"

    nearby = (each for each in scope.accesses if any(map(each.is_near, links)))
    return [each for each in nearby if each not in links and loads_bucket(each)]


def _speedup(container: Container | None, first: HotAccess, rows: Samples) -> float:
    """How much faster the time at these instructions would be with the flat container."""
    in_l1 = speedup_without(rows.total("wait_ns") / rows.total("period"))
    if container is Container.POINTER_ARRAY:
        return 1 + _ARRAY_FACTOR * (in_l1 - 1)
    if container is not Container.LIST:
        by_latency = (latency_ns(rows) or 0) / _CALLING_LOOP_NS
        return min(_SEARCH_SPEEDUPS[container], max(in_l1, by_latency))
    if not (latency := latency_ns(rows)):  # Nodes that lie in order are not probed.
        return min(_IN_ORDER_LIST_SPEEDUP, 2 * in_l1)
    instructions = int(first.loop.instructions[0])
    work_ns = max(instructions * _INSTRUCTION_NS, _ELEMENT_NS) if instructions else _CALLING_LOOP_NS
    return max(latency / work_ns, 1)


def _evidence(container: Container | None, node: str | None, rows: Samples) -> list[str]:
    cause = "Each address comes from the load before, so the cache misses cannot overlap."
    if container is Container.POINTER_ARRAY:
        cause = "Each element is behind a pointer of its own, so each is a cache miss."
    if latency := latency_ns(rows):
        cause += f" A load takes about {format_duration(latency)}."
    what = f"The {container.value if container else 'data'}{f' of {node}' if node else ''}"
    return [cause, f"{what} is spread over {format_size(data_size(rows))}."]


def _remedy(container: Container | None, language: Language) -> str:
    flat = flat_container(container, language) if container else ""
    hash_table = "the built-in map" if language is Language.GO else "a flat hash table"
    return _REMEDIES[container].format(flat=flat, hash_table=hash_table)


def _finding(scope: AccessScope, links: list[HotAccess]) -> Finding:
    container, buckets = next(filter(None, map(container_of, links)), None), []
    if container in (Container.LIST, Container.HASH_TABLE):
        buckets = _bucket_loads(scope, links)
    if buckets and not any(map(library_container, links)):
        container = Container.HASH_TABLE
    rows, first = rows_of(links + buckets), links[0]
    finding = scope.new_finding("pointer_chasing", rows)
    node = next((each.layout.name for each in links if each.layout), None)
    finding.details = {"container": container and container.value, "type": node}
    finding.evidence = _evidence(container, node, rows)
    finding.remedy = _remedy(container, first.language)
    finding.saving = Saving.by_speedup(rows.total("period"), _speedup(container, first, rows))
    if container in (Container.LIST, Container.POINTER_ARRAY):
        finding.saving = finding.saving.open_ended()
    return finding


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding for each linked structure that takes much of the time."""
    for links in clusters(filter(_is_chasing, scope.accesses), _is_one_structure):
        if scope.matters(rows_of(links), _MIN_WAIT_SHARE):
            yield _finding(scope, links)

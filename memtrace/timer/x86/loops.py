"""Describing the innermost loop around an access, from its dataflow and its strides.

The result is a `LoopShape`, which the samples carry. A loop whose speed does not depend on the
values that it loads also gets a `LoopModel`, from which a microbenchmark can be generated.
"""

from collections import Counter
from collections.abc import Sequence

from iced_x86 import Instruction

from memtrace.model.perf.datasrc import LOAD, PREFETCH, STORE
from memtrace.timer.waiting.code import LINE, PAGE, CodeRegion, LoopModel, ModelAccess
from memtrace.timer.waiting.words import IRREGULAR, UNKNOWN_STRIDE, LoopKind, LoopShape
from memtrace.timer.x86.attribution import loses_own_address
from memtrace.timer.x86.dataflow import LoopDataflow, analyze_dataflow
from memtrace.timer.x86.strides import AccessStream, InductionVariables
from memtrace.x86 import effects
from memtrace.x86.cfg import graph_of_window
from memtrace.x86.loops import loop_iteration
from memtrace.x86.registers import PT_REGS_SLOT

_LOADS_PER_CYCLE = 2
_MAX_STREAMS = 16  # in a model
_SHORTEST_STREAM = 8 * LINE  # A hardware prefetcher does not lock on to a shorter run.


def _kind(body: list[Instruction], dataflow: LoopDataflow, at: int, stride: int) -> LoopKind:
    links = {load for load, address in dataflow.addresses.items() if load in address.loads}
    is_chain = not links.isdisjoint(dataflow.addresses[at].loads)
    deciding = {branch for branch, condition in dataflow.conditions.items() if condition.loads}
    if not deciding:
        return LoopKind.CHAIN if is_chain else LoopKind.INDEPENDENT
    span = range(body[0].ip, body[-1].next_ip)
    forks = [each for each in body[:-1] if each.ip in deciding and each.near_branch_target in span]
    if not forks and stride >= LINE:  # a search through an array, as in memchr
        return LoopKind.INDEPENDENT
    # In a tree the next node is one of several, so the CPU can guess it and run ahead.
    is_list = is_chain and not forks and len(links) == 1
    return LoopKind.SEARCH if is_list else LoopKind.BRANCHING


def _new_lines(streams: list[AccessStream], is_regular: bool) -> int:
    if not is_regular:
        return len({stream for stream in streams if stream.stride == IRREGULAR})
    accesses = Counter(stream for stream in streams if stream.stride != IRREGULAR)
    return sum(min(count, -(-stream.stride // LINE)) for stream, count in accesses.items())


def _cycles_for_accesses(body: list[Instruction]) -> int:
    kinds = [access.kind for instruction in body for access in effects.memory_accesses(instruction)]
    return max(sum(1 for kind in kinds if kind & STORE), len(kinds) // _LOADS_PER_CYCLE, 1)


def _model_accesses(
    moving: Sequence[Instruction], variables: InductionVariables, stride: int
) -> tuple[ModelAccess, ...]:
    """The accesses that have this stride. The model treats the others as plain work."""
    alike = [each for each in moving if variables.streams[each.ip].stride == stride]
    starts: list[tuple[AccessStream, int]] = []  # of the model's streams
    accesses = {}
    for instruction in sorted(alike, key=lambda each: variables.offsets[each.ip]):
        stream, offset = variables.streams[instruction.ip], variables.offsets[instruction.ip]
        # Arrays at fixed addresses differ only by a constant, but each is a stream of its own.
        if not any(each == stream and offset - start < PAGE for each, start in starts):
            starts.append((stream, offset))
        number = max(n for n, (each, _) in enumerate(starts) if each == stream)
        kind, _, is_locked = effects.memory_accesses(instruction)[0]
        accesses[instruction.ip] = ModelAccess(kind, number, offset - starts[number][1], is_locked)
    return tuple(accesses[each.ip] for each in alike)


def describe_loop(region: CodeRegion) -> tuple[LoopShape, LoopModel | None]:
    """The shape of the loop around the access at `region.anchor`, and its model if it has one."""
    at = region.anchor
    graph = graph_of_window(region.code, at)
    instruction = graph.instructions.get(at)
    if not instruction:
        return LoopShape(), None
    if effects.is_rep_string(instruction):  # It works through a line of each operand at a time.
        kinds = [access.kind for access in effects.memory_accesses(instruction)]
        shape = LoopShape(LoopKind.INDEPENDENT, 0, 1, 2, 0, len(kinds), LINE)
        accesses = tuple(ModelAccess(kind, stream, 0) for stream, kind in enumerate(kinds))
        return shape, LoopModel(shape, accesses, is_rep_string=True)
    names_next_node = int(loses_own_address(graph, instruction))
    body = loop_iteration(graph, at)
    dataflow = analyze_dataflow(body)
    if at not in dataflow.addresses:
        return LoopShape(names_next_node=names_next_node), None
    snapshots = [
        {register: values[slot] for register, slot in PT_REGS_SLOT.items()}
        for offset, values in region.snapshots
        if body[0].ip <= offset <= body[-1].ip
    ]
    variables = InductionVariables(body, snapshots)
    stride = variables.streams[at].stride
    shape = LoopShape(
        _kind(body, dataflow, at, stride),
        names_next_node,
        instructions=len(body) - len(dataflow.conditions),  # A branch fuses with its comparison.
        free_cycles=max(dataflow.free_cycles, _cycles_for_accesses(body)),
        fed_cycles=dataflow.fed_cycles,
        lines=_new_lines([variables.streams[each] for each in dataflow.addresses], bool(stride)),
        stride=stride,
    )
    if shape.kind in (LoopKind.CHAIN, LoopKind.SEARCH):
        # The probes tell what scattered nodes cost, so the model is for nodes that lie in order.
        return shape, LoopModel(shape._replace(stride=LINE), (ModelAccess(LOAD, 0, 0),))
    trip_count = variables.trip_count() if stride else None
    is_short = trip_count is not None and trip_count * stride < _SHORTEST_STREAM
    if shape.kind != LoopKind.INDEPENDENT or stride == UNKNOWN_STRIDE or is_short:
        return shape, None
    moving = [each for each in body if each.ip in dataflow.addresses]
    accesses = _model_accesses(moving, variables, stride)
    if not stride and any(access.kind == PREFETCH for access in accesses):
        # The other irregular accesses are to the lines that earlier iterations prefetched.
        accesses = tuple(access for access in accesses if access.kind == PREFETCH)
    if any(access.stream >= _MAX_STREAMS for access in accesses):
        return shape, None
    return shape, LoopModel(shape, accesses, trip_count if stride > 2 * LINE else None)

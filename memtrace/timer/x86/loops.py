"""The Shape of an access, from the innermost loop that holds it."""

from collections import Counter

from iced_x86 import Instruction

from memtrace.model.perf.datasrc import STORE
from memtrace.timer.waiting.shape import IRREGULAR, Pattern, Shape
from memtrace.timer.x86.attribution import loses_own_address
from memtrace.timer.x86.dataflow import Dataflow, dataflow_of
from memtrace.timer.x86.strides import Stream, streams_in
from memtrace.x86 import effects
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_window
from memtrace.x86.loops import loop_iteration

_LINE = 64
_LOADS_A_CYCLE = 2


def _pattern(body: list[Instruction], dataflow: Dataflow, at: int, stride: int) -> Pattern:
    links = {load for load, address in dataflow.addresses.items() if load in address.loads}
    is_chain = not links.isdisjoint(dataflow.addresses[at].loads)
    deciding = {branch for branch, condition in dataflow.conditions.items() if condition.loads}
    if not deciding:
        return Pattern.CHAIN if is_chain else Pattern.INDEPENDENT
    span = range(body[0].ip, body[-1].next_ip)
    forks = [each for each in body[:-1] if each.ip in deciding and each.near_branch_target in span]
    if not forks and stride >= _LINE:  # a search through an array, as in memchr
        return Pattern.INDEPENDENT
    # In a tree the next node is one of several, and searches are too short to be taken for chains.
    is_list = is_chain and not forks and len(links) == 1
    return Pattern.SEARCH if is_list else Pattern.BRANCHING


def _lines(streams: list[Stream], regular: bool) -> int:
    if not regular:
        return len({stream for stream in streams if stream.stride == IRREGULAR})
    accesses = Counter(stream for stream in streams if stream.stride != IRREGULAR)
    return sum(min(count, -(-stream.stride // _LINE)) for stream, count in accesses.items())


def _cycles_for_accesses(body: list[Instruction]) -> int:
    kinds = [access.kind for instruction in body for access in effects.memory_accesses(instruction)]
    return max(sum(1 for kind in kinds if kind & STORE), len(kinds) // _LOADS_A_CYCLE, 1)


def shape_at(code: bytes, at: int) -> Shape:
    """The shape of the access whose instruction is at an offset of some code."""
    graph = ControlFlowGraph(decode_window(code, at))
    instruction = graph.instructions.get(at)
    if not instruction:
        return Shape()
    if effects.is_rep_string(instruction):  # It works through a line of each operand at a time.
        lines = len(effects.memory_accesses(instruction))
        return Shape(Pattern.INDEPENDENT, instructions=1, free_cycles=3, lines=lines, stride=_LINE)
    names_next = int(loses_own_address(graph, instruction))
    body = loop_iteration(graph, at)
    dataflow = dataflow_of(body)
    if at not in dataflow.addresses:
        return Shape(names_next=names_next)
    streams = streams_in(body)
    stride = streams[at].stride
    return Shape(
        _pattern(body, dataflow, at, stride),
        names_next,
        instructions=len(body) - len(dataflow.conditions),  # A branch fuses with its comparison.
        free_cycles=max(dataflow.free_cycles, _cycles_for_accesses(body)),
        fed_cycles=dataflow.fed_cycles,
        lines=_lines([streams[each] for each in dataflow.addresses], stride != IRREGULAR),
        stride=stride,
    )

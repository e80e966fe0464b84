"""Choosing the memory access that a timer sample is charged to, and making its recipes.

An interrupt waits for the oldest unfinished instruction to retire, and reports the address of the
next one. So the instruction that stalled the program is usually a predecessor of `ip` in the
control-flow graph. docs/timer.md lists the rules that this module implements.

Addresses here are offsets in a window of code. A result maps each recipe to the mask of the flag
states that it applies to; see timer/recipe.py.
"""

from iced_x86 import Instruction

from memtrace.model.perf.datasrc import LOAD
from memtrace.timer.recipe import (
    ALL_STATES,
    BLOCK,
    EXACT,
    INFERRED,
    LOCKED,
    MARGIN,
    RANDOM_BIT,
    UNKNOWN,
    Recipe,
    Recipes,
)
from memtrace.timer.x86.addresses import (
    RecipeSteps,
    current_address,
    next_node_address,
    past_address,
)
from memtrace.timer.x86.conditions import states_after, states_with
from memtrace.x86 import effects
from memtrace.x86.branches import is_direct_jump, is_sequential, runs_other_code
from memtrace.x86.cfg import ControlFlowGraph, FlowEdge, graph_of_window
from memtrace.x86.decode import mnemonics
from memtrace.x86.effects import MemoryAccess, memory_accesses

_LOOK_BACK = 16  # instructions from which an overwritten register may be recomputed
_RETIRE_WIDTH = 6  # instructions that a core can retire in one cycle
_RANDOM_HALF = states_with(RANDOM_BIT)
_MACRO_FUSED = mnemonics("cmp test add sub and")  # with a conditional branch that follows
_SCALAR = "mov movzx movsx movsxd cdqe lea add sub inc dec neg not and or xor cmp test shl shr sar"
_SSE = "paddb paddw paddd paddq psubb psubw psubd psubq pand por pxor movaps movdqa pcmpeqb"
_ONE_CYCLE = mnemonics(" ".join(["nop", _SCALAR, _SSE, *(f"v{name}" for name in _SSE.split())]))


def _is_fast(instruction: Instruction) -> bool:
    """Whether it takes one cycle, so that its samples more likely belong to a nearby access."""
    return instruction.mnemonic in _ONE_CYCLE or is_direct_jump(instruction)


def _recipe(access: MemoryAccess, distance: int, attribution: int, steps: RecipeSteps) -> Recipe:
    kind = access.kind | LOCKED if access.is_locked else access.kind
    return Recipe(kind, attribution if steps else UNKNOWN, distance, steps)


def _as_inferred(recipe: Recipe) -> Recipe:
    return recipe._replace(attribution=INFERRED) if recipe.attribution == EXACT else recipe


def _split_at_random(recipes: list[Recipe]) -> Recipes:
    """Nothing shows which side of a `movs` or `cmps` stalled, so each gets half of the samples."""
    if len(recipes) < 2:
        return dict.fromkeys(recipes, ALL_STATES)
    first, second = map(_as_inferred, recipes)
    if first == second:
        return {first: ALL_STATES}
    return {first: _RANDOM_HALF, second: ALL_STATES ^ _RANDOM_HALF}


def _charge_current(instruction: Instruction, attribution: int) -> Recipes:
    """Charge the instruction at the sample's own address, which has not retired."""
    recipes = [
        _recipe(access, 0, attribution, current_address(access.operand, instruction.ip))
        for access in memory_accesses(instruction)
    ]
    return _split_at_random(recipes)


def _charge_retired(
    graph: ControlFlowGraph, instruction: Instruction, ip: int, attribution: int
) -> Recipes:
    """Charge an instruction that has just retired."""
    recipes = []
    for access in memory_accesses(instruction):
        steps = past_address([], access.operand, [instruction], ip)
        if not steps:  # It overwrote a register of its own address.
            attribution, before = INFERRED, graph.run_before(instruction, _LOOK_BACK)
            steps = past_address(before, access.operand, [instruction], ip)
            steps = steps or next_node_address(graph, instruction, access.operand, ip)
        recipes.append(_recipe(access, instruction.ip - ip, attribution, steps))
    return _split_at_random(recipes)


def loses_own_address(graph: ControlFlowGraph, load: Instruction) -> bool:
    """Whether a load destroys its address, so that its samples have at best the next node's."""
    before = graph.run_before(load, _LOOK_BACK)
    return not all(
        past_address(before, access.operand, [load], load.next_ip)
        for access in memory_accesses(load)
    )


def _charge_predecessor(graph: ControlFlowGraph, last: Instruction, ip: int) -> Recipes:
    """The recipes on the assumption that `last` ran last. There are none if it made no access."""
    if not last.is_jcc_short_or_near:
        return {} if runs_other_code(last) else _charge_retired(graph, last, ip, EXACT)
    # A conditional branch is macro-fused with the comparison before it, and the two retire as one.
    edges = graph.edges_into(last.ip)
    if edges and (compare := edges[0].source).next_ip == last.ip:
        attribution = EXACT if len(edges) == 1 else INFERRED
        if compare.mnemonic in _MACRO_FUSED:
            return _charge_retired(graph, compare, ip, attribution)
    return {}


def _charge_feeding_load(graph: ControlFlowGraph, last: Instruction, ip: int) -> Recipes:
    """A fast instruction that consumes the load just before it was waiting for that load."""
    for load in graph.run_before(last, 1):
        accesses = memory_accesses(load)
        if [each.kind for each in accesses] == [LOAD] and effects.uses_result_of(last, load):
            steps = past_address([], accesses[0].operand, [load, last], ip)
            return {Recipe(LOAD, INFERRED, load.ip - ip, steps): ALL_STATES} if steps else {}
    return {}


def _charge_short_loop(graph: ControlFlowGraph, last: Instruction, ip: int) -> Recipes:
    """A loop that retires in one cycle can be interrupted anywhere, so charge its latest access."""
    loop = graph.shortest_path(ip, last.ip, _RETIRE_WIDTH)
    if len(loop) < 2:
        return {}
    for position, instruction in reversed(list(enumerate(loop))):
        if accesses := memory_accesses(instruction):
            steps = past_address([], accesses[0].operand, loop[position:], ip)
            recipe = _recipe(accesses[0], instruction.ip - ip, INFERRED, steps)
            return {recipe: ALL_STATES} if steps and len(accesses) == 1 else {}
        if not _is_fast(instruction):
            break
    return {}


def _charge_nearby(graph: ControlFlowGraph, predecessors: list[Instruction], ip: int) -> Recipes:
    """The fallback if no predecessor made an access, and none can have taken long by itself."""
    if not all(map(_is_fast, predecessors)):
        return {}
    if len(predecessors) == 1 and (recipes := _charge_feeding_load(graph, predecessors[0], ip)):
        return recipes
    # An access that loses its cache line to another CPU is replayed, so the sample lands before it.
    current = graph.instructions.get(ip)
    if current and is_sequential(current) and effects.has_memory_operand(current):
        return _charge_current(current, INFERRED)
    return _charge_short_loop(graph, predecessors[0], ip) if len(predecessors) == 1 else {}


def _partition_states(edges: list[FlowEdge]) -> list[tuple[int, list[Instruction]]]:
    """Split the flag states into masks, each with the predecessors that are consistent with it."""
    parts: list[tuple[int, list[Instruction]]] = [(ALL_STATES, [])]
    for edge in edges:
        consistent = states_after(edge)
        with_edge = [(states & consistent, [*sources, edge.source]) for states, sources in parts]
        without_edge = [(states & ~consistent, sources) for states, sources in parts]
        parts = [part for part in with_edge + without_edge if part[0]]
    return parts


def recipes_at(graph: ControlFlowGraph, ip: int) -> Recipes:
    """The recipes for a sample at `ip`. Exactly one of them applies to each flag state."""
    current = graph.instructions.get(ip)
    # A `rep` string instruction is interrupted part of the way through, so `ip` is its own.
    if current and effects.is_rep_string(current) and (own := _charge_current(current, EXACT)):
        return own
    edges = graph.edges_into(ip)
    charged = {edge.source.ip: _charge_predecessor(graph, edge.source, ip) for edge in edges}
    back_edges = {
        source for source in charged if len(edges) > 1 and graph.shortest_path(ip, source)
    }
    recipes: Recipes = {}
    for states, possible in _partition_states(edges):
        # Prefer a back edge, since a loop iterates more often than it is entered. Among those that
        # remain, prefer one with an access, since accesses stall more than other instructions.
        likely = [last for last in possible if last.ip in back_edges] or possible
        chosen = next(filter(None, (charged[last.ip] for last in likely)), None)
        chosen = chosen or _charge_nearby(graph, likely, ip) or {Recipe(): ALL_STATES}
        for recipe, its_states in chosen.items():
            if both := states & its_states:
                recipe = _as_inferred(recipe) if len(possible) > 1 else recipe
                recipes[recipe] = recipes.get(recipe, 0) | both
    return recipes


def recipes_in(window: bytes, offset: int, whole_block: bool) -> dict[int, Recipes]:
    """The recipes for a sample at an offset of the window's central block, keyed by that offset.

    With `whole_block`, the result also has those for the block's other instructions.
    """
    graph = graph_of_window(window, MARGIN + offset)
    others = [at for at in range(BLOCK) if whole_block and MARGIN + at in graph.instructions]
    return {at: recipes_at(graph, MARGIN + at) for at in dict.fromkeys([offset, *others])}

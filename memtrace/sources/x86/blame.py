"""Which access a timer sample is charged to, and how its address is found.

An interrupt waits for the oldest unfinished instruction and reports the next one, so the
instruction that held the program up is the one that ran last. docs/timer.md lists the rules.
"""

from iced_x86 import FlowControl, Instruction

from memtrace.sources.recipe import ALWAYS, COIN, EXACT, INFERRED, UNKNOWN, Recipe, Step
from memtrace.sources.x86 import effects
from memtrace.sources.x86.effects import GENERAL, Access, mnemonics
from memtrace.sources.x86.flow import Edge, Flow, is_call, situations_where
from memtrace.sources.x86.machine import Machine
from memtrace.sources.x86.values import steps_for

Recipes = dict[Recipe, int]  # each with the situations that it is for

_LOOK_BACK = 12  # instructions
_HEADS = situations_where(COIN.__and__)
_FUSES = mnemonics("cmp test add sub and")
# These take a cycle at most, so time that seems to be theirs is likelier the next access's.
_QUICK = mnemonics(
    "mov movzx movsx movsxd cdqe lea add sub inc dec neg not and or xor cmp test shl shr sar nop"
)


def _is_repeated(instruction: Instruction) -> bool:
    repeats = instruction.has_rep_prefix or instruction.has_repne_prefix
    return repeats and instruction.is_string_instruction


def _shared_out(recipes: list[Recipe]) -> Recipes:
    """Nothing shows which side of a copy or comparison stalled, so a coin decides."""
    if len(recipes) == 1:
        return {recipes[0]: ALWAYS}
    heads, tails = map(_doubted, recipes)
    return {heads: ALWAYS} if heads == tails else {heads: _HEADS, tails: ALWAYS ^ _HEADS}


def _doubted(recipe: Recipe) -> Recipe:
    return recipe._replace(attribution=INFERRED) if recipe.attribution == EXACT else recipe


def _recipe(access: Access, distance: int, attribution: int, steps: tuple[Step, ...]) -> Recipe:
    return Recipe(access.kind, attribution if steps else UNKNOWN, distance, steps)


def _about_to_run(instruction: Instruction, attribution: int) -> Recipes:
    machine = Machine(instruction.ip)
    recipes = [
        _recipe(each, 0, attribution, steps_for(machine.address(each.operand), machine.registers))
        for each in effects.accesses(instruction)
    ]
    return _shared_out(recipes) if recipes else {Recipe(): ALWAYS}


def _looking_back(run: list[Instruction], access: Access, ip: int) -> tuple[Step, ...]:
    """The address of the last instruction of `run`, from the registers that `run` leaves."""
    machine = Machine(ip)
    for instruction in run[:-1]:
        machine.run(instruction)
    address = machine.address(access.operand)
    machine.run(run[-1])
    return steps_for(address, machine.registers)


def _next_link(flow: Flow, load: Instruction, access: Access, ip: int) -> tuple[Step, ...]:
    """Where a load is a link of a chain, the next address that its result leads to."""
    machine = Machine(ip)
    at_sample = dict(machine.registers)
    loaded = GENERAL.get(load.op0_register)
    path = flow.path(ip, load.ip)
    following = flow.instructions.get(ip)
    if not path and following and following == load:
        path = [following]  # unrolled further than the window shows
    first = None
    for instruction in path:
        for each in effects.accesses(instruction) if first is None else ():
            if loaded in (address := machine.address(each.operand)).origins:
                first = address
        if instruction is not path[-1]:
            machine.run(instruction)
    if first is None or loaded not in machine.address(access.operand).origins:
        return ()
    return steps_for(first, at_sample)


def _has_run(flow: Flow, instruction: Instruction, ip: int) -> Recipes:
    recipes = []
    for access in effects.accesses(instruction):
        attribution, steps = EXACT, _looking_back([instruction], access, ip)
        if not steps:  # it overwrote a register of its own address
            run = [*flow.before(instruction, _LOOK_BACK), instruction]
            steps = _looking_back(run, access, ip) or _next_link(flow, instruction, access, ip)
            attribution = INFERRED
        recipes.append(_recipe(access, instruction.ip - ip, attribution, steps))
    return _shared_out(recipes) if recipes else {}


def _by_way_of(flow: Flow, last: Instruction, ip: int) -> Recipes:
    """The recipes if `last` ran last; none if it made no access."""
    if last.is_jcc_short_or_near:  # it retires as one with the comparison before it
        edges = flow.edges_into(last.ip)
        if not edges or edges[0].source.next_ip != last.ip:
            return {}
        return _has_run(flow, edges[0].source, ip) if edges[0].source.mnemonic in _FUSES else {}
    return {} if is_call(last) else _has_run(flow, last, ip)


def _is_quick(edge: Edge) -> bool:
    branches = (FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH)
    return edge.source.mnemonic in _QUICK or edge.source.flow_control in branches


def _groups(edges: list[Edge]) -> list[tuple[int, list[Edge]]]:
    """Situations, split by which edges they allow."""
    groups: list[tuple[int, list[Edge]]] = [(ALWAYS, [])]
    for edge in edges:
        allowed = [(each & edge.situations, [*ways, edge]) for each, ways in groups]
        barred = [(each & ~edge.situations, ways) for each, ways in groups]
        groups = [group for group in allowed + barred if group[0]]
    return groups


def recipes_at(flow: Flow, ip: int) -> Recipes:
    """Recipes for a sample at an offset of the window. Every situation has exactly one."""
    here = flow.instructions.get(ip)
    if here and _is_repeated(here):  # these are interrupted part of the way through
        return _about_to_run(here, EXACT)
    edges = flow.edges_into(ip)
    blamed = {edge.source.ip: _by_way_of(flow, edge.source, ip) for edge in edges}
    looping = set()
    if len(edges) > 1:
        looping = {edge.source.ip for edge in edges if flow.path(ip, edge.source.ip)}
    recipes: Recipes = {}
    for situations, possible in _groups(edges):
        # A loop goes round more often than it is entered, and an access stalls more than the rest.
        likely = [edge for edge in possible if edge.source.ip in looping] or possible
        chosen = next(filter(None, (blamed[edge.source.ip] for edge in likely)), None)
        if not chosen:
            waits = here and effects.has_explicit_operand(here) and all(map(_is_quick, likely))
            chosen = _about_to_run(here, INFERRED) if here and waits else {Recipe(): ALWAYS}
        for recipe, its_situations in chosen.items():
            if both := situations & its_situations:
                recipe = _doubted(recipe) if len(possible) > 1 else recipe
                recipes[recipe] = recipes.get(recipe, 0) | both
    return recipes

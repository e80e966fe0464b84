"""Which values of the flags are consistent with an edge of the control-flow graph.

A branch does not change the flags. So when a sample lands on a join point, its flags can rule out
some of the edges into it: after `je target`, a sample at `target` with ZF clear came another way.
"""

from iced_x86 import ConditionCode

from memtrace.timer.recipe import ALL_STATES, CARRY, FLAG_STATES, OVERFLOW, SIGN, ZERO
from memtrace.x86.cfg import FlowEdge


def states_with(bit: int) -> int:
    """The mask of the flag states in which a bit is set."""
    return sum(1 << state for state in range(FLAG_STATES) if state & bit)


def _taken_states() -> dict[int, int]:
    """For each condition code, the mask of the flag states in which a branch is taken."""
    carry, zero, sign, overflow = map(states_with, (CARRY, ZERO, SIGN, OVERFLOW))
    code, less = ConditionCode, sign ^ overflow
    opposites = {
        (code.O, code.NO): overflow,
        (code.B, code.AE): carry,
        (code.E, code.NE): zero,
        (code.BE, code.A): carry | zero,
        (code.S, code.NS): sign,
        (code.L, code.GE): less,
        (code.LE, code.G): less | zero,
    }
    taken: dict[int, int] = {}
    for (condition, negation), states in opposites.items():
        taken[condition], taken[negation] = states, ALL_STATES ^ states
    return taken


_TAKEN = _taken_states()  # A flag state has no parity flag, so `jp` and `jnp` are absent.


def states_after(edge: FlowEdge) -> int:
    """The mask of the flag states that a sample can have just after control followed an edge."""
    source = edge.source
    if not source.is_jcc_short_or_near or source.condition_code not in _TAKEN:
        return ALL_STATES
    taken = _TAKEN[source.condition_code]
    return taken if edge.is_taken else ALL_STATES ^ taken

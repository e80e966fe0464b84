"""Induction-variable analysis: rewriting phi functions in terms of what enters them.

A pointer that a loop advances is the phi function `p = phi(start, p + 24)`, which hides the typed
pointer `start`. This module rewrites it as `start + 24 * iterations`:

1. Trivial phi functions, whose inputs are only themselves and one other value, are removed.
2. The others are grouped into cycles, the strongly connected components of their inputs.
3. A walk of a cycle collects the values that enter it, and the strides that are added within it.
"""

import math

from memtrace.typeinfer.values import ZERO, Iteration, LinearValue, Phi, Term, term_value


class InductionAnalysis:
    """Simplifies the values of one function, so that those with a common base show it."""

    def __init__(self, phis: list[Phi]) -> None:
        self._trivial: dict[Term, LinearValue] = {}  # the value of each trivial phi function
        self._solved: dict[Term, LinearValue] = {}
        self._cache: dict[LinearValue, LinearValue] = {}
        self._cycles: dict[Phi, frozenset[Phi]] = {}
        # For each phi function that chooses between different base pointers: the values that enter
        # it, each with the address that it comes from, and the strides that are added to them.
        self.sources: dict[Phi, tuple[list[tuple[LinearValue, int]], set[int]]] = {}
        # Removing one trivial phi function can make another trivial.
        while len(kept := [phi for phi in phis if not self._remove_if_trivial(phi)]) < len(phis):
            phis = kept

    def _without_trivial(self, value: LinearValue) -> LinearValue:
        """Replace the trivial phi functions in a value, compressing chains of them on the way."""
        for term, factor in value.terms:
            if term in self._trivial:
                same = self._trivial[term] = self._without_trivial(self._trivial[term])
                if len(value.terms) == 1 and factor == 1:
                    return same.shifted(value.constant)
                value = value.plus(term_value(term), -factor).plus(same, factor)
        return value

    def _remove_if_trivial(self, phi: Phi) -> bool:
        """Remove a phi function if it is trivial. A loop header has one for every register."""
        itself, only = term_value(phi), None
        for value, _ in phi.inputs:
            if (value := self._without_trivial(value)) != itself and value != only:
                if only is not None:
                    return False
                only = value
        if only is None or any(term is phi for term, _ in only.terms):
            return False
        self._trivial[phi] = only
        return True

    def _input_phis(self, phi: Phi) -> list[Phi]:
        values = (self._without_trivial(value) for value, _ in phi.inputs)
        return [base for value in values for base in value.bases if isinstance(base, Phi)]

    def _cycle(self, phi: Phi) -> frozenset[Phi]:
        """Its strongly connected component: the phi functions that it both uses and is used by."""
        if phi not in self._cycles:
            users: dict[Phi, list[Phi]] = {phi: []}
            pending = [phi]
            for current in pending:
                for source in self._input_phis(current):
                    if source not in users and source not in self._cycles:
                        users[source] = []
                        pending.append(source)
                    if source in users:
                        users[source].append(current)
            members, pending = {phi}, [phi]
            for current in pending:
                pending += (added := [each for each in users[current] if each not in members])
                members.update(added)
            self._cycles.update(dict.fromkeys(members, frozenset(members)))
        return self._cycles[phi]

    def _trace(self, phi: Phi) -> tuple[list[tuple[LinearValue, int]], set[int]]:
        """The values that enter its cycle, as they are on reaching `phi`, and its strides."""
        cycle, offsets, pending = self._cycle(phi), {phi: 0}, [phi]
        starts: dict[LinearValue, int] = {}
        strides: set[int] = set()
        for current in pending:
            for value, ip in current.inputs:
                value = self._without_trivial(value).shifted(offsets[current])
                earlier = next((base for base in value.bases if base in cycle), None)
                if not isinstance(earlier, Phi):
                    starts.setdefault(self.simplify(value), ip)
                    continue
                step = self.simplify(value.plus(term_value(earlier), -1))
                strides.update(abs(factor) for _, factor in step.terms)
                if earlier not in offsets:
                    offsets[earlier] = step.constant
                    pending.append(earlier)
                strides.add(abs(step.constant - offsets[earlier]))
        return list(starts.items()), strides - {0}

    def _solve(self, phi: Phi) -> LinearValue:
        """Rewrite a phi function as the terms that all its starts share, plus what varies."""
        starts, strides = self._trace(phi)
        if not starts:
            return term_value(phi)
        first = starts[0][0]
        shared = set(first.terms).intersection(*(value.terms for value, _ in starts))
        common = LinearValue(tuple(scaled for scaled in first.terms if scaled in shared))
        remainders = [(value.plus(common, -1), ip) for value, ip in starts]
        if any(remainder.bases for remainder, _ in remainders):
            self.sources[phi] = remainders, strides
            return common.plus(term_value(phi))
        # The starts differ only by integers, so their differences act as further strides.
        result = common.shifted(first.constant)
        factors = {abs(factor) for remainder, _ in remainders for _, factor in remainder.terms}
        spacing = math.gcd(*(remainder.constant - first.constant for remainder, _ in remainders))
        differences = {*factors, spacing} - {0}
        is_index = len(strides) == 1 and not differences and not common.bases
        for stride in strides | differences:
            result = result.plus(
                term_value(Iteration(first.constant / stride if is_index else 0)), stride
            )
        return result

    def simplify(self, value: LinearValue) -> LinearValue:
        """The same value, with every phi function that can be solved replaced by its solution."""
        if value not in self._cache:
            reduced = self._without_trivial(value)
            result = ZERO.shifted(reduced.constant)
            for term, factor in reduced.terms:
                if isinstance(term, Phi) and term not in self._solved:
                    self._solved[term] = term_value(term)  # This ends the recursion of `p = 2 * p`.
                    self._solved[term] = self._solve(term)
                result = result.plus(self._solved.get(term) or term_value(term), factor)
            self._cache[value] = result
        return self._cache[value]

"""Induction-variable analysis: rewriting phi functions in terms of what enters them.

A pointer that a loop advances is the phi function `p = phi(start, p + 24)`, which hides the typed
pointer `start`. This module rewrites it as `start + 24 * iterations`:

1. Trivial phi functions, whose inputs are only themselves and one other value, are removed.
2. The others are grouped into cycles, the strongly connected components of their inputs.
3. A walk of a cycle collects the values that enter it, and the strides that are added within it.
"""

import math

from memtrace.typeinfer.values import ZERO, Merged, Turns, Unknown, Value, just


class Loops:
    """Simplifies the values of one function, so that those with a common base show it."""

    def __init__(self, phis: list[Merged]) -> None:
        self._trivial: dict[Unknown, Value] = {}  # the value of each trivial phi function
        self._solved: dict[Unknown, Value] = {}
        self._cache: dict[Value, Value] = {}
        self._cycles: dict[Merged, frozenset[Merged]] = {}
        # For each phi function that chooses between different base pointers: the values that enter
        # it, each with the address that it comes from, and the strides that are added to them.
        self.sources: dict[Merged, tuple[list[tuple[Value, int]], set[int]]] = {}
        # Removing one trivial phi function can make another trivial.
        while len(kept := [phi for phi in phis if not self._remove_if_trivial(phi)]) < len(phis):
            phis = kept

    def _without_trivial(self, value: Value) -> Value:
        """Replace the trivial phi functions in a value, compressing chains of them on the way."""
        for term, factor in value.terms:
            if term in self._trivial:
                same = self._trivial[term] = self._without_trivial(self._trivial[term])
                if len(value.terms) == 1 and factor == 1:
                    return same.shifted(value.constant)
                value = value.plus(just(term), -factor).plus(same, factor)
        return value

    def _remove_if_trivial(self, phi: Merged) -> bool:
        """Remove a phi function if it is trivial. A loop header has one for every register."""
        itself, only = just(phi), None
        for value, _ in phi.inputs:
            if (value := self._without_trivial(value)) != itself and value != only:
                if only is not None:
                    return False
                only = value
        if only is None or any(term is phi for term, _ in only.terms):
            return False
        self._trivial[phi] = only
        return True

    def _input_phis(self, phi: Merged) -> list[Merged]:
        values = (self._without_trivial(value) for value, _ in phi.inputs)
        return [base for value in values for base in value.bases if isinstance(base, Merged)]

    def _cycle(self, phi: Merged) -> frozenset[Merged]:
        """Its strongly connected component: the phi functions that it both uses and is used by."""
        if phi not in self._cycles:
            users: dict[Merged, list[Merged]] = {phi: []}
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

    def _trace(self, phi: Merged) -> tuple[list[tuple[Value, int]], set[int]]:
        """The values that enter its cycle, as they are on reaching `phi`, and its strides."""
        cycle, offsets, pending = self._cycle(phi), {phi: 0}, [phi]
        starts: dict[Value, int] = {}
        strides: set[int] = set()
        for current in pending:
            for value, ip in current.inputs:
                value = self._without_trivial(value).shifted(offsets[current])
                earlier = next((base for base in value.bases if base in cycle), None)
                if not isinstance(earlier, Merged):
                    starts.setdefault(self.simple(value), ip)
                    continue
                step = self.simple(value.plus(just(earlier), -1))
                strides.update(abs(factor) for _, factor in step.terms)
                if earlier not in offsets:
                    offsets[earlier] = step.constant
                    pending.append(earlier)
                strides.add(abs(step.constant - offsets[earlier]))
        return list(starts.items()), strides - {0}

    def _solve(self, phi: Merged) -> Value:
        """Rewrite a phi function as the terms that all its starts share, plus what varies."""
        starts, strides = self._trace(phi)
        if not starts:
            return just(phi)
        first = starts[0][0]
        shared = set(first.terms).intersection(*(value.terms for value, _ in starts))
        common = Value(tuple(scaled for scaled in first.terms if scaled in shared))
        remainders = [(value.plus(common, -1), ip) for value, ip in starts]
        if any(remainder.bases for remainder, _ in remainders):
            self.sources[phi] = remainders, strides
            return common.plus(just(phi))
        # The starts differ only by integers, so their differences act as further strides.
        result = common.shifted(first.constant)
        factors = {abs(factor) for remainder, _ in remainders for _, factor in remainder.terms}
        spacing = math.gcd(*(remainder.constant - first.constant for remainder, _ in remainders))
        differences = {*factors, spacing} - {0}
        is_index = len(strides) == 1 and not differences and not common.bases
        for stride in strides | differences:
            result = result.plus(just(Turns(first.constant / stride if is_index else 0)), stride)
        return result

    def simple(self, value: Value) -> Value:
        """The same value, with every phi function that can be solved replaced by its solution."""
        if value not in self._cache:
            reduced = self._without_trivial(value)
            result = ZERO.shifted(reduced.constant)
            for term, factor in reduced.terms:
                if isinstance(term, Merged) and term not in self._solved:
                    self._solved[term] = just(term)  # This ends the recursion of `p = 2 * p`.
                    self._solved[term] = self._solve(term)
                result = result.plus(self._solved.get(term) or just(term), factor)
            self._cache[value] = result
        return self._cache[value]

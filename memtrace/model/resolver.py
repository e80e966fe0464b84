"""Adding columns to a batch on demand, by calling the providers that the field table names."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

from memtrace.model.field import Computed, Context, Named
from memtrace.model.fields import FIELDS, sampled_inputs
from memtrace.model.samples import NA, Column, Samples, constant


def function_at(path: str) -> Callable[..., Any]:
    """Import a function by its dotted path under memtrace.

    The field and source tables name their functions in this way, so that a run imports only the
    packages that it uses.
    """
    module, _, name = path.rpartition(".")
    function: Callable[..., Any] = getattr(importlib.import_module(f"memtrace.{module}"), name)
    return function


def not_available(lookup: Any) -> Column:
    """The provider of a field that has values only through its overlay."""
    return constant(NA, len(lookup.samples))


def _look_up(provider: Named, samples: Samples, lookup: object) -> Any:
    function = function_at(provider.function)
    if provider.overlay and (samples.get(provider.overlay[0]) != NA).any():
        return function_at(provider.overlay[1])(lookup, function)
    return function(lookup)


def resolve(
    samples: Samples,
    names: Iterable[str],
    available: frozenset[str],
    context: Context,
    lookup: object = None,
) -> None:
    """Add the columns among `names` that `samples` lacks, resolving their inputs first.

    A field is N/A if it depends on a sampled field that is not `available` in this run. A sampled
    field that is available but absent is a bug, and raises LookupError. `lookup` is passed to the
    providers of `Named` fields.
    """
    for name in names:
        if name in samples:
            continue
        provider = FIELDS[name].provider
        if not len(samples) or not sampled_inputs([name], optional=False) <= available:
            samples[name] = constant(NA, len(samples))
        elif isinstance(provider, Computed):
            resolve(samples, provider.inputs, available, context, lookup)
            samples[name] = provider.derive(samples, context)
        elif isinstance(provider, Named) and lookup:
            resolve(samples, provider.inputs, available, context, lookup)
            samples[name] = _look_up(provider, samples, lookup)
        else:
            raise LookupError(f"nothing provided the field {name}")

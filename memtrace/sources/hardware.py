"""The planner of the hardware source: loads and stores sampled by Intel PEBS, AMD IBS or POWER.

Events are configured from sysfs, as `perf mem` does it. Planning has three steps: select the PMU
events that the options ask for, encode each as a perf_event_attr, and list the corrections that
bpf/hardware.c must apply for this PMU.
"""

from dataclasses import dataclass, replace

from memtrace.kernel.bpf import features
from memtrace.kernel.perf.perf_event import READ_TIMES
from memtrace.kernel.perf.pmu import Pmu, all_pmus, parse_number
from memtrace.model.errors import UsageError, unknown_name
from memtrace.model.fields import sample_type
from memtrace.model.perf.attr import PRECISE_SHIFT, Attr, Flag
from memtrace.model.perf.datasrc import LOAD, STORE
from memtrace.model.sources import PAGE_FIELDS, Source
from memtrace.model.stream import Event
from memtrace.sources.plan import Plan, Sampling, SourceUnavailable, Trigger
from memtrace.sources.spelling import EventSpec, parse_events

DEFAULT_FREQ, DEFAULT_LDLAT = 4000, 30  # as in perf mem
_LOWEST_LDLAT = 3
# precise_ip=3 would require a counter that Sapphire Rapids and Alder Lake do not allow for loads.
_DEFAULT_PRECISE_IP = 2
_IBS, _AUX_EVENT = "ibs_op", "mem-loads-aux"
_IBS_LOWEST_PERIOD = 0x90
_ALIAS_BY_OP = {"load": "mem-loads", "store": "mem-stores"}
_OPS_BY_ALIAS = {
    **dict.fromkeys(("mem-loads", "ldlat-loads"), ("load",)),
    **dict.fromkeys(("mem-stores", "ldlat-stores"), ("store",)),
    "mem-ldst": ("load", "store"),
}
# The sample's weight has room for these two latencies as well. Drivers leave garbage in those that
# the CPU does not measure, so the table says how many are valid for each microarchitecture.
_EXTRA_LATENCIES = ("ins_lat", "retire_lat")
_EXTRA_LATENCY_COUNTS = {
    **dict.fromkeys(("", "nehalem", "westmere", "sandybridge", "ivybridge", "haswell"), 0),
    **dict.fromkeys(("broadwell", "skylake", "icelake", "power8", "power9"), 0),
    **dict.fromkeys(("sapphire_rapids", "alderlake_hybrid", "gracemont"), 1),
}
_HINT = "use -e timer or -e faults"
# The #defines with which bpf/hardware.c makes up for a PMU or its driver, all turned off.
NO_CORRECTIONS: dict[str, int | str] = {
    "ONLY_OPS": 0,  # Keep only these ops. A sample that is no load or store is not_memory.
    "ONLY_USER": False,
    "ONLY_KERNEL": False,
    "LOAD_LATENCY_OVER": 0,  # --ldlat
    "IS_STORE_EVENT(event)": False,  # The event samples only stores, whatever data_src says.
    "IP_IN_SAMPLE_DATA": False,  # The sampled ip is in perf_sample_data, not in pt_regs.
}
_IBS_LDLAT_NOTE = (
    "on Zen 5 the ldlat term also drops every load that hits a cache, however slow; "
    "--ldlat keeps those"
)
_POWER_SKID_NOTE = (
    "before Linux 6.3, BPF is not given POWER's sampled instruction: ip and sym are those of the "
    "interrupt, which comes later"
)


@dataclass(frozen=True)
class _PmuEvent:
    """An event on one PMU, before it is encoded as a perf_event_attr."""

    name: str
    pmu: Pmu
    terms: dict[str, int]
    sampling: Sampling  # the options, overridden by the event's own terms and modifiers
    precise: int = _DEFAULT_PRECISE_IP


def _why_unavailable(pmus: dict[str, Pmu], ops: frozenset[str]) -> str:
    """Explain why no PMU here can sample `ops`, and what the user can do instead."""
    cores = [pmu for name, pmu in pmus.items() if name.startswith(("cpu", "armv"))]
    if any(name.startswith("arm_spe") for name in pmus):
        return (
            "this CPU samples memory with Arm SPE, whose records go to a trace buffer that BPF "
            "never sees; use perf mem for SPE, or -e faults"
        )
    if not cores:
        return (
            "no PMU is visible here, as in most virtual machines; run on bare metal or in a guest "
            f"that is given PEBS, or {_HINT}"
        )
    if any(pmu.max_precise and "mem-loads" in pmu.events for pmu in cores) and "load" not in ops:
        return "this CPU can sample loads but not stores; use -t load, or -e timer"
    return (
        "the PMU here has no memory sampling (PEBS, IBS): a hypervisor or the firmware hides it, "
        f"or the CPU is newer than the kernel; run on bare metal with a recent kernel, or {_HINT}"
    )


def _default_events(pmus: dict[str, Pmu], sampling: Sampling) -> list[_PmuEvent]:
    """The events that `perf mem` would choose. Raises SourceUnavailable if there are none."""
    if _IBS in pmus:
        return [_PmuEvent(f"{_IBS}//", pmus[_IBS], {}, sampling)]
    choices = []
    for op in sorted(sampling.ops):
        event = _ALIAS_BY_OP[op]
        for pmu in pmus.values():
            if event not in pmu.events or pmu.max_precise == 0 or pmu.cpus == frozenset():
                continue
            terms, name = pmu.event(event), event
            if "ldlat" in terms:
                ldlat = DEFAULT_LDLAT if sampling.ldlat is None else sampling.ldlat
                terms["ldlat"] = max(ldlat, _LOWEST_LDLAT)
                name += f",ldlat={terms['ldlat']}"
            options = replace(sampling, ops=frozenset({op}))
            choices.append(_PmuEvent(f"{pmu.name}/{name}/", pmu, terms, options))
    if not choices:
        raise SourceUnavailable(_why_unavailable(pmus, sampling.ops))
    return choices


def _explicit_event(pmus: dict[str, Pmu], event: EventSpec, sampling: Sampling) -> _PmuEvent:
    """Resolve an event that was given as PMU/terms/, expanding any alias among the terms."""
    assert event.pmu
    if event.pmu.startswith("arm_spe") or event.pmu not in pmus:
        _default_events(pmus, sampling)  # This raises a better error if there is no usable PMU.
        raise SourceUnavailable(unknown_name("PMU", event.pmu, pmus))
    pmu, name = pmus[event.pmu], event.text
    if pmu.max_precise == 0:
        _default_events(pmus, sampling)
    alias_terms: dict[str, int] = {}
    given: dict[str, int] = {}
    for term, text in event.terms:
        if term == "name" and text:
            name = text
        elif text is None and term in pmu.events:
            alias_terms |= pmu.event(term)
        elif text is None and term in _ALIAS_BY_OP.values():
            _default_events(pmus, replace(sampling, ops=frozenset(_OPS_BY_ALIAS[term])))
            raise SourceUnavailable(
                f"{pmu.name} has no {term}; -e hardware picks this CPU's events"
            )
        else:
            given[term] = 1 if text is None else parse_number(term, text)
    if "ldlat" in alias_terms and sampling.ldlat is not None:
        alias_terms["ldlat"] = max(sampling.ldlat, _LOWEST_LDLAT)
    if "period" in given or "freq" in given:
        sampling = replace(sampling, period=given.pop("period", None), freq=given.pop("freq", None))
        if bool(sampling.period) == bool(sampling.freq):
            raise UsageError(f"{event.text!r} must have one of period and freq, above 0")
    # An explicit term overrides the alias's term of that name, in whichever order they were typed.
    terms = {term: value for term, value in alias_terms.items() if term not in given} | given
    return _PmuEvent(name, pmu, terms, sampling)


def _select_events(pmus: dict[str, Pmu], sampling: Sampling) -> list[_PmuEvent]:
    """The PMU events that -e and -t ask for."""
    if sampling.event in ("auto", "hardware"):
        return _default_events(pmus, sampling)
    choices: list[_PmuEvent] = []
    for event in parse_events(sampling.event):
        if (_AUX_EVENT, None) in event.terms:
            continue  # _core_trigger adds this event wherever it is needed.
        options = sampling
        if {"u", "k"} & {*event.modifiers}:
            options = replace(options, user="u" in event.modifiers, kernel="k" in event.modifiers)
        if event.pmu:
            found = [_explicit_event(pmus, event, options)]
        elif (name := event.terms[0][0]) in _OPS_BY_ALIAS:
            if not (ops := sampling.ops & {*_OPS_BY_ALIAS[name]}):
                raise UsageError(f"-t leaves out all that {name} samples; drop -t")
            found = _default_events(pmus, replace(options, ops=ops))
        else:
            raise UsageError(unknown_name("hardware event", name, (*_OPS_BY_ALIAS, "PMU/terms/")))
        for choice in found:
            choice = replace(choice, precise=event.modifiers.count("p") or _DEFAULT_PRECISE_IP)
            choices += [] if choice in choices else [choice]
    if not choices:
        raise UsageError(f"{sampling.event!r} samples nothing; try -e hardware")
    if len(choices) > 1 and any(choice.pmu.name == _IBS for choice in choices):
        raise UsageError("a CPU runs one IBS event at a time; -e hardware gives loads and stores")
    if len({choice.name for choice in choices}) < len(choices):
        raise UsageError(f"two events of {sampling.event!r} have one name; add name= terms")
    return choices


def _attr(choice: _PmuEvent, fields: frozenset[str]) -> Attr:
    config, config1, config2 = choice.pmu.encode(choice.terms)
    return Attr(
        choice.pmu.type,
        config=config,
        config1=config1,
        config2=config2,
        sample_period=choice.sampling.period or choice.sampling.freq or DEFAULT_FREQ,
        sample_type=sample_type(fields),
        read_format=READ_TIMES,
        flags=0 if choice.sampling.period else Flag.FREQ,
        wakeup_events=1,  # This disables large PEBS, whose batched records bypass BPF.
    )


def _core_trigger(index: int, choice: _PmuEvent, fields: frozenset[str]) -> Trigger:
    """The event for a core PMU. Where mem-loads-aux exists, it must lead mem-loads' group."""
    pmu, attr = choice.pmu, _attr(choice, fields)
    exclusions = choice.sampling.exclusions
    precise = min(choice.precise, pmu.max_precise or 0)
    attr = replace(attr, flags=attr.flags | exclusions | precise << PRECISE_SHIFT)
    leader = None
    if _AUX_EVENT in pmu.events and attr.config & 0xFFFF == pmu.encode(pmu.event("mem-loads"))[0]:
        leader = Attr(pmu.type, config=pmu.encode(pmu.event(_AUX_EVENT))[0], flags=exclusions)
    return Trigger(attr, index, pmu.cpus, leader)


def _ibs_trigger(choice: _PmuEvent, fields: frozenset[str]) -> Trigger:
    """The event for IBS, whose period must be a multiple of 16."""
    sampling = choice.sampling
    if not features.flags_sample_fields():  # Both appeared in Linux 6.1.
        raise SourceUnavailable(
            f"IBS gives data addresses only from Linux 6.1; upgrade, or {_HINT}"
        )
    if sampling.period and sampling.period < _IBS_LOWEST_PERIOD:
        raise UsageError(f"IBS needs a period of at least {_IBS_LOWEST_PERIOD}")
    rounded = replace(sampling, period=sampling.period and sampling.period & ~15)
    return Trigger(_attr(replace(choice, sampling=rounded), fields | {"data_src"}), 0)


def _ibs_defines(sampling: Sampling) -> dict[str, int]:
    """IBS samples every kind of op and supports no exclude bits, so BPF does the filtering."""
    ops = sum({"load": LOAD, "store": STORE}[op] for op in sampling.ops)
    return {"ONLY_OPS": ops, "ONLY_USER": not sampling.kernel, "ONLY_KERNEL": not sampling.user}


def _latency_count(pmu: Pmu) -> int:
    """How many of _EXTRA_LATENCIES the PMU measures. IBS has one: from tagging to retirement."""
    return 1 if pmu.name == _IBS else _EXTRA_LATENCY_COUNTS.get(pmu.generation, 2)


def _is_power(pmu: Pmu) -> bool:
    """Whether this is a POWER PMU: a core PMU without max_precise, which all x86 ones have.

    The PMU's name would be more direct, but only recent kernels report it.
    """
    return pmu.name == "cpu" and pmu.max_precise is None


def _samples_pebs_stores(choice: _PmuEvent) -> bool:
    """Whether the event is Intel's mem-stores, given either by name or by event and umask."""
    pmu = choice.pmu
    if not pmu.max_precise or "mem-stores" not in pmu.events:
        return False
    return pmu.encode(choice.terms)[0] & 0xFFFF == pmu.encode(pmu.event("mem-stores"))[0]


def _core_defines(choices: list[_PmuEvent]) -> dict[str, int | str]:
    """The corrections that BPF must apply to PEBS and POWER samples."""
    defines: dict[str, int | str] = {}
    stores = [index for index, choice in enumerate(choices) if _samples_pebs_stores(choice)]
    if stores:
        tests = " || ".join(f"(event) == {index:d}" for index in stores)
        defines["IS_STORE_EVENT(event)"] = f"({tests})"
    if _is_power(choices[0].pmu) and features.prepares_samples():
        defines["IP_IN_SAMPLE_DATA"] = True
    return defines


def _notes(choice: _PmuEvent) -> tuple[str, ...]:
    if choice.pmu.name == _IBS and choice.terms.get("ldlat"):
        return (_IBS_LDLAT_NOTE,)
    if _is_power(choice.pmu) and not features.prepares_samples():
        return (_POWER_SKID_NOTE,)
    return ()


def plan(source: Source, sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """Plan a load event and a store event for each kind of core, or one IBS event for both."""
    if sampling.ldlat is not None and "load" not in sampling.ops:
        raise UsageError("--ldlat is for loads; with -t store, use --filter 'weight > N'")
    choices = _select_events(all_pmus(), sampling)
    count = min(_latency_count(choice.pmu) for choice in choices)
    given = PAGE_FIELDS.union(source.fields, ["folio_size"]).difference(_EXTRA_LATENCIES[count:])
    # For a precise event, BPF can get a stack only if the attr asks for PERF_SAMPLE_CALLCHAIN.
    fields = wanted & (given | {"frames"})
    if fields & {"phys_addr", "page_size", "folio_size"}:
        fields |= {"addr"}  # IBS and the page walk both derive them from the address.
    if _is_power(choices[0].pmu):
        fields |= {"ip"}
    defines = dict(NO_CORRECTIONS)
    # Apply --ldlat in BPF if the PMU has no threshold. IBS's own is left unused, because it drops
    # all stores, and on Zen 5 all cache hits too.
    if sampling.ldlat and not any("ldlat" in choice.terms for choice in choices):
        defines["LOAD_LATENCY_OVER"] = sampling.ldlat
        fields |= {"data_src", "local_weight"}

    if choices[0].pmu.name == _IBS:
        triggers = [_ibs_trigger(choices[0], fields)]
        defines |= _ibs_defines(choices[0].sampling)
    else:
        triggers = [_core_trigger(index, choice, fields) for index, choice in enumerate(choices)]
        defines |= _core_defines(choices)
    unit = "cycles" if wanted & given & {"local_weight", *_EXTRA_LATENCIES} else None
    return Plan(
        source,
        [Event(c.name, unit, trigger.attr) for c, trigger in zip(choices, triggers, strict=True)],
        triggers,
        source.gives.difference(_EXTRA_LATENCIES[count:]),
        dict.fromkeys(_EXTRA_LATENCIES[count:], "this CPU does not measure it"),
        defines,
        filters_ops="/" in sampling.event and len(sampling.ops) == 1,
        notes=_notes(choices[0]),
    )

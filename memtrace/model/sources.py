"""The source table: the ways to sample memory accesses, which -e chooses among.

A row gives a source's events, the fields that it provides and what one of its samples means. The
reports, `record` and `doctor` read all that they know about a source from here.
"""

import re
from dataclasses import dataclass

from memtrace.model.fields import SAMPLED
from memtrace.model.perf.attr import SW_MAJOR_FAULTS, SW_MINOR_FAULTS, TYPE_SOFTWARE, Attr
from memtrace.model.program.allocations import BLOCK_FIELDS
from memtrace.model.program.runtimes import RUNTIME_FIELDS

# The fields that come from the page tables, read by the kernel or by our own page walk.
PAGE_FIELDS = frozenset({"phys_addr", "page_size", "code_page_size"})
_COMMON_FIELDS = PAGE_FIELDS.union(
    BLOCK_FIELDS,
    RUNTIME_FIELDS,
    ("frames", "folio_size"),
    (name for name in SAMPLED if SAMPLED[name].read),
)


@dataclass(frozen=True, kw_only=True)
class Source:
    """One source of samples. Its BPF code is bpf/NAME.c, which defines read_access()."""

    name: str
    meaning: str  # what a sample is, for the header of every report
    summary: str = ""  # the same in a few words, for `doctor`
    why_none: str = "the event did not occur"  # the likely reason for a run with no samples
    fields: tuple[str, ...] = ()  # the fields that its read_access() sets
    attrs: tuple[Attr, ...] = ()  # its perf events, if they are the same on every machine
    planner: str = "sources.software.plan"  # the function that turns the options into a Plan

    spellings: str = ""  # a regular expression for the other -e values that select it
    spelling_help: str = ""
    example: str = ""  # a sample -e value, if its name alone is not a valid one
    is_automatic: bool = False  # without -e, the first such source that works is used
    self_test: str = ""  # the job of doctor/workload.py that checks it

    shares_of: str = "accesses"  # the quantity that its samples are proportional to
    weight_meaning: str = "weight"
    weight_is_latency: bool = True  # If not, a mean or a histogram of it is meaningless.
    weight_is_exact: bool = False  # It has few values, so the report has a row for each.
    uses_pmu: bool = False  # It gives cache levels and takes --ldlat. A hypervisor may hide it.
    # BPF computes the address, so it must walk the page tables too.
    finds_own_address: bool = False
    shows_faults: bool = False  # A sample is a page's first touch, and says nothing of later use.

    @property
    def gives(self) -> frozenset[str]:
        """All the sampled fields that it can provide."""
        return _COMMON_FIELDS.union(self.fields)

    @property
    def has_probes(self) -> bool:
        """Whether it can time memory reads of its own, to estimate the wait for memory."""
        return "probe" in self.fields

    def is_selected_by(self, event: str) -> bool:
        """Whether `-e event` selects this source."""
        is_its_name = event == self.name and not self.example
        return is_its_name or bool(self.spellings and re.match(self.spellings, event))


_TABLE = (
    Source(
        name="hardware",
        meaning="A sample is a load or store that the CPU picked.",
        summary="loads and stores, with their latency",
        why_none="the target made no access that qualifies; is it idle, or --ldlat too high?",
        fields=("addr", "data_src", "local_weight", "ins_lat", "retire_lat", "txn"),
        planner="sources.hardware.plan",
        spellings=r"(?!mem:)(mem-|ldlat-|.*/)",
        spelling_help="PMU/terms/",
        is_automatic=True,
        self_test="stall",
        weight_is_exact=True,
        uses_pmu=True,
    ),
    Source(
        name="timer",
        meaning="A sample is time spent at an access: shares are shares of time, not of accesses.",
        summary="time spent at each access",
        why_none="the target did not run; it may be idle, so put it under load or sample longer",
        fields=(
            *("addr", "data_src", "local_weight", "attribution_code"),
            *("probe", "probe_addr", "thread_samples", "code_place", "loop_shape"),
            *("calibration_low", "calibration_high"),
            *("footprint", "access_traits", "address_origin", "slowdowns", "pattern_code"),
        ),
        planner="timer.plan.plan",
        is_automatic=True,
        self_test="stall",
        shares_of="time",
        weight_meaning="time at accesses",
        weight_is_latency=False,
        finds_own_address=True,
    ),
    Source(
        name="faults",
        meaning="A sample is a page fault: pages that are already mapped do not show.",
        summary="page faults, with their duration",
        why_none="the target had no page faults; a warmed-up program has few, so try -e timer",
        fields=("addr", "local_weight"),
        # These two fire after the fault has been handled, when the new page is known.
        attrs=tuple(Attr(TYPE_SOFTWARE, config=c) for c in (SW_MINOR_FAULTS, SW_MAJOR_FAULTS)),
        planner="sources.faults.plan",
        is_automatic=True,
        self_test="touch",
        shares_of="faults",
        weight_meaning="time in faults",
        shows_faults=True,
    ),
    Source(
        name="watchpoint",
        meaning="A sample is an access to the watched address.",
        summary="each access to one address (-e mem:ADDR)",
        why_none="nothing accessed the address; with ASLR it changes from run to run",
        fields=("addr",),
        planner="sources.watchpoint.plan",
        spellings="mem:",
        spelling_help="mem:ADDR[/LEN][:w|rw]",
        example="mem:0x1000",
        self_test="write",
        weight_is_exact=True,
    ),
)

SOURCES = {source.name: source for source in _TABLE}
# The pseudo-source of a perf recording whose event is none of the above.
OTHER_EVENT = Source(
    name="",
    meaning="A sample is an occurrence of the event, which need not be a memory access.",
    weight_is_exact=True,
)

if _unprovided := set(SAMPLED).difference(*(source.gives for source in _TABLE)):
    raise TypeError(
        f"the field {min(_unprovided)} has no provider: no `read`, and no source lists it"
    )


def event_choices() -> list[str]:
    """The values that -e accepts, for help and error messages."""
    names = [source.name for source in _TABLE if not source.example]
    return ["auto", *names, *(source.spelling_help for source in _TABLE if source.spelling_help)]

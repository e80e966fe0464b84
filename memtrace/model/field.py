"""The types of the field table in fields.py: a `Field`, and the three kinds of provider for it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto

from memtrace.model.machine.topology import Topology
from memtrace.model.samples import Column, Samples


class Kind(Enum):
    """How the integers in a column are interpreted."""

    NUMBER = auto()
    ADDRESS = auto()
    SIZE = auto()
    FLAG = auto()
    TEXT = auto()  # a code in LABELS
    NAME = auto()  # TEXT that comes from the target; N/A is shown as [unknown]
    PATH = auto()  # a NAME that tables shorten to its last component
    STACK = auto()  # a code in SYMBOLIZED_STACKS

    @property
    def is_name(self) -> bool:
        """Whether the values are names from the target, which can have any length and content."""
        return self in (Kind.NAME, Kind.PATH, Kind.STACK)

    @property
    def is_text(self) -> bool:
        """Whether the integers are codes of interned values."""
        return self.is_name or self is Kind.TEXT


@dataclass(frozen=True)
class Context:
    """The inputs of `Computed` fields other than columns."""

    topology: Topology = field(default_factory=Topology)
    bucket: int = 0  # the unit of `page` and `phys_page` in bytes, or 0 for the real page size


@dataclass(frozen=True)
class Sampled:
    """A field that the BPF program reads into the `struct sample` member of the same name."""

    read: str = ""  # a C expression; if it is empty, only sources that list the field set it
    bit: int = 0  # its sample_type bit; if it is 0, recordings store the field in the raw data
    option: str | None = ""  # the `record` option that stores it; "" for always, None for never
    perf_option: str = ""  # the `perf record` option that stores it, if we need none


@dataclass(frozen=True)
class Computed:
    """A field that is a function of other fields."""

    derive: Callable[[Samples, Context], Column]
    inputs: tuple[str, ...]
    c: tuple[str, ...] = ()  # the equivalent in C; without it, BPF counts by the inputs instead
    optional: tuple[str, ...] = ()  # inputs that are used if they are available


@dataclass(frozen=True)
class Named:
    """A field that is looked up in the state of the process at the time of each sample."""

    function: str  # its dotted path under memtrace; it takes a batch's lookup and returns a column
    inputs: tuple[str, ...]
    c: tuple[str, ...] = ()  # if BPF can read the name itself, an expression for each 8 bytes
    optional: tuple[str, ...] = ()
    reads_files: bool = False  # whether it needs the contents of the mapped binaries
    # An optional input and a function's path. If some row has that input, the function is called
    # with the lookup and the usual provider, and answers in its place.
    overlay: tuple[str, str] | None = None


@dataclass(frozen=True)
class Field:
    """One column of `Samples`.

    A field that has a title is a *key*, which --by, --sort and --filter accept.
    """

    name: str
    provider: Sampled | Computed | Named
    title: str = ""
    kind: Kind = Kind.NUMBER
    help: str = ""
    _: KW_ONLY
    aliases: tuple[str, ...] = ()
    in_filters: bool = False  # Filters may use it even though it is not a key.
    in_python: bool = False  # Likewise for `memtrace.read` and `memtrace.sample`.
    filtered_as: str = ""  # the numeric field that a filter on this text field really compares
    words: dict[str, int] | None = None  # the symbolic values that a filter accepts
    is_bit_set: bool = False  # Those values are flags, and several can be set at once.
    normalise: Callable[[str], str] = str  # converts a name that the user typed to its stored form

    def __post_init__(self) -> None:
        if not isinstance(self.provider, Sampled | Computed | Named):
            raise TypeError(f"the field {self.name} has no provider")

    @property
    def inputs(self) -> tuple[str, ...]:
        """The fields that it requires."""
        return () if isinstance(self.provider, Sampled) else self.provider.inputs

    @property
    def optional(self) -> tuple[str, ...]:
        """The fields that it uses if they are available."""
        return () if isinstance(self.provider, Sampled) else self.provider.optional

    @property
    def c(self) -> tuple[str, ...]:
        """A C expression over `struct sample *s` for each 64-bit word; none if BPF lacks it."""
        return (f"s->{self.name}",) if isinstance(self.provider, Sampled) else self.provider.c

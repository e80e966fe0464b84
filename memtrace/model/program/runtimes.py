"""What a language runtime, such as CPython or HotSpot, says about a sample.

The `runtime_code` column holds codes in RUNTIME_CODE, and `runtime_data` codes in RUNTIME_DATA.
Both are N/A for a native program. The values hold only names, so they outlive the process.
"""

from typing import NamedTuple

import numpy as np

from memtrace.model.samples import NA, Samples
from memtrace.model.text import EVICTABLE, Interner

RUNTIME_FIELDS = frozenset({"runtime_code", "runtime_data"})


class RuntimeFrame(NamedTuple):
    """One call of a function of the language."""

    function: str
    file: str  # empty if it is unknown
    line: int  # 0 if it is unknown
    is_app: bool  # whether it is the program's own code, and not a library's
    is_entry: bool = False  # whether it is the outermost frame of one call of the evaluator


class RuntimeCode(NamedTuple):
    """The code that was running. Without -g, the frames may end at the first that `is_app`."""

    frames: tuple[RuntimeFrame, ...]  # innermost first
    symbol: str = ""  # the name of the machine code, if the runtime generated it
    evaluator: str = ""  # the native function that interprets the frames, if there is one
    is_cut: bool = False  # whether the stack has more frames than these

    @property
    def app_frame(self) -> RuntimeFrame | None:
        """The innermost frame in the program's own code, or else the innermost with a line."""
        own = (frame for frame in self.frames if frame.is_app)
        return next(own, None) or next((frame for frame in self.frames if frame.line), None)


class RuntimeData(NamedTuple):
    """The place in an object that was accessed."""

    layout: int  # a code in LAYOUTS
    offset: int  # In an array, this is the offset within the first item.


RUNTIME_CODE: Interner[RuntimeCode] = Interner()
RUNTIME_DATA: Interner[RuntimeData] = Interner()
EVICTABLE.extend((RUNTIME_CODE, RUNTIME_DATA))


def with_runtime_lines(samples: Samples) -> Samples:
    """Replace `srcline` with the Python or Java line, in the rows that have one."""
    own = samples.get("runtime_line")
    return Samples(samples.columns | {"srcline": np.where(own == NA, samples["srcline"], own)})

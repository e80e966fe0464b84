"""Mapping amounts to shaded characters on a logarithmic scale, for heat maps in a terminal."""

import numpy as np
from numpy.typing import NDArray

SHADES = "·░▒▓█"
PLAIN_SHADES = " .:*#"
STEP = 4  # the ratio between the upper bounds of consecutive shades


def bounds(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
    """The upper bound of each shade except the first and the last."""
    return np.float64(amounts.max(initial=0)) / STEP ** np.arange(len(SHADES) - 2, 0, -1)


def levels(amounts: NDArray[np.float64]) -> NDArray[np.intp]:
    """Each amount's index in SHADES: 0 for none, and the last for over a quarter of the maximum."""
    return np.searchsorted([0, *bounds(amounts)], amounts)

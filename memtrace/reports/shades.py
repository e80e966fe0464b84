"""Amounts as shades, for heat maps in a terminal."""

import numpy as np
from numpy.typing import NDArray

SHADES = "·░▒▓█"
PLAIN_SHADES = " .:*#"
STEP = 4  # each shade stands for this many times the one before


def bounds(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
    """The most that each shade but the first and the last stands for."""
    return np.float64(amounts.max(initial=0)) / STEP ** np.arange(len(SHADES) - 2, 0, -1)


def levels(amounts: NDArray[np.float64]) -> NDArray[np.intp]:
    """Positions in SHADES: 0 for nothing at all, and the last for over a quarter of the most."""
    return np.searchsorted([0, *bounds(amounts)], amounts)

"""Amounts as shades, for heat maps in a terminal."""

import numpy as np
from numpy.typing import NDArray

SHADES = "·░▒▓█"
PLAIN_SHADES = " .:*#"
STEP = 4  # each shade stands for this many times the one before


def levels(amounts: NDArray[np.float64]) -> NDArray[np.intp]:
    """Positions in SHADES: 0 for nothing at all, and the last for over a quarter of the most."""
    bounds = amounts.max(initial=0) / STEP ** np.arange(len(SHADES) - 2, 0, -1)
    return np.searchsorted([0, *bounds], amounts)

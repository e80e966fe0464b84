"""The page's heat maps. This module gives heatmap.js the cells, and the script draws them."""

import numpy as np

from memtrace.analysis.heatmap.bands import Band
from memtrace.render.heatmap import band_label
from memtrace.render.html.markup import data_attribute

HEIGHT = 2048  # rows, enough for zooming in


def figure(bands: list[Band], step: int) -> str:
    """One event's map, whose slices of time are `step` nanoseconds long."""
    counts = np.concatenate([band.counts for band in bands])
    cells = np.column_stack([*counts.nonzero(), counts[counts > 0]]).astype(np.int64)
    listed = [
        {
            "label": band_label(band),
            "start": band.start and hex(band.start),
            "size": band.row_size,
            "rows": len(band.counts),
        }
        for band in bands
    ]
    data = {
        "bands": listed,
        "slices": counts.shape[1],
        "step": step,
        "cells": cells.ravel().tolist(),
    }
    return f'<figure class="map" {data_attribute("map", data)}></figure>'

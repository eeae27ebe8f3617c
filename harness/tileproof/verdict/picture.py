"""A failure's errors as plain data, for the report's page to draw."""

from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.scalars.rounding import ulp
from tileproof.verdict.causes import Evidence
from tileproof.verdict.diagnosis import wrong_by_cell

_ROWS, _COLUMNS = 24, 48
_BIN_EDGES = 4.0 ** np.arange(13)


def picture(evidence: Evidence, unwritten: Array | None) -> dict[str, Any]:
    """Returns the data for the report's plots: the percentage of wrong elements by tile, and a histogram in ULP."""
    comparison, grid = evidence.comparison, evidence.grid
    mask = unwritten if comparison.wrong is None else comparison.wrong
    assert mask is not None
    if grid:
        counts, volumes = grid.count(mask), grid.volumes()
    else:
        counts = np.atleast_2d(mask.reshape(comparison.actual.shape))
        counts = counts.reshape(-1, *counts.shape[-2:]).sum(0, dtype=np.int32)
        volumes = np.broadcast_to(np.int32(mask.size // counts.size), counts.shape)
    wrong, every = wrong_by_cell(counts, volumes, _ROWS, _COLUMNS)
    made = {"cells": np.ceil(100 * wrong / every).astype(int).tolist(), "tiled": bool(grid)}
    if comparison.wrong is not None:
        with np.errstate(all="ignore"):
            ulps = np.abs(evidence.error) / (ulp(evidence.g, evidence.dtype) if evidence.dtype.is_float else 1)
        bins = np.where(np.isfinite(ulps), np.searchsorted(_BIN_EDGES, ulps), len(_BIN_EDGES) + 1)
        made["histogram"] = np.bincount(bins, minlength=len(_BIN_EDGES) + 2).tolist()
    return made

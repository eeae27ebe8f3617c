"""The text that describes where and how an output is wrong."""

from collections.abc import Mapping, Sequence

import numpy as np

from tileproof.kernel.grid import Grid
from tileproof.scalars.dtypes import Array, Shape, as_dtype
from tileproof.verdict.causes import CAUSES, Evidence
from tileproof.verdict.region import Region

_MAP_ROWS, _MAP_COLUMNS = 10, 48


def describe_unwritten(region: Region) -> str:
    return f"{region.size:,} of {region.mask.size:,} elements were never written, {region}"


def describe_misses(evidence: Evidence, region: Region) -> list[str]:
    wrong, grid = region.mask, evidence.grid
    rows = [_worst_element(evidence, at) for at in range(len(evidence.comparison.worst))]
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = ["  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]
    count = f"{region.size:,} of {wrong.size:,} elements are wrong, {region}"
    return [count, *table, *(_tile_map(grid, wrong) if grid else [])]


def describe_causes(causes: Sequence[str], tested: Mapping[str, str]) -> str:
    """Returns a "likely cause" line for each cause. A description in `tested` replaces that cause's usual one."""
    if not causes:
        return "likely cause: not clear"
    return "\n".join(f"likely cause: {cause} ({tested.get(cause) or CAUSES[cause]})" for cause in causes)


def _worst_element(evidence: Evidence, rank: int) -> dict[str, str]:
    miss, actual, leniency = evidence.comparison.worst[rank], evidence.comparison.actual, evidence.leniency
    index = np.unravel_index(miss.position, actual.shape) if actual.ndim else ()
    row = {"index": _listed(index)}
    if evidence.grid:
        row["tile"] = _listed(evidence.grid.tile_of(miss.position))
    if leniency:
        lined_up = leniency.call.lined_up(leniency.inputs, leniency.output)
        row |= {f"input {name}": _number(np.broadcast_to(x, actual.shape)[index]) for name, x in lined_up.items()}
        terms = leniency.budget.terms(leniency.problem, tuple(np.array([at]) for at in index))
        if terms is not None and terms.size and not lined_up:
            row["terms"] = f"{terms.size} in [{terms.min():.3g}, {terms.max():.3g}]"
    row |= {"expected": _number(miss.expected), "actual": _number(actual[index])}
    return row | {"allowed": f"±{miss.slack if miss.slack < np.inf else 0:.2g}", "ULP off": f"{miss.ulps:.3g}"}


def _tile_map(grid: Grid, wrong: Array) -> list[str]:
    counts, volumes = grid.count(wrong), grid.volumes()
    if counts.size == 1:
        return []
    title = f"{np.count_nonzero(counts):,} of {counts.size:,} tiles (. right, x partly wrong, # all wrong):"
    hit, every = wrong_by_cell(counts, volumes, _MAP_ROWS, _MAP_COLUMNS)
    return [title, *("  " + "".join(row) for row in np.where(hit == 0, ".", np.where(hit == every, "#", "x")))]


def wrong_by_cell(counts: Array, volumes: Array, rows: int, columns: int) -> list[Array]:
    """Returns `counts` and `volumes` summed into maps of at most `rows` by `columns`, over their last two axes."""
    merged = []
    for layer in (counts, volumes):
        layer = layer.sum(tuple(range(layer.ndim - 2))) if layer.ndim > 2 else np.atleast_2d(layer)
        layer = layer.T if layer.shape[1] == 1 else layer
        for axis, most in ((1, columns), (0, rows)):
            starts = np.arange(0, layer.shape[axis], -(-layer.shape[axis] // most))
            layer = np.add.reduceat(layer, starts, axis, dtype=np.int64)
        merged.append(layer)
    return merged


def _listed(index: Shape | tuple[np.intp, ...]) -> str:
    return f"[{', '.join(map(str, index))}]"


def _number(value: np.generic) -> str:
    return f"{float(value):.9g}" if as_dtype(value.dtype).is_float else str(value)

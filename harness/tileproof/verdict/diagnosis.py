"""Saying where an output is wrong."""

import numpy as np

from tileproof.scalars.dtypes import Array, Shape, dtype
from tileproof.verdict.comparison import Comparison


def describe_unwritten(mask: Array) -> str:
    return f"{np.count_nonzero(mask):,} of {mask.size:,} elements were never written, {_extent(mask)}"


def describe_misses(comparison: Comparison) -> str:
    actual, wrong = comparison.actual, comparison.wrong
    assert wrong is not None
    rows = [("index", "expected", "actual", "allowed", "ULP off")]
    for miss in comparison.worst:
        got = actual.reshape(-1)[miss.position]
        index = _index(miss.position, actual.shape)
        rows.append((index, _number(miss.expected), _number(got), f"±{miss.slack:.2g}", f"{miss.ulps:.3g}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    count = f"{np.count_nonzero(wrong):,} of {actual.size:,} elements are wrong"
    return "\n".join([f"{count}, {_extent(wrong.reshape(actual.shape))}", *table])


def _extent(mask: Array) -> str:
    """The smallest box that holds the mask."""
    spans = []
    for axis in range(mask.ndim):
        hit = np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
        spans.append(f"{hit[0]}:{hit[-1] + 1}" if len(hit) > 1 else str(hit[0]))
    return f"within [{', '.join(spans)}]"


def _index(position: int, shape: Shape) -> str:
    return f"[{', '.join(map(str, np.unravel_index(position, shape) if shape else ()))}]"


def _number(value: np.generic) -> str:
    return f"{float(value):.9g}" if dtype(value.dtype).is_float else str(value)

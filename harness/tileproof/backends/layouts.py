"""The ways in which a kernel's inputs may lie in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tileproof.scalars.dtypes import Shape

# Each layout in which an input is not contiguous, and the number of axes that it needs.
NOT_CONTIGUOUS = {"strided": 0, "sliced": 2, "transposed": 2, "permuted": 3}
OFFSET, ALIASED = "offset", "aliased"
_ROW_GAP = 32  # Sliced rows stay aligned, as those of a split QKV projection are.


class Placement(NamedTuple):
    """Where a tensor's elements lie, counted in elements. `span` includes the gaps between them."""

    offset: int
    strides: tuple[int, ...]
    span: int


def place(shape: Shape, layout: str = "", order: Sequence[int] = (), at: int = 0) -> Placement:
    """Returns the placement of input number `at`, whose axes usually lie in `order`, slowest first.

    "strided" leaves a gap after each element, and "sliced" after each row, with another length for each input.
    "transposed" swaps the two fastest axes, and "permuted" the two before the fastest. "offset" is unaligned.
    """
    axes, step = list(order or range(len(shape))), 2 if layout == "strided" else 1
    if layout in ("transposed", "permuted") and len(axes) >= (count := NOT_CONTIGUOUS[layout]):
        axes[-count], axes[1 - count] = axes[1 - count], axes[-count]
    lengths = [shape[axis] for axis in axes]
    if layout == "sliced" and len(axes) > 1:
        lengths[-1] += _ROW_GAP * (at + 1)
    strides = tuple(step * math.prod(lengths[axes.index(axis) + 1 :]) for axis in range(len(shape)))
    return Placement(int(layout == OFFSET), strides, step * math.prod(lengths))

"""Cutting a stage into batches of tiles.

A batch holds its tiles side by side along each axis, pad lanes included, so one numpy call serves them all.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tileproof.kernel.grid import tiles_along
from tileproof.kernel.program import Stage
from tileproof.scalars.dtypes import Array

# These count lanes of four bytes. A few live values of this size stay in the cache; a matmul is faster with more.
_BATCH_LANES = 1 << 18
_PRODUCT_BATCH_LANES = 1 << 20


@dataclass(frozen=True)
class Lanes:
    """A run of tiles along one axis, which covers the positions from `start` to `stop`."""

    start: int
    stop: int
    tile: int
    count: int
    valid: slice | Array

    @property
    def padded(self) -> bool:
        return self.count != self.stop - self.start


def batches(stage: Stage) -> Iterator[tuple[Lanes, ...]]:
    axes = [tiles_along(stage, axis) for axis in range(len(stage.extent))]
    lanes = _PRODUCT_BATCH_LANES if stage.has_matmul else _BATCH_LANES
    lanes *= 4 // min(max(node.dtype.size for node in stage.nodes), 4)
    room = lanes // math.prod(tile for tile, _, _ in axes)
    room //= math.prod(max(len(axes[axis][1]), 1) for axis in stage.whole_axes)
    runs: list[list[Lanes]] = []
    for axis, (tile, starts, sizes) in reversed(list(enumerate(axes))):
        if axis in stage.whole_axes:
            runs.insert(0, [_run(tile, starts, sizes)])
            continue
        step = max(min(len(starts), room), 1)
        room = -(-room // step)
        cuts = range(0, len(starts), step)
        runs.insert(0, [_run(tile, starts[at : at + step], sizes[at : at + step]) for at in cuts])
    return itertools.product(*runs)


def _run(tile: int, starts: Array, sizes: Array) -> Lanes:
    if not len(starts):
        return Lanes(0, 0, tile, tile, slice(0))
    start, stop = int(starts[0]), int(starts[-1] + sizes[-1])
    only_the_last_is_ragged = starts[-1] - start == (len(starts) - 1) * tile
    valid = slice(stop - start) if only_the_last_is_ragged else np.flatnonzero(np.arange(tile) < sizes[:, None])
    return Lanes(start, stop, tile, len(starts) * tile, valid)

"""Where the tiles of a stage lie."""

import math
from dataclasses import dataclass

import numpy as np

from tileproof.kernel.program import Program, Stage
from tileproof.kernel.soc import align_up
from tileproof.kernel.tiling import block_elements
from tileproof.scalars.dtypes import Array, Shape


def tiles_along(stage: Stage, axis: int) -> tuple[int, Array, Array]:
    """The tile's size in lanes, and the start and valid size of each tile."""
    view = stage.view[axis]
    reduces_whole_blocks = axis in stage.whole_axes and axis == len(stage.extent) - 1
    tile = min(stage.tile[axis], align_up(view, block_elements(stage)) if reduces_whole_blocks else view)
    within = np.arange(0, view, tile)
    starts = np.arange(stage.trips[axis])[:, None] * view + within
    sizes = np.minimum(np.minimum(tile, view - within), stage.extent[axis] - starts)
    return tile, starts[sizes > 0], sizes[sizes > 0]


@dataclass(frozen=True)
class Grid:
    """The tiles over an output of the folded shape `shape`: on each axis, their starts, and which are tails."""

    shape: Shape
    starts: tuple[Array, ...]
    tails: tuple[Array, ...]

    def tile_of(self, position: int) -> Shape:
        index = np.unravel_index(position, self.shape)
        return tuple(
            int(np.searchsorted(starts, at, "right")) - 1 for starts, at in zip(self.starts, index, strict=True)
        )

    def sizes(self, axis: int) -> Array:
        return np.diff(self.starts[axis], append=self.shape[axis])

    def count(self, mask: Array) -> Array:
        """How many elements of each tile the mask holds."""
        counts = mask.reshape(self.shape)
        for axis in reversed(range(len(self.shape))):
            counts = np.add.reduceat(counts, self.starts[axis], axis, dtype=np.int64)
        return counts

    def volumes(self) -> Array:
        return np.asarray(math.prod(np.ix_(*map(self.sizes, range(len(self.shape))))))

    def is_tail(self) -> Array:
        return np.asarray(sum(np.ix_(*(tails.astype(int) for tails in self.tails))) > 0)


def grid_of(program: Program, output: int) -> Grid | None:
    """The grid of the stage that writes most of this output in place."""
    buffer = program.located("output")[output]
    writers = [(stage, store) for stage in program.stages for store in stage.stores if store.window.buffer is buffer]
    writers = [(stage, store) for stage, store in writers if store.rows is None and all(store.value.shape)]
    if not writers:
        return None
    stage, store = max(writers, key=lambda writer: math.prod(writer[1].value.shape))
    all_starts, all_tails = [], []
    for axis, (size, offset) in enumerate(zip(store.value.shape, store.window.offset, strict=True)):
        tile, starts, sizes = tiles_along(stage, axis)
        if size == 1:  # the axis is reduced, or broadcast
            starts, sizes = np.array([0]), np.array([1])
        in_a_ragged_view = starts >= size - size % stage.view[axis]
        tails = ((sizes < tile) | in_a_ragged_view) & (len(starts) > 1)
        starts = starts + offset
        # What other stages write before and after counts as one more tile on each side.
        before, after = [0] * (offset > 0), [offset + size] * (offset + size < store.window.shape[axis])
        all_starts.append(np.array([*before, *starts, *after]))
        all_tails.append(np.array([False] * len(before) + list(tails) + [False] * len(after)))
    return Grid(store.window.shape, tuple(all_starts), tuple(all_tails))

"""The positions of a stage's tiles."""

import math
from dataclasses import dataclass

import numpy as np

from tileproof.kernel.program import Program, Stage, Store
from tileproof.kernel.soc import align_up
from tileproof.scalars.dtypes import Array, Shape


def tiles_along(stage: Stage, axis: int) -> tuple[int, Array, Array]:
    """Returns, for one axis, the full size of a tile, the start of each tile, and how many elements each one holds."""
    view = stage.view[axis]
    reduces_whole_blocks = axis in stage.whole_axes and axis == len(stage.extent) - 1
    tile = min(stage.tile[axis], align_up(view, stage.block_elements) if reduces_whole_blocks else view)
    within = np.arange(0, view, tile)
    starts = np.arange(stage.trips[axis])[:, None] * view + within
    sizes = np.minimum(np.minimum(tile, view - within), stage.extent[axis] - starts)
    return tile, starts[sizes > 0], sizes[sizes > 0]


@dataclass(frozen=True)
class Grid:
    """The tiles that cover one output. `shape` is its folded shape, and `starts` has the tile starts on each axis."""

    shape: Shape
    starts: tuple[Array, ...]
    writers: tuple[tuple[Stage, Store], ...]

    def tile_of(self, position: int) -> Shape:
        index = np.unravel_index(position, self.shape)
        return tuple(
            int(np.searchsorted(starts, at, "right")) - 1 for starts, at in zip(self.starts, index, strict=True)
        )

    def sizes(self, axis: int) -> Array:
        return np.diff(self.starts[axis], append=self.shape[axis])

    def count(self, mask: Array) -> Array:
        """Returns, for each tile, the number of its elements where `mask` is true."""
        counts = mask.reshape(self.shape)
        for axis in reversed(range(len(self.shape))):
            counts = np.add.reduceat(counts, self.starts[axis], axis, dtype=np.int64)
        return counts

    def volumes(self) -> Array:
        return np.asarray(math.prod(np.ix_(*map(self.sizes, range(len(self.shape))))))

    def tail_mask(self) -> Array:
        """Returns a mask of the elements that lie in a tail: a tile or view that is smaller than its full size."""
        mask = np.zeros(self.shape, bool)
        for stage, store in self.writers:
            sizes = store.value.shape
            box = mask[tuple(slice(at, at + size) for at, size in zip(store.window.offset, sizes, strict=True))]
            for axis, size in enumerate(sizes):
                tile, starts, valid = tiles_along(stage, axis)
                if size > 1 and len(starts) > 1:
                    tails = (valid < tile) | (starts >= size - size % stage.view[axis])
                    np.moveaxis(box, axis, 0)[np.repeat(tails, valid)] = True
        return mask


def grid_of(program: Program, output: int) -> Grid | None:
    """Returns the tile grid of the stage that writes most of this output, not counting scatters, or None."""
    buffer = program.located("output")[output]
    writers = [(stage, store) for stage in program.stages for store in stage.stores if store.window.buffer is buffer]
    writers = [(stage, store) for stage, store in writers if store.rows is None and all(store.value.shape)]
    if not writers:
        return None
    stage, store = max(writers, key=lambda writer: math.prod(writer[1].value.shape))
    starts = []
    for axis, (size, offset) in enumerate(zip(store.value.shape, store.window.offset, strict=True)):
        tile_starts = [0] if size == 1 else tiles_along(stage, axis)[1]
        # What other stages write before and after counts as one more tile on each side.
        edges = np.unique([0, *(start + offset for start in tile_starts), offset + size])
        starts.append(edges[edges < store.window.shape[axis]])
    alike = tuple(writer for writer in writers if writer[1].window.shape == store.window.shape)
    return Grid(store.window.shape, tuple(starts), alike)

"""The five ways to lay a body over tiles."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tileproof.errors import BadInput, TilingError
from tileproof.kernel import tiles
from tileproof.kernel.folding import Folding, fold
from tileproof.kernel.program import Expand, Load, Matmul, Node, Stage, Store, Take
from tileproof.kernel.soc import align_up
from tileproof.kernel.tiles import Tile
from tileproof.kernel.tiling import CUBE_TILE, Tiling
from tileproof.kernel.tracing import Tensor, current_trace
from tileproof.scalars.dtypes import INT32, Array, Shape, format_shape
from tileproof.scalars.element import Element

Body: TypeAlias = Callable[..., Any]


def map(body: Body, *operands: Tensor | Element) -> Any:
    """Tiles the output, with broadcasting. `body` takes a tile of each operand, and returns one or more."""
    return _over_tiles("map", body, operands, None)


def rows(body: Body, *operands: Tensor | Element, axis: Sequence[int]) -> Any:
    """As `map`, and `body` may reduce along `axis`. A result that stays reduced has size 1 there."""
    return _over_tiles("rows", body, operands, tuple(axis))


def contraction(left: Tensor, right: Tensor, epilogue: Body = lambda product: product) -> Tensor:
    """Multiplies two matrices on the cube unit. `epilogue` takes the fp32 or int32 accumulator's tile.

    Its tile is (m, k, n) or (m, n), and its view is (m, n).
    """
    trace = current_trace()
    extent, depth = (left.shape[0], right.shape[1]), left.shape[1]
    tile = trace.tiling.tile
    if tile and len(tile) not in (2, 3):
        raise TilingError(f"a matrix product's tile is MxKxN or MxN, not {format_shape(tile)}")
    depth_tile = tile[1] if tile and len(tile) == 3 else min(CUBE_TILE, align_up(max(depth, 1), 32))
    accumulator = left.dtype.accumulator if left.dtype.is_float else INT32
    product = Matmul(accumulator, extent, left.window(left.shape), right.window(right.shape), depth_tile)
    value = epilogue(Tile(product)).node
    result = trace.allocate("product", "scratch", value.dtype, extent)
    tiling = fold(extent, range(2)).tiling(Tiling(trace.tiling.view, tile and (tile[0], tile[-1])))
    trace.add(Stage("contraction", extent, (Store(result.window(extent), value),)), tiling)
    return result


def move(source: Tensor, index: Sequence[Array], fill: Element | None = None) -> Tensor:
    """Tiles the output, reading through an index map: `index[axis][position]` is where to read.

    A run of -1 at either end of an axis stands for `fill`.
    """
    trace = current_trace()
    shape = tuple(len(positions) for positions in index)
    kept = [np.array_equal(at, np.arange(size)) for at, size in zip(index, source.shape, strict=True)]
    folding = fold(shape, [None if same else axis for axis, same in enumerate(kept)])
    folded_index = [_fold_index(index, source.shape, group) for group in folding.groups]
    result = trace.allocate("moved", "scratch", source.dtype, shape)
    tiling = folding.tiling(trace.tiling)

    def write(name: str, region: Sequence[range], value: Node) -> None:
        window = result.window(folding.shape(shape), tuple(span.start for span in region))
        if math.prod(value.shape):
            trace.add(Stage(name, value.shape, (Store(window, value),)), tiling)

    inner = [_filled_between(positions) for positions in folded_index]
    inner_index = [at[span.start : span.stop] for at, span in zip(folded_index, inner, strict=True)]
    if all(inner):
        write("move", inner, _read(source, folding, inner_index))
    # The borders are written apart from the middle, so that no two stages write one element.
    for region in _borders(folding.shape(shape), inner):
        if fill is None:
            raise BadInput("an index map with -1 needs a fill value")
        value = tiles.scalar(fill, source.dtype, len(region))
        write("fill", region, Expand(source.dtype, tuple(len(span) for span in region), args=(value,)))
    return result


def scatter(data: Tensor, updates: Tensor, indices: Tensor, row_of: Body) -> Tensor:
    """Tiles the updates: a copy of the matrix `data`, with each row of `updates` written over one of its rows.

    `row_of` takes a tile of each column of the matrix `indices`, and returns the rows to write.
    """
    trace = current_trace()
    result: Tensor = map(lambda tile: tile, data)
    count, depth = indices.shape
    columns = [Load(indices.dtype, (count, 1), indices.window(indices.shape, (0, at))) for at in range(depth)]
    target = row_of(*(Tile(column) for column in columns)).node
    value = Load(updates.dtype, updates.shape, updates.window(updates.shape))
    # PyPTO's index_put_ takes whole rows, so only the number of updates is cut into views and tiles.
    asked = fold(updates.shape, range(2)).tiling(trace.tiling)
    width = align_up(max(updates.shape[1], 1), 32)
    tiling = Tiling(asked.view and (asked.view[0], -1), asked.tile and (asked.tile[0], width))
    if updates.size:
        trace.add(Stage("scatter", updates.shape, (Store(result.window(data.shape), value, target),)), tiling)
    return result


def _over_tiles(
    name: str, body: Body, operands: Sequence[Tensor | Element], axes: tuple[int, ...] | None
) -> Tensor | tuple[Tensor, ...]:
    trace = current_trace()
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    logical = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    shapes = [(1,) * (len(logical) - tensor.ndim) + tensor.shape for tensor in tensors]
    reduced = [axis in (axes or ()) for axis in range(len(logical))]
    folding = fold(logical, list(zip(reduced, *([n == 1 for n in shape] for shape in shapes), strict=True)))
    extent = folding.shape(logical)
    row_axes = tuple(
        at for at, group in enumerate(folding.groups) if any(reduced[a] and logical[a] != 1 for a in group)
    )

    def load(operand: Tensor | Element) -> Node:
        if isinstance(operand, Element):
            return tiles.scalar(operand, operand.dtype, len(extent))
        return Load(operand.dtype, folding.shape(operand.shape), operand.window(folding.shape(operand.shape)))

    returned = body(*(Tile(load(operand), None if axes is None else row_axes) for operand in operands))
    results, stores = [], []
    for tile in returned if isinstance(returned, tuple) else (returned,):
        if not isinstance(tile, Tile):
            raise BadInput(f"a body must return tiles, not {type(tile).__name__}")
        stays_reduced = all(tile.node.shape[axis] == 1 for axis in row_axes)
        shape = tuple(1 if stays_reduced and gone else n for n, gone in zip(logical, reduced, strict=True))
        folded = folding.shape(shape)
        value = tile.node if tile.node.shape == folded else Expand(tile.dtype, folded, args=(tile.node,))
        results.append(trace.allocate(f"{value.stem}_all", "scratch", value.dtype, shape))
        stores.append(Store(results[-1].window(folded), value))
    trace.add(Stage(name, extent, tuple(stores)), folding.tiling(trace.tiling))
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _fold_index(index: Sequence[Array], source: Shape, group: tuple[int, ...]) -> Array:
    folded = np.zeros(1, np.int64)
    for axis in group:
        outer, inner = folded[:, None], np.asarray(index[axis])[None, :]
        folded = np.where((outer < 0) | (inner < 0), -1, outer * source[axis] + inner).reshape(-1)
    return folded


def _filled_between(positions: Array) -> range:
    read = np.flatnonzero(positions >= 0)
    span = range(int(read[0]), int(read[-1]) + 1) if read.size else range(0)
    if len(span) != read.size:
        raise BadInput("an index map may hold -1 only at the ends of an axis")
    return span


def _read(source: Tensor, folding: Folding, index: Sequence[Array]) -> Node:
    """A plain shifted load where every axis reads a run, else a lookup on the axes that don't."""
    shape = tuple(len(positions) for positions in index)
    runs = [bool(np.all(np.diff(positions) == 1)) for positions in index]
    offset = tuple(int(positions[0]) if run else 0 for positions, run in zip(index, runs, strict=True))
    window = source.window(folding.shape(source.shape), offset)
    if all(runs):
        return Load(source.dtype, shape, window)
    trace = current_trace()
    lookups = tuple(
        None if run else trace.allocate(f"index{axis}", "constant", INT32, at.shape, at.astype(np.int32)).buffer
        for axis, (at, run) in enumerate(zip(index, runs, strict=True))
    )
    return Take(source.dtype, shape, window, lookups)


def _borders(shape: Shape, inner: Sequence[range]) -> Iterator[list[range]]:
    """Disjoint boxes that cover `shape` less the box `inner`."""
    for axis, side in itertools.product(range(len(shape)), ("before", "after")):
        slab = range(inner[axis].start) if side == "before" else range(inner[axis].stop, shape[axis])
        region = [*inner[:axis], slab, *(range(size) for size in shape[axis + 1 :])]
        if all(region):
            yield region

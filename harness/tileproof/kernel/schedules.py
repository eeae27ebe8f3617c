"""The schedules that compute: map, rows and contraction."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tileproof.errors import BadInput, TilingError
from tileproof.kernel import tiles
from tileproof.kernel.folding import Folding, fold
from tileproof.kernel.program import Expand, Load, Matmul, Node, Scalar, Stage, Store
from tileproof.kernel.tiles import Tile
from tileproof.kernel.tiling import Tiling
from tileproof.kernel.tracing import Tensor, current_trace
from tileproof.scalars.dtypes import INT32, Array, Shape, as_dtype, format_shape
from tileproof.scalars.element import Element

Body: TypeAlias = Callable[..., Any]


def constant(name: str, values: Array) -> Tensor:
    """Returns a tensor of `values`, which are written into the kernel's source and so should be few."""
    return current_trace().allocate(name, "constant", as_dtype(values.dtype), values.shape, values)


def map(body: Body, *operands: Tensor | Element, shape: Shape = ()) -> Any:
    """Returns the tensor, or tuple of tensors, that `body` computes from one tile of each operand at a time.

    The operands are broadcast against each other and against `shape`.
    """
    return _over_tiles("map", body, operands, None, shape)


def rows(body: Body, *operands: Tensor | Element, axis: Sequence[int]) -> Any:
    """Returns the same as `map`, but `body` may also reduce along `axis`. A reduced result has size 1 on those axes."""
    return _over_tiles("rows", body, operands, tuple(axis))


def contraction(
    left: Tensor,
    right: Tensor,
    epilogue: Body = lambda product: product,
    *operands: Tensor | Element,
    transposed: tuple[bool, bool] = (False, False),
) -> Tensor:
    """Returns the matrix product, on the cube unit, with leading axes broadcast. The tile is (m, k, n) or (m, n).

    `epilogue` computes the result from a tile of the fp32 or int32 accumulator and a tile of each of `operands`.
    """
    trace = current_trace()
    (height, _), (_, width) = (x.shape[-2:][:: -1 if t else 1] for x, t in zip((left, right), transposed, strict=True))
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), height, width)
    tensors = [left, right, *(operand for operand in operands if isinstance(operand, Tensor))]
    spread = [[size == 1 for size in ((1,) * len(shape) + tensor.shape)[-len(shape) : -2]] for tensor in tensors]
    batches = fold(shape[:-2], list(zip(*spread, strict=True)), highest=1)
    folding = Folding(shape, (*filter(None, batches.groups), (len(shape) - 2,), (len(shape) - 1,)))
    extent, tile = folding.shape(shape), trace.tiling.tile
    if tile and len(tile) not in (2, 3):
        raise TilingError(f"the tile is {format_shape(tile)}, but a matrix product needs a tile of MxKxN or MxN")
    depth_tile = tile[1] if tile and len(tile) == 3 else 0
    accumulator = left.dtype.accumulator if left.dtype.is_float else INT32
    windows = (side.window(folding.shape(side.shape)) for side in (left, right))
    product = Matmul(accumulator, extent, next(windows), next(windows), depth_tile, transposed)
    value = epilogue(Tile(product), *(Tile(_load(operand, folding)) for operand in operands)).node
    result = trace.allocate("products", "scratch", value.dtype, shape)
    view = trace.tiling.view and trace.tiling.view[-2:]
    tiling = folding.tiling(Tiling(view, tile and (tile[0], tile[-1])))
    trace.stages.append(Stage("contraction", extent, (Store(result.window(extent), value),), tiling))
    return result


def _load(operand: Tensor | Element, folding: Folding) -> Node:
    if isinstance(operand, Element):
        return tiles.scalar(operand, operand.dtype, len(folding.groups))
    return Load(operand.dtype, folding.shape(operand.shape), operand.window(folding.shape(operand.shape)))


def _over_tiles(
    name: str, body: Body, operands: Sequence[Tensor | Element], axes: tuple[int, ...] | None, least: Shape = ()
) -> Tensor | tuple[Tensor, ...]:
    trace = current_trace()
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    logical = np.broadcast_shapes(least, *(tensor.shape for tensor in tensors))
    shapes = [(1,) * (len(logical) - tensor.ndim) + tensor.shape for tensor in tensors]
    reduced = [axis in (axes or ()) for axis in range(len(logical))]
    folding = fold(logical, list(zip(reduced, *([n == 1 for n in shape] for shape in shapes), strict=True)))
    extent = folding.shape(logical)
    row_axes = tuple(
        at for at, group in enumerate(folding.groups) if any(reduced[a] and logical[a] != 1 for a in group)
    )

    returned = body(*(Tile(_load(operand, folding), None if axes is None else row_axes) for operand in operands))
    results, stores = [], []
    for tile in returned if isinstance(returned, tuple) else (returned,):
        if not isinstance(tile, Tile):
            raise BadInput(f"the body of tl.{name} returned {type(tile).__name__}, but must return tiles")
        stays_reduced = all(tile.node.shape[axis] == 1 for axis in row_axes)
        shape = tuple(1 if stays_reduced and gone else n for n, gone in zip(logical, reduced, strict=True))
        folded = folding.shape(shape)
        value = tile.node
        if value.shape != folded or isinstance(value, Scalar):
            value = Expand(value.dtype, folded, args=(value,))
        results.append(trace.allocate(f"{value.stem}_all", "scratch", value.dtype, shape))
        stores.append(Store(results[-1].window(folded), value))
    trace.stages.append(Stage(name, extent, tuple(stores), folding.tiling(trace.tiling)))
    return tuple(results) if isinstance(returned, tuple) else results[0]

"""The schedules that only move elements: move, concat, transpose and scatter."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel import schedules, tiles
from tileproof.kernel.folding import Folding, fold
from tileproof.kernel.primitives import REDUCTIONS
from tileproof.kernel.program import Expand, Load, Node, Stage, Store, Swap, Take
from tileproof.kernel.tracing import Tensor, automatic_tiling, current_trace
from tileproof.scalars.dtypes import INT32, Array, Shape
from tileproof.scalars.element import Element


def move(source: Tensor, index: Sequence[Array | Tensor | None], fill: Element | None = None) -> Tensor:
    """Returns a tensor of elements picked from `source`: `index[axis][i]` is the position that element i reads.

    None keeps an axis as it is. An int32 Tensor gives positions that are known only when the kernel runs. An array may
    have -1s at either end, and the result holds `fill` there.
    """
    trace, axes = current_trace(), list(zip(index, source.shape, strict=True))
    shape = tuple(size if at is None else at.size for at, size in axes)
    dynamic = {axis: at for axis, at in enumerate(index) if isinstance(at, Tensor)}
    known = [at if isinstance(at, np.ndarray) else np.arange(size) for at, size in zip(index, shape, strict=True)]
    kept = [
        axis not in dynamic and np.array_equal(known[axis], np.arange(size)) for axis, size in enumerate(source.shape)
    ]
    folding = fold(
        tuple(max(size, 2) if axis in dynamic else size for axis, size in enumerate(shape)),
        [None if same else axis for axis, same in enumerate(kept)],
    )
    folded_index = [_fold_index(known, source.shape, group) for group in folding.groups]
    lookups = [next((dynamic[axis] for axis in group if axis in dynamic), None) for group in folding.groups]
    result = trace.allocate("moved", "scratch", source.dtype, shape)

    def write(name: str, region: Sequence[range], value: Node) -> None:
        window = result.window(folding.shape(shape), tuple(span.start for span in region))
        trace.stages.append(Stage(name, value.shape, (Store(window, value),), folding.tiling(trace.tiling)))

    inner = [
        range(lookup.size) if lookup else _span_to_read(at) for at, lookup in zip(folded_index, lookups, strict=True)
    ]
    inner_index = [at[span.start : span.stop] for at, span in zip(folded_index, inner, strict=True)]
    if all(inner):
        write("move", inner, _read(source, folding, inner_index, lookups))
    # The borders are written apart from the middle, so that no two stages write one element.
    for region in _borders(folding.shape(shape), inner):
        if fill is None:
            raise BadInput("move: index contains -1, so `fill` must be given")
        value = tiles.scalar(fill, source.dtype, len(region))
        write("fill", region, Expand(source.dtype, tuple(len(span) for span in region), args=(value,)))
    return result


def concat(sources: Sequence[Tensor], axis: int) -> Tensor:
    """Returns the tensors joined along `axis`."""
    trace, first = current_trace(), sources[0].shape
    shape = (*first[:axis], sum(source.shape[axis] for source in sources), *first[axis + 1 :])
    result, start = trace.allocate("joined", "scratch", sources[0].dtype, shape), 0
    folding = fold(shape, [(at < axis, at > axis) for at in range(len(shape))])
    for source in (source for source in sources if source.size):
        extent = folding.shape(source.shape)
        window = result.window(folding.shape(shape), tuple(start if axis in group else 0 for group in folding.groups))
        store = Store(window, Load(source.dtype, extent, source.window(extent)))
        trace.stages.append(Stage("move", extent, (store,), folding.tiling(trace.tiling)))
        start += source.shape[axis]
    return result


def transpose(source: Tensor, order: Sequence[int]) -> Tensor:
    """Returns `source` with its axes in the given order. Each stage swaps two neighbouring groups of axes."""
    trace, current = current_trace(), [axis for axis in range(source.ndim) if source.shape[axis] != 1]
    wanted, value = [axis for axis in order if axis in current], source
    while current != wanted:
        place = next(at for at, axis in enumerate(wanted) if axis != current[at])
        start = end = current.index(wanted[place])
        while end < len(current) and current[end] == wanted[place + end - start]:
            end += 1
        groups = (current[:place], current[place:start], current[start:end], current[end:])
        before = tuple(math.prod(source.shape[axis] for axis in group) for group in groups if group)
        first = int(place > 0)
        extent = (*before[:first], before[first + 1], before[first], *before[first + 2 :])
        result = trace.allocate("swapped", "scratch", source.dtype, extent)
        store = Store(result.window(extent), Swap(source.dtype, extent, value.window(before), first))
        trace.stages.append(Stage("transpose", extent, (store,), fold(extent, range(len(extent))).tiling(trace.tiling)))
        current, value = [*groups[0], *groups[2], *groups[1], *groups[3]], result
    moved: Tensor = schedules.map(lambda tile: tile, source) if value is source else value
    return moved.reshape(tuple(source.shape[axis] for axis in order))


def scatter(
    data: Tensor, updates: Tensor, indices: Tensor, row_of: schedules.Body, combine: str | None = None
) -> Tensor:
    """Returns a copy of the matrix `data` in which each row of `updates` is written over one row.

    `row_of` takes a tile of each column of the matrix `indices`, and returns the row numbers to write. With `combine`
    (sum, prod, max or min), an update is combined with the row's current values.
    """
    trace = current_trace()
    with automatic_tiling():
        result: Tensor = schedules.map(lambda tile: tile, data)
    count, depth = indices.shape
    columns = [Load(indices.dtype, (count, 1), indices.window(indices.shape, (0, at))) for at in range(depth)]
    target = row_of(*(tiles.Tile(column) for column in columns)).node
    value = Load(updates.dtype, updates.shape, updates.window(updates.shape))
    tiling = fold(updates.shape, range(2)).tiling(trace.tiling)
    if updates.size:
        store = Store(result.window(data.shape), value, target, REDUCTIONS[combine] if combine else None)
        trace.stages.append(Stage("scatter", updates.shape, (store,), tiling))
    return result


def _fold_index(index: Sequence[Array], source: Shape, group: tuple[int, ...]) -> Array:
    folded = np.zeros(1, np.int64)
    for axis in group:
        outer, inner = folded[:, None], np.asarray(index[axis])[None, :]
        folded = np.where((outer < 0) | (inner < 0), -1, outer * source[axis] + inner).reshape(-1)
    return folded


def _span_to_read(positions: Array) -> range:
    read = np.flatnonzero(positions >= 0)
    span = range(int(read[0]), int(read[-1]) + 1) if read.size else range(0)
    if len(span) != read.size:
        raise BadInput("move: index has -1 between two positions, but -1 is allowed only at the ends of an axis")
    return span


def _read(source: Tensor, folding: Folding, index: Sequence[Array], dynamic: Sequence[Tensor | None]) -> Node:
    """Returns the node that reads `source` at `index`: a Load if all positions are consecutive, or else a Take."""
    shape = tuple(len(positions) for positions in index)
    lookups = [
        lookup or (None if np.all(np.diff(at) == 1) else schedules.constant(f"index{axis}", at.astype(INT32.numpy)))
        for axis, (at, lookup) in enumerate(zip(index, dynamic, strict=True))
    ]
    offset = tuple(0 if lookup else int(at[0]) for at, lookup in zip(index, lookups, strict=True))
    window = source.window(folding.shape(source.shape), offset)
    if not any(lookups):
        return Load(source.dtype, shape, window)
    return Take(source.dtype, shape, window, tuple(each.window((1, each.size)) if each else None for each in lookups))


def _borders(shape: Shape, inner: Sequence[range]) -> Iterator[list[range]]:
    """Yields disjoint boxes that cover all of `shape` outside the box `inner`. A box is one range for each axis."""
    for axis, side in itertools.product(range(len(shape)), ("before", "after")):
        slab = range(inner[axis].start) if side == "before" else range(inner[axis].stop, shape[axis])
        region = [*inner[:axis], slab, *(range(size) for size in shape[axis + 1 :])]
        if all(region):
            yield region

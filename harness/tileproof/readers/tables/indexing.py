"""The columns of PyPTO's operations that read or write at indices."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tileproof.errors import BadInput
from tileproof.readers.tables import cells
from tileproof.readers.tables.row import Draft, Input
from tileproof.scalars.dtypes import FP32, Array, Shape
from tileproof.spec.data import Data, Request


def gather(draft: Draft) -> None:
    """Reads Gather's axis, and merges the view and tile sizes in the same way as the kernel merges its axes."""
    x, indices = draft.exactly(2)
    draft.attribute("axis", "axis", cells.single(cells.integer), 0)
    axis = draft.attributes["axis"] % max(len(x.shape), 1)
    after = axis + len(indices.shape)
    groups = [slice(axis), slice(axis, after), slice(after, None)]
    if math.prod(x.shape[:axis]) == 1:
        del groups[0]
    elif math.prod(x.shape[axis + 1 :]) == 1:
        del groups[2]

    def merged(sizes: Shape | None) -> Shape | None:
        if not sizes or len(sizes) != len(x.shape) - 1 + len(indices.shape) or min(sizes) < 1:
            return sizes
        return tuple(math.prod(sizes[group]) for group in groups)

    draft.view, draft.tile = merged(draft.view), merged(draft.tile)


def scatter(draft: Draft) -> None:
    if len(draft.exactly(2, 3)) == 2:
        draft.operands.append(draft.scalar("src", "", draft.inputs[0].dtype))
    draft.attribute("reduction", "reduce", cells.one_of({"add": "add", "multiply": "mul"}), "none")


def index_add(draft: Draft) -> None:
    data, updates, indices = draft.exactly(3)
    draft.operands = [data, indices, updates]
    if "alpha" in draft.columns:
        alpha = draft.scalar("alpha", "", FP32)
        if alpha.value != 1:
            draft.operator = "index_add_scaled"
            draft.operands.append(alpha)


def index_put(draft: Draft) -> None:
    """Sets IndexPut's operands, with the index tensors stacked as the columns of one, and tiles along the updates."""
    data, updates, *columns = draft.exactly(*range(3, 3 + cells.MOST_AXES))
    first = columns[0]
    if len(columns) > len(data.shape) or {(each.shape, each.dtype) for each in columns} != {(first.shape, first.dtype)}:
        raise BadInput("column input_shape: needs at most one index tensor per axis, all of the same shape and dtype")
    spans = [_span(each, size) for each, size in zip(columns, data.shape, strict=False)]
    draft.operands = [data, Input((*first.shape, len(columns)), first.dtype, special=_distinct(spans)), updates]
    _along_updates(draft, updates.shape[len(first.shape) :])


def scatter_update(draft: Draft) -> None:
    """Reshapes ScatterUpdate's operands for `scatter_nd`: the data becomes a list of rows, and each index picks one."""
    updates, indices, data = draft.exactly(3)
    if not data.shape:
        raise BadInput("column input_shape: the data tensor needs at least 1 dimension")
    row = data.shape[2:] if len(data.shape) == 4 else data.shape[1:]
    rows, count = math.prod(data.shape[: len(data.shape) - len(row)]), math.prod(indices.shape)
    if math.prod(updates.shape) != count * math.prod(row):
        raise BadInput(f"column input_shape: the updates must have one row for each of the {count} indices")
    draft.operands = [
        replace(data, shape=(rows, *row)),
        Input((count, 1), indices.dtype, special=_distinct([_span(indices, rows)])),
        replace(updates, shape=(count, *row)),
    ]
    if draft.output_shapes == [data.shape]:
        draft.output_shapes = [(rows, *row)]
    _along_updates(draft, row)


def _along_updates(draft: Draft, row: Shape) -> None:
    draft.view = draft.view and (draft.view[0], -1)
    draft.tile = draft.tile and (draft.tile[0], -(-max(math.prod(row), 1) // 32) * 32)


def _span(indices: Input, size: int) -> range:
    low, high = indices.bounds or (0, size - 1)
    if not indices.dtype.is_integer or not -size <= low <= high < size:
        wanted = f"indices must be integers from {-size} to {size - 1}"
        raise BadInput(f"column input_datarange: is {low} to {high} in {indices.dtype}, but {wanted}")
    return range(math.ceil(low), math.floor(high) + 1)


def _distinct(spans: Sequence[range]) -> Data:
    """Returns a generator of index tuples within `spans`. As in PyPTO's driver, none repeats until all are used."""
    starts, sizes = [span.start for span in spans], [span.stop - span.start for span in spans]

    def draw(request: Request) -> Array:
        rows = np.resize(request.stream.permutation(math.prod(sizes)), request.tensor.size // len(sizes))
        return np.asarray(np.stack(np.unravel_index(rows, sizes), -1) + starts)

    return Data("distinct=" + "x".join(f"{span.start}..{span.stop - 1}" for span in spans), draw)

"""The schedule whose loops are written out, for kernels such as flash attention. Every tile is a matrix."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel.indices import Counter, Entry, Number, Span, greatest, least
from tileproof.kernel.program import Stage, Window, in_order_of_use
from tileproof.kernel.routine import Dot, Fill, Loop, Read, Routine, Write, valid_sizes
from tileproof.kernel.schedules import constant
from tileproof.kernel.tiles import Tile, scalar
from tileproof.kernel.tiling import Tiling
from tileproof.kernel.tracing import Tensor, current_trace
from tileproof.scalars.dtypes import FP32, INT32, DType, Shape, format_shape

_ALONG_ROWS = (1,)
_DEPTH_TILE = 128


def empty(shape: Shape, dtype: DType) -> Tensor:
    """Returns a new tensor, for `write` to fill."""
    return current_trace().allocate("result", "scratch", dtype, shape)


def block_sizes(*usual: int) -> Shape:
    """Returns the sizes of the case's tile, lined up with the last of `usual`, which gives the others."""
    asked = (current_trace().tiling.tile or ())[-len(usual) :]
    return (*usual[: len(usual) - len(asked)], *asked)


def loop(trips: Number) -> Iterator[Number]:
    """Yields the counter of a loop, once, so that the body of a `for` statement becomes the loop's body."""
    trace, counter = current_trace(), Counter()
    trace.open_loops.append([])
    yield 0 if trips == 1 else counter
    made = Loop(counter, trips, tuple(trace.open_loops.pop()))
    if trace.open_loops:
        trace.open_loops[-1].append(made)
    else:
        trace.stages.append(Routine("blocks", (), (), Tiling(), body=(made,)))


def blocks(length: Number, size: int) -> Iterator[Span]:
    """Yields the span of a loop that covers `length` in blocks of `size`. The last block may be partly used."""
    size = min(size, max(length, 1)) if isinstance(length, int) else size
    is_even = size == 1 or (isinstance(length, int) and length % size == 0)
    for counter in loop((length + size - 1) // size):
        yield Span(counter * size, size, size if is_even else least(length - counter * size, size))


def fold(step: Callable[..., Sequence[Tile]], state: Sequence[Tile], over: Iterator[Span]) -> list[Tile]:
    """Returns the tiles of `state`, after `step(span, *state)` has replaced them for each of the `blocks` in `over`."""
    trace, places = current_trace(), []
    for tile in state:
        used = valid_sizes(in_order_of_use([tile.node]))[tile.node]
        rows, columns = (Span(0, size, valid) for size, valid in zip(tile.node.shape, used, strict=True))
        places.append((trace.allocate("state", "state", tile.dtype, tile.node.shape), rows, columns))
        write(*places[-1], tile)
    for span in over:
        for place, old, new in zip(places, state, step(span, *(read(*place) for place in places)), strict=True):
            if (new.dtype, new.node.shape) != (old.dtype, old.node.shape):
                found, wanted = (f"{each.dtype} {format_shape(each.node.shape)}" for each in (new, old))
                raise BadInput(f"fold: its step returns a tile of {found}, but the state is {wanted}")
            write(*place, new)
    return [read(*place) for place in places]


def entry(table: Tensor, position: Number) -> Number:
    """Returns the integer at a flat position of `table`, for use as an offset or a length."""
    if not table.dtype.is_integer:
        raise BadInput(f"entry needs a tensor of integers, but got {table}")
    return Entry(table.window((table.size,)), position)


def read(matrix: Tensor, rows: Span | int, columns: Span | int) -> Tile:
    """Returns a tile of the matrix. A number stands for that many rows or columns, from the first on."""
    spans = _spans(rows, columns)
    return Tile(Read(matrix.dtype, _shape(spans), _window(matrix), spans), _ALONG_ROWS)


def write(matrix: Tensor, rows: Span | int, columns: Span | int, tile: Tile) -> None:
    spans, loops = _spans(rows, columns), current_trace().open_loops
    if (tile.dtype, tile.node.shape) != (matrix.dtype, _shape(spans)):
        found, wanted = f"{tile.dtype} {format_shape(tile.node.shape)}", f"{matrix.dtype} {format_shape(_shape(spans))}"
        raise BadInput(f"write: the tile is {found}, but its place is {wanted}")
    if not loops or matrix.buffer.location not in ("scratch", "state"):
        raise BadInput("write and fold must stand in a tl.loop or tl.blocks, and write only to a tensor from tl.empty")
    earlier = loops[-1].pop().stores if loops[-1] and isinstance(loops[-1][-1], Stage) else ()
    loops[-1].append(Stage("step", (1, 1), (*earlier, Write(_window(matrix), tile.node, spans=spans)), Tiling()))


def full(value: float, rows: Span | int, columns: Span | int, dtype: DType = FP32) -> Tile:
    spans = _spans(rows, columns)
    return Tile(Fill(dtype, _shape(spans), spans, args=(scalar(value, dtype, 2),)), _ALONG_ROWS)


def tril(rows: Span, columns: Span, diagonal: int = 0) -> Tile:
    """Returns a tile of bool that is true where a column's position is at most its row's, plus `diagonal`."""
    height, width = rows.size, columns.size
    # Past these limits the whole tile is true or false, so two short constants serve every tile.
    shift = least(greatest(rows.start + diagonal - columns.start, -height), width)
    down = constant("row_numbers", np.arange(-height, width + height, dtype=np.int32)[:, None])
    across = constant("column_numbers", np.arange(width, dtype=np.int32)[None])
    row_numbers = read(down, Span(shift + height, height, rows.valid), 1).to(FP32)
    return row_numbers >= read(across, 1, Span(0, width, columns.valid)).to(FP32)


def dot(left: Tile, right: Tile, transposed: bool = False) -> Tile:
    """Returns the matrix product of two tiles, in fp32 or int32. With `transposed`, it is left @ right.T."""
    (height, depth), (other_depth, width) = left.node.shape, right.node.shape[:: -1 if transposed else 1]
    if (left.dtype, depth) != (right.dtype, other_depth):
        found = " and ".join(f"{each.dtype} {format_shape(each.node.shape)}" for each in (left, right))
        raise BadInput(f"dot needs tiles of MxK and {'NxK' if transposed else 'KxN'} of one type, but got {found}")
    dtype = left.dtype.accumulator if left.dtype.is_float else INT32
    return Tile(Dot(dtype, (height, width), transposed, _DEPTH_TILE, args=(left.node, right.node)), _ALONG_ROWS)


def _spans(rows: Span | int, columns: Span | int) -> tuple[Span, Span]:
    first, second = (each if isinstance(each, Span) else Span(0, each, each) for each in (rows, columns))
    return first, second


def _shape(spans: Sequence[Span]) -> Shape:
    return tuple(span.size for span in spans)


def _window(matrix: Tensor) -> Window:
    if matrix.ndim != 2:
        raise BadInput(f"tiles are read from and written to matrices, but got {matrix}; reshape it")
    return matrix.window(matrix.shape)

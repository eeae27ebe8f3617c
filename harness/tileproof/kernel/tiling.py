"""Choosing a view and a tile for a stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tileproof.errors import TilingError
from tileproof.kernel.memory import check_fits, plan_stage
from tileproof.kernel.program import MOST_TILE_ELEMENTS, Matmul, Scalar, Scan, Sort, Stage
from tileproof.kernel.soc import BLOCK_BYTES, Soc, align_up
from tileproof.scalars.dtypes import Shape, format_shape

# PyPTO's docs allow a reduction at most 255 on its second-last axis.
_MOST_TILE_ROWS = 128
# PyPTO unrolls the tiles of a view, so this bounds its compile time.
_TILES_PER_VIEW = 32
_LONGEST_WHOLE_ROW = 4096
CUBE_TILE = 128


@dataclass(frozen=True)
class Tiling:
    """A view (one step of the outer loops) and a tile. Either may be left to be chosen.

    Sizes line up with the last axes. A view size of -1 takes the whole axis.
    """

    view: Shape | None = None
    tile: Shape | None = None

    def __post_init__(self) -> None:
        for name, whole in (("view", -1), ("tile", None)):
            sizes = getattr(self, name)
            if sizes is None:
                continue
            if not isinstance(sizes, Sequence) or not sizes or not all(hasattr(n, "__index__") for n in sizes):
                raise TilingError(f"a {name} is a sequence of sizes such as (8, 256), not {sizes!r}")
            if any(size < 1 and size != whole for size in sizes):
                raise TilingError(f"{name} {format_shape(tuple(sizes))} has a size below 1")
            object.__setattr__(self, name, tuple(map(int, sizes)))


def tile_stage(stage: Stage, wanted: Tiling, soc: Soc) -> Stage:
    """`stage` with its view, tile and trips set. `wanted` already has the stage's rank."""
    extent = tuple(max(size, 1) for size in stage.extent)
    view = tuple(
        size if axis in stage.whole_axes or asked < 0 else min(asked, size)
        for axis, (size, asked) in enumerate(zip(extent, wanted.view or extent, strict=True))
    )
    if any(isinstance(node, Matmul) for node in stage.nodes):
        view = (*[1] * (len(view) - 2), *view[-2:])  # PyPTO multiplies views of one matrix at a time
    stage = replace(stage, view=view)
    stage = replace(stage, tile=_with_whole_rows(stage, wanted.tile or _choose_tile(stage, soc)))
    view = view if wanted.view else _choose_view(stage)
    trips = tuple(-(-size // step) for size, step in zip(stage.extent, view, strict=True))
    stage = replace(stage, view=view, trips=trips)
    check_fits(stage, soc)
    return stage


def block_elements(stage: Stage) -> int:
    """How many elements of the stage's narrowest type fill one 32-byte block."""
    return BLOCK_BYTES // min(node.dtype.size for node in stage.nodes if not isinstance(node, Scalar))


def _choose_tile(stage: Stage, soc: Soc) -> Shape:
    """The largest tile that leaves half of UB free for double buffering."""
    if any(isinstance(node, Matmul) for node in stage.nodes):
        return (*stage.view[:-2], *(min(CUBE_TILE, align_up(size, 32)) for size in stage.view[-2:]))
    last = len(stage.view) - 1
    block = block_elements(stage)
    if any(store.rows is not None for store in stage.stores) or last in stage.whole_axes:
        widest = MOST_TILE_ELEMENTS
    else:
        widest = 128 if stage.whole_axes else 512
    elements = MOST_TILE_ELEMENTS
    while True:
        tile = [max(block, min(align_up(stage.view[last], block), widest, elements))]
        for size in reversed(stage.view[:last]):
            room = 1 << max(elements // math.prod(tile), 1).bit_length() - 1
            tile.insert(0, min(size, room, _MOST_TILE_ROWS))
        used = max((place.end for place in plan_stage(replace(stage, tile=tuple(tile)))), default=0)
        if used <= soc.memories["UB"] // 2 or elements <= block:
            return tuple(tile)
        elements //= 2


def _with_whole_rows(stage: Stage, tile: Shape) -> Shape:
    """PyPTO's sort and running sum are sure only of rows that no tile splits, so the other axes give way."""
    axes = [node.axis for node in stage.nodes if isinstance(node, Scan | Sort)]
    sizes = list(tile)
    if axes and (whole := align_up(stage.view[axes[0]], 32)) > sizes[axes[0]] and whole <= _LONGEST_WHOLE_ROW:
        sizes[axes[0]], least = whole, [*[1] * (len(tile) - 1), block_elements(stage)]
        for axis in (axis for axis in range(len(tile)) if axis != axes[0]):
            while math.prod(sizes) > MOST_TILE_ELEMENTS // 2 and sizes[axis] > least[axis]:
                sizes[axis] = max(
                    align_up(sizes[axis] // 2, least[axis]) if sizes[axis] > 2 * least[axis] else 0, least[axis]
                )
    lanes = math.prod(sizes[:-1]) * align_up(sizes[-1], block_elements(stage))
    return tuple(sizes) if lanes <= MOST_TILE_ELEMENTS else tile


def _choose_view(stage: Stage) -> Shape:
    counts = [-(-size // step) for size, step in zip(stage.view, stage.tile, strict=True)]
    room = max(_TILES_PER_VIEW // math.prod(counts[axis] for axis in stage.whole_axes), 1)
    view = list(stage.view)
    for axis in reversed(range(len(view))):
        if axis not in stage.whole_axes:
            taken = min(counts[axis], room)
            view[axis] = min(view[axis], taken * stage.tile[axis])
            room //= taken
    return tuple(view)

"""Choosing each stage's view and tile within PyPTO's limits."""

import math
from dataclasses import replace

from tileproof.kernel.program import Matmul, Node, Scan, Sort, Stage
from tileproof.kernel.soc import Soc, align_up
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Shape
from tileproof.targets.pypto.memory import CUBE_TILE, MOST_TILE_ELEMENTS, check_fits, plan_stage

# PyPTO's docs allow a reduction's tile at most 255 elements on its second-last axis.
_MOST_TILE_ROWS = 128
# PyPTO unrolls the tiles of a view, so this bounds its compile time.
_TILES_PER_VIEW = 32
_LONGEST_WHOLE_ROW = 4096


def tile_stage(stage: Stage, soc: Soc) -> Stage:
    """Returns the stage with its view, tile and trip counts set."""
    if stage.is_one_tile:
        # PyPTO cuts each operation into tiles of the vector unit. They hold whole rows, since rows are reduced.
        view = tuple(map(max, *(node.shape for node in stage.nodes), (1, 1)))
        width = min(align_up(view[1], 32), _LONGEST_WHOLE_ROW)
        stage = replace(stage, view=view, tile=(min(view[0], _MOST_TILE_ROWS, MOST_TILE_ELEMENTS // 2 // width), width))
        check_fits(stage, soc)
        return stage
    wanted, extent = _allowed(stage), tuple(max(size, 1) for size in stage.extent)
    view = tuple(
        size if axis in stage.whole_axes or asked < 0 else min(asked, size)
        for axis, (size, asked) in enumerate(zip(extent, wanted.view or extent, strict=True))
    )
    if stage.has_matmul:
        stage = stage.rewrite(_with_depth_tile)
        view = (*[1] * (len(view) - 2), *view[-2:])  # PyPTO multiplies one matrix at a time.
    stage = replace(stage, view=view)
    stage = replace(stage, tile=_with_whole_rows(stage, wanted.tile or _choose_tile(stage, soc)))
    view = view if wanted.view else _choose_view(stage)
    trips = tuple(-(-size // step) for size, step in zip(stage.extent, view, strict=True))
    stage = replace(stage, view=view, trips=trips)
    check_fits(stage, soc)
    return stage


def _allowed(stage: Stage) -> Tiling:
    """Returns the stage's requested tiling. For a scatter it is widened to whole rows, which `index_put_` needs."""
    view, tile = stage.asked.view, stage.asked.tile
    if all(store.rows is None for store in stage.stores):
        return stage.asked
    width = align_up(max(stage.extent[1], 1), 32)
    most_rows = MOST_TILE_ELEMENTS // width
    return Tiling(view and (view[0], -1), (min(tile[0], most_rows), width) if tile and most_rows else None)


def _with_depth_tile(node: Node) -> Node:
    if isinstance(node, Matmul) and not node.depth_tile:
        return replace(node, depth_tile=min(CUBE_TILE, align_up(max(node.depth, 1), 32)))
    return node


def _choose_tile(stage: Stage, soc: Soc) -> Shape:
    """Returns the largest tile that leaves half of UB, the vector unit's buffer, free for double buffering."""
    if stage.has_matmul:
        return (*stage.view[:-2], *(min(CUBE_TILE, align_up(size, 32)) for size in stage.view[-2:]))
    last = len(stage.view) - 1
    block = stage.block_elements
    if any(store.rows is not None for store in stage.stores) or last in stage.whole_axes:
        widest = MOST_TILE_ELEMENTS
    else:
        widest = 128 if stage.whole_axes else 512
    # PyPTO's scheduler finds no room to sort and merge longer pieces of a row.
    sorts_pieces = any(isinstance(node, Sort) and stage.view[node.axis] > _LONGEST_WHOLE_ROW for node in stage.nodes)
    elements = _LONGEST_WHOLE_ROW if sorts_pieces else MOST_TILE_ELEMENTS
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
    """Returns `tile` reshaped, if possible, so that it splits no row of a sort or cumsum, which PyPTO may get wrong."""
    axes = [node.axis for node in stage.nodes if isinstance(node, Scan | Sort)]
    sizes = list(tile)
    if axes and (whole := align_up(stage.view[axes[0]], 32)) > sizes[axes[0]] and whole <= _LONGEST_WHOLE_ROW:
        sizes[axes[0]], least = whole, [*[1] * (len(tile) - 1), stage.block_elements]
        for axis in (axis for axis in range(len(tile)) if axis != axes[0]):
            while math.prod(sizes) > MOST_TILE_ELEMENTS // 2 and sizes[axis] > least[axis]:
                sizes[axis] = align_up(sizes[axis] // 2, least[axis])
    lanes = math.prod(sizes[:-1]) * align_up(sizes[-1], stage.block_elements)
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

"""The memory plan: where each buffer lies, and whether the on-chip ones fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tileproof.errors import TilingError
from tileproof.kernel.program import Apply, Matmul, Node, Program, Scalar, Stage
from tileproof.kernel.routine import Dot, Read
from tileproof.kernel.soc import BLOCK_BYTES, Soc, align_up
from tileproof.scalars.dtypes import Shape, format_shape
from tileproof.targets.base import Allocation

# PyPTO's docs allow a reduction at most 64 KB a tile.
MOST_TILE_ELEMENTS = 16_384
CUBE_TILE = 128


def plan_memory(program: Program) -> list[Allocation]:
    """Returns the allocations of every buffer in global memory, then those of each stage's on-chip buffers."""
    plan = []
    ends: dict[str, int] = {}
    for buffer in program.buffers:
        start = align_up(ends.get(buffer.location, 0), BLOCK_BYTES)
        size = math.prod(buffer.shape) * buffer.dtype.size
        plan.append(Allocation(buffer.name, buffer.location, buffer.dtype, buffer.shape, start, size))
        ends[buffer.location] = start + size
    return plan + [allocation for stage in program.steps for allocation in plan_stage(stage)]


def plan_stage(stage: Stage) -> list[Allocation]:
    """Returns the on-chip allocations for one tile of the stage. Memory is reused once its last reader has run."""
    return [place for _, place in _planned(stage)]


def with_places(stage: Stage) -> Stage:
    """Returns the stage with each node's place in UB, so that the simulator can follow the plan."""
    found = {node: range(place.start, place.end) for node, place in _planned(stage) if place.location == "UB"}
    return replace(stage, places=tuple(found.get(node, range(0)) for node in stage.nodes))


def _planned(stage: Stage) -> list[tuple[Node, Allocation]]:
    last_use = stage.last_use
    plan: list[tuple[Node, Allocation]] = []
    live: dict[Node, Allocation] = {}
    for step, node in enumerate(stage.nodes):
        if isinstance(node, Matmul | Dot):
            plan += [(node, place) for place in _cube_buffers(stage, node)]
        if not _is_in_ub(stage, node):
            continue
        spent = _written_over(node, step, last_use)
        live = {held: place for held, place in live.items() if last_use[held] >= step and held not in spent}
        wanted, start = _in_ub(stage, node, 0), 0
        for place in sorted(live.values(), key=lambda place: place.start):
            if start + wanted.size > place.start:
                start = place.end
        live[node] = replace(wanted, start=start)
        plan.append((node, live[node]))
    return plan


def check_fits(stage: Stage, soc: Soc) -> None:
    """Raises TilingError if a single operation's buffers don't fit on the chip. PyPTO spills all other values."""
    places = list(_each_operation_alone(stage))
    for place in places:
        capacity = soc.memories[place.location]
        if place.end > capacity:
            needed = max(other.end for other in places if other.location == place.location)
            raise TilingError(
                f"the tile does not fit {place.location} on {soc.name}: "
                f"it needs {needed:,} bytes, but there are only {capacity:,}. The first buffer that overflows is "
                f"{place.name} ({place.dtype} {format_shape(place.shape)}, {place.size:,} bytes)"
            )


def vector_tile(stage: Stage) -> Shape:
    """Returns the tile for the vector unit: the stage's tile, with fewer rows if a matrix product's tile is large."""
    if not stage.has_matmul:
        return stage.tile
    *batches, rows, columns = stage.tile
    return (*batches, min(rows, max(MOST_TILE_ELEMENTS // columns, 1)), columns)


def cube_tile(node: Dot) -> Shape:
    """Returns the (m, k, n) in which the cube unit computes a product of two tiles."""
    sizes = (node.shape[0], min(node.args[0].shape[1], node.depth_tile), node.shape[1])
    return tuple(min(align_up(size, 32), CUBE_TILE) for size in sizes)


def _each_operation_alone(stage: Stage) -> Iterator[Allocation]:
    last_use = stage.last_use
    for step, node in enumerate(stage.nodes):
        if isinstance(node, Matmul | Dot):
            yield from _cube_buffers(stage, node)
        end = 0
        for held in dict.fromkeys(node.args if _written_over(node, step, last_use) else (*node.args, node)):
            if _is_in_ub(stage, held):
                # PyPTO stores a broadcast operand of an elementwise operation at its full size.
                spread = replace(held, shape=node.shape) if isinstance(node, Apply) else held
                yield (place := _in_ub(stage, spread, end))
                end = place.end


def _written_over(node: Node, step: int, last_use: dict[Node, int]) -> set[Node]:
    """Returns the arguments that an elementwise `node` may overwrite because nothing reads them later."""
    if not isinstance(node, Apply) or node.primitive.name == "copysign":
        return set()
    return {arg for arg in node.args if last_use[arg] == step and (arg.shape, arg.dtype) == (node.shape, node.dtype)}


def _is_in_ub(stage: Stage, node: Node) -> bool:
    if isinstance(node, Matmul):
        return any(node in other.args for other in stage.nodes)
    if isinstance(node, Read):  # A tile that only the cube unit reads goes straight to L1.
        readers = [other for other in stage.nodes if node in other.args]
        return not readers or not all(isinstance(each, Dot) for each in readers)
    return not isinstance(node, Scalar)


def _in_ub(stage: Stage, node: Node, start: int) -> Allocation:
    shape = tuple(map(min, node.shape, stage.view, vector_tile(stage)))
    size = math.prod(shape[:-1]) * align_up(shape[-1] * node.dtype.size, BLOCK_BYTES)
    return Allocation(f"{stage.name}.{node.label}", "UB", node.dtype, shape, start, size)


def _cube_buffers(stage: Stage, node: Matmul | Dot) -> Iterator[Allocation]:
    if isinstance(node, Dot):
        operand, sizes, names = node.args[0].dtype, cube_tile(node), [arg.stem for arg in node.args]
    else:
        operand, names = node.left.buffer.dtype, [node.left.buffer.name, node.right.buffer.name]
        height, width = map(min, stage.view[-2:], stage.tile[-2:])
        sizes = (height, min(node.depth, node.depth_tile), width)
    rows, depth, columns = (align_up(size, 32 if operand.size == 1 else 16) for size in sizes)
    left, right = (f"{stage.name}.{name}" for name in names)
    left_size, right_size = rows * depth * operand.size, depth * columns * operand.size
    yield Allocation(left, "L1", operand, (rows, depth), 0, left_size)
    yield Allocation(right, "L1", operand, (depth, columns), left_size, right_size)
    yield Allocation(left, "L0A", operand, (rows, depth), 0, left_size)
    yield Allocation(right, "L0B", operand, (depth, columns), 0, right_size)
    yield Allocation(f"{stage.name}.accumulator", "L0C", node.dtype, (rows, columns), 0, rows * columns * 4)

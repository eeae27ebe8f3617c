"""Faults in which elements are read and written."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tileproof.backends.base import Kernel
from tileproof.backends.sim.backend import simulated
from tileproof.backends.sim.machine import Batch
from tileproof.kernel.grid import tiles_along
from tileproof.kernel.program import Load, Node, Program, Reduce, Stage, Store
from tileproof.kernel.soc import BLOCK_BYTES
from tileproof.run.mutation.fault import Fault, Plant, in_copy_out, in_stages, in_values
from tileproof.scalars.dtypes import Array, bits_of
from tileproof.spec.call import Call

_SCRATCH_LANES = 256


def _dropped_view(call: Call, program: Program) -> Kernel | None:
    def floor_the_trips(stage: Stage) -> Stage:
        pairs = zip(stage.extent, stage.view, stage.trips, strict=False)
        return replace(stage, trips=tuple(size // view if trips > 1 else trips for size, view, trips in pairs))

    return in_stages(program, floor_the_trips)


def _tile_index(stage: Stage, axis: int, positions: Array) -> Array:
    return np.searchsorted(tiles_along(stage, axis)[1], positions, "right") - 1


def _dropped_tile(call: Call, program: Program) -> Kernel | None:
    def skip(stage: Stage, store: Store, at: list[Array], old: Array, new: Array) -> Array:
        axis = len(at) - 1 - (store.value.shape[-2] > 1)
        tile, _, sizes = tiles_along(stage, axis)
        ragged = (sizes < tile) & (store.value.shape[axis] > 1)
        return np.where(ragged[_tile_index(stage, axis, at[axis])], old, new) if len(sizes) else new

    return in_copy_out(program, skip)


def _last_block(store: Store) -> tuple[int, int]:
    """Returns a row's width, and the number of elements in its last, partial block (0 if it fits in one block)."""
    width, block = store.window.shape[-1], BLOCK_BYTES // store.window.buffer.dtype.size
    return width, width % block if width > block else 0


def _unaligned(program: Program, least_rows: int) -> bool:
    stores = [store for stage in program.stages for store in stage.stores if store.window.buffer.location == "output"]
    return any(_last_block(store)[1] and store.value.shape[-2] >= least_rows for store in stores)


def _short_rows(call: Call, program: Program) -> Kernel | None:
    def stop_short(stage: Stage, store: Store, at: list[Array], old: Array, new: Array) -> Array:
        width, end = _last_block(store)
        return np.where(at[-1] + store.window.offset[-1] >= width - end, old, new)

    return in_copy_out(program, stop_short) if _unaligned(program, 1) else None


def _spilling_rows(call: Call, program: Program) -> Kernel | None:
    def spill(stage: Stage, store: Store, at: list[Array], old: Array, new: Array) -> Array:
        end = _last_block(store)[1]
        spilled = end and BLOCK_BYTES // new.itemsize - end
        return np.where((at[-2] > 0) & (at[-1] + store.window.offset[-1] < spilled), _garbled(new), new)

    return in_copy_out(program, spill) if _unaligned(program, 2) else None


def _garbled(values: Array) -> Array:
    """Returns the values with some of their high bits flipped, to imitate stale memory."""
    if values.dtype == bool:
        return ~values
    mixed = np.arange(values.size).reshape(values.shape) * 37 % 29 + 3
    flips = (mixed << 8 * values.itemsize - 8).astype(f"u{values.itemsize}")
    return np.asarray((bits_of(np.ascontiguousarray(values)) ^ flips).view(values.dtype))


def _stale_tile_when(happens: Callable[[], bool]) -> Plant:
    def stale(stage: Stage, store: Store, at: list[Array], old: Array, new: Array) -> Array:
        in_first_tile = sum(_tile_index(stage, axis, positions) for axis, positions in enumerate(at)) == 0
        largest = 2 * np.prod(store.value.shape) > np.prod(store.window.shape)
        return np.where(in_first_tile & largest, _garbled(new), new)

    def plant(call: Call, program: Program) -> Kernel | None:
        right, wrong = simulated(program), in_copy_out(program, stale)
        return wrong and (lambda inputs, poison: (wrong if happens() else right)(inputs, poison))

    return plant


def _race(call: Call, program: Program) -> Kernel | None:
    launches = itertools.count()
    return _stale_tile_when(lambda: next(launches) % 3 == 0)(call, program)


def _small_scratch(call: Call, program: Program) -> Kernel | None:
    def wrap_around(batch: Batch, node: Node, args: list[Array], value: Array) -> Array:
        lane = np.arange(value.shape[-1]) % batch.lanes[-1].tile
        return value[..., np.arange(value.shape[-1]) - lane + lane % _SCRATCH_LANES]

    wide = [stage for stage in program.stages if stage.tile and min(stage.tile[-1], stage.view[-1]) > _SCRATCH_LANES]
    return in_values(program, [node for stage in wide for node in stage.nodes if isinstance(node, Load)], wrap_around)


def _padded_with(value: Callable[[Reduce], float]) -> Plant:
    def change(node: Node) -> Node:
        return replace(node, pad=value(node)) if isinstance(node, Reduce) and node.pad != value(node) else node

    # A routine's tiles have no pad lanes.
    return lambda call, program: in_stages(program, lambda stage: stage if stage.is_one_tile else stage.rewrite(change))


def _out_of_bounds(call: Call, program: Program) -> Kernel | None:
    def shift(store: Store) -> Store:
        *outer, last = store.window.offset
        return replace(store, window=replace(store.window, offset=(*outer, last + 1)))

    return in_stages(program, lambda stage: replace(stage, stores=tuple(map(shift, stage.stores))))


def _afterwards(change: Callable[[Sequence[Array], list[Array]], None], applies: Callable[[Call], bool]) -> Plant:
    def plant(call: Call, program: Program) -> Kernel | None:
        def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
            outputs = simulated(program)(inputs, poison)
            change(inputs, outputs)
            return outputs

        return kernel if applies(call) else None

    return plant


def _transpose(inputs: Sequence[Array], outputs: list[Array]) -> None:
    outputs[0] = outputs[0].swapaxes(-1, -2).reshape(outputs[0].shape)


def _use_input_as_scratch(inputs: Sequence[Array], outputs: list[Array]) -> None:
    last = inputs[0].reshape(-1)[-1:]
    last[...] = _garbled(last)


def _garbage_pad(node: Reduce) -> float:
    return np.nan if node.dtype.is_float else 0x6D


MEMORY_FAULTS = (
    Fault("dropped tail view", ("tail tiles",), _dropped_view),
    Fault("dropped tail tile", ("tail tiles",), _dropped_tile),
    Fault("reduction padded with zeros", ("NaN or infinity",), _padded_with(lambda node: 0)),
    Fault("pad lanes not masked", ("NaN or infinity", "constant offset"), _padded_with(_garbage_pad)),
    Fault("row copy stops at a whole block", ("unaligned row ends",), _short_rows),
    Fault("row copy spills into the next row", ("unaligned row ends",), _spilling_rows),
    Fault("output never written", ("never written",), lambda call, program: simulated(replace(program, stages=()))),
    Fault("one stale tile", ("one tile",), _stale_tile_when(lambda: True)),
    Fault("race", ("varies",), _race),
    Fault("scratch too small", ("far lanes",), _small_scratch),
    Fault("store out of bounds", ("out of bounds",), _out_of_bounds),
    Fault(
        "input used as scratch",
        ("input overwritten",),
        _afterwards(_use_input_as_scratch, lambda call: bool(call.inputs)),
    ),
    Fault("output transposed", ("transposed",), _afterwards(_transpose, lambda call: call.outputs[0].ndim > 1)),
)

"""Running a spec's reference and budget, in blocks that stay in the cache."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.budget.base import Problem
from tileproof.errors import BadInput, running_spec_code
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FP64, Array, Shape, dtype, format_shape
from tileproof.scalars.rounding import convert, to_fp64, widen
from tileproof.scalars.tensors import to_numpy
from tileproof.spec.call import Call

BLOCK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Block:
    """A flat run of one output's golden. Without `slack`, `values` are already in the output's type."""

    output: int
    start: int
    values: Array
    slack: Array | None


def compute_golden(call: Call, inputs: Sequence[Array], budgeted: bool = True) -> Iterator[Block]:
    """Unless `budgeted`, the values are the reference's own, not yet rounded, and there is no slack."""
    spec, starts = call.spec, [0] * len(call.outputs)
    for part, shapes in _parts(call, call.arrays(inputs)):
        operands = [None if operand is None else _for_reference(operand) for operand in part]
        with np.errstate(all="ignore"), running_spec_code(f"{spec.name}'s reference"):
            returned = spec.reference(*operands, **call.attributes)
            results = returned if isinstance(returned, tuple) else (returned,)
            if len(results) != len(shapes):
                raise BadInput(f"{spec.name}'s reference returns {len(results)} tensors, not {len(shapes)}")
            if spec.valid:
                results = tuple(call.only_valid(operands, list(map(_as_array, results))))
            blocks = []
            for at, (result, shape, output) in enumerate(zip(results, shapes, call.outputs, strict=True)):
                values = _checked(call, result, TensorType(shape, output.dtype))
                problem = problem_of(call, operands, at)
                slack = spec.budget.slack(problem, values) if budgeted else None
                if budgeted and slack is None:
                    values = convert(values, output.dtype)
                elif slack is not None:
                    slack = np.broadcast_to(convert(slack, FP64), shape).reshape(-1)
                    values = convert(values, FP64 if output.dtype.is_float else output.dtype)
                blocks.append(Block(at, starts[at], values.reshape(-1), slack))
                starts[at] += values.size
        yield from blocks


def problem_of(call: Call, operands: Sequence[Any], output: int) -> Problem:
    def reference(*others: Array) -> Array:
        with np.errstate(all="ignore"):
            returned = call.spec.reference(*(None if x is None else x.copy() for x in others), **call.attributes)
        return to_fp64(_as_array(returned[output] if isinstance(returned, tuple) else returned))

    return Problem(
        operands, call.attributes, call.compute, call.outputs[output].dtype, reference, output == len(call.outputs) - 1
    )


def joined(blocks: Iterable[Block], outputs: Sequence[TensorType]) -> list[Block]:
    """One block for each whole output."""
    parts: list[list[Block]] = [[] for _ in outputs]
    for block in blocks:
        parts[block.output].append(block)
    whole = []
    for at, (own, output) in enumerate(zip(parts, outputs, strict=True)):
        if all(block.slack is None for block in own):
            whole.append(Block(at, 0, np.concatenate([block.values for block in own]), None))
        else:
            kind = FP64 if output.dtype.is_float else output.dtype
            slack = [np.zeros(block.values.size) if block.slack is None else block.slack for block in own]
            values = [convert(block.values, kind) for block in own]
            whole.append(Block(at, 0, np.concatenate(values), np.concatenate(slack)))
    return whole


def rounded(blocks: Iterable[Block], outputs: Sequence[TensorType]) -> list[Array]:
    """The golden of each output, rounded once to its type."""
    results = [np.empty(output.shape, output.dtype.numpy) for output in outputs]
    for block in blocks:
        place = results[block.output].reshape(-1)[block.start : block.start + block.values.size]
        place[...] = convert(block.values, outputs[block.output].dtype)
    return results


def _parts(call: Call, operands: list[Any]) -> Iterator[tuple[list[Any], list[Shape]]]:
    """Slices of the operands along the first batch axis, each with the shapes of its outputs."""
    shapes = [output.shape for output in call.outputs]
    batch_axes = call.spec.batch_axes(*call.operands, **call.attributes) if call.spec.batch_axes else 0
    axis = next((axis for axis in range(batch_axes) if shapes[0][axis] > 1), None)
    given = [operand for operand in operands if operand is not None]
    largest = max(*(operand.size for operand in given), *map(math.prod, shapes))
    if axis is None or largest <= BLOCK_ELEMENTS:
        yield operands, shapes
        return
    rank, length = max(operand.ndim for operand in given), shapes[0][axis]
    step = max(BLOCK_ELEMENTS * length // largest, 1)
    for start in range(0, length, step):
        cut: Any = (..., slice(start, start + step), *[slice(None)] * (rank - axis - 1))
        part = [x[cut] if x is not None and x.ndim >= rank - axis and x.shape[axis - rank] > 1 else x for x in operands]
        yield part, [(*shape[:axis], min(step, length - start), *shape[axis + 1 :]) for shape in shapes]


def _for_reference(operand: Array) -> Array:
    """Floats become fp64. A reference gets its own copy, so that it can't change what the kernel reads."""
    wide = to_fp64(operand) if dtype(operand.dtype).is_float else widen(operand)
    return wide.copy() if wide is operand else wide


def _as_array(result: object) -> Array:
    return to_numpy(np.asarray(result) if isinstance(result, int | float) else result)


def _checked(call: Call, result: object, wanted: TensorType) -> Array:
    name = call.spec.name
    values = _as_array(result)
    if values.shape != wanted.shape:
        raise BadInput(
            f"{name}'s reference gives shape {format_shape(values.shape)} where its output is "
            f"{format_shape(wanted.shape)}; check the spec's `output`"
        )
    kind = dtype(values.dtype)
    if kind.is_float and kind is not FP64:
        raise BadInput(f"{name}'s reference gives {kind}; it must compute in fp64, as its operands are")
    if kind.is_float and call.dtype.is_integer and wanted.dtype.is_integer and (np.abs(values) >= 2.0**53).any():
        raise BadInput(f"{name}'s reference sends integers through fp64, which does not hold them past 2^53")
    return values

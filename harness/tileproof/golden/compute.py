"""Computing a case's expected outputs and allowed errors, in blocks small enough for the CPU cache."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from tileproof.budget.base import Look, Problem, Task
from tileproof.errors import BadInput, running_spec_code
from tileproof.kernel.tracing import TensorType
from tileproof.parallel import in_parallel
from tileproof.scalars.dtypes import FP64, Array, Shape, as_dtype, format_shape
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.scalars.tensors import to_numpy
from tileproof.spec.call import Call
from tileproof.trace.numpy_calls import for_reference
from tileproof.trace.references import takes_real_types, trace_of
from tileproof.trace.runs import Trace

Answer = TypeVar("Answer")
# A block is small enough for the last-level cache, and large enough that threads seldom wait for the GIL.
BLOCK_ELEMENTS = 1 << 18
_LARGEST_SLICE = 1 << 19
_PARTS_AT_ONCE = 32


@dataclass(frozen=True)
class Block:
    """The expected `values` and allowed errors (`slack`) for one flattened output, from element `start` on.

    Without `slack`, the values are already in the output's dtype. The other fields are as in `Expected`, and a block
    that sets any of them covers its whole output.
    """

    output: int
    start: int
    values: Array
    slack: Array | None
    groups: Array | None = None
    unproven: Array | None = None
    provisional: bool = False

    @property
    def is_whole(self) -> bool:
        return self.groups is not None or self.unproven is not None or self.provisional

    def cuts(self) -> list["Block"]:
        """Returns this block split into blocks small enough for the CPU cache."""
        if self.values.size <= BLOCK_ELEMENTS:
            return [self]
        runs = (slice(at, at + BLOCK_ELEMENTS) for at in range(0, self.values.size, BLOCK_ELEMENTS))
        slack = self.slack
        return [
            Block(self.output, self.start + r.start, self.values[r], None if slack is None else slack[r]) for r in runs
        ]


@dataclass(frozen=True)
class Golden:
    """A case's expected outputs, computed lazily. Each part returns some blocks, and may run on any thread."""

    parts: Sequence[Callable[[], list[Block]]]

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> "Golden":
        if isinstance(blocks, Golden):
            return blocks
        return cls([partial(list, [cut]) for each in blocks for cut in ([each] if each.is_whole else each.cuts())])

    def map(self, function: Callable[[Block], Answer]) -> Iterator[Answer]:
        """Yields `function(block)` for each block, in order. Only a few parts are in memory at once."""
        # The first part runs alone, since a reference may load or set up something at its first call.
        for start, stop in itertools.pairwise([0, *range(1, len(self.parts), _PARTS_AT_ONCE), len(self.parts)]):
            for answers in in_parallel(lambda part: list(map(function, part())), self.parts[start:stop]):
                yield from answers

    def __iter__(self) -> Iterator[Block]:
        return self.map(lambda block: block)


def compute_golden(call: Call, inputs: Sequence[Array], budgeted: bool = True, look: Look | None = None) -> Golden:
    """Returns the expected outputs and allowed errors. With `budgeted` false, it has only the unrounded outputs."""
    parts, starts, operands = [], [0] * len(call.outputs), call.arrays(inputs)
    for cut, shapes in _cuts(call, operands):
        task = _task(call, [None if x is None else _part_of(x, cut) for x in operands], shapes, look or Look())
        parts.append(partial(_blocks, call, task, starts, budgeted))
        starts = [start + math.prod(shape) for start, shape in zip(starts, shapes, strict=True)]
    return Golden(parts)


def task_of(call: Call, inputs: Sequence[Array]) -> Task:
    return _task(call, call.arrays(inputs), [output.shape for output in call.outputs], Look())


def _task(call: Call, given: list[Any], shapes: list[Shape], look: Look) -> Task:
    spec, dtypes = call.spec, [output.dtype for output in call.outputs]

    def in_fp64() -> list[Any]:
        return [None if x is None else for_reference(x) for x in given]

    masks = cache(lambda: call.valid_masks(in_fp64() if spec.valid else given))

    def outputs(results: Sequence[Any]) -> list[Array]:
        if len(results) != len(shapes):
            raise BadInput(f"{spec.name}'s reference returns {len(results)} tensors, not {len(shapes)}")
        kept = zip(call.masked(masks(), list(map(_as_array, results))), shapes, dtypes, strict=True)
        return [_checked(call, result, TensorType(shape, dtype)) for result, shape, dtype in kept]

    def plainly() -> list[tuple[Array, Problem]]:
        operands = in_fp64()
        returned = spec.reference(*(given if takes_real_types(spec.reference) else operands), **call.attributes)
        found = outputs(returned if isinstance(returned, tuple) else (returned,))
        return [(values, problem_of(call, operands, at)) for at, values in enumerate(found)]

    def trace() -> Trace:
        made = trace_of(spec.reference, given, call.attributes, [each.dtype for each in (*call.inputs, *call.outputs)])
        made.input_names = call.input_names
        return made

    def checked(results: Sequence[Any]) -> list[Array]:
        pairs = zip(outputs(results), dtypes, strict=True)
        return [convert(values, FP64 if dtype.is_float else dtype) for values, dtype in pairs]

    return Task(dtypes, look, plainly, trace, checked)


def _blocks(call: Call, task: Task, starts: list[int], budgeted: bool) -> list[Block]:
    blocks = []
    with np.errstate(all="ignore"), _small_buffer(), running_spec_code(f"{call.spec.name}'s reference"):
        if not budgeted:
            return [Block(at, starts[at], values.reshape(-1), None) for at, (values, _) in enumerate(task.plainly())]
        for at, (each, dtype) in enumerate(zip(call.spec.budget.expect(task), task.outputs, strict=True)):
            slack = each.slack
            values = convert(each.values, FP64 if slack is not None and dtype.is_float else dtype)
            if slack is not None:
                slack = convert(slack, FP64)
                slack = (slack if slack.shape == values.shape else np.broadcast_to(slack, values.shape)).reshape(-1)
            unproven = None if each.unproven is None else each.unproven.reshape(-1)
            blocks.append(Block(at, starts[at], values.reshape(-1), slack, each.groups, unproven, each.provisional))
    return blocks


@contextmanager
def _small_buffer() -> Iterator[None]:
    """numpy copies any broadcast row that is shorter than its buffer, so a small one is faster."""
    before = np.setbufsize(512)
    try:
        yield
    finally:
        np.setbufsize(before)


def problem_of(call: Call, operands: Sequence[Any], output: int) -> Problem:
    def reference(*others: Array) -> Array:
        with np.errstate(all="ignore"):
            returned = call.spec.reference(*(None if x is None else x.copy() for x in others), **call.attributes)
        return to_fp64(_as_array(returned[output] if isinstance(returned, tuple) else returned))

    is_last = output == len(call.outputs) - 1
    return Problem(operands, call.attributes, call.compute, call.outputs[output].dtype, reference, is_last)


def joined(blocks: Iterable[Block], outputs: Sequence[TensorType]) -> list[Block]:
    """Returns the blocks concatenated into one block for each output."""
    parts: list[list[Block]] = [[] for _ in outputs]
    for block in blocks:
        parts[block.output].append(block)
    whole = []
    for at, (pieces, output) in enumerate(zip(parts, outputs, strict=True)):
        if len(pieces) == 1:
            whole.append(pieces[0])
        elif all(block.slack is None for block in pieces):
            whole.append(Block(at, 0, np.concatenate([block.values for block in pieces]), None))
        else:
            dtype = FP64 if output.dtype.is_float else output.dtype
            slack = [np.zeros(block.values.size) if block.slack is None else block.slack for block in pieces]
            values = [convert(block.values, dtype) for block in pieces]
            whole.append(Block(at, 0, np.concatenate(values), np.concatenate(slack)))
    return whole


def rounded(blocks: Iterable[Block], outputs: Sequence[TensorType]) -> list[Array]:
    """Returns the expected values of each output as one array, rounded once to the output's dtype."""
    results = [np.empty(output.shape, output.dtype.numpy) for output in outputs]

    def put(block: Block) -> None:
        place = results[block.output].reshape(-1)[block.start : block.start + block.values.size]
        place[...] = convert(block.values, outputs[block.output].dtype)

    list(Golden.of(blocks).map(put))
    return results


def _cuts(call: Call, operands: list[Any]) -> Iterator[tuple[tuple[slice, ...], list[Shape]]]:
    """Yields slices that split a large call along its batch axes, each with the output shapes for that slice."""
    shapes = [output.shape for output in call.outputs]
    batch_axes = call.spec.batch_axes(*call.operands, **call.attributes) if call.spec.batch_axes else 0
    axes = [axis for axis in range(batch_axes) if shapes[0][axis] > 1]
    given = [operand for operand in operands if operand is not None]
    largest = max([*(operand.size for operand in given), *map(math.prod, shapes)])
    if not axes or largest <= BLOCK_ELEMENTS or not call.spec.budget.in_blocks:
        yield (), shapes
        return
    spans = [[slice(None)] for _ in range(max(operand.ndim for operand in given))]
    for axis in axes:
        length = shapes[0][axis]
        step = max(BLOCK_ELEMENTS * length // largest, 1)
        spans[axis] = [slice(start, min(start + step, length)) for start in range(0, length, step)]
        if (largest := largest // length) <= _LARGEST_SLICE:
            break
    for cut in itertools.product(*spans):
        sizes = {axis: span.stop - span.start for axis, span in enumerate(cut) if span.stop}
        yield cut, [tuple(sizes.get(axis, size) for axis, size in enumerate(shape)) for shape in shapes]


def _part_of(x: Array, cut: tuple[slice, ...]) -> Array:
    """Returns the slice `cut` of an operand. As in broadcasting, the last axes align and size-1 axes stay whole."""
    if not cut or not x.ndim:
        return x
    return x[tuple(span if size > 1 else slice(None) for span, size in zip(cut[-x.ndim :], x.shape, strict=True))]


def _as_array(result: object) -> Array:
    return to_numpy(np.asarray(result) if isinstance(result, int | float) else result)


def _checked(call: Call, result: object, wanted: TensorType) -> Array:
    name = call.spec.name
    values = _as_array(result)
    if values.shape != wanted.shape:
        raise BadInput(
            f"{name}'s reference gives shape {format_shape(values.shape)}, but its output is "
            f"{format_shape(wanted.shape)}; check the spec's `output`"
        )
    dtype = as_dtype(values.dtype)
    if dtype.is_float and dtype is not FP64:
        raise BadInput(f"{name}'s reference gives {dtype}; it must compute in fp64, like its operands")
    if dtype.is_float and call.dtype.is_integer and wanted.dtype.is_integer and (np.abs(values) >= 2.0**53).any():
        raise BadInput(f"{name}'s reference computes integers in fp64, which is not exact past 2^53")
    return values

"""The rows of a case: which inputs have one row for each row of the outputs, and the case on some of those rows."""

import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tileproof.errors import BadInput
from tileproof.golden.compute import compute_golden, joined
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Array
from tileproof.scalars.rounding import to_fp64
from tileproof.spec.call import Call

_MOST_CANDIDATES = 6


def batched_inputs(call: Call, inputs: Sequence[Array]) -> tuple[int, ...]:
    """Returns the inputs whose first axis is the outputs' first axis, if the reference treats each row apart.

    It finds them by trying the reference on the rows in another order, and then on fewer of them.
    """
    counts = {output.shape[:1] for output in call.outputs}
    if len(counts) > 1 or (count := (*counts.pop(), 0)[0]) < 2:
        return ()
    whole = _results(call, inputs)
    candidates = [at for at, x in enumerate(inputs) if x.shape[:1] == (count,)][:_MOST_CANDIDATES]
    for size in range(len(candidates), 0, -1):
        for chosen in itertools.combinations(candidates, size):
            with suppress(BadInput):
                tried = (np.roll(np.arange(count), 1), np.arange(count // 2, count))
                found = ((rows, _results(*on_rows(call, inputs, chosen, rows))) for rows in tried)
                if all(
                    _agree(part, all_rows[rows])
                    for rows, parts in found
                    for part, all_rows in zip(parts, whole, strict=True)
                ):
                    return chosen
    return ()


def on_rows(call: Call, inputs: Sequence[Array], batched: Collection[int], rows: Array) -> tuple[Call, list[Array]]:
    """Returns the call and its inputs with these rows of each batched input. A row may be named many times."""
    return with_row_count(call, batched, len(rows)), [x[rows] if at in batched else x for at, x in enumerate(inputs)]


def with_row_count(call: Call, batched: Collection[int], count: int) -> Call:
    def resized(x: TensorType) -> TensorType:
        return TensorType((count, *x.shape[1:]), x.dtype)

    tensors = [resized(x) if at in batched else x for at, x in enumerate(call.inputs)]
    return replace(
        call, operands=tuple(call.arguments(tensors, lambda scalar: scalar)), outputs=tuple(map(resized, call.outputs))
    )


def _results(call: Call, inputs: Sequence[Array]) -> list[Array]:
    blocks = joined(compute_golden(call, inputs, budgeted=False), call.outputs)
    return [to_fp64(block.values).reshape(output.shape) for block, output in zip(blocks, call.outputs, strict=True)]


def _agree(one: Array, other: Array) -> bool:
    largest = np.abs(other[np.isfinite(other)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=1e-9, atol=1e-12 * largest, equal_nan=True))

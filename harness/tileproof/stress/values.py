"""The values on which kernels fail. Each change takes a matrix of fp64 rows, and alters it in place."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tileproof.errors import BadInput, Unsupported
from tileproof.golden.compute import compute_golden, rounded
from tileproof.scalars.dtypes import BOOL, Array, DType
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.spec.case import Case
from tileproof.spec.data import Data, Request
from tileproof.spec.spec import Operand

_BOUNDARIES = (0, -1, 15, 16, 31, 32, 63, 64, 127, 128, 255, 256)
_MOST_INPUTS = 6


class Change(NamedTuple):
    """`long_axis` is made long first, if it is set. With `together`, it is also applied to all inputs at once."""

    name: str
    apply: Callable[[Array, DType], None]
    smoke: bool = False
    long_axis: int = 0
    length: int = 320
    together: bool = False
    on_integers: bool = False
    on_extreme_shapes: bool = False  # It is also applied where one axis is long and another has one element.


def _zero_rows(rows: Array, dtype: DType) -> None:
    rows[::3] = 0


def _tiny_rows(rows: Array, dtype: DType) -> None:
    """Scales the rows to sizes around the square root of the usual values of eps."""
    scales = np.resize([3e-3, 1e-3, 1e-2, 3e-4, 1e-4, 1e-6 if dtype.min_exponent < -14 else 1e-3], len(rows))
    rows *= scales[:, None] / max(np.abs(rows).max(), 1e-30)


def _scaled_to(largest: float) -> Callable[[Array, DType], None]:
    def apply(rows: Array, dtype: DType) -> None:
        rows *= min(largest, dtype.max) / max(np.abs(rows).max(), 1e-30)

    return apply


def _offset(sign: int, steps: int) -> Callable[[Array, DType], None]:
    """Returns a change that adds so much that the values still span this number of ULPs."""

    def apply(rows: Array, dtype: DType) -> None:
        rows += sign * min(np.abs(rows).max() / max(dtype.epsilon, 2**-17) / steps, dtype.max / 2)

    return apply


def _far_below(rows: Array, dtype: DType) -> None:
    """Puts the values below any finite number that a kernel may use for a mask."""
    rows[...] = (rows / max(np.abs(rows).max(), 1e-30) / 32 - 1) * min(3e10, dtype.max * 0.92)


def _constant_rows(rows: Array, dtype: DType) -> None:
    rows[::2] = 25 * rows[::2, :1]


def _ties(rows: Array, dtype: DType) -> None:
    step = max(np.abs(rows).max(), 1e-30) / 2
    rows[...] = np.rint(rows / step) * step


def _masked_blocks(rows: Array, dtype: DType) -> None:
    """Puts -inf in leading blocks of several lengths. Each row keeps at least its last element."""
    width = rows.shape[1]
    lengths = np.resize([256, 128, width - 1, 64, 32, 16, 0], len(rows)).clip(max=width - 1)
    rows[np.arange(width) < lengths[:, None]] = -np.inf


def _masked_row(rows: Array, dtype: DType) -> None:
    rows[len(rows) // 2] = -np.inf


def _dominant_terms(rows: Array, dtype: DType) -> None:
    """Makes one term of each row far larger than the others. The rows take the boundaries of blocks in turn."""
    places = np.resize(_BOUNDARIES, len(rows)) % rows.shape[1]
    rows[np.arange(len(rows)), places] = min(64 * np.abs(rows).max(), dtype.max)


def _dominant_rows(rows: Array, dtype: DType) -> None:
    rows[np.unique(np.array(_BOUNDARIES) % len(rows))] *= 16


def _negative_zero(rows: Array, dtype: DType) -> None:
    """Makes -0.0 the greatest value of every second row."""
    rows[::2] = -np.abs(rows[::2])
    rows[::2, rows.shape[1] // 2] = -0.0


def _spread(rows: Array, dtype: DType) -> None:
    """Spreads a constant, such as a weight of ones, from half its value to all of it, or zeros from -1 to 1."""
    shares = (np.arange(rows.size) * 0.6180339887 % 1).reshape(rows.shape)
    rows[...] = rows * (1 - shares / 2) if rows.any() else 2 * shares - 1


def _marked(mark: int) -> Callable[[Array, DType], None]:
    def apply(rows: Array, dtype: DType) -> None:
        rows.reshape(-1)[::3] = mark

    return apply


def _empty_group(rows: Array, dtype: DType) -> None:
    """Gives the second group's members to the first, in a list of sizes or of prefix sums."""
    (values,) = rows
    values[:2] = (0, values[2]) if values[0] == 0 else (values[0] + values[1], 0)


def _extreme_integers(rows: Array, dtype: DType) -> None:
    """Fills long runs with large values of one sign, whose sum no narrow accumulator holds."""
    rows[...] = min(dtype.max, 2**31 - 1) - np.abs(rows) % 4
    rows[1::2] = max(dtype.min, -(2**31)) if dtype.min else rows[1::2]


CHANGES = (
    Change("zero_rows", _zero_rows, smoke=True, together=True),
    Change("tiny_rows", _tiny_rows, smoke=True, together=True),
    Change("up_to_30", _scaled_to(30), together=True, on_extreme_shapes=True),
    Change("up_to_400", _scaled_to(400), smoke=True, together=True),
    Change("up_to_30000", _scaled_to(30_000)),
    Change("offset", _offset(1, 16), smoke=True, long_axis=-1, together=True),
    Change("negative_offset", _offset(-1, 16), smoke=True),
    Change("far_below", _far_below),
    Change("constant_rows", _constant_rows, long_axis=-1),
    Change("tied", _ties, smoke=True),
    Change("masked_blocks", _masked_blocks, smoke=True, long_axis=-1, together=True),
    Change("masked_blocks", _masked_blocks, long_axis=-1, length=70_001),
    Change("masked_row", _masked_row, together=True),
    Change("negative_zero", _negative_zero),
    Change("dominant_terms", _dominant_terms, long_axis=-1, length=4099),
    Change("dominant_rows", _dominant_rows, long_axis=-2),
    Change("extreme", _extreme_integers, smoke=True, long_axis=-1, length=4099, together=True, on_integers=True),
)


def changes_for(case: Case, marks: Mapping[int, int], only_first: bool) -> Iterator[tuple[Change, list[list[int]]]]:
    """Yields each change, and the sets of inputs to try it on. `marks` are numbers that mean "no index", by input."""
    tensors, values = case.call.inputs, case.generate_inputs()
    is_free = [
        data.plain and not declared.tame
        for data, (declared, _) in zip(case.data, case.call.tensor_operands, strict=True)
    ]
    plain = [at for at, x in enumerate(tensors) if is_free[at] and x.size > 1 and x.dtype is not BOOL]
    constant = [at for at in plain if tensors[at].dtype.is_float and (values[at] == values[at].flat[0]).all()]
    if constant:
        yield Change("spread", _spread, smoke=True), [constant]
    for at, mark in marks.items():
        yield Change("marked", _marked(mark), smoke=True), [[at]]
    totals = {size for x in tensors for size in x.shape}
    splits = [at for at, x in enumerate(values) if _splits_an_axis(x, totals) and not case.call.spec.validate]
    yield (
        Change("empty_group", _empty_group, smoke=True),
        [[at] for at in splits] + ([splits] if len(splits) > 1 else []),
    )
    for change in CHANGES:
        inputs = [at for at in plain if at not in constant and tensors[at].dtype.is_float != change.on_integers]
        alike = [[other for other in inputs if tensors[other] == tensors[at]] for at in inputs]
        groups = [
            *([inputs, *alike] if change.together else []),
            *([at] for at in inputs[: 1 if only_first else _MOST_INPUTS]),
        ]
        yield change, list({tuple(group): group for group in groups if group}.values())


def _splits_an_axis(values: Array, totals: Collection[int]) -> bool:
    """Returns whether these are the sizes of groups, none of them empty, or their prefix sums."""
    if values.dtype.kind != "i" or values.ndim != 1 or values.size < 3:
        return False
    sizes = np.diff(values) if values[0] == 0 else values
    return bool(sizes.min() > 0 and sizes.sum() in totals and sizes.sum() > values.size)


def with_change(case: Case, change: Change, inputs: Sequence[int]) -> Case:
    return replace(
        case, data=tuple(_changed(each, change) if at in inputs else each for at, each in enumerate(case.data))
    )


def is_defined(case: Case, change: Change, inputs: Sequence[int], left_out: Counter[str]) -> bool:
    """Returns whether the changed inputs are within their own domains, and the reference's. Counts them if not."""
    call = case.call
    with suppress(BadInput, Unsupported), np.errstate(all="ignore"):
        values = with_change(case, change, inputs).generate_inputs()
        for at in inputs:
            (low, high), found = call.tensor_operands[at][0].domain, to_fp64(values[at])
            is_free = (low, high) == Operand.domain or not call.inputs[at].dtype.is_float
            if not is_free and not (low <= found.min() and found.max() <= high):
                return False
        call.validate(values)
        # Where the reference gives NaN, or overflows, kernels follow conventions of their own.
        may_be_infinite = not all(np.isfinite(to_fp64(x)).all() for x in values)
        pairs = zip(_results(case, values), _usual_results(case), strict=True)
        if not any(
            ((np.isnan(x) if may_be_infinite else ~np.isfinite(x)) & np.isfinite(usual)).any() for x, usual in pairs
        ):
            return True
    left_out["the reference refuses their values, or gives NaN or overflows"] += 1
    return False


def _results(case: Case, inputs: Sequence[Array]) -> list[Array]:
    return list(map(to_fp64, rounded(compute_golden(case.call, inputs, budgeted=False), case.call.outputs)))


@lru_cache(1)
def _usual_results(case: Case) -> list[Array]:
    return _results(case, case.generate_inputs())


def _changed(data: Data, change: Change) -> Data:
    def generate(request: Request) -> Array:
        rows = (
            to_fp64(convert(data.draw(request), request.tensor.dtype))
            .reshape(-1, (1, *request.tensor.shape)[-1])
            .copy()
        )
        change.apply(rows, request.tensor.dtype)
        return rows

    return Data(change.name, generate)

"""Changes that compute a step in a narrower type."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tileproof.scalars.dtypes import BF16, FP16, FP32, Array, DType, as_dtype
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.trace.changes.change import Change, as_rows, from_rows, term_count
from tileproof.trace.runs import Trace
from tileproof.trace.steps import Role, Step, is_float_array

CAUSE = "lower precision"
_MOST_BLOCKS = 512


class Narrowing(NamedTuple):
    """A function that rounds values to `dtype`, and then clears their last `cut_bits` bits."""

    name: str
    dtype: DType
    cut_bits: int = 0

    def __str__(self) -> str:
        return self.name

    def __call__(self, values: Any) -> Any:
        if not isinstance(values, np.ndarray) or values.dtype != np.float64:
            return values
        narrow = convert(values, self.dtype)
        return to_fp64((narrow.view(np.int32) & -(1 << self.cut_bits)).view(np.float32) if self.cut_bits else narrow)


_ROUNDED = {dtype: Narrowing(dtype.name, dtype) for dtype in (BF16, FP16, as_dtype("fp8e4m3"), as_dtype("fp8e5m2"))}
_CUT = (Narrowing("10 bits, by truncation", FP32, 13), Narrowing("bf16, by truncation", FP32, 16))


def narrowings(trace: Trace, with_fp8: bool = False) -> tuple[Narrowing, ...]:
    """Returns the roundings to types that have less precision or less range than the case's type."""
    rounded = [each for dtype, each in _ROUNDED.items() if dtype is not trace.narrow and (with_fp8 or dtype.bits == 16)]
    return (*rounded, *(_CUT[1:] if trace.narrow else _CUT))


def of_step(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    if step.dtype is None or step.role in (Role.MOVE, Role.COMPARISON, Role.JUMP) or not is_float_array(result):
        return
    name, others, is_product = step.name.strip("_"), narrowings(trace), step.role in (Role.PRODUCT, Role.CONTRACTION)
    native = (_ROUNDED[trace.narrow],) if trace.narrow else ()
    if step.dtype.bits > 16:
        yield Change(CAUSE, "every step is rounded to {}", None, _all_rounded, native or others[:2])
    yield Change(CAUSE, f"the result of {name} is rounded to {{}}", step.site, _rounded_result, others[:2] + native)
    if is_product:
        text = "the operands of each product are rounded to {}"
        yield Change(CAUSE, text, None, _of_products, narrowings(trace, with_fp8=True))
        yield Change(CAUSE, f"the operands of {name} are rounded to {{}}", step.site, _rounded_operands, others)
    if step.role in (Role.SUM, Role.PRODUCT, Role.SCAN) and (count := term_count(step)) > 8:
        blocks = [block for block in (16, 32, 64, 128, 8, 256, 1) if block < count <= block * _MOST_BLOCKS]
        text = f"{name} accumulates in {{0[0]}}, {{0[1]}} terms at a time"
        dtypes = dict.fromkeys([*native, _ROUNDED[BF16], *([] if native else [_ROUNDED[FP16]])])
        yield Change(CAUSE, text, step.site, _narrow_accumulator, tuple((k, n) for n in blocks for k in dtypes))


def _rounded_operands(step: Step, narrow: Narrowing) -> Any:
    return step.result([narrow(x) for x in step.operands])


def _rounded_result(step: Step, narrow: Narrowing) -> Any:
    return narrow(step.result())


def _all_rounded(step: Step, narrow: Narrowing) -> Any:
    return narrow(_rounded_operands(step, narrow))


def _of_products(step: Step, narrow: Narrowing) -> Any:
    if step.role not in (Role.PRODUCT, Role.CONTRACTION):
        return None
    has_bias = step.name == "convolution"
    return step.result([x if has_bias and at > 1 else narrow(x) for at, x in enumerate(step.operands)])


def _narrow_accumulator(step: Step, how: tuple[Narrowing, int]) -> Array:
    (narrow, block), count = how, term_count(step)
    rows, total, partials = step.operands[0] if step.role is Role.PRODUCT else as_rows(step), np.zeros(()), []
    for terms in (slice(start, start + block) for start in range(0, count, block)):
        if step.role is Role.SCAN:
            partials.append(total + rows[..., terms].cumsum(-1))
            total = narrow(partials[-1][..., -1:])
        elif step.role is Role.PRODUCT:
            total = narrow(total + rows[..., terms] @ step.operands[1][..., terms, :])
        else:
            total = narrow(np.asarray(total + rows[..., terms].sum(-1)))
    if partials:
        return from_rows(step, np.concatenate(partials, -1))
    return np.asarray(total.reshape(step.result().shape) / (count if step.name == "mean" else 1))

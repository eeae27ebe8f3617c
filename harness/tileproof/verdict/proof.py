"""Finding cases that show no fault but prove nothing. Each check returns the reason, or an empty string."""

from collections.abc import Sequence

import numpy as np

from tileproof.budget.base import flat
from tileproof.compiling import jit
from tileproof.golden.compute import Block
from tileproof.scalars.dtypes import Array, DType, as_dtype
from tileproof.scalars.rounding import to_fp64
from tileproof.spec.call import Call

# Values beyond this are put into a case to make it overflow.
LARGEST_ORDINARY = 2.0**40
_SAMPLE = 256
_LEAST_INFORMATIVE = 1 / 3


def count_informative(block: Block, dtype: DType) -> tuple[int, int]:
    """Returns two counts over a sample of the goldens: those that could show a fault, and those where 0 would fail.

    Zeros, subnormals and non-finite values are never counted. A huge value is counted only if it exceeds its budget.
    """
    some = slice(None, None, block.values.size // _SAMPLE | 1)
    if block.slack is None:
        return (int(np.count_nonzero(block.values[some])),) * 2
    return _count(flat(block.values[some]), flat(block.slack[some]), dtype.smallest_normal if dtype.is_float else 0.5)


@jit
def _count(expected: Array, slack: Array, smallest: float) -> tuple[int, int]:
    ordinary = informative = 0
    for i in range(expected.size):
        size, room = abs(expected[i]), slack[i] if slack[i] < np.inf else 0.0
        # A value far below its budget is a zero with fp64's rounding error, so an output of zero is right for it.
        is_ordinary = size < LARGEST_ORDINARY and (size > room * 2.0**-24 or size > 2.0**-10)
        if smallest <= size < np.inf and (is_ordinary or size > room):
            ordinary += 1
            informative += size > room
    return ordinary, informative


def admits_zeros(ordinary: int, informative: int) -> str:
    if informative >= _LEAST_INFORMATIVE * ordinary:
        return ""
    return "the budget is larger than the golden itself, since the reference cancels or is unstable on these inputs"


def masks_everything(call: Call, inputs: Sequence[Array]) -> str:
    if call.spec.valid is None or not any(output.size for output in call.outputs):
        return ""
    masks = call.valid_masks(call.arrays(inputs))
    is_empty = len(masks) >= len(call.outputs) and not any(mask is None or np.any(mask) for mask in masks)
    return "the spec's `valid` is false everywhere, so no element was compared" if is_empty else ""


def misses_unproven(count: int, size: int) -> str:
    if not count:
        return ""
    return (
        f"{count:,} of {size:,} elements differ from the golden, but a correct kernel may differ there too: the "
        "reference overflows or loses all precision in its dtypes, or chooses among scores that are nearly equal"
    )


def overflows_too_much(count: int, size: int, inputs: Sequence[Array]) -> str:
    """Returns why a case proves nothing if `count` of its elements were accepted as overflows, or else "".

    A case with huge inputs is meant to overflow, so it may do so in fewer than half of its elements.
    """
    is_meant = count and 2 * count < size and any(map(_holds_huge_values, inputs))
    return "" if is_meant else misses_unproven(count, size)


def _holds_huge_values(values: Array) -> bool:
    """Returns whether any value is large enough to cause an overflow. It ignores -inf, which masks often hold."""
    dtype, wide = as_dtype(values.dtype), to_fp64(values)
    return dtype.is_float and bool(((np.abs(wide) >= min(dtype.max, LARGEST_ORDINARY)) & (wide > -np.inf)).any())

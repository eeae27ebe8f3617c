"""The reference as the 950 computes it: there, Ascend C's Exp, Ln, Sqrt and Div take subnormals as zero."""

from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array, DType
from tileproof.trace.runs import Run, Trace
from tileproof.trace.steps import Step

# Those, and the functions that are built from them.
_FLUSHING = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal div pow cbrt hypot sigmoid silu tanh mean
    _softmax _safe_softmax"""


class Flushing(Run):
    """Takes the operands and results of those functions as zero where they are subnormal in `kind`."""

    def __init__(self, trace: Trace, dtype: DType) -> None:
        super().__init__(trace)
        self.kind = dtype

    def evaluate(self, step: Step) -> Any:
        if step.name not in _FLUSHING.split():
            return step.result()
        return self._flushed(step.result([self._flushed(each) for each in step.operands]))

    def _flushed(self, values: Any) -> Any | Array:
        if not isinstance(values, np.ndarray) or values.dtype != np.float64:
            return values
        return np.where(np.abs(values) < self.kind.smallest_normal, np.copysign(0, values), values)

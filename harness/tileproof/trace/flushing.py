"""Runs a reference as the Ascend 950 does, where Exp, Ln, Sqrt and Div treat subnormals as zero."""

from typing import Any

import numpy as np

from tileproof.scalars.dtypes import DType
from tileproof.trace.runs import Run, Trace
from tileproof.trace.steps import Step

# The list includes the functions that kernels build from those four.
_FLUSHING = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal div pow cbrt hypot sigmoid silu tanh mean
    _softmax _safe_softmax"""


class Flushing(Run):
    """A run in which exp, log, sqrt, div and related steps flush subnormals of `dtype` in operands and results."""

    def __init__(self, trace: Trace, dtype: DType) -> None:
        super().__init__(trace)
        self.dtype = dtype

    def evaluate(self, step: Step) -> Any:
        if step.name not in _FLUSHING.split():
            return step.result()
        return self._flushed(step.result([self._flushed(each) for each in step.operands]))

    def _flushed(self, values: Any) -> Any:
        if not isinstance(values, np.ndarray) or values.dtype != np.float64:
            return values
        return np.where(np.abs(values) < self.dtype.smallest_normal, np.copysign(0, values), values)

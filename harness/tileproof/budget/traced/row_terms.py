"""The error of the row term in attention's backward pass.

A reference computes that term as the sum of P * dP over the keys, where dP = dO @ V^T. FlashAttention computes it as
the sum of dO * O over the head, from the output that it stored. So its error does not cancel against that of dP.
"""

from collections.abc import Sequence

import numpy as np

from tileproof.budget.traced import sums
from tileproof.scalars.dtypes import Array
from tileproof.trace.runs import Trace
from tileproof.trace.steps import Step


def row_term_error(factors: Sequence[Array], products: Sequence[tuple[Step, Array]], trace: Trace) -> Array | None:
    """Returns the error size of each row of the sum of `factors` multiplied, or None if they are not P and dP.

    `products` are recent matrix products, with their results.
    """
    for gradient, weights in (factors, factors[::-1]):
        for step, result in products:
            is_that_product = weights.shape == gradient.shape and gradient.shape[-1:] == result.shape[-1:]
            if is_that_product and np.array_equal(gradient.reshape(-1), result.reshape(-1)) and _are_shares(weights):
                weights, (upstream, values) = weights.reshape(result.shape), step.operands[:2]
                arithmetic = sums.Arithmetic(trace.work, trace.narrow is not None, 0, measured=False)
                of_the_sum = np.square(weights * sums.of_product(step, result, arithmetic)).sum(-1)
                # The weights and the output were each rounded in the forward pass.
                output = weights @ values.swapaxes(-1, -2)
                rounded = np.square(upstream * output).sum(-1) + np.square(weights * result).sum(-1)
                variance = of_the_sum + rounded * (trace.narrow or trace.work).unit_roundoff ** 2
                return np.asarray(np.nan_to_num(np.sqrt(variance), posinf=0))
    return None


def _are_shares(weights: Array) -> bool:
    """Returns whether each row adds up to 1, or to 0 where it is masked, as after a softmax."""
    totals = weights.sum(-1)
    return bool(weights.min(initial=0) >= 0 and (np.isclose(totals, 1, rtol=1e-9) | (totals == 0)).all())

"""The budgets that a spec can name, public as `tileproof.budgets`."""

from tileproof.budget.base import Budget, Exact, Problem, Suspects, Ulps
from tileproof.budget.choice import AnyOfEqual, AnyWriter
from tileproof.budget.functions import ULP_LIMITS, Elementary
from tileproof.budget.propagated import Bound, Propagated, Rounding
from tileproof.budget.summation import Matmul, Softmax, Sum
from tileproof.budget.traced.budget import Traced

__all__ = [
    "ULP_LIMITS",
    "AnyOfEqual",
    "AnyWriter",
    "Bound",
    "Budget",
    "Elementary",
    "Exact",
    "Matmul",
    "Problem",
    "Propagated",
    "Rounding",
    "Softmax",
    "Sum",
    "Suspects",
    "Traced",
    "Ulps",
]

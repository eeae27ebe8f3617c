"""The budgets that a spec can name, public as `tileproof.budgets`."""

from tileproof.budget.automatic import Automatic
from tileproof.budget.base import Budget, Exact, Problem, Suspects, Ulps
from tileproof.budget.choice import AnyOfEqual, AnyWriter
from tileproof.budget.propagated import Bound, Propagated, Rounding
from tileproof.budget.summation import Matmul, Softmax, Sum

__all__ = [
    "AnyOfEqual",
    "AnyWriter",
    "Automatic",
    "Bound",
    "Budget",
    "Exact",
    "Matmul",
    "Problem",
    "Propagated",
    "Rounding",
    "Softmax",
    "Sum",
    "Suspects",
    "Ulps",
]

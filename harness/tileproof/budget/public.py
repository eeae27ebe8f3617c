"""The budgets that a spec can name, public as `tileproof.budgets`."""

from tileproof.budget.base import Budget, Exact, Problem, Suspects, Ulps
from tileproof.budget.choice import AnyWriter
from tileproof.budget.summation import Matmul, Softmax, Sum

__all__ = ["AnyWriter", "Budget", "Exact", "Matmul", "Problem", "Softmax", "Sum", "Suspects", "Ulps"]

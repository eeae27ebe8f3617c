"""The budgets that a spec can name, public as `tileproof.budgets`."""

from tileproof.budget.automatic import Automatic
from tileproof.budget.base import Budget, Exact, Problem, Suspects, Ulps
from tileproof.budget.choice import AnyWriter
from tileproof.budget.summation import Matmul, Softmax, Sum

__all__ = ["AnyWriter", "Automatic", "Budget", "Exact", "Matmul", "Problem", "Softmax", "Sum", "Suspects", "Ulps"]

"""The budgets that a spec can name, public as `tileproof.budgets`."""

from tileproof.budget.base import (
    Budget as Budget,
    Exact as Exact,
    Problem as Problem,
    Revised as Revised,
    Suspects as Suspects,
    Ulps as Ulps,
)
from tileproof.budget.choice import AnyOfEqual as AnyOfEqual, AnyWriter as AnyWriter
from tileproof.budget.functions import ULP_LIMITS as ULP_LIMITS, Elementary as Elementary
from tileproof.budget.propagated import Bound as Bound, Propagated as Propagated, Rounding as Rounding
from tileproof.budget.summation import Matmul as Matmul, Softmax as Softmax, Sum as Sum
from tileproof.budget.traced.budget import Traced as Traced

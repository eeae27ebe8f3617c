"""Finding the cause of a failure by searching for a change to the reference that reproduces the kernel's output."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tileproof.budget.traced.spread import as_rows
from tileproof.errors import BadInput, running_spec_code
from tileproof.golden.compute import Block
from tileproof.scalars.dtypes import Array, as_dtype
from tileproof.scalars.rounding import convert, to_fp64, ulp
from tileproof.spec.call import Call
from tileproof.trace.changes.precision import CAUSE as LOWER_PRECISION
from tileproof.verdict.hypotheses import Hypothesis, hypotheses

# Work is counted in multiplications. Two cores do about 1e10 a second.
_MOST_WORK, _FEWEST_RUNS = 6e10, 30
# The RMS of a right kernel's errors, as a share of their budgets, is below this.
_NOISE = 0.16
_WORST_NOISE, _MOST_GROWTH = 3.0, 10.0
_REFINEMENTS = 8
# Among changes that fit about equally well, the simplest is named. A fitted amount must improve the fit by this factor.
_PRICE = 1.02
_FEWEST_ELEMENTS = 16


class _Tried(NamedTuple):
    distance: float
    hypothesis: Hypothesis
    amount: Any
    outputs: tuple[float, ...]  # The distance of each wrong output.
    sizes: tuple[float, ...]  # Statistics of the errors that the change itself makes.
    worst: float = 0.0  # The greatest error that is left in one element.

    @property
    def is_fitted(self) -> bool:
        return isinstance(self.amount, float) and self.amount not in self.hypothesis.amounts


class _Search:
    """A search for the fault that best explains a kernel's wrong outputs. Errors are in units of the budget."""

    def __init__(self, actual: Sequence[Array], golden: Sequence[Block], wrong: Sequence[int]) -> None:
        self.golden, self.wrong, self.tried = [to_fp64(block.values) for block in golden], wrong, list[_Tried]()
        self.dtypes, self.actual = [as_dtype(each.dtype) for each in actual], [to_fp64(x).reshape(-1) for x in actual]
        self.is_settled = False  # It is set once a change explains all but a correct kernel's errors.
        self.rooms = []
        for a, g, block, dtype in zip(self.actual, self.golden, golden, self.dtypes, strict=True):
            steps = ulp(np.fmax(np.abs(g), np.abs(a)), dtype) if dtype.is_float else np.ones(a.size)
            # A fault that makes the results larger makes their rounding errors larger too.
            growth = max(
                _rms(np.nan_to_num(a, posinf=0, neginf=0)) / (_rms(np.nan_to_num(g, posinf=0, neginf=0)) or 1), 1
            )
            slack = np.nan_to_num(0 if block.slack is None else block.slack, posinf=0)
            self.rooms.append(slack * min(growth, _MOST_GROWTH) + 3 * steps)
        self.width = as_rows(actual[wrong[0]].shape)[1]
        self.unchanged = [self._errors(at, self.golden[at]) for at in wrong]
        self.before = [_rms(each) for each in self.unchanged]

    def _errors(self, at: int, result: Array) -> Array:
        a, other, dtype = self.actual[at], to_fp64(np.asarray(result)).reshape(-1), self.dtypes[at]
        if dtype.is_float and not np.abs(other).max(initial=0) <= dtype.max:
            other = to_fp64(convert(other, dtype))
        shares = (a - other) / self.rooms[at]
        if not np.isfinite(shares).all():
            shares = np.where((a == other) | ((a != a) & (other != other)), 0, np.nan_to_num(shares, nan=1e9))
        return np.asarray(shares.clip(-1e9, 1e9))

    def attempt(self, hypothesis: Hypothesis, amount: Any) -> Array | None:
        """Tries one fault, and returns the errors that it does not explain. Their norm is 1 if it explains none."""
        if (results := hypothesis.results(amount)) is None:
            return None
        left = [self._errors(at, results[at]) for at in self.wrong]
        scales = [
            max(before, 1e-9) * math.sqrt(len(left) * x.size) for before, x in zip(self.before, left, strict=True)
        ]
        errors = np.concatenate([x / scale for x, scale in zip(left, scales, strict=True)])
        sizes = _sizes(self.unchanged[0] - left[0], self.width) if hypothesis.cause == LOWER_PRECISION else ()
        worst = max(float(np.abs(each).max(initial=0)) for each in left)
        self.tried.append(tried := _Tried(_norm(errors), hypothesis, amount, tuple(map(_rms, left)), sizes, worst))
        self.is_settled |= not tried.is_fitted and tried.distance < 0.2 and max(tried.outputs) < _NOISE / 2
        return errors

    def reproduces(self, tried: _Tried) -> bool:
        """Returns whether the fault that was tried explains enough of the errors to be named as the cause."""
        # No other fault mimics a rounding's errors, so a partial match is enough. Truncation needs a closer one,
        # because a wrong factor has the same bias.
        if tried.hypothesis.cause == LOWER_PRECISION:
            return tried.distance < (0.35 if "truncation" in str(tried.amount) else 0.7)
        pairs = zip(tried.outputs, self.before, strict=True)
        is_noise = tried.worst < _WORST_NOISE
        return all(left < 0.01 * before or (is_noise and left < min(0.75 * before, _NOISE)) for left, before in pairs)

    def fit_constant(self, start: _Tried) -> None:
        """Searches for the fault's constant that fits best, with Gauss-Newton steps until one gains little."""
        amounts = [start.amount * 1.001 or 0.001, start.amount]
        before, last = (self.attempt(start.hypothesis, amount) for amount in amounts)
        for _ in range(_REFINEMENTS):
            if before is None or last is None or np.array_equal(before, last):
                return
            slope = (last - before) / (amounts[-1] - amounts[-2] or math.inf)
            amounts.append(amounts[-1] - _dot(slope, last) / (_dot(slope, slope) or math.inf))
            before, last = last, self.attempt(start.hypothesis, amounts[-1])
            if _norm(last) > 0.95 * _norm(before):
                return

    def fit_count(self, start: _Tried) -> None:
        """Searches for the fault's integer amount that fits best, halving the step when no neighbour is better."""
        distances, count, stride = {start.amount: start.distance}, start.amount, max(start.amount // 2, 1)
        while stride and len(distances) < 2 * _REFINEMENTS:
            for other in {count + stride, max(count - stride, 1)} - distances.keys():
                distances[other] = _norm(self.attempt(start.hypothesis, other))
            nearest = min(distances, key=distances.__getitem__)
            count, stride = nearest, stride if nearest != count else stride // 2


def reproducing_change(
    call: Call,
    inputs: Sequence[Array],
    actual: Sequence[Array],
    golden: Sequence[Block],
    wrong: Sequence[int],
    originals: Sequence[Any],
) -> tuple[str, str] | None:
    """Returns the cause and description of a change to the reference that reproduces the wrong outputs, or None."""
    search = _Search(actual, golden, wrong)
    try:
        with running_spec_code("the reference"):
            candidates, work = hypotheses(call, inputs, originals)
    except BadInput:  # A reference that runs only on plain arrays can't be changed.
        return None

    def scaled(by: float) -> list[Array]:
        return [g * by if dtype.is_float else g for g, dtype in zip(search.golden, search.dtypes, strict=True)]

    factor = Hypothesis("constant factor", "every result is the right one times {:.6g}".format, scaled, (), True)
    is_small = sum(actual[at].size for at in wrong) < _FEWEST_ELEMENTS  # Then a fitted amount explains anything.
    if not is_small:
        search.fit_constant(_Tried(1.0, factor, 1.0, (), ()))
    runs = max(int(_MOST_WORK / max(work, 1)), _FEWEST_RUNS)
    _try(search, candidates, runs, fits_constants=not is_small)

    def weighed(each: _Tried) -> float:
        return each.distance * _PRICE ** (1 if each.hypothesis is factor else 2) if each.is_fitted else each.distance

    # Many changes give zeros throughout, and so does a kernel that writes nothing. Only an overflow is worth naming.
    is_blank = not any(search.actual[at].any() for at in wrong)
    usable = [each for each in search.tried if not is_blank or each.hypothesis.cause == LOWER_PRECISION]
    if best := min(filter(search.reproduces, usable), key=weighed, default=None):
        return best.hypothesis.cause, best.hypothesis.describe(best.amount)
    return None if is_small else _of_the_same_size(search)


def _try(search: _Search, candidates: list[Hypothesis], runs: int, fits_constants: bool) -> None:
    """Tries each candidate's first amount, then each one's second, and so on. It refines a partial match at once."""
    plan = sorted((rank, at) for at, each in enumerate(candidates) for rank in range(len(each.amounts)))
    followed, fits_constants = set(), fits_constants and runs > len(plan)
    for rank, at in plan:
        if len(search.tried) >= runs or search.is_settled:
            break
        each = candidates[at]
        if search.attempt(each, each.amounts[rank]) is None or not each.varies or at in followed:
            continue
        start = search.tried[-1]
        if isinstance(start.amount, int) and start.distance < 0.98:
            followed.add(at)
            search.fit_count(start)
        elif isinstance(start.amount, float) and fits_constants and rank in (0, len(each.amounts) - 1):
            search.fit_constant(start)


def _of_the_same_size(search: _Search) -> tuple[str, str] | None:
    """Returns "lower precision" and a description if the errors are as large as a low-precision step's, else None.

    Such a step can be reproduced exactly only with the kernel's tiles and order of sums, so this compares statistics.
    """
    others = (each.distance for each in search.tried if each.hypothesis.cause != LOWER_PRECISION)
    found = _sizes(search.unchanged[0], search.width)
    if min(others, default=1) < 0.8 or found[1] < _NOISE / 2:
        return None

    def mismatch(each: _Tried) -> float:
        pairs = zip(each.sizes, found, strict=True)
        return max(abs(math.log2(max(size, 1e-300) / max(seen, 1e-300))) for size, seen in pairs)

    alike = [each for each in search.tried if each.sizes and "fp8" not in str(each.amount) and mismatch(each) < 1]
    if best := min(alike, key=mismatch, default=None):
        return LOWER_PRECISION, f"the errors are as large as when {best.hypothesis.describe(best.amount)}"
    return None


def _sizes(errors: Array, width: int) -> tuple[float, ...]:
    """Returns the errors' RMS, their median size, the square root of the largest, and the RMS of the column means."""
    median, shared = np.median(np.abs(errors[:: errors.size // 4096 | 1])), errors.reshape(-1, width).mean(0)
    return _rms(errors), float(median), math.sqrt(np.abs(errors).max()), _rms(shared)


def _rms(errors: Array) -> float:
    return _norm(errors) / math.sqrt(errors.size or 1)


def _norm(errors: Array | None) -> float:
    return math.inf if errors is None else math.sqrt(_dot(errors, errors))


def _dot(one: Array, other: Array) -> float:
    """Returns the dot product. It avoids BLAS, whose threads would compete with torch's."""
    return float(np.einsum("i,i", one, other))

"""A budget measured from the reference alone. docs/accuracy.md gives the method."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.budget.base import Budget, Problem, Suspects, with_last_roundings
from tileproof.scalars.dtypes import Array, DType, dtype
from tileproof.scalars.rounding import convert, to_fp64, ulp
from tileproof.scalars.stream import Stream

_TRIALS = 16
_OVERFLOW_TRIALS = 96
_FEW_TERMS = 1.5
_SAFETY = 4
# A right kernel's functions may err by 3 ULP where numpy's err by 0.3 on average, and an average of trials is noisy.
_WORKING_SAFETY = 24
# Far enough to change how every intermediate value rounds, and near enough to stay in the same regime.
_NEARBY = 2.0**-8


@dataclass(frozen=True)
class Automatic(Budget):
    def slack(self, problem: Problem, expected: Array) -> Array | None:
        if not problem.output.is_float:
            return None
        trials = _Trials(problem)
        u, terms, size = trials.compute.unit_roundoff, trials.fan_in(), np.nan_to_num(np.abs(expected), posinf=0)
        # The reference adds pairwise, and a right kernel may add its terms one by one.
        ordering = u * size * (1 + terms / 8) + _rms(trials.sensitivity) * (math.sqrt(terms) + (terms - 1) / 4)
        underflow = terms * trials.compute.smallest_subnormal
        working = _WORKING_SAFETY * _rms(trials.working_error)
        return with_last_roundings(problem, expected, _SAFETY * (ordering + underflow) + working)

    def second_look(self, problem: Problem, suspects: Suspects) -> tuple[Array, Array] | None:
        if not problem.output.is_float:
            return None
        actual, expected = suspects.actual, suspects.expected
        if "sides" not in problem.memo:
            trials = problem.memo["trials"] = _Trials(problem)
            problem.memo["sides"] = [*trials.either_side(), trials.in_working_precision(trials.operands)]
        for side in problem.memo["sides"]:
            value = side[suspects.index].reshape(-1)
            near = np.abs(actual - value) <= suspects.slack + ulp(value, problem.output) / 2
            expected = np.where(near | (actual == value) | (np.isnan(actual) & np.isnan(value)), actual, expected)
        if not np.isfinite(actual).all():
            if "overflows" not in problem.memo:
                problem.memo["overflows"] = problem.memo["trials"].overflows()
            up, down = (mask[suspects.index].reshape(-1) for mask in problem.memo["overflows"])
            expected = np.where(suspects.overflowed(up, down), actual, expected)
        return expected, suspects.slack


class _Trials:
    """Runs of the reference on inputs that differ a little from the real ones."""

    def __init__(self, problem: Problem) -> None:
        self.reference, self.stream = problem.reference, Stream("automatic budget")
        self.compute = problem.compute if problem.compute.is_float else problem.output.accumulator
        self.operands = _each_float(problem.operands, to_fp64)
        # Without NaN and infinity, which would hide the size of the other terms.
        self.tame = _each_float(self.operands, lambda x: np.where(np.isfinite(x), x, 0))
        self.centre = self.reference(*self.tame)

    def moved(self, operands: Sequence[Any], by: float) -> list[Any]:
        return _each_float(operands, lambda x: x * (1 + self.stream.uniform(-by, by, x.size).reshape(x.shape)))

    def sensitivity(self) -> Array:
        """The lesser change of two opposite moves: at a jump, only one of them crosses it."""
        there = self.moved(self.tame, 2 * self.compute.unit_roundoff)
        back = [np.asarray(2 * x - y) if _is_float(x) else x for x, y in zip(self.tame, there, strict=True)]
        return np.asarray(np.minimum(*(np.abs(self.reference(*side) - self.centre) for side in (there, back))))

    def either_side(self) -> Iterator[Array]:
        """At a jump, a right kernel's rounding may land on either side."""
        for sign in (1, -1):
            factor = 1 + sign * 2 * self.compute.unit_roundoff
            for at, x in enumerate(self.operands):
                if _is_float(x):
                    yield self.reference(*self.operands[:at], np.asarray(x * factor), *self.operands[at + 1 :])

    def in_working_precision(self, operands: Sequence[Any]) -> Array:
        rounding = _rounding_to(self.compute)
        return self.reference(*_each_float(operands, lambda x: convert(x, self.compute), rounding))

    def working_error(self) -> Array:
        nearby = _each_float(self.moved(self.operands, _NEARBY), lambda x: to_fp64(convert(x, self.compute)))
        return np.asarray(self.in_working_precision(nearby) - self.reference(*nearby))

    def fan_in(self) -> float:
        """About how many elements of one operand reach each output: changing one shows how far it spreads."""
        most = 1.0
        for x in (x for x in self.tame if _is_float(x) and x.size and self.centre.size):
            reached = []
            for position in self.stream.integers(0, x.size - 1, _TRIALS):
                before = x.flat[position]
                x.flat[position] += _NEARBY * (abs(before) or 1)
                reached.append(np.count_nonzero(np.abs(self.reference(*self.tame) - self.centre) > 0))
                x.flat[position] = before
            most = max(most, min(2 * float(np.mean(reached)), max(reached)) * x.size / self.centre.size)
        return most

    def overflows(self) -> tuple[Array, Array]:
        """Where some of the huge terms alone pass the compute type's greatest value, and where its lowest."""
        up, down = np.zeros(self.centre.shape, bool), np.zeros(self.centre.shape, bool)
        huge = math.sqrt(self.compute.max)

        def some_dropped(x: Array) -> Array:
            return np.where((np.abs(x) > huge) & (self.stream.integers(0, 1, x.size).reshape(x.shape) == 1), 0, x)

        if any((np.abs(x) > huge).any() for x in self.operands if _is_float(x)):
            terms = self.fan_in()
            one_sign = [lambda x: np.where(x > huge, 0, x), lambda x: np.where(x < -huge, 0, x)]
            for dropping in [*one_sign, *[some_dropped] * _OVERFLOW_TRIALS]:
                partial = self.reference(*_each_float(self.operands, dropping))
                # A term that overflows by itself can hide one of the other sign from every trial.
                hides = (terms > _FEW_TERMS) & np.isfinite(partial) & (np.abs(partial) > terms * self.compute.max)
                up, down = up | hides | (partial > self.compute.max), down | hides | (partial < self.compute.min)
        return up, down


def _rounding_to(kind: DType) -> type[Array]:
    """Arrays whose every numpy operation rounds to `kind`, even beside an fp64 constant."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(plain, value))
        return value.view(np.ndarray) if isinstance(value, Rounded) else value

    def rounded(value: Any) -> Any:
        is_float = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"
        return convert(value, kind).view(Rounded) if is_float else value

    class Rounded(np.ndarray[Any, Any]):
        def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
            return rounded(getattr(ufunc, method)(*plain(inputs), **{key: plain(v) for key, v in options.items()}))

        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            return rounded(function(*plain(args), **{key: plain(value) for key, value in kwargs.items()}))

    return Rounded


def _is_float(operand: Any) -> bool:
    return operand is not None and dtype(operand.dtype).is_float


def _each_float(operands: Sequence[Any], change: Callable[[Array], Array], kind: type[Array] = np.ndarray) -> list[Any]:
    return [np.asarray(change(x)).view(kind) if _is_float(x) else x for x in operands]


def _rms(trial: Callable[[], Array]) -> Array:
    """Of all trials but the largest, which may have crossed a jump."""
    total, largest = np.zeros(()), np.zeros(())
    for _ in range(_TRIALS):
        size = np.nan_to_num(np.abs(trial()), posinf=0)
        total, largest = np.hypot(total, np.minimum(size, largest)), np.maximum(size, largest)
    return np.asarray(total / math.sqrt(_TRIALS - 1))

"""The departures from IEEE arithmetic that a user accepts with `--accept`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tileproof.budget.base import Budget, Problem, Suspects
from tileproof.errors import BadInput
from tileproof.scalars.dtypes import Array, as_dtype
from tileproof.scalars.rounding import convert, to_fp64

_SWITCHES = ("hf32", "flush-subnormals", "saturation", "16-bit-steps")
_AMOUNTS = ("approximation", "rtol", "atol")
_HF32_ROUNDOFF = 2.0**-11


@dataclass(frozen=True)
class Acceptance:
    """The extra errors that a user accepts. `approximation` is the number of bits that must be correct."""

    switches: frozenset[str] = frozenset()
    approximation: float | None = None
    rtol: float | None = None
    atol: float | None = None

    @classmethod
    def parse(cls, names: str | Iterable[str]) -> "Acceptance":
        switches, amounts = set(), {}
        for item in ",".join([names] if isinstance(names, str) else names).lower().split(","):
            name, _, amount = (part.strip() for part in item.partition("="))
            if name in _SWITCHES and not amount:
                switches.add(name)
            elif name in _AMOUNTS:
                amounts[name] = _amount(name, amount)
            elif name:
                known = ", ".join([*_SWITCHES, "approximation=BITS", "rtol=X", "atol=X"])
                raise BadInput(f"accept: {item!r} is not a valid choice; the choices are {known}")
        return cls(frozenset(switches), **amounts)

    def __str__(self) -> str:
        amounts = [f"{name}={getattr(self, name):g}" for name in _AMOUNTS if getattr(self, name) is not None]
        return ",".join(sorted(self.switches) + amounts)

    def __bool__(self) -> bool:
        return bool(str(self))

    @property
    def has_tolerance(self) -> bool:
        return any(getattr(self, name) is not None for name in _AMOUNTS)

    def widen(self, budget: Budget, problem: Problem, suspects: Suspects) -> tuple[Array, Array]:
        """Returns the suspects' expected values and allowed errors, adjusted for what the user accepts."""
        expected, actual, dtype = suspects.expected, suspects.actual, problem.output
        size = np.abs(to_fp64(expected))
        slack = np.fmax(suspects.slack, (self.atol or 0) + (self.rtol or 0) * size)
        if not dtype.is_float:
            return expected, slack
        if self.approximation is not None:
            slack = slack + 2.0**-self.approximation * size
        if "hf32" in self.switches and budget.on_the_cube and as_dtype(problem.operands[0].dtype).bits == 32:
            terms = budget.terms(problem, suspects.index)
            slack = slack + 2.01 * _HF32_ROUNDOFF * (0 if terms is None else np.abs(terms).sum(1))
        if "flush-subnormals" in self.switches:
            slack = slack + (budget.second_look_cost(problem) - 1) * dtype.accumulator.smallest_normal
            expected = np.where((actual == 0) & (size - slack < dtype.smallest_normal), actual, expected)
        if "saturation" in self.switches:
            overflows = np.isinf(to_fp64(convert(np.copysign(size + np.nan_to_num(slack, posinf=0), expected), dtype)))
            expected = np.where(overflows & (actual == np.copysign(dtype.max, expected)), actual, expected)
        return expected, slack


def flushed(values: Array) -> Array:
    """Returns `values` with its subnormals replaced by zeros, or the same array if it has no subnormals."""
    dtype = as_dtype(values.dtype)
    if not dtype.is_float:
        return values
    wide = to_fp64(values)
    subnormal = (np.abs(wide) < dtype.smallest_normal) & (wide != 0)
    return convert(np.where(subnormal, np.copysign(0, wide), wide), dtype) if subnormal.any() else values


def _amount(name: str, text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    example = 10 if name == "approximation" else 1e-3
    raise BadInput(f"accept: {name} is {text!r}, but needs a number that is not negative, such as {name}={example}")

"""Changes to eps, and to the other constants of a reference."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.trace.changes.change import Change, term_count
from tileproof.trace.steps import Role, Step, is_float_array

_LARGEST_EPS = 2e-3
_USUAL_EPS = (1e-5, 1e-6, 1e-3, 1e-4, 1e-8, 1e-2)
_WITH_EPS = ("add", "clamp", "clamp_min", "maximum")


def constant_of(step: Step) -> tuple[int, float] | None:
    """Returns the position and value of the scalar constant in an arithmetic step, or None if there is none."""
    if step.name in (*_WITH_EPS, "sub", "rsub", "mul", "div", "pow") and any(map(is_float_array, step.operands[:2])):
        for at, each in enumerate(step.operands[:3]):
            is_scalar_array = is_float_array(each) and not each.ndim and each is not step.operands[0]
            if (type(each) in (int, float) or is_scalar_array) and 0 < abs(each) < math.inf:
                return at, float(each)
    return None


def is_eps(step: Step) -> bool:
    found = constant_of(step)
    return found is not None and step.name in _WITH_EPS and 0 < found[1] < _LARGEST_EPS


def eps(step: Step) -> Iterator[Change]:
    if not (found := constant_of(step)) or not is_eps(step):
        return
    at, value = found
    others = tuple(each for each in _USUAL_EPS if not math.isclose(each, value, rel_tol=0.1))
    yield Change("eps", f"eps ({value:.3g}) is absent", step.site, partial(_replaced, at), (0.0,))
    yield Change("eps", f"eps is {{:.3g}} in place of {value:.3g}", step.site, partial(_replaced, at), others)
    if step.name == "add" and at < 2:
        if step.after == "sqrt":
            yield Change("eps", "eps is added under the square root", step.site, _eps_inside, (at,))
        else:
            yield Change("eps", "eps is added after the square root", step.site, _eps_outside, (at,))
        yield Change("eps", "eps is used as a lower bound instead of being added", step.site, _eps_as_bound, (at,))


def others(step: Step, result: Array) -> Iterator[Change]:
    def change(text: str, alter: Any, amounts: tuple[float, ...]) -> Change:
        return Change("wrong constant", text, step.site, alter, amounts, varies=True)

    if not is_float_array(result):
        return
    if step.role in (Role.SUM, Role.VARIANCE) and (count := term_count(step)) > 1:
        counts = {count - 1, count + 1, *(-(-count // block) * block for block in (16, 32, 64, 128, 256, 1024))}
        text = f"{step.name} over {count} terms is off by a factor of {{:.6g}}, as with a wrong count"
        yield change(text, _scaled, tuple(count / n for n in sorted(counts - {count})))
    if step.role is Role.SOFTMAX or step.name == "exp":
        text = f"the operand of {step.name.strip('_')} is scaled by {{:.6g}}"
        yield change(text, _with_scaled_operand, (math.log(2), 1 / math.log(2)))
    if (found := constant_of(step)) and not is_eps(step):
        at, value = found
        neutral = 1.0 if step.name in ("mul", "div", "pow") else 0.0
        amounts = (neutral, value * value, value + 1, 1 / value, value + 0.5, value * 1.02)
        yield change(f"the constant {value:.6g} is {{:.6g}}", partial(_replaced, at), amounts)


def _replaced(at: int, step: Step, value: float) -> Any:
    return step.result(step.with_operand(at, np.asarray(value) if is_float_array(step.operands[at]) else value))


def _scaled(step: Step, factor: float) -> Any:
    return step.result() * factor


def _with_scaled_operand(step: Step, factor: float) -> Any:
    return step.result(step.with_operand(0, np.asarray(step.operands[0] * factor)))


def _eps_outside(step: Step, at: int) -> Any:
    return np.square(np.sqrt(step.operands[1 - at]) + step.operands[at])


def _eps_inside(step: Step, at: int) -> Any:
    return np.sqrt(np.square(step.operands[1 - at]) + step.operands[at])


def _eps_as_bound(step: Step, at: int) -> Any:
    return np.maximum(step.operands[1 - at], step.operands[at])

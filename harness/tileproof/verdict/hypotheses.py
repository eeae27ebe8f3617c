"""Finding the cause of a failure by testing it: the change to the reference that reproduces the kernel's output."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tileproof.errors import BadInput
from tileproof.golden.compute import Block, task_of
from tileproof.scalars.dtypes import BF16, FP16, Array, DType, dtype
from tileproof.scalars.rounding import convert, to_fp64, ulp
from tileproof.scalars.tensors import is_tensor, to_numpy
from tileproof.spec.call import Call, bind
from tileproof.trace.changes import Change, changes_of
from tileproof.trace.runs import Run

# In multiplications, of which a core does some ten thousand million a second.
_MOST_WORK, _FEWEST_RUNS = 2e11, 40
# The RMS of a right kernel's errors, as a share of their budgets, is below this.
_NOISE = 0.16
_REFINEMENTS = 8
# A change with a fitted amount has to be this much nearer than one without.
_PRICE_OF_FITTING = 1.02


@dataclass(frozen=True)
class Hypothesis:
    """`results(amount)` gives the outputs under it, or None."""

    cause: str
    describe: Callable[[Any], str]
    results: Callable[[Any], list[Array] | None]
    amounts: tuple[Any, ...] = (None,)
    varies: bool = False


class _Tried(NamedTuple):
    distance: float
    hypothesis: Hypothesis
    amount: Any


def hypotheses(call: Call, inputs: Sequence[Array], originals: Sequence[Any] = ()) -> tuple[list[Hypothesis], int]:
    """Returns the faults that may be planted in the reference, and the work of one run of it.

    `originals` are the inputs as the kernel got them, with their strides.
    """
    task = task_of(call, inputs)

    def checked(results: list[Array] | None) -> list[Array] | None:
        with suppress(BadInput):
            return results and task.checked(results)
        return None

    def of_change(change: Change) -> Hypothesis:
        def results(amount: Any) -> list[Array] | None:
            return checked(change.results(trace, amount))

        return Hypothesis(change.cause, change.describe, results, change.amounts, change.varies)

    def with_others(cause: str, text: str, other: Call, arrays: Callable[[], Sequence[Array]]) -> Hypothesis:
        def results(_: None) -> list[Array] | None:
            with suppress(BadInput):
                return checked(Run(task_of(other, arrays()).trace()).results())
            return None

        return Hypothesis(cause, lambda _: text, results)

    trace = task.trace()
    changes, work = changes_of(trace)
    of_the_call = [with_others(*each) for each in _other_calls(call, inputs, originals)]
    return [*of_the_call, *map(of_change, changes)], work


def _other_calls(
    call: Call, inputs: Sequence[Array], originals: Sequence[Any]
) -> Iterator[tuple[str, str, Call, Callable[[], Sequence[Array]]]]:
    def replaced(others: dict[int, Array]) -> list[Array]:
        return [others.get(at, x) for at, x in enumerate(inputs)]

    def rounded(kind: DType) -> list[Array]:
        return [convert(convert(x, kind), dtype(x.dtype)) if dtype(x.dtype).is_float else x for x in inputs]

    for name, attribute in call.spec.attributes.items():
        for value in (each for each in attribute.options if each != call.attributes[name]):
            with suppress(BadInput):
                other = bind(call.spec, call.operands, {**call.attributes, name: value})
                if other.outputs == call.outputs:
                    yield "other function", f"it computes the form with {name}={value!r}", other, lambda: inputs
    names, misread = call.input_names, {at: x for at, each in enumerate(originals) if (x := _misread(each)) is not None}
    for chosen in dict.fromkeys([tuple(misread), *((at,) for at in misread)] if misread else []):
        text = f"it reads {' and '.join(names[at] for at in chosen)} as if contiguous, and ignores the strides"
        yield "stride", text, call, partial(replaced, {at: misread[at] for at in chosen})
    for (i, a), (j, b) in itertools.islice(itertools.combinations(enumerate(inputs), 2), 45):
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            yield "other function", f"{names[i]} and {names[j]} are swapped", call, partial(replaced, {i: b, j: a})
    for kind in (BF16, FP16) if call.dtype.is_float and call.dtype.bits > 16 else ():
        yield "lower precision", f"the inputs are rounded to {kind}", call, partial(rounded, kind)


def _misread(tensor: Any) -> Array | None:
    """Returns what a kernel reads that takes a strided torch tensor for a contiguous one."""
    if not is_tensor(tensor) or isinstance(tensor, np.ndarray) or tensor.is_contiguous():
        return None
    with suppress(RuntimeError):  # Its memory may be too short for that.
        return to_numpy(tensor.as_strided((tensor.numel(),), (1,))).reshape(tensor.shape)
    return None


class _Fit:
    """How far the kernel's outputs lie from others, in units of the budget."""

    def __init__(self, actual: Sequence[Array], golden: Sequence[Block]) -> None:
        self.kinds = [dtype(each.dtype) for each in actual]
        self.actual = [to_fp64(each).reshape(-1) for each in actual]
        self.golden = [to_fp64(block.values) for block in golden]
        self.slack = [np.nan_to_num(0 if block.slack is None else block.slack, posinf=0) for block in golden]

    def errors(self, results: Sequence[Array]) -> Array:
        """Returns the errors of all outputs, scaled so that their norm is the root of a sum of mean squares."""
        parts = []
        for a, g, slack, kind, result in zip(self.actual, self.golden, self.slack, self.kinds, results, strict=True):
            other = to_fp64(np.asarray(result)).reshape(-1)
            sizes = np.fmax(np.abs(g), np.abs(a))
            room = slack + (3 * ulp(sizes, kind) if kind.is_float else np.full(a.size, 3.0))
            if kind.is_float:  # A result that overflows the type is infinite.
                other = np.where(np.abs(other) > kind.max, to_fp64(convert(other, kind)), other)
            same = (a == other) | ((a != a) & (other != other))
            shares = np.nan_to_num((a - other) / room, nan=1e9).clip(-1e9, 1e9)
            parts.append(np.where(same, 0, shares) / math.sqrt(a.size or 1))
        return np.concatenate(parts)


def _norm(errors: Array | None) -> float:
    return math.inf if errors is None else float(np.linalg.norm(errors))


def reproducing_change(
    call: Call, inputs: Sequence[Array], actual: Sequence[Array], golden: Sequence[Block], originals: Sequence[Any]
) -> tuple[str, str] | None:
    """Returns the cause and the description of the change that reproduces `actual`, if one does."""
    fit = _Fit(actual, golden)
    try:
        candidates, work = hypotheses(call, inputs, originals)
    except BadInput:
        return None
    unchanged, tried = _norm(fit.errors(fit.golden)), list[_Tried]()
    allowed = max(int(_MOST_WORK / max(work, 1)), _FEWEST_RUNS)

    def attempt(hypothesis: Hypothesis, amount: Any) -> Array | None:
        results = hypothesis.results(amount)
        errors = None if results is None else fit.errors(results)
        tried.append(_Tried(_norm(errors), hypothesis, amount))
        return errors

    def scaled(factor: float) -> list[Array]:
        return [g * factor if kind.is_float else g for g, kind in zip(fit.golden, fit.kinds, strict=True)]

    factor = Hypothesis("constant factor", "every result is the right one times {:.6g}".format, scaled, (1.01,), True)
    # The first amount of each comes before the second of any.
    plan = sorted(((rank, at) for at, each in enumerate(candidates) for rank in range(len(each.amounts))))
    for rank, at in plan[:allowed]:
        attempt(candidates[at], candidates[at].amounts[rank])
    attempt(factor, 1.01)
    nearest = {
        each.hypothesis: each for each in sorted(tried, key=lambda each: -each.distance) if each.hypothesis.varies
    }
    ranked = sorted(nearest.values(), key=lambda each: (each.hypothesis is not factor, each.distance))
    for start in ranked[: max(allowed // _REFINEMENTS, 3)]:
        if isinstance(start.amount, float):
            _fit_constant(start, attempt)
        elif start.distance < unchanged:
            _fit_count(start, attempt)

    def weighed(each: _Tried) -> float:
        is_fitted = isinstance(each.amount, float) and each.amount not in each.hypothesis.amounts
        return each.distance * (1 if not is_fitted else _PRICE_OF_FITTING ** (1 if each.hypothesis is factor else 2))

    best = min(tried, key=weighed)
    if _reproduces(best, unchanged, len(actual)):
        return best.hypothesis.cause, best.hypothesis.describe(best.amount)
    return _narrow_output(actual, fit)


def _reproduces(best: _Tried, unchanged: float, outputs: int) -> bool:
    left = best.distance / unchanged if unchanged else math.inf
    if best.hypothesis.cause == "lower precision":
        # No other fault follows the pattern of one rounding's errors, so it is enough to explain half of their square.
        return left < 0.7
    return left < 0.02 or (left < 0.75 and best.distance < _NOISE * math.sqrt(outputs))


def _narrow_output(actual: Sequence[Array], fit: _Fit) -> tuple[str, str] | None:
    for kind in (BF16, FP16):
        for found, golden in zip(actual, fit.golden, strict=True):
            own, wide = dtype(found.dtype), to_fp64(found).reshape(-1)
            if own.is_float and own.bits > 16 and np.array_equal(to_fp64(convert(found, kind)).reshape(-1), wide):
                is_near = np.linalg.norm(wide - golden) < 4 * kind.epsilon * np.linalg.norm(golden)
                if is_near and np.count_nonzero(to_fp64(convert(golden, kind)) != golden) > 16:
                    return "lower precision", f"every result is a value of {kind}"
    return None


def _fit_constant(start: _Tried, attempt: Callable[[Hypothesis, Any], Array | None]) -> None:
    """Takes Gauss-Newton steps, with secants for derivatives, until one gains little."""
    amounts = [start.amount * 1.001 or 0.001, start.amount]
    before, last = (attempt(start.hypothesis, amount) for amount in amounts)
    for _ in range(_REFINEMENTS):
        if before is None or last is None or np.array_equal(before, last):
            return
        slope = (last - before) / (amounts[-1] - amounts[-2])
        amounts.append(amounts[-1] - float(slope @ last / (slope @ slope)))
        before, last = last, attempt(start.hypothesis, amounts[-1])
        if _norm(last) > 0.95 * _norm(before):
            return


def _fit_count(start: _Tried, attempt: Callable[[Hypothesis, Any], Array | None]) -> None:
    """Walks to the nearest count, and halves its stride where no neighbour is nearer."""
    distances, count, stride = {start.amount: start.distance}, start.amount, max(start.amount // 2, 1)
    while stride and len(distances) < 2 * _REFINEMENTS:
        for other in {count + stride, max(count - stride, 1)} - distances.keys():
            distances[other] = _norm(attempt(start.hypothesis, other))
        nearest = min(distances, key=distances.__getitem__)
        count, stride = nearest, stride if nearest != count else stride // 2

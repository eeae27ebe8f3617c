"""Changes to one step of a reference, each of which is a fault that real kernels have.

A diagnosis looks for the one that reproduces a wrong output, and `tileproof mutate` plants them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import BF16, FP16, Array, DType
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.trace.runs import Run, Trace
from tileproof.trace.steps import Role, Site, Step, is_float_array

_ADDING = (Role.SUM, Role.PRODUCT, Role.SOFTMAX, Role.VARIANCE, Role.SCAN)
_LARGEST_EPS = 2e-3
_MOST_BLOCKS = 4096


@dataclass(frozen=True)
class Change:
    """`alter(step, amount)` gives the result of each step that it applies to, in place of the right one.

    `amounts` are those that are worth trying; `text` may show the amount. A change with no site applies to any step.
    If it `varies`, any amount near those may be the right one.
    """

    cause: str
    text: str
    site: Site | None
    alter: Callable[[Step, Any], Any]
    amounts: tuple[Any, ...] = (None,)
    varies: bool = False

    def describe(self, amount: Any) -> str:
        return self.text.format(amount) + (f", at {self.site.place}" if self.site else "")

    def results(self, trace: Trace, amount: Any) -> list[Array] | None:
        """Returns the outputs of the changed reference, or None if it can't run so."""
        try:
            return _Changed(trace, self, amount).results()
        except MemoryError:
            raise
        except Exception:
            return None


class _Changed(Run):
    def __init__(self, trace: Trace, change: Change, amount: Any) -> None:
        super().__init__(trace)
        self.change, self.amount = change, amount

    def evaluate(self, step: Step) -> Any:
        if self.change.site not in (None, step.site):
            return step.result()
        found = self.change.alter(step, self.amount)
        if found is None:
            return step.result()
        shares = isinstance(found, np.ndarray) and any(np.may_share_memory(found, x) for x in _arrays(step))
        return np.array(found, order="C") if shares or isinstance(found, np.generic) else found


class _Survey(Run):
    def reset(self) -> None:
        super().reset()
        self.changes: list[Change] = []
        self.work = 0  # About how many multiplications one run takes.

    def evaluate(self, step: Step) -> Any:
        result = step.result()
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, np.ndarray) and first.size:
            terms = step.operands[0].shape[-1] if step.role is Role.PRODUCT else 0
            self.work += 500_000 + max(x.size for x in (first, *_arrays(step))) * 50 + first.size * terms
            if self.occurrences[step.site] == 1:
                self.changes += [change for family in _FAMILIES for change in family(step, first, self.trace)]
        return result


def changes_of(trace: Trace) -> tuple[list[Change], int]:
    """Returns the changes that have a place in the reference, and the work of one run."""
    survey = _Survey(trace)
    survey.results()
    return list({(each.text, each.site): each for each in survey.changes}.values()), survey.work


def _arrays(step: Step) -> list[Array]:
    listed = (each if isinstance(each, list | tuple) else [each] for each in step.operands)
    return [x for each in listed for x in each if isinstance(x, np.ndarray)]


def through(values: Any, kind: DType) -> Any:
    return to_fp64(convert(values, kind)) if isinstance(values, np.ndarray) and values.dtype == np.float64 else values


def _precision(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    if step.kind is None or step.role in (Role.MOVE, Role.COMPARISON, Role.JUMP) or not is_float_array(result):
        return
    kinds = (trace.narrow,) if trace.narrow else (BF16, FP16)

    def rounded_operands(step: Step, kind: DType) -> Any:
        return step.result([through(x, kind) for x in step.operands])

    def all_rounded(step: Step, kind: DType) -> Any:
        return None if step.role is Role.SELECTION else through(rounded_operands(step, kind), kind)

    def of_products(step: Step, kind: DType) -> Any:
        return rounded_operands(step, kind) if step.role in (Role.PRODUCT, Role.CONTRACTION) else None

    def rounded_result(step: Step, kind: DType) -> Any:
        return through(step.result(), kind)

    cause, name = "lower precision", step.name.strip("_")
    if step.kind.bits > 16:
        yield Change(cause, "every step is rounded to {}", None, all_rounded, kinds)
        yield Change(cause, f"the result of {name} is rounded to {{}}", step.site, rounded_result, kinds)
    if not trace.narrow:
        yield Change(cause, f"the operands of {name} are rounded to {{}}", step.site, rounded_operands, kinds)
        if step.role in (Role.PRODUCT, Role.CONTRACTION):
            yield Change(cause, "the operands of each product are rounded to {}", None, of_products, kinds)
    if step.role in (Role.SUM, Role.PRODUCT, Role.SCAN) and (count := _terms(step)) > 8:
        blocks = [block for block in (16, 32, 64, 128, 8, 256, 1) if block < count <= block * _MOST_BLOCKS]
        text = f"{name} accumulates in {{0[0]}}, {{0[1]}} terms at a time"
        yield Change(cause, text, step.site, _narrow_accumulator, tuple((k, n) for n in blocks for k in kinds))


def _terms(step: Step) -> int:
    x = step.operands[0]
    return int(x.shape[-1]) if step.role is Role.PRODUCT else math.prod(x.shape[axis] for axis in step.axes)


def _rows(step: Step) -> Array:
    """Returns the first operand with its terms along the last axis."""
    x, count = step.operands[0], len(step.axes)
    moved = np.moveaxis(x, step.axes, range(x.ndim - count, x.ndim))
    return np.asarray(moved.reshape(*moved.shape[: x.ndim - count], -1))


def _from_rows(step: Step, rows: Array) -> Array:
    x, count = step.operands[0], len(step.axes)
    last = range(x.ndim - count, x.ndim)
    return np.ascontiguousarray(np.moveaxis(rows.reshape(np.moveaxis(x, step.axes, last).shape), last, step.axes))


def _narrow_accumulator(step: Step, how: tuple[DType, int]) -> Array:
    (kind, block), right = how, step.result()
    rows, total, partials = step.operands[0] if step.role is Role.PRODUCT else _rows(step), np.zeros(()), []
    for start in range(0, _terms(step), block):
        part = rows[..., start : start + block]
        if step.role is Role.SCAN:
            partials.append(through(total + part.cumsum(-1), kind))
            total = partials[-1][..., -1:]
        else:
            added = (
                part @ step.operands[1][..., start : start + block, :] if step.role is Role.PRODUCT else part.sum(-1)
            )
            total = through(np.asarray(total + added), kind)
    if partials:
        return _from_rows(step, np.concatenate(partials, -1))
    return np.asarray(total.reshape(right.shape) / (_terms(step) if step.name == "mean" else 1))


def _lost_terms(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    name = step.name.strip("_")
    if step.role is Role.CONTRACTION and step.name == "convolution":
        for axis, what in ((1, "input channels"), (-1, "taps")):
            if step.operands[1].shape[axis] > 1:
                text = f"the last {{}} {what} of the convolution are lost"
                counts = _tails(step.operands[1].shape[axis])
                yield Change("lost terms", text, step.site, _without_weights(axis), counts, varies=True)
    is_exp = step.name == "exp" and result.ndim and result.shape[-1] > 2
    if not is_exp and (step.role not in _ADDING or step.role is Role.SCAN or _terms(step) < 2):
        return
    count = result.shape[-1] if is_exp else _terms(step)
    yield Change("lost terms", f"{name} loses its last {{}} terms", step.site, _without, _tails(count), varies=True)
    yield Change("lost terms", f"{name} loses its first {{}} terms", step.site, _without_first, (1, 16), varies=True)
    if step.role is Role.SOFTMAX:
        text = "softmax leaves its last {} terms out of the sum that it divides by"
        yield Change("lost terms", text, step.site, _short_denominator, _tails(count), varies=True)


def _tails(count: int) -> tuple[int, ...]:
    """Returns the likely lengths of a lost tail: what is left after whole blocks, or one block."""
    blocks = (64, 32, 16, 128, 8, 256, 4, 512, 1024)
    lengths = (1, *(count % block or block for block in blocks), 2, count // 2)
    return tuple(dict.fromkeys(length for length in lengths if 0 < length < count))


def _without(step: Step, count: int, first: bool = False) -> Any:
    lost = slice(count) if first else slice(-count, None)
    if step.role is Role.VARIANCE:
        kept = _rows(step)[..., count:] if first else _rows(step)[..., :-count]
        return kept.var(-1).reshape(step.result().shape)
    along_last = step.role is Role.PRODUCT or step.name == "exp"
    rows = (step.operands[0] if along_last else _rows(step)).copy()
    rows[..., lost] = -np.inf if step.role is Role.SOFTMAX or step.name == "exp" else 0
    return step.result(step.with_operand(0, rows if along_last else _from_rows(step, rows)))


def _without_first(step: Step, count: int) -> Any:
    return _without(step, count, first=True)


def _short_denominator(step: Step, count: int) -> Array:
    shares = _rows(Step(step.name, step.role, step.call, [step.result()], {}, step.kind, step.axes))
    return _from_rows(step, shares / shares[..., :-count].sum(-1, keepdims=True))


def _without_weights(axis: int) -> Callable[[Step, int], Any]:
    def alter(step: Step, count: int) -> Any:
        weights = step.operands[1].copy()
        np.moveaxis(weights, axis, 0)[-count:] = 0
        return step.result(step.with_operand(1, weights))

    return alter


def _constant_at(step: Step) -> int | None:
    """Returns the position of a float constant among the operands of an arithmetic step."""
    for at, each in enumerate(step.operands[:3]):
        is_number = type(each) in (int, float) or (is_float_array(each) and each.size == 1)
        if is_number and any(is_float_array(x) and x is not each for x in step.operands[:2]):
            return at
    return None


def _constants(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    name = step.name.strip("_")
    if step.role in (Role.SUM, Role.VARIANCE) and is_float_array(result) and (count := _terms(step)) > 1:
        counts = {count - 1, count + 1, *(-(-count // block) * block for block in (16, 32, 64, 128, 256))} - {count}
        text = f"{name} is off by a factor of {{:.6g}}, as with another count than {count}"
        yield Change("wrong constant", text, step.site, _scaled, tuple(count / n for n in sorted(counts)), varies=True)
    if step.role is Role.SOFTMAX:
        text = "the scores of softmax are scaled by {:.6g}"
        factors = (math.log(2), 1 / math.log(2))
        yield Change("wrong constant", text, step.site, _with_scaled_operand, factors, varies=True)
    at = (
        _constant_at(step)
        if step.name in ("add", "sub", "rsub", "mul", "div", "clamp", "clamp_min", "maximum")
        else None
    )
    if at is None or not is_float_array(result) or not (value := float(np.ravel(step.operands[at])[0])):
        return

    def replaced(step: Step, other: float) -> Any:
        return step.result(step.with_operand(at, step.operands[at] * 0 + other))

    if 0 < value < _LARGEST_EPS and step.name in ("add", "clamp", "clamp_min", "maximum"):
        yield Change("eps", f"eps ({value:.3g}) is absent", step.site, replaced, (0.0,))
        others = tuple(
            each for each in (1e-5, 1e-6, 1e-3, 1e-4, 1e-8, 1e-2) if not math.isclose(each, value, rel_tol=0.1)
        )
        yield Change("eps", f"eps is {{:.3g}} in place of {value:.3g}", step.site, replaced, others)
        if step.name == "add":
            moves = {"after the square root": _eps_outside, "under the square root": _eps_inside}
            for where, move in moves.items():
                yield Change("eps", f"eps is added {where}", step.site, move, (at,))
    elif math.isfinite(value):
        others = (1.0 if step.name in ("mul", "div") else 0.0, value * value, value + 1)
        yield Change(
            "wrong constant", f"the constant {value:.6g} is {{:.6g}}", step.site, replaced, others, varies=True
        )


def _scaled(step: Step, factor: float) -> Any:
    return step.result() * factor


def _with_scaled_operand(step: Step, factor: float) -> Any:
    return step.result(step.with_operand(0, step.operands[0] * factor))


def _eps_outside(step: Step, at: int) -> Any:
    return np.square(np.sqrt(step.operands[1 - at]) + step.operands[at])


def _eps_inside(step: Step, at: int) -> Any:
    return np.sqrt(np.square(step.operands[1 - at]) + step.operands[at])


def _masks(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    if step.name in ("tril", "triu"):

        def moved(step: Step, by: int) -> Any:
            return step.result([step.operands[0], (step.operands[1:] or [0])[0] + by])

        aligned = result.shape[-1] - result.shape[-2]
        amounts = tuple(dict.fromkeys(each for each in (1, -1, aligned, -aligned) if each))
        yield Change("mask", "the mask's diagonal is moved by {}", step.site, moved, amounts)
    if step.name not in ("where", "masked_fill", "add") or not result.ndim:
        return
    for at, mask in enumerate(step.operands[:2]):
        is_additive = step.name == "add" and is_float_array(mask) and mask.max() == 0 and mask.min() <= -1e4
        if isinstance(mask, np.ndarray) and mask.ndim and (mask.dtype == bool or is_additive):
            aligned = mask.shape[-1] - mask.shape[-2] if mask.ndim > 1 else 0
            amounts = tuple(dict.fromkeys(each for each in (1, -1, aligned, -aligned) if each))
            yield Change("mask", "the mask is shifted by {} along its last axis", step.site, _shifted(at), amounts)
            fills = (0.0,) if is_additive else (False, True)
            yield Change("mask", "the mask is ignored", step.site, _filled(at), fills)


def _shifted(at: int) -> Callable[[Step, int], Any]:
    def alter(step: Step, by: int) -> Any:
        mask = step.operands[at]
        positions = np.arange(mask.shape[-1]) - by
        moved = mask[..., positions.clip(0, mask.shape[-1] - 1)]
        # A causal mask goes on past its last key as masked.
        moved[..., positions >= mask.shape[-1]] = mask[(0,) * (mask.ndim - 1)][-1] if mask.ndim > 1 else mask[-1]
        return step.result(step.with_operand(at, np.ascontiguousarray(moved)))

    return alter


def _filled(at: int) -> Callable[[Step, Any], Any]:
    return lambda step, value: step.result(step.with_operand(at, np.full_like(step.operands[at], value)))


def _heads(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    if _repeated_heads(step, result) is not None:
        ways = ("in turn, as h % n", "in groups, as h // g", "all to the first")
        yield Change("head mapping", "query heads are mapped to key and value heads {}", None, _other_heads, ways)


def _repeated_heads(step: Step, result: Array) -> tuple[int, Array] | None:
    """Returns the axis along which a step repeats heads, and those heads."""
    x = step.operands[0] if step.operands else None
    if not is_float_array(x) or x is None or x.ndim < 3 or not isinstance(result, np.ndarray):
        return None
    if step.name == "clone":  # torch repeats by expanding a new axis, and copying.
        axis = next((at for at in range(1, x.ndim - 1) if x.strides[at] == 0 and min(x.shape[at - 1 : at + 1]) > 1), 0)
        return (axis - 1, np.take(x, 0, axis)) if axis else None
    if step.name in ("repeat", "repeat_interleave", "index_select", "index") and x.ndim == result.ndim:
        grown = [at for at in range(x.ndim) if result.shape[at] != x.shape[at]]
        if len(grown) == 1 and x.shape[grown[0]] > 1 and result.shape[grown[0]] % x.shape[grown[0]] == 0:
            return grown[0], x
    return None


def _other_heads(step: Step, way: str) -> Any:
    if step.role is not Role.MOVE or (found := _repeated_heads(step, result := step.result())) is None:
        return None
    axis, heads = found
    count, every = heads.shape[axis], np.arange(heads.shape[axis] * result.size // heads.size)
    chosen = every % count if "%" in way else every * count // every.size if "//" in way else every * 0
    return np.take(heads, chosen, axis).reshape(result.shape)


def _layouts(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    def misread(step: Step, at: int) -> Any:
        x = step.operands[at]
        other = x.swapaxes(-1, -2).reshape(x.shape) if x.strides[-1] > x.strides[-2] else _columns_first(x)
        return step.result(step.with_operand(at, np.ascontiguousarray(other)))

    for at in (0, 1) if step.role is Role.PRODUCT else ():
        if min(step.operands[at].shape[-2:]) > 1:
            text = f"the {('first', 'second')[at]} operand of the product is read in the transposed layout"
            yield Change("stride", text, step.site, misread, (at,))


def _columns_first(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2]).swapaxes(-1, -2)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Array) -> Any:
    from tileproof.scalars.tensors import import_torch

    return import_torch().nn.functional.gelu(import_torch().from_numpy(np.ascontiguousarray(x))).numpy()


_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "gelu with erf": _gelu,
    "gelu with tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "x * sigmoid(1.702 x)": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "towards zero": np.trunc,
    "down": np.floor,
    "up": np.ceil,
    "to nearest, with ties away from zero": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "to nearest, with ties upwards": lambda x: np.floor(x + 0.5),
    "to nearest even": np.rint,
}
_SIBLINGS = {"exp": np.exp2, "exp2": np.exp, "log": np.log2, "sqrt": np.reciprocal, "sin": np.cos, "cos": np.sin}


def _functions(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    def other(table: dict[str, Callable[[Array], Any]]) -> Callable[[Step, str], Any]:
        return lambda step, name: (
            step.result([table[name](step.operands[0])]) if is_cast else table[name](step.operands[0])
        )

    name, is_cast = step.name, result.dtype.kind in "iu"
    if not step.operands or not is_float_array(step.operands[0]):
        return
    if name in ("gelu", "silu", "relu", "sigmoid", "tanh"):
        yield Change("other function", f"it computes {{}} for {name}", step.site, other(_ACTIVATIONS), (*_ACTIVATIONS,))
    if name in _SIBLINGS:
        sibling = _SIBLINGS[name].__name__
        yield Change(
            "other function", f"it computes {{}} for {name}", step.site, other({sibling: _SIBLINGS[name]}), (sibling,)
        )
    if name in ("round", "trunc", "floor"):
        yield Change("rounding mode", "it rounds {}", step.site, other(_ROUNDINGS), (*_ROUNDINGS,))
    if name in ("add", "sub") and len(_arrays(step)) == 2:
        yield Change("other function", f"the second operand of {name} has the other sign", step.site, _negated)


def _negated(step: Step, _: None) -> Any:
    return step.result(step.with_operand(1, -step.operands[1]))


def _missing(step: Step, result: Array, trace: Trace) -> Iterator[Change]:
    def skipped(step: Step, at: int) -> Any:
        return np.broadcast_to(step.operands[at], step.result().shape).astype(result_type)

    name, result_type = step.name.strip("_"), result.dtype
    if step.name == "convolution" and step.operands[2] is not None:
        text = "the bias of the convolution is left out"
        yield Change("missing step", text, step.site, lambda step, _: step.result(step.with_operand(2, None)))
    roles = (Role.ARITHMETIC, Role.FUNCTION, Role.CLAMP, Role.SOFTMAX)
    if (step.role not in roles and name not in ("neg", "abs")) or name in ("exp", "pow", "square"):
        return
    arrays = [at for at, x in enumerate(step.operands[:2]) if isinstance(x, np.ndarray)]
    constant = _constant_at(step)
    is_eps = constant is not None and 0 < np.ravel(step.operands[constant])[0] < _LARGEST_EPS
    if is_eps or (constant is not None and name in ("mul", "div")):
        return  # Other changes give those constants another value.
    for at in arrays if name in ("add", "mul") else arrays[:1]:
        if step.operands[at].shape == result.shape and step.operands[at].dtype.kind != "b":
            operand = f", with only its {('first', 'second')[at]} operand kept" if len(arrays) == 2 else ""
            yield Change("missing step", f"{name} is left out{operand}", step.site, skipped, (at,))


# The cheap and the common come first, since a diagnosis may not have time for all.
_FAMILIES = (_heads, _masks, _constants, _missing, _functions, _lost_terms, _layouts, _precision)

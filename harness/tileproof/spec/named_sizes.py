"""The short way to write a fused operator: a reference, and its operands' shapes with named sizes."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tileproof.errors import BadInput, running_spec_code
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FLOATS, FP32, INT32, Array, DType, Shape, as_dtype, format_shape
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import convert
from tileproof.spec import data
from tileproof.spec.libraries import in_its_library, result_types, weight_types
from tileproof.spec.sample import Sample, SampleOperand, sample
from tileproof.spec.spec import Operand, Spec
from tileproof.spec.user_kernel import user_kernel

# Each row is one case: the size of the last axis, of the one before it, of any others, and whether it is a smoke case.
_SIZES = (
    (100, 37, 3, True),
    (128, 32, 2, True),
    (33, 1, 1, True),
    (1, 9, 2, False),
    (31, 7, 5, False),
    (1030, 66, 1, False),
    (64, 130, 4, False),
)


@dataclass(frozen=True)
class Shaped:
    """A tensor operand with named axes. If `below` is set, its values are whole numbers from 0 to that size minus 1."""

    axes: str
    dtype: DType | None = None
    domain: tuple[float, float] = (-4, 4)
    below: str | None = None
    unique: bool = False


def tensor(axes: str, dtype: Any = None, domain: tuple[float, float] = (-4, 4)) -> Shaped:
    """Returns a tensor operand for `tp.operator` that has a fixed dtype, or its own range of values."""
    return Shaped(axes, dtype and as_dtype(dtype), domain)


def indices(axes: str, *, below: str | int, dtype: Any = INT32, unique: bool = False) -> Shaped:
    """Returns an operand whose values are indices into the axis `below`. `below="S+1"` gives lengths from 0 to S."""
    return Shaped(axes, as_dtype(dtype), below=str(below), unique=unique)


def operator(
    name: str,
    reference: Callable[..., Any],
    operands: Mapping[str, str | Shaped | Element | float],
    *,
    kernel: Callable[..., Any] | None = None,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    dtypes: Sequence[Any] | None = None,
    output_dtypes: Sequence[Any] = (),
    **fields: Any,
) -> Spec:
    """Returns a spec made from a reference function and its operands' shapes, as docs/operators.md describes."""
    given = {key: _operand(name, key, each) for key, each in operands.items()}
    shaped = {key: each for key, each in given.items() if isinstance(each, Shaped)}
    if not shaped:
        raise BadInput(f"{name}: at least one operand must be a tensor")
    all_typed = all(each.dtype for each in shaped.values())
    names = list(dict.fromkeys(_parse(axis)[1] for each in shaped.values() for axis in each.axes.split()))
    names = list(filter(None, names))
    choices = {key: np.atleast_1d(each).tolist() for key, each in (sizes or {}).items()}
    bounds = [_parse(each.below)[1] for each in shaped.values() if each.below]
    if unknown := {*choices, *bounds} - {*names, ""}:
        raise BadInput(f"{name}: no operand has an axis named {min(unknown)}")

    def sizes_of(tensors: Sequence[Any]) -> dict[str, int]:
        found = {"": 0}
        for (key, each), actual in zip(given.items(), tensors, strict=True):
            if isinstance(each, Shaped):
                for axis, size in zip(each.axes.split(), actual.shape, strict=False):
                    factor, axis_name, offset = _parse(axis)
                    found.setdefault(axis_name, (size - offset) // factor)
                if len(each.axes.split()) != actual.ndim or _shape(each.axes, found) != actual.shape:
                    raise BadInput(f"{key} must have the shape [{each.axes}], but has {format_shape(actual.shape)}")
            elif not isinstance(actual, Element) and actual.ndim:
                raise BadInput(f"{key} must be a scalar")
        return found

    def declare(key: str, each: Shaped | Element) -> Operand:
        if isinstance(each, Element):
            return Operand(key, scalar=True, dtypes=(each.dtype,) if all_typed else None)

        def positions(request: data.Request) -> Array:
            (limit,) = _shape(each.below or "", sizes_of(request.operands))
            count = request.tensor.size
            return request.stream.permutation(limit)[:count] if each.unique else request.uniform(0, limit - 1)

        values = data.Data("", positions) if each.below else data.UNIFORM
        return Operand(key, dtypes=(each.dtype,) if each.dtype else None, domain=each.domain, data=values)

    def trial(dtype: DType, shapes: Sequence[Shape]) -> list[Array]:
        return [_trial_value(each, shape, dtype) for each, shape in zip(given.values(), shapes, strict=True)]

    @cache
    def results(dtype: DType, shapes: tuple[Shape, ...], *attributes: tuple[str, Any]) -> list[TensorType]:
        return result_types(reference, trial(dtype, shapes), dict(attributes), dtype)

    def output(*tensors: Any, **attributes: Any) -> tuple[TensorType, ...]:
        found = sizes_of(tensors)
        for (key, each), actual in zip(given.items(), tensors, strict=True):
            if isinstance(each, Shaped) and each.below:
                (limit,) = _shape(each.below, found)
                if limit < (actual.size if each.unique else min(actual.size, 1)):
                    raise BadInput(
                        f"{key} holds {actual.size} indices, but {each.below} = {limit} is too small for that"
                    )
        pairs = zip(given.values(), tensors, strict=True)
        dtype = next((x.dtype for each, x in pairs if isinstance(each, Shaped) and each.dtype is None), case_dtypes[0])
        made = results(dtype, tuple(getattr(each, "shape", ()) for each in tensors), *attributes.items())
        chosen = [each and as_dtype(each) for each in (*output_dtypes, *[None] * len(made))]
        return tuple(TensorType(out.shape, wanted or out.dtype) for out, wanted in zip(made, chosen, strict=False))

    def operands_at(found: Mapping[str, int]) -> list[SampleOperand]:
        return [each if isinstance(each, Element) else _shape(each.axes, found) for each in given.values()]

    def sizes_at(row: int) -> dict[str, int]:
        last, second, other, _ = _SIZES[row % len(_SIZES)]
        axes = [_parse(axis)[1] for axis in next(iter(shaped.values())).axes.split()]
        found = {each: other if each in axes else second + 3 + 8 * at for at, each in enumerate(names)}
        found |= dict(zip(axes[::-1], (last, second), strict=False))
        return found | {key: each[row % len(each)] for key, each in choices.items()} | {"": 0}

    def samples(dtype: DType) -> Iterator[Sample]:
        longest = max(map(len, choices.values()), default=0)
        made = [
            sample(*operands_at(sizes_at(row)), smoke=row < longest or _SIZES[row][-1])
            for row in range(max(len(_SIZES), longest))
        ]
        crossed = enumerate(_remaining_pairs(choices))
        made += [sample(*operands_at(sizes_at(row % 3) | found), smoke=True) for row, found in crossed]
        for values in (data.NEGATIVE, data.POSITIVE, data.WHOLE, data.CONSTANT) if dtype.is_float else ():
            takes_any = [(each.dtype or dtype) is dtype and each.domain == Shaped.domain for each in shaped.values()]
            chosen = [values if at == 0 and fine else None for at, fine in enumerate(takes_any)]
            made.append(sample(*operands_at(sizes_at(0)), data=chosen))
        return iter([each for each in made if has_enough_positions(each)] or made)

    def has_enough_positions(each: Sample) -> bool:
        found = sizes_of([TensorType(o, FP32) if isinstance(o, tuple) else o for o in each.operands])
        unique = [one for one in shaped.values() if one.unique and one.below]
        return all(np.prod(_shape(one.axes, found)) <= _shape(one.below or "", found)[0] for one in unique)

    def shapes_for(shape: Shape) -> list[Any]:
        """Returns all operands for a `--shape`, which is one size for each axis name or the first operand's shape."""
        axes = names if len(shape) == len(names) else next(iter(shaped.values())).axes.split()
        if len(shape) != len(axes):
            raise BadInput(f"{name}: --shape must give the sizes of {', '.join(names)}, or the first operand's shape")
        parsed = zip(map(_parse, axes), shape, strict=True)
        return operands_at(sizes_at(0) | {key: (size - add) // factor for (factor, key, add), size in parsed if key})

    def only_type(outputs: Sequence[Any]) -> list[DType]:
        """Returns a list with the first float dtype among the outputs and operands, or else the first dtype."""
        found = [as_dtype(each) for each in (*outputs, *(operand.dtype for operand in given.values())) if each]
        return sorted(found, key=lambda dtype: not dtype.is_float)[:1]

    listed = dtypes or (only_type(output_dtypes) if all_typed else weight_types(reference) or FLOATS)
    case_dtypes = list(map(as_dtype, listed))
    first = trial(case_dtypes[0], [each if isinstance(each, tuple) else () for each in operands_at(sizes_at(0))])
    numbers = tuple(at for at, each in enumerate(given.values()) if isinstance(each, Element))
    usual = {key: each.default for key, each in fields.get("attributes", {}).items()}
    reference, keys = in_its_library(name, reference, first, usual, numbers, case_dtypes[0])
    if all_typed and not dtypes:
        with running_spec_code(f"{name}'s reference"):
            returned = result_types(reference, first, usual, case_dtypes[0])
            case_dtypes = only_type([*output_dtypes, *(each.dtype for each in returned)])
    defaults: dict[str, Any] = {"samples": samples, "shapes_for": shapes_for, "any_data": False, "output_names": keys}
    return Spec(
        name=name,
        operands=[declare(key, each) for key, each in given.items()],
        reference=reference,
        dtypes=case_dtypes,
        output=output,
        user_kernel=kernel and user_kernel(kernel),
        **defaults | fields,
    )


def _remaining_pairs(choices: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    """Yields more combinations of sizes, until each value of an axis has met each value of every other axis.

    The combinations that take the n-th value of every list count as covered already.
    """

    def pairs_in(sizes: Mapping[str, int]) -> set[frozenset[tuple[str, int]]]:
        return set(map(frozenset, itertools.combinations(sizes.items(), 2)))

    rows = range(max(map(len, choices.values()), default=0))
    covered = set().union(*(pairs_in({key: each[row % len(each)] for key, each in choices.items()}) for row in rows))
    for one, other in itertools.combinations(choices, 2):
        for values in itertools.product(choices[one], choices[other]):
            if not pairs_in(found := dict(zip((one, other), values, strict=True))) <= covered:
                for key in [key for key in choices if key not in found]:
                    gains = {size: len(pairs_in(found | {key: size}) - covered) for size in choices[key]}
                    found[key] = max(gains, key=gains.__getitem__)
                covered |= pairs_in(found)
                yield found


def _operand(name: str, key: str, given: object) -> Shaped | Element:
    if isinstance(given, str):
        return Shaped(given)
    if isinstance(given, int | float):
        return Element(FP32 if isinstance(given, float) else INT32, given)
    if not isinstance(given, Shaped | Element):
        raise BadInput(f'{name}: {key} must be a shape such as "rows 128", or a scalar, not {given!r}')
    return given


def _trial_value(operand: Shaped | Element, shape: Shape, dtype: DType) -> Array:
    if isinstance(operand, Element):
        return np.array(operand.value)
    dtype = operand.dtype or dtype
    if dtype.is_float:
        return convert(np.resize(np.linspace(0.5, 1, 13), shape), dtype)
    return np.full(shape, int(operand.below is None), dtype.numpy)


def _parse(axis: str) -> tuple[int, str, int]:
    """Returns an axis as (factor, name, offset): `2*H+1` gives (2, "H", 1), and `128` gives (1, "", 128)."""
    if axis.isdecimal():
        return 1, "", int(axis)
    parts = re.fullmatch(r"(?:([1-9]\d*)\*)?([^\W\d]\w*)([+-]\d+)?", axis)
    if not parts:
        raise BadInput(f"{axis!r} is not a size such as H, 128, 2*H or S+1; separate sizes with spaces")
    return int(parts[1] or 1), parts[2], int(parts[3] or 0)


def _shape(axes: str, sizes: Mapping[str, int]) -> Shape:
    return tuple(factor * sizes.get(name, 0) + offset for factor, name, offset in map(_parse, axes.split()))

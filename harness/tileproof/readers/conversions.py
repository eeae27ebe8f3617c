"""Specs with a type conversion before or after the operator, since PyPTO's operations allow mixed types."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from tileproof.kernel import schedules
from tileproof.kernel.tracing import Tensor, TensorType
from tileproof.scalars.dtypes import Array, DType
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.scalars.tensors import torch_dtype
from tileproof.spec.spec import Spec


@cache
def promoting(spec: Spec, dtypes: tuple[DType, ...], to: DType) -> Spec:
    """Returns a copy of `spec` that takes tensors of `dtypes`, and first converts each of them to `to`."""
    reference, kernel, torch = spec.reference, spec.kernel, spec.torch
    others = (replace(operand, dtypes=(dtype,)) for operand, dtype in zip(spec.operands[1:], dtypes[1:], strict=True))

    def promoted(x: Array) -> Array:
        return to_fp64(convert(x, to)) if to.is_float else convert(x, to)

    return replace(
        spec,
        operands=[replace(spec.operands[0], scalar=False), *others],
        dtypes=dtypes[:1],
        compute=lambda _: spec.compute(to),
        output=lambda *given, **how: spec.output(*(TensorType(x.shape, to) for x in given), **how),
        reference=lambda *given, **how: reference(*map(promoted, given), **how),
        kernel=kernel and (lambda *given, **how: kernel(*(_converted(x, to) for x in given), **how)),
        torch=torch and (lambda *given, **how: torch(*(x.to(torch_dtype(to)) for x in given), **how)),
    )


@cache
def with_index_type(spec: Spec, to: DType) -> Spec:
    """Returns a copy of `spec` whose last output (the indices) has type `to`. Its kernel must take `index_type`."""

    def last_changed(function: Any, change: Any) -> Any:
        def changed(*given: Any, **how: Any) -> Any:
            results = function(*given, **how)
            return (*results[:-1], change(results[-1])) if isinstance(results, Sequence) else change(results)

        return function and changed

    return replace(
        spec,
        output=last_changed(spec.output, lambda x: TensorType(x.shape, to)),
        kernel=spec.kernel and partial(spec.kernel, index_type=to),
        torch=last_changed(spec.torch, lambda x: x.to(torch_dtype(to))),
    )


def _converted(x: Tensor, to: DType) -> Any:
    return x if x.dtype is to else schedules.map(lambda tile: tile.to(to), x)

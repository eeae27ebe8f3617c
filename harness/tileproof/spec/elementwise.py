"""The short way to write an elementwise operator."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel import schedules
from tileproof.kernel.tiles import Tile
from tileproof.kernel.tracing import Tensor, TensorType
from tileproof.scalars.dtypes import FLOATS, DType, as_dtype, format_shape
from tileproof.scalars.element import Element
from tileproof.scalars.tensors import is_tensor, torch_dtype
from tileproof.spec import suites
from tileproof.spec.call import Given, leading_operand
from tileproof.spec.sample import Sample, SampleOperand
from tileproof.spec.spec import Operand, Spec


def broadcast(*operands: Given, **_: Any) -> TensorType:
    """Returns the type of an elementwise output: the operands' broadcast shape, with the first tensor's dtype."""
    tensors = [operand for operand in operands if isinstance(operand, TensorType)]
    rank = max(tensor.ndim for tensor in tensors)
    columns = zip(*((1,) * (rank - tensor.ndim) + tensor.shape for tensor in tensors), strict=True)
    sizes = [set(column) - {1} or {1} for column in columns]
    if any(len(size) > 1 for size in sizes):
        raise BadInput(f"shapes {' and '.join(format_shape(t.shape) for t in tensors)} don't broadcast")
    return TensorType(tuple(size.pop() for size in sizes), tensors[0].dtype)


def elementwise(
    name: str,
    *,
    body: Callable[..., Tile],
    reference: Callable[..., Any],
    torch: Callable[..., Any] | None = None,
    dtypes: Sequence[DType] = FLOATS,
    domain: tuple[float, float] = (-4, 4),
    result: DType | None = None,
    native: bool = False,
    **fields: Any,
) -> Spec:
    """Returns the spec of an elementwise operator, whose kernel applies `body` to each tile.

    By default the operands are the parameters of `body`. If there are several, any of them may be a scalar. `body`
    computes in fp32 for 16-bit floats. Set `native` if it is exact or rounds correctly; it then uses fp32 only if an
    operand is a scalar. `result` is the output's dtype, if that differs. `fields` are passed to Spec.
    """
    names = [each for each in inspect.signature(body).parameters if each not in fields.get("attributes", {})]
    declared = fields.pop("operands", None) or [Operand(each, scalar=len(names) > 1, domain=domain) for each in names]

    def untyped(operands: Sequence[Any]) -> list[Any]:
        """Returns the operands that have the call's dtype. That leaves out a boolean condition, for example."""
        return [each for each, operand in zip(operands, declared, strict=True) if operand.dtypes is None]

    def output(*operands: Given, **_: Any) -> TensorType:
        tensors = [each for each in untyped(operands) if isinstance(each, TensorType)]
        if not tensors:
            raise BadInput("got only scalars, but at least one operand must be a tensor")
        return TensorType(broadcast(*operands).shape, result or tensors[0].dtype)

    def kernel(*operands: Tensor | Element | None, **attributes: Any) -> Any:
        dtype = leading_operand(declared, operands).dtype
        compute = dtype if native and not any(isinstance(each, Element) for each in operands) else spec.compute(dtype)

        def widened(*tiles: Tile) -> Tile:
            remaining = iter(tiles)
            arguments = [None if each is None else next(remaining) for each in operands]
            arguments = [
                t if t is None or d.dtypes else t.to(compute) for t, d in zip(arguments, declared, strict=True)
            ]
            return body(*arguments, **attributes).to(result or dtype)

        return schedules.map(widened, *(each for each in operands if each is not None))

    def torch_form(*operands: Any, **attributes: Any) -> Any:
        assert torch is not None
        if all(each is None or is_tensor(each) for each in operands):
            return torch(*operands, **attributes)
        # torch would narrow a scalar to the tensor's type for some operators, and not for others.
        first = next(filter(is_tensor, untyped(operands)))
        compute = torch_dtype(spec.compute(as_dtype(first.dtype)))
        arguments = [
            o if o is None or d.dtypes else o.to(compute) if is_tensor(o) else first.new_tensor(o, dtype=compute)
            for o, d in zip(operands, declared, strict=True)
        ]
        returned = torch(*arguments, **attributes)
        return returned.to(first.dtype) if returned.dtype == compute and result is None else returned

    def samples(dtype: DType) -> Iterator[Sample]:
        for each in suites.binary(dtype) if len(declared) == 2 else suites.unary(dtype):
            operands = each.operands * (len(declared) // len(each.operands))
            yield replace(each, operands=tuple(map(_tamed, declared, operands)))

    defaults: dict[str, Any] = {"output": output, "samples": samples}
    spec = Spec(
        name=name,
        operands=declared,
        dtypes=dtypes,
        reference=reference,
        kernel=kernel,
        torch=torch and torch_form,
        batch_axes=lambda *operands, **_: broadcast(*operands).ndim,
        **defaults | fields,
    )
    return spec


def _tamed(declared: Operand, operand: SampleOperand) -> SampleOperand:
    if not isinstance(operand, Element) or declared.tame is None:
        return operand
    return Element(operand.dtype, declared.tame(np.array([operand.cast(operand.dtype)]))[0])

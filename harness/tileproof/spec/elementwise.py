"""The short way to write an elementwise operator."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tileproof.errors import BadInput
from tileproof.kernel import schedules
from tileproof.kernel.tiles import Tile
from tileproof.kernel.tracing import Tensor, TensorType
from tileproof.scalars.dtypes import FLOATS, DType, dtype, format_shape
from tileproof.scalars.element import Element
from tileproof.scalars.tensors import is_tensor, torch_dtype
from tileproof.spec import suites
from tileproof.spec.sample import Sample
from tileproof.spec.spec import Operand, Spec


def broadcast(*operands: TensorType | Element, **_: Any) -> TensorType:
    """The output of an elementwise operator."""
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
    native: bool = False,
    **fields: Any,
) -> Spec:
    """A spec whose operands are the positional parameters of `body`; either of two may be an Element.

    `body` computes in fp32 for the 16-bit floats. With `native`, for a single primitive that rounds
    correctly, it does so only where an operand is an Element. `fields` go to Spec.
    """
    parameters = inspect.signature(body).parameters.values()
    names = [each.name for each in parameters if each.name not in fields.get("attributes", {})]

    def kernel(*operands: Tensor | Element, **attributes: Any) -> Any:
        kind = broadcast(*operands).dtype
        as_it_is = native and not any(isinstance(operand, Element) for operand in operands)
        compute = kind if as_it_is else spec.compute(kind)
        result = spec.output(*operands, **attributes).dtype
        return schedules.map(lambda *tiles: body(*(t.to(compute) for t in tiles), **attributes).to(result), *operands)

    def torch_form(*operands: Any, **attributes: Any) -> Any:
        assert torch is not None
        tensors = [operand for operand in operands if is_tensor(operand)]
        if len(tensors) == len(operands):
            return torch(*operands, **attributes)
        # torch would narrow a scalar to the tensor's type for some operators, and not for others.
        compute = torch_dtype(spec.compute(dtype(tensors[0].dtype)))
        widened = [o.to(compute) if is_tensor(o) else tensors[0].new_tensor(o, dtype=compute) for o in operands]
        result = torch(*widened, **attributes)
        return result.to(tensors[0].dtype) if result.dtype == compute else result

    defaults: dict[str, Any] = {
        "operands": [Operand(each, scalar=len(names) > 1, domain=domain) for each in names],
        "output": broadcast,
        "samples": suites.unary if len(names) == 1 else suites.binary if len(names) == 2 else _same_shapes(len(names)),
        "batch_axes": lambda *operands, **_: broadcast(*operands).ndim,
    }
    spec = Spec(
        name=name, dtypes=dtypes, reference=reference, kernel=kernel, torch=torch and torch_form, **defaults | fields
    )
    return spec


def _same_shapes(count: int) -> Callable[[DType], list[Sample]]:
    return lambda kind: [replace(each, operands=each.operands * count) for each in suites.unary(kind)]

"""What a kernel's annotations and source say about the tensors that it takes."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import DType, Shape, as_dtype

# Axes of these sizes are put in front of a shape that has too few.
_LEADING_SIZES = (3, 2, 2, 2, 2, 2, 2, 2)


@dataclass(frozen=True)
class Declared:
    """The shape, dtype and layout that a kernel requires of one tensor parameter.

    A size of None allows any size. One compiled kernel serves every size of a `dynamic` axis.
    """

    name: str
    sizes: tuple[int | None, ...] = ()
    more_axes: bool = True
    dynamic: tuple[int, ...] = ()
    dtype: DType | None = None
    layout: str = "ND"

    @classmethod
    def of(cls, name: str, sizes: Sequence[Any]) -> "Declared":
        """Returns the requirement in `sizes`: numbers, None or PyPTO's markers for any size, and maybe `...` last."""
        listed = [size for size in sizes if size is not ...]
        fixed = tuple(size if type(size) is int and size >= 0 else None for size in listed)
        dynamic = tuple(at for at, size in enumerate(listed) if fixed[at] is None and "STATIC" not in str(size))
        return cls(name, fixed, len(listed) < len(sizes) or not sizes, dynamic)

    def refusal(self, tensor: TensorType) -> str | None:
        """Returns the requirement that `tensor` does not meet, as text, or None if it meets all."""
        if self.layout != "ND":
            return f"{self.name} in the {self.layout} layout, which tileproof can't generate"
        if self.dtype not in (None, tensor.dtype):
            return f"{self.name} in {self.dtype}"
        if self.fitted(tensor.shape) != tensor.shape:
            sizes = [str(size or "any") for size in self.sizes]
            return f"{self.name} of shape [{', '.join([*sizes, '...'] if self.more_axes else sizes)}]"
        return None

    def fitted(self, shape: Shape) -> Shape:
        """Returns `shape`, with its rank and sizes changed as little as is needed to meet this requirement."""
        missing = len(self.sizes) - len(shape)
        shape = _LEADING_SIZES[:missing] + shape if missing >= 0 else shape if self.more_axes else shape[-missing:]
        leading = tuple(given if size is None else size for size, given in zip(self.sizes, shape, strict=False))
        return leading + shape[len(self.sizes) :]


def python_function(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the Python function that a PyPTO jit kernel wraps. Any other callable is returned unchanged."""
    return vars(kernel).get("_original_func", kernel) if hasattr(kernel, "__dict__") else kernel


def uses_pypto(kernel: Callable[..., Any]) -> bool:
    """Returns whether `kernel` is a PyPTO jit kernel, or a function that refers to one or to the pypto module."""
    if not inspect.isfunction(kernel):
        return python_function(kernel) is not kernel
    names = inspect.getclosurevars(kernel)
    near = [*names.globals.values(), *names.nonlocals.values()]
    modules = [each for each in near if isinstance(each, ModuleType)]
    near += [vars(module).get(name) for module in modules for name in kernel.__code__.co_names]
    is_named = any(module.__name__ == "pypto" for module in modules)
    return is_named or any(callable(each) and python_function(each) is not each for each in near)


def declared_tensors(kernel: Callable[..., Any]) -> tuple[Declared, ...]:
    function = python_function(kernel)
    if not inspect.isfunction(function):
        return ()
    ranks, found = _unpacked_ranks(function), []
    for name, parameter in inspect.signature(function).parameters.items():
        declared = Declared(name)
        if hasattr(parameter.annotation, "to_tensor"):
            tensor = parameter.annotation.to_tensor(name)
            # The type that the user wrote, if any, is `status_dtype` in PyPTO 0.2.0 and `explicit_dtype` later.
            written = [vars(tensor).get(field) for field in ("status_dtype", "explicit_dtype")]
            dtype = None if all(each is None for each in written) else as_dtype(tensor.dtype)
            declared = replace(Declared.of(name, tensor.shape), dtype=dtype, layout=str(tensor.format)[-2:])
        if declared.more_axes and name in ranks:
            free = (None,) * (ranks[name] - len(declared.sizes))
            declared = replace(declared, sizes=declared.sizes + free, more_axes=False)
        found.append(declared)
    return tuple(found)


def _unpacked_ranks(function: Callable[..., Any]) -> dict[str, int]:
    """Returns the rank of each tensor whose shape the function unpacks, such as 2 for `rows, columns = x.shape`."""
    ranks: dict[str, int] = {}
    with suppress(OSError, SyntaxError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        rebound: set[str] = set()
        for statement in getattr(definition, "body", []):
            match statement:
                case ast.Assign([ast.Tuple(names)], ast.Attribute(ast.Name(tensor), "shape")):
                    if tensor not in rebound and not any(isinstance(name, ast.Starred) for name in names):
                        ranks[tensor] = len(names)
            nodes = list(ast.walk(statement))
            if any(isinstance(node, ast.Return) for node in nodes):
                break
            rebound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return ranks

"""Classifies ATen operators by their schemas and arguments."""

from functools import cache
from typing import Any

import torch

from tileproof.trace.steps import ROLES, Role

aten = torch.ops.aten
UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd


def selection_of(func: Any, args: list[Any], options: dict[str, Any]) -> tuple[Any, ...] | None:
    """Returns the arguments for `Tracing.select` if the operator is a selection such as topk or sort, else None."""
    name = func.overloadpacket.__name__
    if name not in ("topk", "sort", "argmax", "argmin") and func not in (aten.max.dim, aten.min.dim):
        return None
    named = _named(func, args, options)
    x, axis, keepdim = named["self"], named["dim"], named.get("keepdim", True)
    largest = named.get("largest", named.get("descending", name.endswith("max")))
    how = {"largest": largest, "ordered": named.get("sorted", True), "stable": bool(named.get("stable"))}

    def reshaped(found: Any) -> Any:
        if axis is None or not x.ndim:
            return found.reshape([1] * x.ndim if keepdim else [])
        return found if keepdim else found.squeeze(axis)

    def shape(values: Any, indices: Any) -> Any:
        return reshaped(indices) if name.startswith("arg") else (reshaped(values), reshaped(indices))

    return (axis, None if name == "sort" else named.get("k", 1), how, shape) if x.numel() else None


def _named(func: Any, args: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    declared = func._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | {each.name: value for each, value in zip(declared, args, strict=False)} | options


def role_of(func: Any, args: list[Any], options: dict[str, Any]) -> Role:
    name = func.overloadpacket.__name__
    if "index_put" in name or name in ("scatter", "scatter_reduce", "index_reduce", "put"):
        named = _named(func, args, options)
        how = "sum" if named.get("accumulate") else named.get("reduce")
        if how in ("sum", "add"):
            return Role.LINEAR
        return Role.OTHER if how in ("prod", "mean") else Role.MOVE
    if name in UNINITIALISED or name.endswith("_copy"):
        return Role.MOVE
    return ROLES.get(name) or (Role.FUNCTION if torch.Tag.pointwise in func.tags else Role.OTHER)


def axes_of(name: str, args: list[Any], options: dict[str, Any]) -> tuple[int, ...]:
    rank, given = args[0].ndim, args[1] if len(args) > 1 else options.get("dim")
    listed = [given] if isinstance(given, int) else given or range(rank)
    return tuple(axis % rank for axis in listed) if rank else ()


@cache
def is_implicit(func: Any) -> bool:
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, IMPLICIT)


@cache
def functional_form(func: Any) -> Any:
    """Returns the out-of-place overload of an in-place or `out=` operator, or None if there is none."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    name = func.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, func.namespace), name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    fitting = (each for each in overloads if inputs(each)[: len(inputs(func))] == inputs(func))
    return next((each for each in fitting if not each._schema.is_mutable), None)

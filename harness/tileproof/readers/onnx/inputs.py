"""The tensors that a graph starts from: its weights, and its inputs at the sizes that are asked for."""

import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from onnx import GraphProto, ValueInfoProto

from tileproof.errors import BadInput
from tileproof.readers.onnx.data_sets import DataSet
from tileproof.readers.onnx.model_file import stored
from tileproof.readers.onnx.values import Unknown, Value, holds_numbers, of_type


def weights_of(graph: GraphProto, path: Path) -> dict[str, Value | Unknown]:
    sparse = {each.values.name: Unknown("is a sparse tensor") for each in graph.sparse_initializer}
    return {**sparse, **{tensor.name: stored(tensor, path) for tensor in graph.initializer}}


def inputs_of(
    graph: GraphProto, path: Path, dims: Mapping[str, int], data_set: DataSet | None
) -> tuple[dict[str, Value | Unknown], dict[str, int]]:
    """Returns the graph's inputs by name, except those that are weights, and the value of each symbolic size."""
    weights = {tensor.name for tensor in graph.initializer}
    declared = [each for each in graph.input if each.name not in weights]
    given = data_set.tensors("input", declared) if data_set else {}
    sizes, symbols = dict(dims), []

    def size_of(of: ValueInfoProto, axis: int, name: str) -> int | None:
        symbols.append(name or f"{of.name}:{axis}")
        if isinstance(tensor := given.get(of.name), Value) and axis < tensor.ndim:
            sizes.setdefault(symbols[-1], tensor.shape[axis])
            return dims.get(symbols[-1], tensor.shape[axis])
        return dims.get(symbols[-1])

    typed = {each.name: of_type(each.type, partial(size_of, each)) for each in declared}
    if unknown := [name for name in dims if name not in symbols]:
        known = ", ".join(map(repr, dict.fromkeys(symbols))) or "none"
        raise BadInput(f"{path} has no symbolic size {unknown[0]!r}; it has {known}")
    if not data_set and (missing := [name for name in dict.fromkeys(symbols) if name not in dims]):
        options = " ".join(f"--dim {shlex.quote(f'{name}=SIZE')}" for name in missing)
        raise BadInput(f"{path} has symbolic sizes; give {options}")
    for name, tensor in given.items():
        if data_set and (wanted := typed[name]) and repr(tensor) != repr(wanted):
            raise BadInput(f"{data_set.folder}: the input {name!r} is {tensor}, but the model takes {wanted}")
    return {each.name: given.get(each.name) or typed[each.name] or _unknown(each) for each in declared}, sizes


def declared_in(graph: GraphProto, sizes: Mapping[str, int]) -> dict[str, Value | None]:
    """Returns the types and shapes that the file states for its intermediate tensors and outputs, by name."""
    return {
        each.name: of_type(each.type, lambda _, name: sizes.get(name)) for each in (*graph.value_info, *graph.output)
    }


def _unknown(declared: ValueInfoProto) -> Unknown:
    is_numeric = holds_numbers(declared.type.tensor_type.elem_type)
    problem = "has no declared shape" if is_numeric else "is not a numeric tensor"
    return Unknown(f"depends on the model's input {declared.name!r}, which {problem}")

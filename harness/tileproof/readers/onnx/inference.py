"""Using the onnx library to validate one node, to infer its output shapes, and to compute its outputs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from tileproof.errors import BadInput, Unsupported, first_line
from tileproof.readers.onnx.model_file import is_standard
from tileproof.readers.onnx.values import SMALL, Value, constant, derived, of_type
from tileproof.scalars.dtypes import INT64, Array

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_MOST_SIZES = 4096  # This is the longest list of sizes, such as Split's, that shape inference is given.


def schema_of(node: NodeProto, opset: int) -> defs.OpSchema:
    if not is_standard(node.domain):
        raise Unsupported(f"the domain {node.domain!r} has no handlers")
    try:
        schema = defs.get_schema(node.op_type, opset)
    except defs.SchemaError:
        raise BadInput(f"opset {opset} has no such operator") from None
    _check_count("input", node.input, schema.inputs, schema.min_input, schema.max_input)
    _check_count("output", node.output, schema.outputs, schema.min_output, schema.max_output)
    return schema


def _check_count(role: str, given: Sequence[str], declared: Sequence[Any], least: int, most: int) -> None:
    if not least <= len(given) <= most:
        count = str(least) if least == most else f"{least} to {most}" if most == len(declared) else f"{least} or more"
        names = ", ".join(each.name for each in declared)
        noun = role if most == 1 else f"{role}s"
        raise BadInput(f"expects {count} {noun} ({names}), got {len(given)}")


def infer(node: NodeProto, schema: defs.OpSchema, opset: int, inputs: Mapping[str, Value]) -> list[Value | None]:
    """Returns the type and shape of each output, or None if unknown. It computes only inputs that may set a shape."""
    inputs = _normalised(node, inputs)
    types = {name: value.type_proto for name, value in inputs.items()}
    opsets = [helper.make_opsetid("", opset)]

    def given(names: list[str]) -> list[Value | None]:
        data = {name: numpy_helper.from_array(inputs[name].array()) for name in names}
        try:
            found = shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
        except Exception as error:
            raise BadInput(f"onnx finds it invalid: {first_line(error).partition(': ')[2]}") from None
        return [of_type(found[name]) if name in found else None for name in node.output]

    outputs = given([name for name, value in inputs.items() if value.static and value.size <= SMALL])
    if all(output or not name for name, output in zip(node.output, outputs, strict=True)):
        return outputs
    return given([name for name, value in inputs.items() if value.known and value.size <= _MOST_SIZES])


def _normalised(node: NodeProto, inputs: Mapping[str, Value]) -> Mapping[str, Value]:
    """Returns the inputs with Pad's axes as int64 and Range's bounds as scalars, as shape inference requires."""
    if node.op_type == "Range":
        return {name: value.reshape() for name, value in inputs.items()}
    axes = [name for name in node.input[3:] if node.op_type == "Pad" and name and inputs[name].known]
    return {**inputs, **{name: constant(inputs[name].array(), INT64) for name in axes}}


def subgraph_nodes(node: NodeProto) -> int:
    graphs = [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]
    return sum(1 + subgraph_nodes(inner) for graph in graphs for inner in graph.node)


def can_evaluate(node: NodeProto, inputs: Mapping[str, Value]) -> bool:
    """Returns whether ONNX's evaluator may run the node: it has known inputs, no randomness and no external data."""
    return (
        all(value.known for value in inputs.values())
        and not node.op_type.startswith(_RANDOM)
        and not any(each.t.data_location == TensorProto.EXTERNAL for each in node.attribute)
    )


def evaluated(
    node: NodeProto, opset: int, inputs: Mapping[str, Value], inferred: Sequence[Value | None]
) -> list[Value | None]:
    """Returns the node's outputs from ONNX's evaluator. An output whose shape is known is computed only when used."""
    sources, outputs = list(inputs.values()), []

    def run(name: str, *arrays: Array) -> Any:
        try:
            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(node, {"": opset}).run([name], dict(zip(inputs, arrays, strict=True)))
        except Exception as error:
            raise BadInput(f"onnx can't evaluate {node.op_type}: {first_line(error)}") from None
        return results[0]

    for at, (name, typed) in enumerate(zip(node.output, inferred, strict=True)):
        if name and typed is None:
            result = run(name, *(source.array() for source in sources))
            is_numbers = isinstance(result, np.ndarray | np.generic) and result.dtype.kind not in "OSU"
            typed = constant(result) if is_numbers else None
        how = (node.op_type, opset, at, [each.SerializeToString() for each in node.attribute])
        outputs.append(typed and derived(typed.shape, typed.onnx_type, sources, partial(run, name), how))
    return outputs

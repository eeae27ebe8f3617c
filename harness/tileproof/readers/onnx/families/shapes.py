"""Nodes that compute nothing: constants, sizes, and other views of the same elements."""

import numpy as np
from onnx import TensorProto, helper

from tileproof.errors import BadInput, Unsupported
from tileproof.readers.onnx.model_file import stored
from tileproof.readers.onnx.node import Handler, Node, Refused
from tileproof.readers.onnx.values import Value, constant, derived
from tileproof.scalars.dtypes import FP32, INT64


def tensor_attribute(node: Node, name: str) -> Value:
    value = stored(node.attribute(name), node.file)
    if not isinstance(value, Value):
        raise Unsupported(f"its {name} {value.why}")
    return value


def _constant(node: Node) -> Value:
    if len(node.proto.attribute) != 1:
        raise BadInput(f"expects 1 attribute, got {len(node.proto.attribute)}")
    name = node.proto.attribute[0].name
    if name == "value":
        return tensor_attribute(node, name)
    if not name.startswith(("value_float", "value_int")):
        raise Refused(name)
    return constant(node.attribute(name), FP32 if "float" in name else INT64)


def _view(*attributes: str) -> Handler:
    """Returns a handler that reshapes its input to the shape ONNX inferred, which already reflects `attributes`."""

    def handler(node: Node, x: Value, _: Value | None = None) -> Value:
        for name in attributes:
            node.attribute(name)
        return x.reshape(*node.output_shape)

    return handler


def _dropout(node: Node, x: Value, ratio: Value | None = None, training: Value | None = None) -> list[Value]:
    """Returns `x` unchanged and a mask of ones. Dropout that drops elements in training mode is not supported."""
    node.attribute("seed")
    trains = not node.attribute("is_test", 1) or np.any(node.setting("training_mode", training))
    drops = np.any(ratio.array()) if ratio and ratio.known else node.attribute("ratio", 0.5)
    if trains and drops:
        raise Refused("training_mode=1")
    mask_type = TensorProto.BOOL if node.version >= 10 else x.onnx_type
    dtype = helper.tensor_dtype_to_np_dtype(mask_type)
    return [x, derived(x.shape, mask_type, [], lambda: np.ones(x.shape, dtype), ("ones", x.shape, mask_type))]


HANDLERS: dict[str, Handler] = {
    "Constant": _constant,
    "Dropout": _dropout,
    "Flatten": _view("axis"),
    "Identity": lambda node, x: x,
    "Reshape": _view("allowzero"),
    "Shape": lambda node, x: constant(x.shape[node.attribute("start") : node.attribute("end")], INT64),
    "Size": lambda node, x: constant(x.size, INT64),
    "Squeeze": _view("axes"),
    "Unsqueeze": _view("axes"),
}

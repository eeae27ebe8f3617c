"""Softmax, and the normalisations."""

from functools import partial

from tileproof.readers.onnx.families.conversions import cast
from tileproof.readers.onnx.families.elementwise import along_axis
from tileproof.readers.onnx.node import AsDefined, Handler, Node
from tileproof.readers.onnx.values import Value
from tileproof.scalars.dtypes import FP32


def _from_the_axis_on(node: Node, x: Value) -> list[int]:
    return list(range(node.axis(node.attribute("axis"), x.ndim), x.ndim))


def _softmax(operator: str, node: Node, x: Value) -> Value:
    """Returns the softmax or log-softmax of `x`. Before opset 13, it covers all axes from `axis` to the last."""
    return node.call(operator, x, axis=_from_the_axis_on(node, x) if node.version < 13 else node.attribute("axis"))


def _norm(operator: str, node: Node, x: Value, *parameters: Value | None) -> list[Value | None]:
    axes, eps = _from_the_axis_on(node, x), node.attribute("epsilon")
    if any(each and (each.shape, each.onnx_type) != (x.shape[axes[0] :], x.onnx_type) for each in parameters):
        raise AsDefined
    result, mean, inverse_deviation = node.call(operator, x, *parameters, axis=axes, eps=eps), None, None
    if node.wants(1):
        mean = node.call("reduce_mean", cast(node, x, FP32), axis=axes, keepdims=True)
    if node.wants(2):
        variance = node.call("variance", cast(node, x, FP32), axis=axes, keepdims=True)
        inverse_deviation = node.call("rsqrt", node.call("add", variance, eps))
    return [result, mean, inverse_deviation]


def _scaled_and_shifted(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    return node.call("add", node.call("mul", x, along_axis(scale, 1, x.ndim)), along_axis(bias, 1, x.ndim))


def _instance_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    normal = node.call("layer_norm", x, axis=list(range(2, x.ndim)), eps=node.attribute("epsilon"))
    return _scaled_and_shifted(node, normal, scale, bias)


def _batch_norm(node: Node, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> Value:
    """Returns the output of BatchNormalization in inference mode, where `momentum` has no effect."""
    node.attribute("momentum")
    if not node.attribute("is_test", 1):
        raise node.refuse("is_test")
    factor = node.call("mul", node.call("rsqrt", node.call("add", variance, node.attribute("epsilon"))), scale)
    return _scaled_and_shifted(node, node.call("sub", x, along_axis(mean, 1, x.ndim)), factor, bias)


HANDLERS: dict[str, Handler] = {
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": partial(_norm, "layer_norm"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "RMSNormalization": partial(_norm, "rms_norm"),
    "Softmax": partial(_softmax, "softmax"),
}

"""The handler for Resize, and for its older form Upsample."""

import math
from typing import Any

import numpy as np

from tileproof.errors import Unsupported
from tileproof.readers.onnx.node import Handler, Node
from tileproof.readers.onnx.values import Value

_COORDINATES: dict[str, dict[str, Any]] = {
    "align_corners": {"align_corners": True},
    "asymmetric": {},
    "half_pixel": {"half_pixel_centers": True},
    # These two differ from half_pixel only for one output pixel, and for a scale that gives no whole size.
    "pytorch_half_pixel": {"half_pixel_centers": True},
    "half_pixel_symmetric": {"half_pixel_centers": True},
}


def _resize(
    node: Node, x: Value, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None
) -> Value:
    factors = _factors(node, x, roi if node.version < 11 else scales, sizes)
    how, shape = _sampling(node), node.output_shape
    if not np.allclose(np.multiply(x.shape, factors), shape, rtol=1e-6, atol=0):
        raise Unsupported("resize takes only scales that give integer output sizes")
    changed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    if node.attribute("antialias") and any(shape[axis] < x.shape[axis] for axis in changed):
        raise node.refuse("antialias")
    to_one_pixel = any(shape[axis] == 1 for axis in changed)
    if to_one_pixel and node.attribute("coordinate_transformation_mode") == "pytorch_half_pixel":
        raise node.refuse("coordinate_transformation_mode")
    if len(changed) > 2:
        raise Unsupported(f"resize can change at most 2 axes, but this node changes {len(changed)}")
    if x.ndim < 2:
        return node.call("resize", x.reshape(1, x.size), size=(1, math.prod(shape)), **how).reshape(*shape)
    if min(changed, default=x.ndim) >= x.ndim - 2:
        return node.call("resize", x, size=shape[-2:], **how)
    order = sorted(range(x.ndim), key=changed.__contains__)
    moved = node.call("resize", node.call("transpose", x, order=order), size=[shape[at] for at in order[-2:]], **how)
    return node.call("transpose", moved, order=np.argsort(order).tolist())


def _factors(node: Node, x: Value, scales: Value | None, sizes: Value | None) -> list[float]:
    """Returns the scale factor of each axis, from which ONNX computes coordinates."""
    axes = [node.axis(axis, x.ndim) for axis in node.attribute("axes", range(x.ndim))]
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    if sizes and sizes.size:
        given = [new / x.shape[axis] for axis, new in zip(axes, node.setting("sizes", sizes), strict=True)]
        if policy != "stretch":
            given = [min(given) if policy == "not_larger" else max(given)] * len(axes)
    else:
        given = node.setting("scales", scales)
    by_axis = dict(zip(axes, given, strict=True))
    return [by_axis.get(axis, 1) for axis in range(x.ndim)]


def _sampling(node: Node) -> dict[str, Any]:
    """Returns the attributes of the built-in `resize` for the node's interpolation, coordinate and rounding modes."""
    # Before opset 11, coordinates are asymmetric and round down.
    mode, coordinates = node.attribute("mode"), node.attribute("coordinate_transformation_mode", "asymmetric")
    rounding = node.attribute("nearest_mode", "floor")
    if mode not in ("nearest", "linear"):
        raise node.refuse("mode")
    if coordinates not in _COORDINATES:
        raise node.refuse("coordinate_transformation_mode")
    # These matter only to the cubic mode and to tf_crop_and_resize.
    for name in ("cubic_coeff_a", "exclude_outside", "extrapolation_value"):
        node.attribute(name)
    if mode == "linear":
        return {"mode": "bilinear", **_COORDINATES[coordinates]}
    nncase_rounds = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    if rounding not in (nncase_rounds, "round_prefer_floor"):
        raise node.refuse("coordinate_transformation_mode", "nearest_mode")
    return {"mode": mode, "rounding": "nncase" if rounding == nncase_rounds else "webnn", **_COORDINATES[coordinates]}


HANDLERS: dict[str, Handler] = {"Resize": _resize, "Upsample": _resize}

"""The catalogue against WebNN's conformance data, which nobody here wrote."""

import json
import math

import numpy as np
import pytest

import tileproof as tp
from tileproof.verdict.standards import Outputs, apply_standard

# Their expected values are wrong, or their inputs lie outside int4; see the data's SOURCE.md.
FAULTY = (
    "float32 tensor with int4 zeroPoint which has odd size",
    "float32 2D tensor with int4 zeroPoint which has even size",
    "int4 zeroPoint with block_size = [3, 2]",
    "float32 tensor with uint4 zeroPoint which has odd size",
    "per-tensor dequantizeLinear for int4 4D constant",
)
OURS = {
    "dequantizeLinear": "dequantize",
    "layer_normalization": "layer_norm",
    "quantizeLinear": "quantize",
    "resample2d": "resize",
    "round_even": "round",
    "scatterND": "scatter_nd",
}


def number(value):
    return float(value) if isinstance(value, str) else value


def tensor(described):
    kind = tp.dtype(described["dtype"])
    values = np.array(
        [number(value) for value in np.ravel(np.array(described["data"], object))], float if kind.is_float else object
    )
    values = (
        tp.convert(values, kind)
        if kind.is_float
        else values.astype(np.uint64 if kind is tp.UINT64 else np.int64).astype(kind.numpy)
    )
    return np.resize(values, described["shape"])


def run(function, operator, case):
    """Returns the output, and the number of terms in each of its elements."""
    inputs, arguments = {name: tensor(each) for name, each in case["inputs"].items()}, dict(case["arguments"])
    options = {key: inputs.get(v, v) if isinstance(v, str) else v for key, v in arguments.pop("options", {}).items()}
    x, *rest = [inputs.get(value, value) if isinstance(value, str) else value for value in arguments.values()]
    if operator == "cast":
        return function(operator, x, to=rest[0]), 1
    if operator == "clamp":
        bounds = (options.get(key) for key in ("minValue", "maxValue"))
        return function(operator, x, *(None if b is None else tp.Element(x.dtype, number(b)) for b in bounds)), 1
    if operator == "gather":
        return function(operator, x, *rest, axis=options.get("axis", 0), clamp=True), 1
    if operator == "layer_norm":
        axes = options.get("axes", list(range(1, x.ndim)))
        given = (options[key].transpose(np.argsort(axes)) if key in options else None for key in ("scale", "bias"))
        return function(operator, x, *given, axis=axes, eps=options.get("epsilon", 1e-5)), 1
    if operator == "pad":
        mode = options.get("mode", "constant").replace("reflection", "reflect")
        return function(operator, x, pads=list(zip(*rest, strict=True)), mode=mode, value=options.get("value", 0)), 1
    if operator.startswith("reduce_"):
        axes = options.get("axes", range(x.ndim))
        result = function(operator, x, axis=list(axes), keepdims=options.get("keepDimensions", False))
        return result, math.prod(x.shape[axis] for axis in axes)
    if operator == "resize":
        axes = options.get("axes", [2, 3])
        size = options.get("sizes") or [
            int(x.shape[a] * s) for a, s in zip(axes, options.get("scales", [1, 1]), strict=True)
        ]
        how = {"mode": "bilinear" if options.get("mode") == "linear" else "nearest", "rounding": "webnn"}
        result = function(operator, np.moveaxis(x, axes, (2, 3)), size=size, half_pixel_centers=True, **how)
        return np.moveaxis(result, (2, 3), axes), 1
    if operator == "softmax":
        return function(operator, x, axis=rest[0]), x.shape[rest[0]]
    if operator == "transpose":
        return function(operator, x, order=options.get("permutation")), 1
    return function(operator, x, *rest), x.shape[-1] if operator == "matmul" else 1


def on_sim(*operands, **attributes):
    return tp.execute(*operands, backend="sim", **attributes)


@pytest.mark.parametrize("function", [tp.reference, on_sim])
def test_webnn(outside_data, function):
    agree, disagree = 0, []
    for path in sorted(outside_data.glob("webnn/*.json")):
        operator = OURS.get(path.stem, path.stem)
        for case in json.loads(path.read_text()):
            if "uantize" in operator and (case["name"].removeprefix("quantizeLinear ") in FAULTY):
                continue
            (expected,) = map(tensor, case["expected"].values())
            actual, terms = run(function, operator, case)
            actual = actual.astype(np.uint8) if actual.dtype == bool else actual  # WebNN has no bool
            nearest = operator == "resize" and case["arguments"].get("options", {}).get("mode") != "linear"
            outputs = Outputs(actual.ravel(), expected.ravel(), lambda: None, operator + "_nearest" * nearest, terms)
            if (actual.shape, actual.dtype) == (expected.shape, expected.dtype) and apply_standard("webnn", outputs):
                agree += 1
            else:
                disagree.append(case["name"])
    print(f"\nWebNN, {function.__name__}: {agree} cases agree, {len(disagree)} don't")
    assert (agree, disagree) == (834, [])

"""The tolerances of WebNN's conformance tests, by our operators' names."""

from typing import Literal

from tileproof.scalars.dtypes import FP16, FP32, DType

_EXACT = """abs ceil clamp floor gather logical_and logical_not logical_or logical_xor max min neg pad reduce_max
    reduce_min relu resize_nearest round scatter_nd transpose where"""
# Each pair is for fp32 and fp16.
_ULPS = {
    **dict.fromkeys(_EXACT.split(), (0, 0)),
    **dict.fromkeys(("add", "sub", "mul", "cast", "sqrt", "dequantize"), (1, 1)),
    "div": (2, 2),
    "exp": (32, 1),
    "gelu": (18, 18),
    "layer_norm": (14, 14),
    "pow": (32, 2),
    "resize": (84, 10),
    "sigmoid": (34, 10),
    "tanh": (16, 16),
}
_ABSOLUTE = {"sin": (2**-10, 2**-9), "cos": (2**-10, 2**-9), "log": (2**-10, 2**-10)}
# A pair (a, b) allows a * terms + b ULPs.
_ULPS_BY_TERMS = {"matmul": (2, 0), "reduce_sum": (1, 0), "reduce_mean": (1, 2), "softmax": (3, 3)}


def webnn_tolerance(operator: str, output: DType, terms: int) -> tuple[Literal["ulp", "absolute"], float] | None:
    if operator == "quantize":
        return "absolute", 1
    if not any(operator in table for table in (_ULPS, _ABSOLUTE, _ULPS_BY_TERMS)):
        return None
    if not output.is_float:
        return "absolute", 0
    if output not in (FP32, FP16):
        return None
    if operator in _ULPS_BY_TERMS:
        return "ulp", _ULPS_BY_TERMS[operator][0] * terms + _ULPS_BY_TERMS[operator][1]
    if operator in _ULPS:
        return "ulp", _ULPS[operator][output is FP16]
    return "absolute", _ABSOLUTE[operator][output is FP16]

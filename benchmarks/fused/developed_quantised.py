"""Quantisation to int8, and a product with int8 weights."""

from functools import partial

import torch

from . import corpus, pieces
from .corpus import FP32, Case, Operator, planted, scaled, sizes
from .pieces import floats, rounded, saturated


@sizes((19, 100), (16, 512), (17, 3001))
def draw_dynamic_quant(sample, rows, width):
    return Case(corpus.cann_bench("dynamic_quant"), (sample.activation(rows, width),), {})


def dynamic_quant(case, by_inverse_peak=False, bug=None):
    (x,) = floats(*case.args)
    searched = x[:, : x.shape[1] // 2] if bug == "peak of the first half only" else x
    peak = (searched if bug == "peak without absolute values" else searched.abs()).amax(1, keepdim=True)
    peak = peak.clamp(min=1e-12)
    scale = peak * (1 / (128 if bug == "range of 128" else 127))
    levels = x * (127 / peak if by_inverse_peak else scale.reciprocal())
    return saturated(levels.trunc() if bug == "cast truncates" else levels.round()), scale[:, 0]


@sizes((9, 136), (16, 1024), (5, 2600))
def draw_add_norm_quant(sample, rows, width):
    args = sample.activation(rows, width), sample.activation(rows, width), sample.weight(width, mean=1, spread=0.1)
    return Case(corpus.cann_bench("add_rms_norm_dynamic_quant"), args, {"epsilon": 1e-6})


def add_norm_quant(case, one_pass=False, bug=None):
    x, residual, gain = floats(*case.args)
    added = x + residual
    eps = 1e-5 if bug == "eps of 1e-5" else case.kwargs["epsilon"]
    total = pieces.sequential_sum if one_pass else pieces.lane_sum
    factor = torch.rsqrt(total(added * added) * (1 / x.shape[1]) + eps)
    if one_pass:
        # The norm's factor cancels in the levels, so only the scale needs it.
        weighted = added * gain
        peak = weighted.abs().amax(1, keepdim=True)
        levels, scale = weighted * (127 / peak), peak * factor / 127
    else:
        normed = added * factor * gain
        searched = added * factor if bug == "peak taken before the gain" else normed
        scale = searched.abs().amax(1, keepdim=True).clamp(min=1e-12) * (1 / 127)
        if bug == "scale held in bf16":
            scale = rounded(scale, torch.bfloat16)
        levels = normed * scale.reciprocal()
    levels = (levels + 0.5).trunc() if bug == "half added, then truncated" else levels.round()
    return saturated(levels), added.to(case.args[0].dtype), scale[:, 0]


@sizes((11, 90), (16, 256), (5, 2049))
def draw_static_quant(sample, rows, width):
    x = sample.activation(rows, width)
    # The scale is calibrated so that a few values saturate.
    scale = x.float().square().mean().sqrt() * sample.uniform(1, low=2.2, high=2.6) / 127
    args = x, scale.to(sample.dtype), sample.integers(1, low=2, high=9, dtype=torch.int8)
    return Case(corpus.sgl_kernel("test_mla_preprocess", "quant_per_tensor"), args, {})


def static_quant(case, through_fp16=True, bug=None):
    x, scale, zero = floats(*case.args)
    if bug == "no zero point":
        zero = torch.zeros(1)
    levels = x * scale.reciprocal() + zero if through_fp16 else pieces.fma(x, scale.reciprocal(), zero)
    if through_fp16:
        levels = rounded(levels, torch.float16)
    levels = levels.floor() if bug == "rounds down" else levels.round()
    return levels.int().to(torch.int8) if bug == "wraps for want of a clamp" else saturated(levels)


@sizes((7, 200, 50), (16, 512, 64), (5, 3000, 72))
def draw_weight_quant_product(sample, rows, depth, columns):
    weight = (sample.normal(depth, columns) * 35).round().clamp(-128, 127).to(torch.int8)
    scale = (sample.uniform(columns, low=0.5, high=1.5) / (35 * depth**0.5)).to(sample.dtype)
    offset = sample.integers(columns, low=-4, high=5).to(sample.dtype)
    args = sample.activation(rows, depth), weight, scale, offset, sample.weight(columns, spread=0.1)
    return Case(corpus.cann_bench("weight_quant_batch_matmul"), args, {})


def weight_quant_product(case, scale_last=False, bug=None):
    dtype = case.args[0].dtype
    x, weight, scale, offset, bias = floats(*case.args)
    weight = weight - offset if bug == "offset subtracted" else weight + offset
    if scale_last:
        return (pieces.split_k_product(x, weight) * scale + bias).to(dtype)
    if bug == "last tile of the sum lost":
        x = pieces.without_tail(x, 16)
    if bug == "accumulator in 16 bits":
        out = pieces.tiled_product(x, rounded(weight * scale, dtype), 4, pieces.at_most_16_bits(dtype))
    else:
        out = pieces.tiled_product(x, rounded(weight * scale, dtype))
    return (out if bug == "no bias" else out + bias).to(dtype)


OPERATORS = [
    Operator(
        "dynamic_quant",
        "cann_bench: dynamic_quant",
        draw_dynamic_quant,
        {"reciprocal scale": dynamic_quant, "inverse peak": partial(dynamic_quant, by_inverse_peak=True)},
        [
            planted(dynamic_quant, "cast truncates", "rounding mode"),
            planted(dynamic_quant, "range of 128", "wrong constant"),
            planted(dynamic_quant, "peak without absolute values", "missing step"),
            planted(dynamic_quant, "peak of the first half only", "lost terms"),
        ],
    ),
    Operator(
        "add_norm_quant",
        "cann_bench: add_rms_norm_dynamic_quant",
        draw_add_norm_quant,
        {"two passes": add_norm_quant, "one pass": partial(add_norm_quant, one_pass=True)},
        [
            planted(add_norm_quant, "eps of 1e-5", "eps", draw=scaled(draw_add_norm_quant, 0.02)),
            planted(add_norm_quant, "peak taken before the gain", "other"),
            planted(add_norm_quant, "scale held in bf16", "lower precision"),
            planted(add_norm_quant, "half added, then truncated", "rounding mode"),
        ],
    ),
    Operator(
        "static_quant",
        "sgl_kernel_npu: test_mla_preprocess.quant_per_tensor",
        draw_static_quant,
        {"through fp16": static_quant, "straight from fp32": partial(static_quant, through_fp16=False)},
        [
            planted(static_quant, "no zero point", "missing step"),
            planted(static_quant, "rounds down", "rounding mode"),
            planted(static_quant, "wraps for want of a clamp", "other"),
        ],
    ),
    Operator(
        "weight_quant_product",
        "cann_bench: weight_quant_batch_matmul",
        draw_weight_quant_product,
        {"dequantised tiles": weight_quant_product, "scale last": partial(weight_quant_product, scale_last=True)},
        [
            planted(weight_quant_product, "offset subtracted", "other function"),
            planted(weight_quant_product, "last tile of the sum lost", "lost terms"),
            planted(weight_quant_product, "accumulator in 16 bits", "lower precision", FP32),
            planted(weight_quant_product, "no bias", "missing step"),
        ],
    ),
]

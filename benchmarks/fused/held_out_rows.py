"""Held-out operators without a matrix product."""

from functools import partial

import torch

from . import corpus, pieces
from .corpus import FP32, Case, Operator, frozen, planted, scaled, sizes
from .pieces import floats, lane_sum, rounded, sequential_sum


@frozen
def qwen_gated_norm(width):
    return corpus.with_trained_gains(corpus.hugging_face("qwen3_next", "Qwen3NextRMSNormGated")(width))


@sizes((11, 72), (32, 128), (4, 2200))
def draw_gated_norm(sample, rows, width):
    args = sample.activation(rows, width), sample.activation(rows, width)
    return Case(qwen_gated_norm(sample.dtype, width), args, {})


def gated_norm(case, total=lane_sum, bug=None):
    x, gate, gain = floats(*case.args, case.reference.weight)
    gate = pieces.silu(gate)
    if bug == "gate applied before the norm":
        x, gate = x * gate, 1
    eps = 1e-5 if bug == "eps of 1e-5" else case.reference.variance_epsilon
    count = x.shape[1] - 1 if bug == "count one short" else x.shape[1]
    if bug == "no gain":
        gain = 1
    return (x * torch.rsqrt(total(x * x) * (1 / count) + eps) * gain * gate).to(case.args[0].dtype)


@sizes((2, 7, 3, 40), (2, 16, 4, 64), (3, 33, 2, 96))
def draw_interleaved_rotary(sample, batch, length, heads, width):
    angles = pieces.rotary_angles(torch.arange(length) + 500 * sample.permutation(8)[:batch, None], width)
    q, k = (sample.activation(batch, length, heads, width) for _ in range(2))
    args = q, k, angles.cos().to(sample.dtype), angles.sin().to(sample.dtype)
    return Case(corpus.cann_bench("apply_rotary_pos_emb"), args, {"rotaryMode": "interleaved"})


def interleaved_rotary(case, fused=False, bug=None):
    q, k, cos, sin = floats(*case.args)
    if bug == "tables' batch stride ignored":
        cos, sin = cos[:1], sin[:1]
    if bug == "tables held in fp16":
        cos, sin = rounded(cos, torch.float16), rounded(sin, torch.float16)
    q, k = (pieces.rotated(x, cos[:, :, None], sin[:, :, None], bug != "halves for pairs", fused) for x in (q, k))
    if bug == "last token's last head unwritten":
        q[:, -1, -1] = 0
    return q.to(case.args[0].dtype), k.to(case.args[0].dtype)


@sizes((13, 90), (16, 512), (7, 1700))
def draw_swiglu_quant(sample, rows, width):
    kwargs = {"quant_scale": sample.uniform(1, width, low=0.5, high=1.5), "activate_left": True}
    return Case(corpus.cann_bench("dequant_swiglu_quant"), (sample.activation(rows, 2 * width),), kwargs)


def swiglu_quant(case, divides=False, bug=None):
    gate, up = case.args[0].float().chunk(2, 1)
    smoothing = 1 if bug == "no smoothing" else case.kwargs["quant_scale"]
    out = gate / (1 + torch.exp(-gate)) * (up * smoothing) if divides else pieces.silu(gate) * up * smoothing
    if bug == "product stored in bf16":
        out = rounded(out, torch.bfloat16)
    peak = out.abs().amax(1, keepdim=True).clamp(min=127e-12)
    scale = peak * (1 / (127.5 if bug == "range of 127.5" else 127))
    levels = out * (127 / peak if divides else scale.reciprocal())
    return pieces.saturated(levels.trunc() if bug == "cast truncates" else levels.round()), scale[:, 0]


@sizes((260, 21), (256, 256), (200, 1100))
def draw_soft_cross_entropy(sample, rows, classes):
    args = sample.activation(rows, classes, scale=2), (2 * sample.normal(rows, classes)).softmax(1).to(sample.dtype)
    return Case(corpus.cann_bench("cross_entropy_loss"), args, {"reduction": "none"})


def soft_cross_entropy(case, one_pass=False, bug=None):
    x, target = floats(*case.args)
    total = sequential_sum if one_pass else lane_sum
    peak = x.amax(1, keepdim=True)
    shifted = x - peak
    powers = total(pieces.exp(shifted))
    if bug == "padding lanes hold zero":
        powers = powers + (32 - x.shape[1] % 32) * pieces.exp(-peak)
    log_sum = torch.log2(powers) * (1 if bug == "logarithm left in base two" else pieces.LN_2)
    if one_pass:
        return (log_sum * total(target) - total(target * shifted))[:, 0].to(case.args[0].dtype)
    terms = target * (log_sum - shifted)
    if bug == "eps inside the logarithm":
        terms = -target * torch.log(pieces.exp(shifted - log_sum) + 1e-6)
    if bug == "last classes left out":
        terms = pieces.without_tail(terms, 16)
    return total(terms)[:, 0].to(case.args[0].dtype)


OPERATORS = [
    Operator(
        "gated_rms_norm",
        "transformers: qwen3_next.Qwen3NextRMSNormGated",
        draw_gated_norm,
        {"lanes": gated_norm, "sequential": partial(gated_norm, total=sequential_sum)},
        [
            planted(gated_norm, "gate applied before the norm", "other"),
            planted(gated_norm, "eps of 1e-5", "eps", draw=scaled(draw_gated_norm, 0.01)),
            planted(gated_norm, "count one short", "wrong constant", FP32),
            planted(gated_norm, "no gain", "missing step"),
        ],
    ),
    Operator(
        "interleaved_rotary",
        "cann_bench: apply_rotary_pos_emb",
        draw_interleaved_rotary,
        {"fp32": interleaved_rotary, "fused multiply-add": partial(interleaved_rotary, fused=True)},
        [
            planted(interleaved_rotary, "tables' batch stride ignored", "stride"),
            planted(interleaved_rotary, "tables held in fp16", "lower precision", FP32),
            planted(interleaved_rotary, "halves for pairs", "other function"),
            planted(interleaved_rotary, "last token's last head unwritten", "tail"),
        ],
    ),
    Operator(
        "swiglu_quant",
        "cann_bench: dequant_swiglu_quant",
        draw_swiglu_quant,
        {"reciprocals": swiglu_quant, "inverse peak": partial(swiglu_quant, divides=True)},
        [
            planted(swiglu_quant, "no smoothing", "missing step"),
            planted(swiglu_quant, "product stored in bf16", "lower precision"),
            planted(swiglu_quant, "range of 127.5", "wrong constant"),
            planted(swiglu_quant, "cast truncates", "rounding mode"),
        ],
    ),
    Operator(
        "soft_cross_entropy",
        "cann_bench: cross_entropy_loss",
        draw_soft_cross_entropy,
        {"two passes": soft_cross_entropy, "one pass": partial(soft_cross_entropy, one_pass=True)},
        [
            planted(soft_cross_entropy, "padding lanes hold zero", "mask", FP32),
            planted(soft_cross_entropy, "logarithm left in base two", "wrong constant"),
            planted(soft_cross_entropy, "eps inside the logarithm", "eps", FP32),
            planted(soft_cross_entropy, "last classes left out", "lost terms"),
        ],
    ),
]

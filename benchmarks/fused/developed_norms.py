"""Norms, a loss and an optimiser step."""

import math
from functools import partial

import torch

from . import corpus, pieces
from .corpus import FP32, NOT_BF16, Case, Operator, frozen, planted, scaled, sizes
from .pieces import floats, lane_sum, rounded, sequential_sum, two_pass_moments, welford_moments


@frozen
def llama_norm(width):
    return corpus.with_trained_gains(corpus.hugging_face("llama", "LlamaRMSNorm")(width, eps=1e-5))


@sizes((7, 200), (8, 1024), (3, 3000))
def draw_rms_norm(sample, rows, width):
    return Case(llama_norm(sample.dtype, width), (sample.activation(rows, width),), {})


def rms_norm(case, total=lane_sum, round_before_gain=False, bug=None):
    dtype, eps = case.args[0].dtype, case.reference.variance_epsilon
    x, gain = floats(case.args[0], case.reference.weight)
    squares = x * x
    if bug == "last vector left out of the sum":
        squares = squares[:, :-8]
    if bug == "squares held in fp16":
        squares = rounded(squares, torch.float16)
    mean = total(squares) * (1 / x.shape[-1])
    x = x / (mean.sqrt() + eps) if bug == "eps outside the root" else x * torch.rsqrt(mean + eps)
    if bug == "gain of the first tile reused":
        gain = gain[torch.arange(len(gain)) % 128]
    return ((rounded(x, dtype) if round_before_gain else x) * gain).to(dtype)


@frozen
def kernelbench_layer_norm(width):
    model = corpus.kernelbench(1, 40)((width,))
    corpus.with_trained_gains(model.ln)
    return model


@sizes((9, 100), (8, 768), (4, 2500))
def draw_layer_norm(sample, rows, width):
    return Case(kernelbench_layer_norm(sample.dtype, width), (sample.activation(rows, width),), {})


def draw_layer_norm_of_a_slice(dtype, seed, shape_index, data):
    case = draw_layer_norm(dtype, seed, shape_index, data)
    (x,) = case.args
    return Case(case.reference, (torch.cat([x, x.flip(0, 1)], -1)[:, : x.shape[-1]],), {})


def layer_norm(case, moments=welford_moments, bug=None):
    (given,), norm = case.args, case.reference.ln
    width = given.shape[-1]
    if bug == "row stride taken for the width":
        given = given.as_strided(given.shape, (width, 1))
    x, gain, bias = floats(given, norm.weight, norm.bias)
    mean, variance = moments(x)
    if bug == "unbiased variance":
        variance = variance * (width / (width - 1))
    if bug == "padding counted in the variance":
        variance = variance + mean * mean * ((2 ** math.ceil(math.log2(width)) - width) / width)
    eps = 1e-6 if bug == "eps of 1e-6" else norm.eps
    return ((x - mean) * torch.rsqrt(variance + eps) * gain + bias).to(given.dtype)


@sizes((2, 12, 5, 7, 3), (2, 32, 8, 8, 8), (1, 16, 19, 21, 2))
def draw_group_norm(sample, batch, channels, height, width, groups):
    x = sample.activation(batch, channels, height, width)
    args = x, sample.weight(channels, mean=1, spread=0.1), sample.weight(channels, spread=0.1), groups
    return Case(corpus.cann_bench("group_norm"), args, {"epsilon": 1e-5})


def draw_group_norm_channels_last(dtype, seed, shape_index, data):
    case = draw_group_norm(dtype, seed, shape_index, data)
    x, *rest = case.args
    return Case(case.reference, (x.contiguous(memory_format=torch.channels_last), *rest), case.kwargs)


def group_norm(case, moments=welford_moments, folded=False, bug=None):
    given, gain, bias, groups = case.args
    x, gain, bias = floats(given, gain, bias)
    batch, channels = x.shape[:2]
    if bug == "channels-last layout ignored":
        x = x.permute(0, 2, 3, 1)
    mean, variance = moments(x.reshape(batch, groups, -1))
    factor = torch.rsqrt(variance + (0 if bug == "no eps" else case.kwargs["epsilon"]))
    if bug == "statistics stored in 16 bits":
        mean, factor = (rounded(value, pieces.at_most_16_bits(given.dtype)) for value in (mean, factor))
    group = torch.arange(channels) // (channels // groups)
    if bug == "group found by remainder":
        group = torch.arange(channels) % groups
    x, mean, factor = x.reshape(batch, channels, -1), mean[:, group], factor[:, group]
    if folded:
        factor = factor * gain[:, None]
        out = pieces.fma(x, factor, bias[:, None] - mean * factor)
    else:
        out = (x - mean) * factor * gain[:, None] + bias[:, None]
    return out.reshape(given.shape).to(given.dtype)


@sizes((5, 328), (8, 512), (3, 3584))
def draw_add_rms_norm(sample, rows, width):
    args = sample.activation(rows, width), sample.weight(width, spread=0.1), sample.activation(rows, width), 1e-6
    return Case(corpus.sgl_kernel("test_add_rmsnorm_bias", "reference_add_gemma_rms_norm"), args, {})


def add_rms_norm(case, total=lane_sum, norm_of_stored_sum=False, bug=None):
    dtype, eps = case.args[0].dtype, case.args[3]
    x, weight, residual = floats(*case.args[:3])
    added = rounded(x + residual, dtype) if norm_of_stored_sum else x + residual
    count = added.shape[-1]
    if bug == "mean over the padded width":
        count = (count // 16 + 1) * 16
    gain = rounded(1 + weight, torch.bfloat16) if bug == "one added to the gain in bf16" else 1 + weight
    out = added * torch.rsqrt(total(added * added) / count + eps) * gain
    if bug == "last row unwritten":
        out = pieces.without_tail(out, 1, 0)
    return out.to(dtype), (x if bug == "residual stored without the sum" else added).to(dtype)


@sizes((300, 37), (256, 512), (200, 1500))
def draw_cross_entropy(sample, rows, classes):
    target = sample.integers(rows, high=classes)
    target[5::17] = -100
    args = sample.activation(rows, classes, scale=2), target
    return Case(corpus.cann_bench("cross_entropy_loss"), args, {"reduction": "none"})


def cross_entropy(case, online=True, bug=None):
    given, target = case.args
    (x,) = floats(given)
    picked = x.gather(1, target.clamp(min=0)[:, None])
    if bug == "last classes left out":
        x = x[:, : (x.shape[1] - 1) // 8 * 8]
    if online:
        peak, total = torch.tensor(-math.inf), 0
        for block in x.split(32 if x.shape[1] < 128 else 128, 1):
            new_peak = torch.maximum(peak, block.amax(1, keepdim=True))
            if bug != "running sum not rescaled":
                total = total * pieces.exp(peak - new_peak)
            total, peak = total + pieces.exp(block - new_peak).sum(1, keepdim=True), new_peak
    else:
        peak = x.amax(1, keepdim=True)
        total = sequential_sum(torch.exp(x - peak))
    log_sum = peak + torch.log2(total) * pieces.LN_2
    if bug == "log-sum-exp stored in bf16":
        log_sum = rounded(log_sum, torch.bfloat16)
    loss = (log_sum - picked)[:, 0]
    return (loss if bug == "ignored rows counted" else loss * (target != -100)).to(given.dtype)


@sizes((13, 77, 3), (32, 128, 10), (3, 2731, 100))
def draw_adam_w(sample, rows, width, step):
    weight, gradient = sample.weight(rows, width), sample.activation(rows, width, scale=0.1)
    # The moments are of the size that earlier gradients like this one would have left.
    first = sample.activation(rows, width, scale=0.02)
    second = sample.uniform(rows, width, low=0.5, high=1.5) * gradient.float().square().mean() * (1 - 0.99**step)
    settings = {"lr": 3e-3, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "epsilon": 1e-8, "step": step}
    return Case(corpus.cann_bench("apply_adam_w"), (weight, gradient, first, second.to(sample.dtype)), settings)


def adam_w(case, folded=False, bug=None):
    weight, gradient, first, second = floats(*case.args)
    rate, beta1, beta2, decay, eps, step = case.kwargs.values()
    if bug == "step counted from one too many":
        step += 1
    if bug == "decay added to the gradient":
        gradient, decay = gradient + decay * weight, 0
    if bug == "no weight decay":
        decay = 0
    correction1, correction2 = 1 - beta1**step, 1 - beta2**step
    if folded:
        first = first + (gradient - first) * (1 - beta1)
        second = second + (gradient * gradient - second) * (1 - beta2)
        divisor = second.sqrt() * correction2**-0.5 + eps
        return (weight * (1 - rate * decay) - (rate / correction1) * (first / divisor)).to(case.args[0].dtype)
    first = (beta1 * first + (1 - beta1) * gradient) * (1 / correction1)
    second = (beta2 * second + (1 - beta2) * (gradient * gradient)) * (1 / correction2)
    divisor = (second + eps).sqrt() if bug == "eps inside the root" else second.sqrt() + eps
    return (weight - rate * (first * divisor.reciprocal() + decay * weight)).to(case.args[0].dtype)


OPERATORS = [
    Operator(
        "rms_norm",
        "transformers: llama.LlamaRMSNorm",
        draw_rms_norm,
        {"lanes": rms_norm, "sequential": partial(rms_norm, total=sequential_sum, round_before_gain=True)},
        [
            planted(rms_norm, "eps outside the root", "eps", draw=scaled(draw_rms_norm, 0.01)),
            planted(rms_norm, "last vector left out of the sum", "lost terms", FP32),
            planted(rms_norm, "squares held in fp16", "lower precision", draw=scaled(draw_rms_norm, 100)),
            planted(rms_norm, "gain of the first tile reused", "other"),
        ],
    ),
    Operator(
        "layer_norm",
        "kernelbench: level1/40",
        draw_layer_norm,
        {"welford": layer_norm, "two passes": partial(layer_norm, moments=two_pass_moments)},
        [
            planted(layer_norm, "unbiased variance", "wrong constant", FP32),
            planted(layer_norm, "eps of 1e-6", "eps", draw=scaled(draw_layer_norm, 0.01)),
            planted(layer_norm, "padding counted in the variance", "mask", FP32),
            planted(layer_norm, "row stride taken for the width", "stride", draw=draw_layer_norm_of_a_slice),
        ],
    ),
    Operator(
        "group_norm",
        "cann_bench: group_norm",
        draw_group_norm,
        {"welford": group_norm, "folded affine": partial(group_norm, moments=two_pass_moments, folded=True)},
        [
            planted(group_norm, "no eps", "eps", draw=scaled(draw_group_norm, 0.01)),
            planted(group_norm, "channels-last layout ignored", "stride", draw=draw_group_norm_channels_last),
            planted(group_norm, "statistics stored in 16 bits", "lower precision", FP32),
            planted(group_norm, "group found by remainder", "head mapping", NOT_BF16),
        ],
    ),
    Operator(
        "add_rms_norm",
        "sgl_kernel_npu: reference_add_gemma_rms_norm",
        draw_add_rms_norm,
        {"fp32 sum": add_rms_norm, "stored sum": partial(add_rms_norm, total=sequential_sum, norm_of_stored_sum=True)},
        [
            planted(add_rms_norm, "mean over the padded width", "wrong constant", NOT_BF16),
            planted(add_rms_norm, "one added to the gain in bf16", "lower precision", NOT_BF16),
            planted(add_rms_norm, "residual stored without the sum", "missing step"),
            planted(add_rms_norm, "last row unwritten", "tail"),
        ],
    ),
    Operator(
        "cross_entropy",
        "cann_bench: cross_entropy_loss",
        draw_cross_entropy,
        {"online": cross_entropy, "sequential": partial(cross_entropy, online=False)},
        [
            planted(cross_entropy, "last classes left out", "lost terms", FP32),
            planted(cross_entropy, "running sum not rescaled", "missing step"),
            planted(cross_entropy, "log-sum-exp stored in bf16", "lower precision", NOT_BF16),
            planted(cross_entropy, "ignored rows counted", "mask"),
        ],
    ),
    Operator(
        "adam_w",
        "cann_bench: apply_adam_w",
        draw_adam_w,
        {"reciprocals": adam_w, "folded constants": partial(adam_w, folded=True)},
        [
            planted(adam_w, "step counted from one too many", "wrong constant", FP32),
            planted(adam_w, "decay added to the gradient", "other function", FP32),
            planted(adam_w, "no weight decay", "missing step", FP32),
            planted(adam_w, "eps inside the root", "eps", draw=scaled(draw_adam_w, 0.001)),
        ],
    ),
]

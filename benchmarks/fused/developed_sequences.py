"""A recurrence, a scan and two fused convolutions."""

import math
from functools import partial

import torch
from torch.nn import functional

from . import corpus, pieces
from .corpus import FP32, NOT_BF16, Case, Operator, frozen, hugging_face, planted, sizes
from .pieces import floats, rounded, running_sum


@sizes((1, 11, 3, 24, 20), (2, 32, 2, 32, 32), (1, 37, 2, 64, 48))
def draw_delta_rule(sample, batch, length, heads, key_width, value_width):
    q, k, v = (sample.activation(batch, length, heads, width) for width in (key_width, key_width, value_width))
    log_decay = -0.1 * functional.softplus(sample.normal(batch, length, heads))
    beta = sample.normal(batch, length, heads).sigmoid().to(sample.dtype)
    state = 0.1 * sample.normal(batch, heads, key_width, value_width)
    kwargs = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return Case(hugging_face("qwen3_next", "torch_recurrent_gated_delta_rule"), (q, k, v, log_decay, beta), kwargs)


def delta_rule_inputs(case):
    q, k, v, log_decay, beta = (x.transpose(1, 2) for x in floats(*case.args))
    q, k = (x * torch.rsqrt(pieces.lane_sum(x * x, 32) + 1e-6) for x in (q, k))
    return q * q.shape[-1] ** -0.5, k, v, log_decay[..., None], beta[..., None]


def recurrent_delta_rule(case, bug=None):
    state, outs = case.kwargs["initial_state"], []
    if bug == "initial state ignored":
        state = torch.zeros_like(state)
    for q, k, v, log_decay, beta in zip(*(x.split(1, 2) for x in delta_rule_inputs(case)), strict=True):
        decayed = state * pieces.exp(log_decay)
        recalled = k @ (state if bug == "state read before its decay" else decayed)
        state = decayed + k.mT * ((v - recalled) * beta)
        if bug == "state held in bf16":
            state = rounded(state, torch.bfloat16)
        outs.append(q @ state)
    return torch.cat(outs, 2).transpose(1, 2).contiguous().to(case.args[0].dtype), state


def chunked_delta_rule(case, bug=None):
    dtype, state, outs = case.args[0].dtype, case.kwargs["initial_state"], []

    def dot(a, b):
        return rounded(a, dtype) @ rounded(b, dtype)

    for q, k, v, log_decay, beta in zip(*(x.split(16, 2) for x in delta_rule_inputs(case)), strict=True):
        length, decay = q.shape[2], running_sum(log_decay, 2)
        between = pieces.exp((decay - decay.mT).masked_fill(~pieces.causal(length, length), -math.inf))
        system = (dot(k, k.mT) * beta * between).tril(-1) + torch.eye(length)
        inverse = torch.linalg.solve_triangular(system, torch.eye(length), upper=False)
        written = dot(inverse, v * beta) - dot(dot(inverse, k * beta * pieces.exp(decay)), state)
        scores = (dot(q, k.mT) * between).tril(-1 if bug == "diagonal masked out" else 0)
        outs.append(dot(q, state) * pieces.exp(decay) + dot(scores, written))
        last = decay[:, :, -1:]
        state = state * pieces.exp(last) + dot(k.mT, written * pieces.exp(last - decay))
    return torch.cat(outs, 2).transpose(1, 2).contiguous().to(dtype), state


@frozen
def kernelbench_cumsum():
    return corpus.kernelbench(1, 89)(1)


@sizes((7, 150), (4, 1024), (3, 3333))
def draw_cumsum(sample, rows, length):
    return Case(kernelbench_cumsum(sample.dtype), (sample.activation(rows, length),), {})


def sequential_cumsum(case):
    return running_sum(case.args[0].float()).to(case.args[0].dtype)


def chunked_cumsum(case, bug=None):
    (given,) = case.args
    chunks = pieces.tiles(given.float(), 64)
    for distance in (1, 2, 4, 8, 16, 32):
        chunks = chunks + functional.pad(chunks, (distance, -distance))
    totals = chunks[..., -2 if bug == "carry lacks a chunk's last term" else -1]
    if bug != "carry from the previous chunk only":
        totals = running_sum(totals)
    if bug == "carry stored in bf16":
        totals = rounded(totals, torch.bfloat16)
    out = (chunks + functional.pad(totals, (1, -1))[..., None]).flatten(1)[:, : given.shape[1]]
    return (out - given if bug == "exclusive scan" else out).to(given.dtype).contiguous()


@sizes((2, 10, 37, 4), (2, 64, 64, 4), (1, 24, 301, 3))
def draw_causal_conv(sample, batch, channels, length, taps):
    bound = taps**-0.5
    weight = sample.uniform(channels, taps, low=-bound, high=bound).to(sample.dtype)
    bias = sample.uniform(channels, low=-bound, high=bound).to(sample.dtype)
    args = sample.activation(batch, channels, length), weight, bias
    return Case(hugging_face("qwen3_next", "causal_conv1d_fn"), args, {"activation": "silu"})


def causal_conv(case, bias_first=True, bug=None):
    x, weight, bias = floats(*case.args)
    length, taps = x.shape[2], weight.shape[1]
    if bug == "taps reversed":
        weight = weight.flip(1)
    padded = functional.pad(x, (taps - 1, 0))
    if bug == "history read from the previous row":
        padded[:, 1:, : taps - 1] = x[:, :-1, 1 - taps :]
    out = bias[:, None] if bias_first else torch.zeros(1)
    for tap in range(taps) if bias_first else reversed(range(taps)):
        window = padded[..., tap : tap + length]
        if bug == "history lost between tiles":
            window = window * (torch.arange(length) % 32 >= taps - 1 - tap)
        out = pieces.fma(window, weight[:, tap, None], out)
    if not bias_first:
        out = out + bias[:, None]
    return (out if bug == "no activation" else pieces.silu(out)).to(case.args[0].dtype)


@frozen
def kernelbench_conv_norm(channels, filters):
    return corpus.kernelbench(2, 17)(channels, filters, 3, 2.0)


@sizes((2, 3, 5, 11, 13), (1, 16, 8, 34, 34), (1, 120, 6, 9, 12))
def draw_conv_norm(sample, batch, channels, filters, height, width):
    x = sample.activation(batch, channels, height, width)
    return Case(kernelbench_conv_norm(sample.dtype, channels, filters), (x,), {})


def conv_norm(case, product=pieces.tiled_product, moments=pieces.welford_moments, stores_conv=False, bug=None):
    dtype, model = case.args[0].dtype, case.reference
    x, weight, bias = floats(case.args[0], model.conv.weight, model.conv.bias)
    if bug == "filter transposed":
        weight = weight.mT
    if bug == "TF32 products":
        x, weight = pieces.tf32(x), pieces.tf32(weight)
    out = product(weight.flatten(1), pieces.patches(x, 3)) + bias[:, None]
    if stores_conv:
        out = rounded(out, dtype)
    mean, variance = moments(out[..., :-4] if bug == "last pixels left out of the statistics" else out)
    eps = 1e-3 if bug == "eps of 1e-3" else model.instance_norm.eps
    out = (out - mean) * (torch.rsqrt(variance + eps) * (1 / model.divide_by))
    return out.unflatten(-1, (x.shape[2] - 2, -1)).to(dtype)


OPERATORS = [
    Operator(
        "gated_delta_rule",
        "transformers: qwen3_next.torch_recurrent_gated_delta_rule",
        draw_delta_rule,
        {"recurrent": recurrent_delta_rule, "chunked": chunked_delta_rule},
        [
            planted(recurrent_delta_rule, "initial state ignored", "missing step"),
            planted(recurrent_delta_rule, "state read before its decay", "other", NOT_BF16),
            planted(recurrent_delta_rule, "state held in bf16", "lower precision", NOT_BF16),
            planted(chunked_delta_rule, "diagonal masked out", "mask"),
        ],
    ),
    Operator(
        "cumsum",
        "kernelbench: level1/89",
        draw_cumsum,
        {"sequential": sequential_cumsum, "chunked": chunked_cumsum},
        [
            planted(chunked_cumsum, "carry lacks a chunk's last term", "lost terms"),
            planted(chunked_cumsum, "carry from the previous chunk only", "lost terms"),
            planted(chunked_cumsum, "carry stored in bf16", "lower precision", NOT_BF16),
            planted(chunked_cumsum, "exclusive scan", "other function"),
        ],
    ),
    Operator(
        "causal_conv_silu",
        "transformers: qwen3_next.causal_conv1d_fn",
        draw_causal_conv,
        {"bias first": causal_conv, "newest tap first": partial(causal_conv, bias_first=False)},
        [
            planted(causal_conv, "taps reversed", "stride"),
            planted(causal_conv, "history read from the previous row", "mask"),
            planted(causal_conv, "history lost between tiles", "lost terms"),
            planted(causal_conv, "no activation", "missing step"),
        ],
    ),
    Operator(
        "conv_instance_norm",
        "kernelbench: level2/17",
        draw_conv_norm,
        {
            "fused": conv_norm,
            "stored convolution": partial(
                conv_norm, product=pieces.split_k_product, moments=pieces.two_pass_moments, stores_conv=True
            ),
        },
        [
            planted(conv_norm, "filter transposed", "stride"),
            planted(conv_norm, "TF32 products", "lower precision", FP32),
            planted(conv_norm, "last pixels left out of the statistics", "lost terms", NOT_BF16),
            planted(conv_norm, "eps of 1e-3", "eps", NOT_BF16),
        ],
    ),
]

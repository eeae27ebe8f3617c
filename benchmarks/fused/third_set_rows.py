"""The third set's operators that work row by row."""

import importlib
from types import SimpleNamespace

import torch

from . import corpus, pieces
from .corpus import FP32, NOT_BF16, Case, Operator, frozen, hugging_face, planted, scaled, sizes
from .pieces import floats, lane_sum, rounded

FP8 = torch.float8_e4m3fn


def softplus(x):
    return x.relu() + torch.log1p(pieces.exp(-x.abs()))


@sizes((7, 4, 2, 48, (4, 4, 4)), (16, 4, 1, 128, (12, 10, 10)), (21, 6, 2, 40, (6, 5, 5)))
def draw_gated_multimodal_rotary(sample, tokens, heads, kv_heads, width, sections):
    rope = 2 * sum(sections)
    angles = pieces.rotary_angles(sample.integers(3, tokens, high=256), rope)
    table = torch.cat([angles.cos(), angles.sin()], -1).to(sample.dtype)
    qkv = sample.activation(tokens, 2 * (heads + kv_heads) * width)
    gains = [sample.weight(width, mean=1.0, spread=0.1) for _ in range(2)]
    biases = [sample.weight(width, spread=0.1) for _ in range(2)]
    reference = corpus.sgl_kernel(
        "test_split_qkv_rmsnorm_mrope", "_golden", "_select_mrope_cos_sin", "_rms_norm", "_apply_mrope"
    )
    args = qkv, *gains, table, heads, kv_heads, width, 1e-6, list(sections), True, rope, *biases, True
    return Case(reference, args, {})


def gated_multimodal_rotary(case, bug=None):
    qkv, q_gain, k_gain, table, heads, kv_heads, width, eps, sections, _, rope, q_bias, k_bias, _ = case.args
    packed, k, v = qkv.float().unflatten(-1, (-1, width)).split([2 * heads, kv_heads, kv_heads], 1)
    q, gate = packed.chunk(2, 1) if bug == "gates taken to follow all queries" else (packed[:, ::2], packed[:, 1::2])
    pairs, counts = torch.arange(rope // 2), torch.tensor(sections)
    axes = torch.where(pairs // 3 < counts[pairs % 3], pairs % 3, 0)
    if bug == "sections taken for consecutive":
        axes = torch.arange(3).repeat_interleave(counts)
    cos, sin = (half[axes, :, pairs].T[:, None] for half in table.float().chunk(2, -1))
    outs = []
    for x, gain, bias in ((q, q_gain, q_bias), (k, k_gain, k_bias)):
        square = lane_sum(x * x) / width
        factor = 1 / (square.sqrt() + eps) if bug == "eps outside the root" else torch.rsqrt(square + eps)
        x = x * factor * gain.float() + (0 if bug == "norm's bias not added" else bias.float())
        rest = torch.zeros_like(x[..., rope:]) if bug == "unrotated channels unwritten" else x[..., rope:]
        outs.append(torch.cat([pieces.rotated(x[..., :rope], cos, sin), rest], -1).flatten(1))
    # The reference leaves the queries and keys in fp32, so the kernel does too.
    return *outs, *(copy.flatten(1).contiguous().to(qkv.dtype) for copy in (v, gate))


@frozen
def trained_xielu():
    return importlib.import_module("transformers.activations").XIELUActivation(1.1, 0.95, dtype=torch.float32)


@sizes((7, 200), (16, 256), (5, 1100))
def draw_xielu(sample, tokens, width):
    return Case(trained_xielu(sample.dtype), (sample.activation(tokens, width),), {})


def xielu(case, bug=None):
    unit = case.reference
    x, above, below, beta, eps = floats(case.args[0], unit.alpha_p, unit.alpha_n, unit.beta, unit.eps)
    if bug != "parameters used without softplus":
        above, below = softplus(above), softplus(below)
    below = below + beta
    if bug == "initial slopes compiled in":
        above = below = 0.8
    bend = torch.expm1(torch.minimum(x, eps))
    if bug == "exponential in fp16":
        bend = rounded(bend + 1, torch.float16) - 1
    out = beta * x + torch.where(x > 0, above * x * x, below * (bend - x))
    if bug == "grid one block short":
        out = pieces.without_tail(out.flatten(), 256).view(x.shape)
    return out.to(case.args[0].dtype)


def outside_block_quant(x, block):
    """Calls the outside quantiser, and returns its levels and its scales as a pair."""
    settings = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))
    quantiser = importlib.import_module("transformers.integrations.finegrained_fp8").Fp8Quantize(settings)
    return tuple(quantiser.convert({"layer.weight": x}).values())


@sizes((7, 384, (1, 128)), (64, 96, (32, 32)), (12, 1088, (4, 64)))
def draw_block_fp8_quant(sample, rows, width, block):
    return Case(outside_block_quant, (sample.activation(rows, width), block), {})


def block_fp8_quant(case, bug=None):
    x, (height, width) = case.args
    blocks = x.float().unflatten(1, (-1, width)).unflatten(0, (-1, height))
    seen = blocks[..., : width // 2] if bug == "half the lanes left out of the maximum" else blocks
    peak = seen.abs().amax((1, 3), keepdim=True)
    top = 240 if bug == "largest value of the other fp8 format" else torch.finfo(FP8).max
    factor = torch.where(peak > 0, top / peak, 1)
    levels = (blocks * factor).clamp(-top, top).reshape(x.shape)
    if bug == "conversion truncates":
        levels = (levels.view(torch.int32) & -(1 << 20)).view(torch.float32)
    scales = factor.reciprocal()[:, 0, :, 0]
    if bug == "scales stored column-major":
        scales = scales.T.reshape(scales.shape)
    return levels.to(FP8), scales


@sizes((3, 23, 8, 2), (4, 64, 32, 4), (2, 300, 12, 3))
def draw_balance_loss(sample, batch, tokens, experts, chosen):
    # A router favours some experts. Were it even, the loss would hardly depend on the logits.
    layers = tuple(sample.activation(batch * tokens, experts) + sample.weight(experts, spread=1.0) for _ in range(2))
    lengths = sample.integers(batch, 1, low=tokens // 2, high=tokens - 2)
    mask = (torch.arange(tokens) < lengths).long()
    return Case(hugging_face("gpt_oss", "load_balancing_loss_func"), (layers, experts, chosen, mask), {})


def balance_loss(case, bug=None):
    layers, experts, chosen, mask = case.args
    logits, live = torch.cat(layers).float(), mask.flatten().repeat(len(layers)).float()
    shares = pieces.sigmoid(logits) if bug == "sigmoid for softmax" else pieces.softmax(logits)
    shares = rounded(shares, layers[0].dtype)
    # The reference leaves ties between experts to torch, so the kernel does too.
    picks = shares.topk(1 if bug == "only the first choice counted" else chosen).indices
    hits = torch.zeros_like(shares).scatter(1, picks, 1.0)
    counts = lane_sum(hits.T if bug == "padding tokens in the counts" else hits.T * live)
    lanes, accumulator = (1, torch.float16) if bug == "atomic sums in fp16" else (64, torch.float32)
    mass = lane_sum(shares.T * live, lanes, accumulator)
    return (counts * mass).sum() * (experts / live.sum().square())


@sizes((2, 24, 19, 8), (1, 64, 32, 16), (2, 10, 70, 16))
def draw_selective_scan(sample, batch, channels, tokens, states):
    x, steps, gate = (sample.activation(batch, channels, tokens) for _ in range(3))
    into, out_of = (sample.activation(batch, states, tokens, scale=0.25) for _ in range(2))
    rates = -sample.uniform(channels, states, low=0.25, high=4.0)
    options = {
        "D": sample.weight(channels, mean=1.0, spread=0.1),
        "z": gate,
        "delta_bias": sample.weight(channels, mean=-2.0, spread=0.5),
        "delta_softplus": True,
    }
    return Case(hugging_face("mamba", "mamba_selective_scan"), (x, steps, rates, into, out_of), options)


def selective_scan(case, bug=None):
    x, steps, rates, into, out_of = floats(*case.args)
    skip, gate, bias = floats(*(case.kwargs[name] for name in ("D", "z", "delta_bias")))
    steps = steps + bias[:, None]
    steps = pieces.exp(steps) if bug == "exp for softplus" else softplus(steps)
    if bug == "B and C taken for time-major":
        into, out_of = (tensor.view(len(x), x.shape[-1], -1).mT for tensor in (into, out_of))
    state, outs = 0, []
    for token, step in enumerate(steps[..., None].unbind(2)):
        if bug == "state not carried between chunks" and token % 16 == 0:
            state = 0
        state = pieces.exp(step * rates) * state + step * x[..., token, None] * into[:, None, :, token]
        if bug == "state kept in bf16":
            state = rounded(state, torch.bfloat16)
        outs.append(lane_sum(state * out_of[:, None, :, token], 16))
    out, direct, gate = torch.cat(outs, -1), skip[:, None] * x, pieces.silu(gate)
    out = out * gate + direct if bug == "skip added after the gate" else (out + direct) * gate
    return out.to(case.args[0].dtype)


OPERATORS = [
    Operator(
        "gated_multimodal_rotary",
        "sgl_kernel_npu: test_split_qkv_rmsnorm_mrope._golden",
        draw_gated_multimodal_rotary,
        {"fused": gated_multimodal_rotary},
        [
            planted(gated_multimodal_rotary, "gates taken to follow all queries", "stride"),
            planted(gated_multimodal_rotary, "sections taken for consecutive", "other"),
            planted(
                gated_multimodal_rotary, "eps outside the root", "eps", draw=scaled(draw_gated_multimodal_rotary, 0.01)
            ),
            planted(gated_multimodal_rotary, "norm's bias not added", "missing step"),
            planted(gated_multimodal_rotary, "unrotated channels unwritten", "tail"),
        ],
    ),
    Operator(
        "xielu",
        "transformers: activations.XIELUActivation",
        draw_xielu,
        {"fused": xielu},
        [
            planted(xielu, "parameters used without softplus", "missing step"),
            planted(xielu, "initial slopes compiled in", "wrong constant"),
            planted(xielu, "exponential in fp16", "lower precision", FP32),
            planted(xielu, "grid one block short", "tail"),
        ],
    ),
    Operator(
        "block_fp8_quant",
        "transformers: integrations.finegrained_fp8.Fp8Quantize",
        draw_block_fp8_quant,
        {"blocks": block_fp8_quant},
        [
            planted(block_fp8_quant, "half the lanes left out of the maximum", "lost terms"),
            planted(block_fp8_quant, "largest value of the other fp8 format", "wrong constant"),
            planted(block_fp8_quant, "conversion truncates", "rounding mode"),
            planted(block_fp8_quant, "scales stored column-major", "stride"),
        ],
    ),
    Operator(
        "balance_loss",
        "transformers: gpt_oss.load_balancing_loss_func",
        draw_balance_loss,
        {"lanes": balance_loss},
        [
            planted(balance_loss, "sigmoid for softmax", "other function"),
            planted(balance_loss, "only the first choice counted", "lost terms"),
            planted(balance_loss, "padding tokens in the counts", "mask"),
            planted(balance_loss, "atomic sums in fp16", "lower precision", FP32),
        ],
    ),
    Operator(
        "selective_scan",
        "transformers: mamba.mamba_selective_scan",
        draw_selective_scan,
        {"sequential": selective_scan},
        [
            planted(selective_scan, "exp for softplus", "other function", NOT_BF16),
            planted(selective_scan, "B and C taken for time-major", "stride"),
            planted(selective_scan, "state not carried between chunks", "lost terms", NOT_BF16),
            planted(selective_scan, "state kept in bf16", "lower precision", FP32),
            planted(selective_scan, "skip added after the gate", "other"),
        ],
    ),
]

ALSO_TRUE = {
    ("gated_multimodal_rotary", "gates taken to follow all queries"): {"wrong index", "head mapping"},
    ("gated_multimodal_rotary", "sections taken for consecutive"): {"wrong index"},
    ("gated_multimodal_rotary", "eps outside the root"): {"wrong order"},
    ("gated_multimodal_rotary", "norm's bias not added"): {"lost terms"},
    ("gated_multimodal_rotary", "unrotated channels unwritten"): {"missing step"},
    ("block_fp8_quant", "scales stored column-major"): {"wrong index"},
    ("balance_loss", "padding tokens in the counts"): {"missing step"},
    ("selective_scan", "B and C taken for time-major"): {"wrong index"},
    ("selective_scan", "state not carried between chunks"): {"missing step"},
    ("selective_scan", "skip added after the gate"): {"wrong order"},
}

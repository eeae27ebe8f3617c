"""The second set's operators that work row by row."""

import torch

from . import corpus, pieces
from .corpus import NOT_BF16, Case, Operator, frozen, hugging_face, planted, scaled, sizes, with_trained_gains
from .pieces import floats, lane_sum, rounded


@frozen
def cohere_norm(heads, width):
    return with_trained_gains(hugging_face("cohere", "CohereLayerNorm")((heads, width)))


@sizes((7, 3, 40), (16, 4, 80), (5, 2, 136))
def draw_head_layer_norm(sample, tokens, heads, width):
    return Case(cohere_norm(sample.dtype, heads, width), (sample.activation(tokens, heads, width),), {})


def head_layer_norm(case, bug=None):
    x, gain = floats(case.args[0], case.reference.weight)
    width, eps = x.shape[-1], case.reference.variance_epsilon
    mean, variance = pieces.two_pass_moments(x)
    if bug == "padding lanes in the variance":
        variance = variance + mean.square() * (-width % 128 / width)
    if bug == "first head's gain for all":
        gain = gain[:1]
    if bug == "default eps of 1e-6":
        eps = 1e-6
    out = (x - mean) * torch.rsqrt(variance + eps) * gain
    if bug == "stored head-major":
        out = out.transpose(0, 1).reshape(x.shape)
    return out.to(case.args[0].dtype)


@frozen
def zamba_norm(width, group):
    return with_trained_gains(hugging_face("zamba2", "Zamba2RMSNormGated")(width, group))


@sizes((7, 3, 72), (16, 4, 128), (3, 2, 1080))
def draw_grouped_gated_norm(sample, tokens, groups, group):
    x, gate = (sample.activation(tokens, groups * group) for _ in range(2))
    return Case(zamba_norm(sample.dtype, groups * group, group), (x, gate), {})


def grouped_gated_norm(case, bug=None):
    norm = case.reference
    x, gate, gain = floats(*case.args, norm.weight)
    before, after = (1, pieces.silu(gate)) if bug == "gate after the norm" else (pieces.silu(gate), 1)
    group = x.shape[-1] if bug == "one statistic for all groups" else norm.group_size
    x = (x * before).unflatten(-1, (-1, group))
    squares = pieces.without_tail(x * x, 64) if bug == "last tile not summed" else x * x
    accumulator = torch.bfloat16 if bug == "squares summed in bf16" else torch.float32
    x = x * torch.rsqrt(lane_sum(squares, accumulator=accumulator) / group + norm.variance_epsilon)
    return (x.flatten(-2) * gain * after).to(case.args[0].dtype)


@sizes((7, 4, 2, 48, 24), (16, 4, 1, 128, 64), (37, 6, 2, 32, 32))
def draw_qk_norm_rotary(sample, tokens, heads, kv_heads, width, rope):
    angles = pieces.rotary_angles(torch.arange(256), rope)
    cache = torch.cat([angles.cos(), angles.sin()], -1).to(sample.dtype)
    qkv = sample.activation(tokens, (heads + 2 * kv_heads) * width)
    gains = [sample.weight(width, mean=1.0, spread=0.1) for _ in range(2)]
    positions = sample.integers(tokens, high=256)
    reference = corpus.sgl_kernel(
        "test_split_qkv_rmsnorm_rope_pos_cache_half_npu",
        "golden_split_qkv_rmsnorm_rope_pos_cache_half",
        "golden_rms_norm_forward_native",
        "golden_apply_rotary_emb",
    )
    return Case(reference, (qkv, positions, cache, heads * width, kv_heads * width, width, rope, 1e-6, *gains), {})


def qk_norm_rotary(case, bug=None):
    qkv, positions, cache, q_size, kv_size, width, rope, eps, q_gain, k_gain = case.args
    q, k, v = qkv.float().split([q_size, kv_size, kv_size], -1)
    if bug == "query slice taken for contiguous":
        q = qkv.float().flatten()[: q.numel()].view(q.shape)
    if bug == "token index for its position":
        positions = torch.arange(len(positions))
    if bug == "query's gain on the keys":
        k_gain = q_gain
    cos, sin = cache[positions, None].float().chunk(2, -1)
    outs = []
    for x, gain in ((q, q_gain), (k, k_gain)):
        x = x.unflatten(-1, (-1, width))
        x = x * torch.rsqrt(lane_sum(x * x) / width + eps) * gain.float()
        turned = pieces.rotated(x[..., :rope], cos, sin, interleaved=bug == "neighbours paired")
        outs.append(torch.cat([turned, x[..., rope:]], -1).flatten(-2))
    return tuple(out.contiguous().to(qkv.dtype) for out in (*outs, v))


@sizes((21, 200), (32, 256), (12, 1100))
def draw_symmetric_quant(sample, tokens, width):
    return Case(corpus.sgl_kernel("test_swiglu_quant", "quantize_symmetric"), (sample.activation(tokens, width),), {})


def symmetric_quant(case, bug=None):
    x = case.args[0].float()
    peak = (x if bug == "maximum without abs" else x.abs()).amax(-1, keepdim=True)
    scale = peak / (128 if bug == "scale from 128" else 127)
    steps = x / scale
    steps = steps.trunc() if bug == "cast truncates" else (steps + 0.5).floor()
    if bug == "last vector unwritten":
        steps = pieces.without_tail(steps, 16)
    return steps.clamp(-127, 127).to(torch.int8), scale[:, 0].to(case.args[0].dtype)


@sizes((9, 2, 4, 72), (32, 4, 8, 128), (6, 8, 16, 600))
def draw_moe_combine(sample, tokens, chosen, experts, width):
    places = sample.permutation(tokens * chosen).int()
    places[sample.permutation(tokens * chosen)[:3]] = -1
    options = {
        "skip1": sample.activation(tokens, width),
        "bias": sample.weight(experts, width, spread=0.2),
        "scales": sample.normal(tokens, chosen).softmax(-1).to(sample.dtype),
        "expert_for_source_row": sample.uniform(tokens, experts).argsort(-1)[:, :chosen].int(),
    }
    return Case(corpus.cann_bench("moe_finalize_routing"), (sample.activation(tokens * chosen, width), places), options)


def moe_combine(case, bug=None):
    rows, places = case.args[0].float(), case.args[1].long()
    out, bias, scales = floats(*(case.kwargs[name] for name in ("skip1", "bias", "scales")))
    experts = case.kwargs["expert_for_source_row"].long()
    places = places.view(scales.shape) if bug == "row map taken for token-major" else places.view(-1, len(out)).T
    if bug == "residual not added":
        out = torch.zeros_like(out)
    for place, expert, scale in zip(places.T, experts.T, scales.T[..., None], strict=True):
        if bug == "bias added after the weighting":
            term = scale * rows[place] + bias[expert]
        else:
            term = scale * (rows[place] + bias[expert])
        out = out + (term if bug == "dropped rows not skipped" else torch.where(place[:, None] >= 0, term, 0))
    return out.to(case.args[0].dtype)


@sizes((3, 40, 3), (4, 128, 2), (2, 300, 5))
def draw_conv_update(sample, batch, channels, tokens):
    x, state = sample.activation(batch, channels, tokens), sample.activation(batch, channels, 3)
    weights = sample.weight(channels, 4, spread=0.5), sample.weight(channels, spread=0.2)
    return Case(hugging_face("qwen3_next", "causal_conv1d_update"), (x, state, *weights), {"activation": "silu"})


def conv_update(case, bug=None):
    x, state, weight, bias = floats(*case.args)
    if bug == "first sequence's state for all":
        state = state[:1].expand_as(state)
    if bug == "state taken for channel-last":
        state = state.view(len(state), -1, state.shape[1]).mT
    window = torch.cat([state, x], -1)
    out = 0 if bug == "bias not added" else bias[:, None]
    for tap in range(weight.shape[1]):
        term = weight[:, tap, None] * window[..., tap : tap + x.shape[-1]]
        out = out + (rounded(term, torch.bfloat16) if bug == "products in bf16" else term)
    return pieces.silu(out).to(case.args[0].dtype)


OPERATORS = [
    Operator(
        "head_layer_norm",
        "transformers: cohere.CohereLayerNorm",
        draw_head_layer_norm,
        {"two passes": head_layer_norm},
        [
            planted(head_layer_norm, "padding lanes in the variance", "mask", NOT_BF16),
            planted(head_layer_norm, "first head's gain for all", "head mapping"),
            planted(head_layer_norm, "default eps of 1e-6", "eps", draw=scaled(draw_head_layer_norm, 0.01)),
            planted(head_layer_norm, "stored head-major", "stride"),
        ],
    ),
    Operator(
        "grouped_gated_norm",
        "transformers: zamba2.Zamba2RMSNormGated",
        draw_grouped_gated_norm,
        {"lanes": grouped_gated_norm},
        [
            planted(grouped_gated_norm, "gate after the norm", "other"),
            planted(grouped_gated_norm, "one statistic for all groups", "other"),
            planted(grouped_gated_norm, "last tile not summed", "lost terms"),
            planted(grouped_gated_norm, "squares summed in bf16", "lower precision", NOT_BF16),
        ],
    ),
    Operator(
        "qk_norm_rotary",
        "sgl_kernel_npu: golden_split_qkv_rmsnorm_rope_pos_cache_half",
        draw_qk_norm_rotary,
        {"fused": qk_norm_rotary},
        [
            planted(qk_norm_rotary, "query slice taken for contiguous", "stride"),
            planted(qk_norm_rotary, "token index for its position", "other"),
            planted(qk_norm_rotary, "query's gain on the keys", "other"),
            planted(qk_norm_rotary, "neighbours paired", "stride"),
        ],
    ),
    Operator(
        "symmetric_quant",
        "sgl_kernel_npu: test_swiglu_quant.quantize_symmetric",
        draw_symmetric_quant,
        {"fused": symmetric_quant},
        [
            planted(symmetric_quant, "maximum without abs", "missing step"),
            planted(symmetric_quant, "scale from 128", "wrong constant"),
            planted(symmetric_quant, "cast truncates", "rounding mode"),
            planted(symmetric_quant, "last vector unwritten", "tail"),
        ],
    ),
    Operator(
        "moe_combine",
        "cann_bench: moe_finalize_routing",
        draw_moe_combine,
        {"gather": moe_combine},
        [
            planted(moe_combine, "row map taken for token-major", "stride"),
            planted(moe_combine, "residual not added", "missing step"),
            planted(moe_combine, "bias added after the weighting", "other"),
            planted(moe_combine, "dropped rows not skipped", "mask"),
        ],
    ),
    Operator(
        "conv_update",
        "transformers: qwen3_next.causal_conv1d_update",
        draw_conv_update,
        {"taps": conv_update},
        [
            planted(conv_update, "first sequence's state for all", "stride"),
            planted(conv_update, "state taken for channel-last", "stride"),
            planted(conv_update, "bias not added", "missing step"),
            planted(conv_update, "products in bf16", "lower precision", NOT_BF16),
        ],
    ),
]

ALSO_TRUE = {
    ("head_layer_norm", "padding lanes in the variance"): {"tail"},
    ("head_layer_norm", "first head's gain for all"): {"wrong index", "stride"},
    ("head_layer_norm", "default eps of 1e-6"): {"wrong constant"},
    ("head_layer_norm", "stored head-major"): {"wrong index", "head mapping"},
    ("grouped_gated_norm", "gate after the norm"): {"wrong order"},
    ("grouped_gated_norm", "last tile not summed"): {"tail"},
    ("qk_norm_rotary", "query slice taken for contiguous"): {"wrong index"},
    ("qk_norm_rotary", "token index for its position"): {"wrong index"},
    ("qk_norm_rotary", "query's gain on the keys"): {"wrong index"},
    ("qk_norm_rotary", "neighbours paired"): {"wrong index", "other function"},
    ("symmetric_quant", "maximum without abs"): {"other function"},
    ("moe_combine", "row map taken for token-major"): {"wrong index"},
    ("moe_combine", "residual not added"): {"lost terms"},
    ("moe_combine", "bias added after the weighting"): {"wrong order"},
    ("moe_combine", "dropped rows not skipped"): {"missing step", "wrong index"},
    ("conv_update", "first sequence's state for all"): {"wrong index"},
    ("conv_update", "state taken for channel-last"): {"wrong index"},
    ("conv_update", "bias not added"): {"lost terms"},
}

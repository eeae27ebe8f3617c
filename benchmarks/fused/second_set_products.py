"""The second set's operators that hold a matrix product."""

import math
from itertools import accumulate, pairwise
from types import SimpleNamespace

import torch

from . import corpus, pieces
from .corpus import FP32, NOT_BF16, Case, Operator, frozen, hugging_face, initialised, planted, sizes
from .pieces import causal, flash, floats, rounded, tiled_product


@frozen
def phi3_mlp(width, inner):
    config = SimpleNamespace(hidden_size=width, intermediate_size=inner, hidden_act="silu")
    return initialised(hugging_face("phi3", "Phi3MLP")(config), width**-0.5)


@sizes((7, 72, 200), (16, 128, 256), (5, 80, 1100))
def draw_packed_mlp(sample, tokens, width, inner):
    return Case(phi3_mlp(sample.dtype, width, inner), (sample.activation(tokens, width),), {})


def packed_mlp(case, bug=None):
    dtype, mlp = case.args[0].dtype, case.reference
    x, packed, down = floats(case.args[0], mlp.gate_up_proj.weight, mlp.down_proj.weight)
    if bug == "TF32 in the first product":
        x, packed = pieces.tf32(x), pieces.tf32(packed)
    gate, up = tiled_product(x, packed.T).chunk(2, -1)
    if bug == "halves swapped":
        gate, up = up, gate
    activation = pieces.gelu_tanh if bug == "GELU for SiLU" else pieces.silu
    hidden = rounded(activation(gate) * up, dtype)
    if bug == "last step of the K loop skipped":
        hidden = pieces.without_tail(hidden, 32)
    return tiled_product(hidden, down.T).to(dtype)


@sizes((2, 4, 2, 19, 19, 32, 8), (1, 8, 2, 48, 64, 64, 32), (2, 4, 2, 3, 300, 32, 128))
def draw_sink_attention(sample, batch, heads, kv_heads, queries, keys, width, window):
    visible = causal(queries, keys) & ~causal(queries, keys, -window)
    mask = torch.zeros(1, 1, queries, keys, dtype=sample.dtype).masked_fill(~visible, torch.finfo(sample.dtype).min)
    sinks = torch.linspace(0.5, 3.5, heads).to(sample.dtype)  # The same for each seed, since compilers freeze them.
    layer = SimpleNamespace(num_key_value_groups=heads // kv_heads, training=False, sinks=sinks)
    q = sample.activation(batch, heads, queries, width)
    k, v = (sample.activation(batch, kv_heads, keys, width) for _ in range(2))
    return Case(hugging_face("gpt_oss", "eager_attention_forward"), (layer, q, k, v, mask), {"scaling": width**-0.5})


def sink_attention(case, bug=None):
    layer, dtype, scale = case.args[0], case.args[1].dtype, case.kwargs["scaling"]
    q, k, v, mask, sinks = floats(*case.args[1:], layer.sinks)
    kv_head = torch.arange(q.shape[1]) // layer.num_key_value_groups
    k, v, visible = k[:, kv_head], v[:, kv_head], mask == 0
    if bug == "window one key too wide":
        visible = visible | torch.nn.functional.pad(visible[..., 1:], (0, 1))
    if bug == "sink of the key head":
        sinks = sinks[kv_head]
    sinks = sinks[:, None, None] * (1 if bug == "sink not brought to base 2" else pieces.LOG2_E)
    out, log_sum = flash(q, k, v, visible, scale, dtype)
    log_total = log_sum if bug == "sink left out" else torch.logaddexp2(log_sum, sinks)
    scores = (q @ k.mT * (scale * pieces.LOG2_E)).masked_fill(~visible, -math.inf)
    out = out * torch.exp2(log_sum - log_total)
    return out.transpose(1, 2).contiguous().to(dtype), torch.exp2(scores - log_total).to(dtype)


@sizes((2, 4, 2, 13, 45, 40, 20), (1, 8, 2, 32, 128, 64, 72), (1, 4, 2, 12, 400, 32, 150))
def draw_sparse_attention(sample, batch, heads, kv_heads, queries, keys, width, chosen):
    q = sample.activation(batch, queries, heads, width)
    k, v = (sample.activation(batch, keys, kv_heads, width) for _ in range(2))
    indices = sample.uniform(batch, queries, kv_heads, keys).argsort(-1)[..., :chosen].int()
    return Case(corpus.cann_bench("sparse_flash_attention"), (q, k, v, indices, width**-0.5), {"is_causal": True})


def sparse_attention(case, bug=None):
    dtype, indices, scale = case.args[0].dtype, case.args[3].long(), case.args[4]
    q, k, v = floats(*case.args[:3])
    batch, queries, kv_heads, chosen = indices.shape
    if bug == "first head's indices for all":
        indices = indices[:, :, :1].expand_as(indices)
    visible = indices <= (torch.arange(queries) + k.shape[1] - queries)[:, None, None]
    if bug == "future keys not masked":
        visible = torch.ones_like(visible)
    if bug == "ragged block of indices dropped":
        visible = pieces.without_tail(visible, 16)
    places = torch.arange(batch)[:, None, None, None], indices, torch.arange(kv_heads)[:, None]
    grouped, k, v, visible = q.unflatten(2, (kv_heads, -1)), k[places], v[places], visible[..., None, :]
    if bug == "accumulator not rescaled":
        scores = (grouped @ k.mT * scale).masked_fill(~visible, -1e30)
        peaks = pieces.tiles(scores, 16, -1e30).amax(-1).cummax(-1).values.repeat_interleave(16, -1)[..., :chosen]
        powers = rounded(pieces.exp(scores - peaks) * visible, dtype)
        out = tiled_product(powers, v, 16) / pieces.lane_sum(pieces.exp(scores - peaks[..., -1:]))
    else:
        out = flash(grouped, k, v, visible, scale, dtype, block=16)[0]
    return out.flatten(2, 3).to(dtype)


@sizes(((5, 0, 9, 3), 72, 40), ((16, 16), 128, 64), ((3, 7, 2), 600, 48))
def draw_expert_swiglu_quant(sample, counts, width, inner):
    x = sample.activation(sum(counts), width).float()
    x_scale = x.abs().amax(-1) / 127
    weight = pieces.saturated((40 * sample.normal(len(counts), width, 2 * inner)).round())
    weight_scale = sample.uniform(len(counts), 2 * inner, low=0.5, high=1.5) / (40 * width**0.5)
    args = pieces.saturated((x / x_scale[:, None]).round()), weight, weight_scale, x_scale, list(accumulate(counts))
    return Case(corpus.cann_bench("grouped_matmul_swiglu_quant"), args, {})


def expert_swiglu_quant(case, bug=None):
    x, weight, weight_scale, x_scale, ends = case.args
    if bug == "group boundary one row late":
        ends = [min(end + 1, len(x)) for end in ends]
    parts = []
    for expert, (start, end) in enumerate(pairwise([0, *ends])):
        rows = x_scale[: end - start] if bug == "token scales without the group's offset" else x_scale[start:end]
        columns = weight_scale[0 if bug == "first expert's scales for all" else expert]
        parts.append((x[start:end].int() @ weight[expert].int()).float() * (rows[:, None] * columns))
    gate, up = torch.cat(parts).chunk(2, -1)
    hidden = pieces.silu(gate) * up
    scale = (hidden[:, :32] if bug == "maximum of the first tile only" else hidden).abs().amax(-1)
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny) / 127
    return pieces.saturated((hidden / scale[:, None]).round()), scale


@frozen
def deepseek_router(width, experts, groups, chosen):
    config = hugging_face("deepseek_v3", "DeepseekV3Config")(
        hidden_size=width, n_routed_experts=experts, n_group=groups, topk_group=2, num_experts_per_tok=chosen
    )
    router = initialised(hugging_face("deepseek_v3", "DeepseekV3TopkRouter")(config), width**-0.5)
    router.e_score_correction_bias.normal_(0, 0.1)
    return router


@sizes((37, 72, 16, 4, 4), (64, 128, 64, 8, 8), (21, 600, 32, 4, 6))
def draw_grouped_router(sample, tokens, width, *routing):
    return Case(deepseek_router(sample.dtype, width, *routing), (sample.activation(tokens, width),), {})


def grouped_router(case, bug=None):
    router = case.reference
    x, weight, bias = floats(case.args[0], router.weight, router.e_score_correction_bias)
    logits = tiled_product(x, weight.T)
    if bug == "logits in bf16":
        logits = rounded(logits, torch.bfloat16)
    scores = pieces.sigmoid(logits)
    biased = (scores + bias).unflatten(-1, (router.num_group, -1))
    merits = pieces.top_k(biased, 1 if bug == "groups ranked by their best expert" else 2)[0].sum(-1)
    kept = torch.zeros_like(merits, dtype=torch.bool).scatter(1, pieces.top_k(merits, router.topk_group)[1], True)
    # The reference leaves the order of the experts to torch, so the kernel does too.
    experts = biased.masked_fill(~kept[..., None], -math.inf).flatten(1).topk(router.top_k, sorted=False).indices
    weights = (biased.flatten(1) if bug == "bias left in the weights" else scores).gather(1, experts)
    factor = 1 if bug == "scaling factor not applied" else router.routed_scaling_factor
    return logits, weights * (factor / (weights.sum(-1, keepdim=True) + 1e-20)), experts


@sizes((21, 17, 200), (32, 16, 250), (19, 18, 1100))
def draw_pairwise_loss(sample, queries, targets, points):
    labels = (sample.uniform(targets, points) < 0.3).to(sample.dtype)
    reference = hugging_face("mask2former", "pair_wise_sigmoid_cross_entropy_loss")
    return Case(reference, (sample.activation(queries, points, scale=2.0), labels), {})


def pairwise_loss(case, bug=None):
    dtype, points = case.args[0].dtype, case.args[0].shape[1]
    x, labels = floats(*case.args)
    if bug == "padding not masked":
        x, labels = (pieces.tiles(tensor, 128).flatten(1) for tensor in (x, labels))
    if bug == "labels read with a padded pitch":
        starts = torch.arange(len(labels))[:, None] * (points + -points % 16)
        labels = labels.flatten()[(starts + torch.arange(points)) % labels.numel()]
    soft = torch.log1p(pieces.exp(-x.abs())) * (pieces.LOG2_E if bug == "log2 for log" else 1)
    losses = rounded(torch.cat([soft + (-x).relu(), soft + x.relu()], -1), dtype)
    accumulator = torch.bfloat16 if bug == "accumulator in bf16" else torch.float32
    return (tiled_product(losses, torch.cat([labels, 1 - labels], -1).T, 32, accumulator) / points).to(dtype)


OPERATORS = [
    Operator(
        "packed_mlp",
        "transformers: phi3.Phi3MLP",
        draw_packed_mlp,
        {"tiled": packed_mlp},
        [
            planted(packed_mlp, "TF32 in the first product", "lower precision", FP32),
            planted(packed_mlp, "halves swapped", "other"),
            planted(packed_mlp, "GELU for SiLU", "other function"),
            planted(packed_mlp, "last step of the K loop skipped", "lost terms"),
        ],
    ),
    Operator(
        "sink_attention",
        "transformers: gpt_oss.eager_attention_forward",
        draw_sink_attention,
        {"flash": sink_attention},
        [
            planted(sink_attention, "window one key too wide", "mask"),
            planted(sink_attention, "sink of the key head", "head mapping"),
            planted(sink_attention, "sink not brought to base 2", "wrong constant"),
            planted(sink_attention, "sink left out", "missing step"),
        ],
    ),
    Operator(
        "sparse_attention",
        "cann_bench: sparse_flash_attention",
        draw_sparse_attention,
        {"gathered flash": sparse_attention},
        [
            planted(sparse_attention, "first head's indices for all", "head mapping"),
            planted(sparse_attention, "future keys not masked", "mask"),
            planted(sparse_attention, "ragged block of indices dropped", "lost terms"),
            planted(sparse_attention, "accumulator not rescaled", "missing step"),
        ],
    ),
    Operator(
        "expert_swiglu_quant",
        "cann_bench: grouped_matmul_swiglu_quant",
        draw_expert_swiglu_quant,
        {"int32 sums": expert_swiglu_quant},
        [
            planted(expert_swiglu_quant, "group boundary one row late", "other"),
            planted(expert_swiglu_quant, "token scales without the group's offset", "stride"),
            planted(expert_swiglu_quant, "first expert's scales for all", "stride"),
            planted(expert_swiglu_quant, "maximum of the first tile only", "lost terms"),
        ],
        FP32,
    ),
    Operator(
        "grouped_router",
        "transformers: deepseek_v3.DeepseekV3TopkRouter",
        draw_grouped_router,
        {"tiled": grouped_router},
        [
            planted(grouped_router, "logits in bf16", "lower precision"),
            planted(grouped_router, "groups ranked by their best expert", "other function"),
            planted(grouped_router, "bias left in the weights", "other"),
            planted(grouped_router, "scaling factor not applied", "missing step"),
        ],
    ),
    Operator(
        "pairwise_loss",
        "transformers: mask2former.pair_wise_sigmoid_cross_entropy_loss",
        draw_pairwise_loss,
        {"tiled": pairwise_loss},
        [
            planted(pairwise_loss, "padding not masked", "mask"),
            planted(pairwise_loss, "labels read with a padded pitch", "stride"),
            planted(pairwise_loss, "log2 for log", "other function"),
            planted(pairwise_loss, "accumulator in bf16", "lower precision", NOT_BF16),
        ],
    ),
]

ALSO_TRUE = {
    ("packed_mlp", "halves swapped"): {"wrong index"},
    ("packed_mlp", "last step of the K loop skipped"): {"tail"},
    ("sink_attention", "sink of the key head"): {"wrong index"},
    ("sink_attention", "sink not brought to base 2"): {"missing step", "other function"},
    ("sink_attention", "sink left out"): {"lost terms"},
    ("sparse_attention", "first head's indices for all"): {"wrong index", "stride"},
    ("sparse_attention", "future keys not masked"): {"missing step"},
    ("sparse_attention", "ragged block of indices dropped"): {"tail"},
    ("expert_swiglu_quant", "group boundary one row late"): {"wrong index"},
    ("expert_swiglu_quant", "token scales without the group's offset"): {"wrong index"},
    ("expert_swiglu_quant", "first expert's scales for all"): {"wrong index"},
    ("grouped_router", "groups ranked by their best expert"): {"lost terms"},
    ("grouped_router", "bias left in the weights"): {"wrong order"},
    ("grouped_router", "scaling factor not applied"): {"wrong constant"},
    ("pairwise_loss", "padding not masked"): {"tail"},
    ("pairwise_loss", "labels read with a padded pitch"): {"wrong index"},
    ("pairwise_loss", "log2 for log"): {"wrong constant"},
}

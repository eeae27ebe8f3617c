"""The third set's operators that hold a matrix product."""

import math
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace

import torch

from . import corpus, pieces
from .corpus import (
    FP32,
    NOT_BF16,
    Case,
    Operator,
    frozen,
    hugging_face,
    initialised,
    planted,
    scaled,
    sizes,
    with_trained_gains,
)
from .pieces import causal, flash, floats, lane_sum, rounded, tiled_product


@frozen
def bloom_attention(heads, width):
    config = hugging_face("bloom", "BloomConfig")(hidden_size=heads * width, n_head=heads)
    return initialised(hugging_face("bloom", "BloomAttention")(config, 0), (heads * width) ** -0.5)


@sizes((2, 3, 19, 24), (1, 4, 64, 32), (1, 6, 83, 16))
def draw_alibi_attention(sample, batch, heads, tokens, width):
    x, residual = (sample.activation(batch, tokens, heads * width) for _ in range(2))
    alibi = hugging_face("bloom", "build_alibi_tensor")(torch.ones(batch, tokens), heads, sample.dtype)
    mask = torch.zeros(1, 1, tokens, tokens, dtype=sample.dtype)
    mask = mask.masked_fill(~causal(tokens, tokens), torch.finfo(sample.dtype).min)
    return Case(bloom_attention(sample.dtype, heads, width), (x, residual, alibi, mask), {})


def alibi_attention(case, bug=None):
    layer, dtype = case.reference, case.args[0].dtype
    x, residual, alibi, mask = floats(*case.args)
    weight, bias, out_weight, out_bias = floats(*layer.query_key_value.parameters(), *layer.dense.parameters())
    heads, scale, tokens = layer.num_heads, layer.inv_norm_factor, x.shape[1]
    packed = rounded(tiled_product(x, weight.T) + bias, dtype)
    if bug == "projection taken for three blocks":
        q, k, v = packed.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    else:
        q, k, v = packed.unflatten(-1, (heads, 3, -1)).permute(3, 0, 2, 1, 4)
    alibi, visible = alibi.unflatten(0, (-1, heads)), mask == 0
    if bug == "second shard uses the first's slopes":
        alibi = alibi[:, torch.arange(heads) % math.ceil(heads / 2)]
    if bug == "bias added before the scaling":
        alibi = alibi * scale
    if bug == "diagonal blocks not masked":
        blocks = torch.arange(tokens) // 16
        visible = visible | (blocks[:, None] == blocks)
    if bug == "each token hidden from itself":
        visible = visible & causal(tokens, tokens, -1)
    biases = iter(alibi.split(32, -1))
    mixed, _ = flash(q, k, v, visible, scale, dtype, block=32, adjust=lambda scores: scores + next(biases))
    weights = torch.where(visible, pieces.attention_weights(q @ k.mT * scale + alibi, visible, dtype), 0)
    out = tiled_product(rounded(mixed, dtype).transpose(1, 2).flatten(2), out_weight.T) + out_bias + residual
    return out.to(dtype), weights


@frozen
def gpt_oss_experts(width, inner, experts):
    config = hugging_face("gpt_oss", "GptOssConfig")(
        hidden_size=width, intermediate_size=inner, num_local_experts=experts, experts_implementation="eager"
    )
    return initialised(hugging_face("gpt_oss", "GptOssExperts")(config), width**-0.5)


@sizes((21, 2, 72, 40, 4), (32, 4, 128, 64, 8), (19, 2, 48, 300, 3))
def draw_clamped_experts(sample, tokens, chosen, width, inner, experts):
    x = sample.activation(tokens, width, scale=4.0)  # At this size some gates reach the clamp.
    picks = sample.uniform(tokens, experts).argsort(-1)[:, :chosen].contiguous()
    shares = sample.normal(tokens, chosen).softmax(-1).to(sample.dtype)
    return Case(gpt_oss_experts(sample.dtype, width, inner, experts), (x, picks, shares), {})


def clamped_experts(case, bug=None):
    layer, dtype, picks = case.reference, case.args[0].dtype, case.args[1]
    x, shares = floats(case.args[0], case.args[2])
    weights = floats(layer.gate_up_proj, layer.gate_up_proj_bias, layer.down_proj, layer.down_proj_bias)
    limit = math.inf if bug == "clamp not applied" else layer.limit
    alpha = 1.0 if bug == "sigmoid's slope left at one" else layer.alpha
    slots = torch.zeros(*picks.shape, x.shape[-1])
    for expert, (first, first_bias, second, second_bias) in enumerate(zip(*weights, strict=True)):
        rows, ranks = (picks == expert).nonzero().T
        if bug == "tokens past an expert's first tile dropped":
            rows, ranks = rows[:8], ranks[:8]
        packed = tiled_product(x[rows], first) + first_bias
        gate, up = packed.chunk(2, -1) if bug == "gate and up taken for halves" else (packed[:, ::2], packed[:, 1::2])
        gate = gate.clamp(max=limit)
        hidden = rounded(gate * pieces.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1), dtype)
        if bug == "first expert's output bias for all":
            second_bias = weights[3][0]
        slots[rows, ranks] = (tiled_product(hidden, second) + second_bias) * shares[rows, ranks, None]
    return slots.sum(1).to(dtype)


@sizes(((5, 0, 9, 3), 200, 16), ((16, 11, 5), 256, 32), ((3, 7, 2), 1100, 24))
def draw_lora_shrink(sample, lengths, width, rank):
    x, weights = sample.activation(sum(lengths), width), sample.weight(3, rank, width, spread=width**-0.5)
    adapters = torch.tensor([2, 1, 0, 1])[: len(lengths)]
    ranks, scalings = torch.tensor([rank, rank // 2, rank // 4]), sample.uniform(3, low=0.5, high=2.0)
    reference = corpus.sgl_kernel("utils", "reference_sgmv_shrink", "safe_matmul")
    return Case(reference, (x, weights, adapters, torch.tensor(lengths), ranks, scalings), {})


def lora_shrink(case, bug=None, product=tiled_product):
    x, weights, scalings = floats(*case.args[:2], case.args[5])
    adapters, lengths, ranks = (tensor.tolist() for tensor in case.args[2:5])
    if bug == "last step of the K loop skipped":
        x = pieces.without_tail(x, 32)
    if bug == "accumulator in bf16":
        product = partial(tiled_product, accumulator=torch.bfloat16)
    out = torch.zeros(len(x), weights.shape[1])
    for segment, (start, end) in enumerate(pairwise([0, *accumulate(lengths)])):
        adapter = adapters[segment]
        rank = weights.shape[1] if bug == "columns past the rank not masked" else ranks[adapter]
        scaling = scalings[segment % len(scalings) if bug == "scaling looked up by segment" else adapter]
        out[start:end, :rank] = product(x[start:end], weights[adapter, :rank].T) * scaling
    return out.to(case.args[0].dtype)


@frozen
def bert_output(inner, width):
    config = SimpleNamespace(hidden_size=width, intermediate_size=inner, layer_norm_eps=1e-12, hidden_dropout_prob=0.0)
    layer = hugging_face("bert", "BertOutput")(config)
    layer.dense.weight.normal_(0, inner**-0.5)
    layer.dense.bias.normal_(0, 0.02)
    with_trained_gains(layer.LayerNorm)
    return layer


@sizes((7, 200, 72), (16, 256, 128), (5, 1100, 40))
def draw_dense_residual_norm(sample, tokens, inner, width):
    args = sample.activation(tokens, inner), sample.activation(tokens, width)
    return Case(bert_output(sample.dtype, inner, width), args, {})


def dense_residual_norm(case, bug=None, product=tiled_product, moments=pieces.two_pass_moments):
    dense, norm = case.reference.dense, case.reference.LayerNorm
    x, residual, weight, bias, gain, shift = floats(*case.args, dense.weight, dense.bias, norm.weight, norm.bias)
    if bug == "TF32 in the product":
        x, weight = pieces.tf32(x), pieces.tf32(weight)
    if bug == "weight read untransposed":
        weight = weight.view(weight.shape[::-1]).T
    if bug == "bias added in each split":
        x = pieces.split_k_product(x, weight.T, 4) + 4 * bias + residual
    else:
        x = product(x, weight.T) + bias + residual
    mean, variance = moments(x)
    if bug == "variance divided by n - 1":
        variance = variance * (x.shape[-1] / (x.shape[-1] - 1))
    eps = 1e-5 if bug == "default eps of 1e-5" else norm.eps
    return ((x - mean) * torch.rsqrt(variance + eps) * gain + shift).to(case.args[0].dtype)


@frozen
def bitnet_mlp(width, inner):
    config = SimpleNamespace(hidden_size=width, intermediate_size=inner, hidden_act="relu2", rms_norm_eps=1e-5)
    mlp = initialised(hugging_face("bitnet", "BitNetMLP")(config), width**-0.5)
    with_trained_gains(mlp.ffn_sub_norm)
    return mlp


@sizes((7, 72, 200), (16, 128, 320), (5, 80, 1100))
def draw_sub_norm_mlp(sample, tokens, width, inner):
    return Case(bitnet_mlp(sample.dtype, width, inner), (sample.activation(tokens, width),), {})


def sub_norm_mlp(case, bug=None):
    dtype, mlp = case.args[0].dtype, case.reference
    x, gain = floats(case.args[0], mlp.ffn_sub_norm.weight)
    gate, up, down = floats(mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
    gate = tiled_product(x, gate.T).relu()
    hidden = (gate if bug == "ReLU not squared" else gate * gate) * tiled_product(x, up.T)
    inner = hidden.shape[-1]
    count = inner + -inner % 256 if bug == "mean over the padded width" else inner
    squares = hidden * hidden
    if bug == "row's load runs into the next row":
        squares = torch.cat([squares, squares.roll(-1, 0)[:, : -inner % 256]], -1)
    hidden = hidden * torch.rsqrt(lane_sum(squares) / count + mlp.ffn_sub_norm.variance_epsilon)
    hidden = hidden if bug == "gain not applied" else hidden * gain
    hidden = rounded(hidden, torch.bfloat16 if bug == "workspace in bf16" else dtype)
    return tiled_product(hidden, down.T).to(dtype)


OPERATORS = [
    Operator(
        "alibi_attention",
        "transformers: bloom.BloomAttention",
        draw_alibi_attention,
        {"flash": alibi_attention},
        [
            planted(alibi_attention, "projection taken for three blocks", "stride"),
            planted(alibi_attention, "second shard uses the first's slopes", "head mapping"),
            planted(alibi_attention, "bias added before the scaling", "other"),
            planted(alibi_attention, "diagonal blocks not masked", "mask"),
            planted(alibi_attention, "each token hidden from itself", "mask"),
        ],
    ),
    Operator(
        "clamped_experts",
        "transformers: gpt_oss.GptOssExperts",
        draw_clamped_experts,
        {"grouped": clamped_experts},
        [
            planted(clamped_experts, "clamp not applied", "missing step"),
            planted(clamped_experts, "sigmoid's slope left at one", "wrong constant"),
            planted(clamped_experts, "tokens past an expert's first tile dropped", "lost terms"),
            planted(clamped_experts, "gate and up taken for halves", "stride"),
            planted(clamped_experts, "first expert's output bias for all", "stride", NOT_BF16),
        ],
    ),
    Operator(
        "lora_shrink",
        "sgl_kernel_npu: utils.reference_sgmv_shrink",
        draw_lora_shrink,
        {"tiled": lora_shrink, "split K": partial(lora_shrink, product=pieces.split_k_product)},
        [
            planted(lora_shrink, "last step of the K loop skipped", "lost terms"),
            planted(lora_shrink, "accumulator in bf16", "lower precision", NOT_BF16),
            planted(lora_shrink, "columns past the rank not masked", "mask"),
            planted(lora_shrink, "scaling looked up by segment", "other"),
        ],
    ),
    Operator(
        "dense_residual_norm",
        "transformers: bert.BertOutput",
        draw_dense_residual_norm,
        {
            "two passes": dense_residual_norm,
            "split K and Welford": partial(
                dense_residual_norm, product=pieces.split_k_product, moments=pieces.welford_moments
            ),
        },
        [
            planted(dense_residual_norm, "TF32 in the product", "lower precision", FP32),
            planted(dense_residual_norm, "weight read untransposed", "stride"),
            planted(dense_residual_norm, "bias added in each split", "other"),
            planted(dense_residual_norm, "variance divided by n - 1", "wrong constant", NOT_BF16),
            planted(
                dense_residual_norm, "default eps of 1e-5", "eps", NOT_BF16, scaled(draw_dense_residual_norm, 0.01)
            ),
        ],
    ),
    Operator(
        "sub_norm_mlp",
        "transformers: bitnet.BitNetMLP",
        draw_sub_norm_mlp,
        {"tiled": sub_norm_mlp},
        [
            planted(sub_norm_mlp, "ReLU not squared", "other function"),
            planted(sub_norm_mlp, "mean over the padded width", "wrong constant"),
            planted(sub_norm_mlp, "row's load runs into the next row", "mask"),
            planted(sub_norm_mlp, "gain not applied", "missing step"),
            planted(sub_norm_mlp, "workspace in bf16", "lower precision", FP32),
        ],
    ),
]

ALSO_TRUE = {
    ("alibi_attention", "projection taken for three blocks"): {"wrong index", "head mapping"},
    ("alibi_attention", "second shard uses the first's slopes"): {"wrong index"},
    ("alibi_attention", "bias added before the scaling"): {"wrong order", "wrong constant"},
    ("alibi_attention", "diagonal blocks not masked"): {"missing step"},
    ("alibi_attention", "each token hidden from itself"): {"lost terms"},
    ("clamped_experts", "sigmoid's slope left at one"): {"other function", "missing step"},
    ("clamped_experts", "tokens past an expert's first tile dropped"): {"tail"},
    ("clamped_experts", "gate and up taken for halves"): {"wrong index"},
    ("clamped_experts", "first expert's output bias for all"): {"wrong index"},
    ("lora_shrink", "last step of the K loop skipped"): {"tail"},
    ("lora_shrink", "scaling looked up by segment"): {"wrong index"},
    ("dense_residual_norm", "weight read untransposed"): {"wrong index"},
    ("dense_residual_norm", "bias added in each split"): {"wrong order", "wrong constant"},
    ("dense_residual_norm", "default eps of 1e-5"): {"wrong constant"},
    ("sub_norm_mlp", "ReLU not squared"): {"missing step"},
    ("sub_norm_mlp", "row's load runs into the next row"): {"tail"},
}

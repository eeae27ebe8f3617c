"""Held-out operators with a matrix product."""

from functools import partial
from types import SimpleNamespace

import torch

from . import corpus, pieces
from .corpus import FP32, HALVES, NOT_BF16, Case, Operator, frozen, hugging_face, initialised, planted, scaled, sizes
from .pieces import causal, flash, floats, rounded, split_flash, split_k_product, tiled_product


@frozen
def kernelbench_linear_norm(width, features, groups):
    model = corpus.kernelbench(2, 88)(width, features, groups, (features,))
    corpus.with_trained_gains(model.group_norm)
    return model


@sizes((9, 70, 60, 3), (16, 256, 128, 4), (6, 2100, 100, 2))
def draw_linear_norm(sample, rows, width, features, groups):
    model = kernelbench_linear_norm(sample.dtype, width, features, groups)
    return Case(model, (sample.activation(rows, width),), {})


def linear_norm(case, product=tiled_product, moments=pieces.welford_moments, stores_product=False, bug=None):
    dtype, model = case.args[0].dtype, case.reference
    norm = model.group_norm
    x, weight, bias, gain, shift = floats(case.args[0], *model.gemm.parameters(), *norm.parameters())
    if bug == "TF32 products":
        x, weight = pieces.tf32(x), pieces.tf32(weight)
    if bug == "last tile of the sum lost":
        x = pieces.without_tail(x, 32)
    x = (product(x, weight.T) + bias).unflatten(1, (norm.num_groups, -1))
    if stores_product:
        x = rounded(x, dtype)
    mean, variance = moments(x)
    if bug == "unbiased variance":
        variance = variance * (x.shape[2] / (x.shape[2] - 1))
    factor = (
        (variance.sqrt() + norm.eps).reciprocal() if bug == "eps outside the root" else (variance + norm.eps).rsqrt()
    )
    x = ((x - mean) * factor).flatten(1) * gain + shift
    return pieces.silu(pieces.silu(x) * model.multiply_weight.float()).to(dtype)


@frozen
def gemma_mlp(width, inner):
    config = hugging_face("gemma2", "Gemma2Config")(hidden_size=width, intermediate_size=inner, num_attention_heads=4)
    return initialised(hugging_face("gemma2", "Gemma2MLP")(config), width**-0.5)


@sizes((11, 52, 180), (32, 64, 256), (3, 1200, 120))
def draw_geglu_mlp(sample, tokens, width, inner):
    return Case(gemma_mlp(sample.dtype, width, inner), (sample.activation(tokens, width),), {})


def geglu_mlp(case, product=tiled_product, stores_projections=False, bug=None):
    dtype, mlp = case.args[0].dtype, case.reference
    x, *weights = floats(case.args[0], mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
    gate, up = product(x, weights[0].T), product(x, weights[1].T)
    if stores_projections:
        gate, up = rounded(gate, dtype), rounded(up, dtype)
    if bug == "projections taken for interleaved":
        gate, up = torch.cat([gate, up], 1).unflatten(1, (-1, 2)).unbind(2)
    gelu = pieces.gelu_erf if bug == "erf GELU for tanh GELU" else pieces.gelu_tanh_by_sigmoid
    hidden = rounded(gelu(gate) * up, torch.bfloat16 if bug == "hidden units stored in bf16" else dtype)
    out = product(hidden, weights[2].T)
    return (pieces.without_tail(out, 8) if bug == "last columns unwritten" else out).to(dtype)


@sizes((2, 6, 3, 27, 27, 24, 11), (1, 4, 2, 64, 128, 64, 64), (1, 4, 2, 5, 1300, 32, 1100))
def draw_capped_attention(sample, batch, heads, kv_heads, queries, keys, width, window):
    visible = causal(queries, keys) & ~causal(queries, keys, -window)
    mask = torch.zeros(1, 1, queries, keys, dtype=sample.dtype).masked_fill(~visible, torch.finfo(sample.dtype).min)
    layer = SimpleNamespace(num_key_value_groups=heads // kv_heads, training=False, head_dim=width)
    q = sample.activation(batch, heads, queries, width)
    k, v = (sample.activation(batch, kv_heads, keys, width) for _ in range(2))
    return Case(hugging_face("gemma2", "eager_attention_forward"), (layer, q, k, v, mask), {"softcap": 50.0})


def capped_attention(case, attend=flash, bug=None):
    dtype, cap = case.args[1].dtype, case.kwargs["softcap"]
    q, k, v, mask = floats(*case.args[1:])
    heads = torch.arange(q.shape[1])
    kv_head = heads % k.shape[1] if bug == "heads tiled" else heads // case.args[0].num_key_value_groups
    k, v, visible, scale = k[:, kv_head], v[:, kv_head], mask == 0, q.shape[-1] ** -0.5
    if bug == "window one key too wide":
        visible = visible | torch.nn.functional.pad(visible, (-1, 1))
    if bug == "cap applied before the scale":
        cap *= scale

    def capped(scores):
        return scores if bug == "no cap" else cap * torch.tanh(scores * (1 / cap))

    out = attend(q, k, v, visible, scale, dtype, adjust=capped)[0].transpose(1, 2).contiguous()
    return out.to(dtype), pieces.attention_weights(capped(q @ k.mT * scale), visible, dtype)


@sizes(((9, 50, 33), 4, 40, 8, 16), ((64, 192), 8, 128, 32, 64), ((1111, 130), 4, 64, 16, 128))
def draw_latent_decode(sample, lengths, heads, latent, rope, page):
    pages = -(-max(lengths) // page)
    table = sample.permutation(len(lengths) * pages).view(len(lengths), pages).int()
    q = sample.activation(len(lengths), heads, latent + rope)
    k_latent, k_rope = (sample.activation(table.numel(), page, 1, width) for width in (latent, rope))
    args = q, k_latent, k_latent.clone(), k_rope, [1] * len(lengths), list(lengths), table, (latent + rope) ** -0.5
    return Case(corpus.sgl_kernel("test_decode_attention", "decode_mla_golden"), args, {})


def latent_decode(case, attend=flash, bug=None):
    q, latent_cache, value_cache, rope_cache, _, lengths, table, scale = case.args
    page = value_cache.shape[1]
    if bug == "splits merged with equal shares":
        attend = partial(split_flash, merge_power=torch.ones_like)
    outs = []
    for query, length, pages in zip(q.float(), lengths, table, strict=True):
        if bug == "stale slots of the last page seen":
            length = -(-length // page) * page + (length % page == 0)
        if bug == "last page lost":
            length = max((length - 1) // page * page, min(length, page))
        latent, rope, v = (x[pages].flatten(0, 2)[:length].float() for x in (latent_cache, rope_cache, value_cache))
        if bug == "rotary keys in fp8":
            rope = rounded(rope, torch.float8_e4m3fn)
        visible = torch.ones(len(v), dtype=torch.bool)
        outs.append(attend(query, torch.cat([latent, rope], 1), v, visible, scale, q.dtype)[0])
    return torch.stack(outs).to(q.dtype)


@sizes((9, 150, 45), (16, 512, 64), (6, 3500, 70))
def draw_int8_product(sample, rows, depth, columns):
    x = sample.activation(rows, depth).float()
    row_scale = x.abs().amax(1) / 127
    levels = pieces.saturated((x / row_scale[:, None]).round())
    weight = pieces.saturated((35 * sample.normal(depth, columns)).round())
    scale = sample.uniform(columns, low=0.5, high=1.5) / (35 * depth**0.5)
    name = str(sample.dtype).removeprefix("torch.")
    kwargs = {"pertoken_scale": row_scale, "bias": sample.weight(columns, spread=0.1), "output_dtype": name}
    return Case(corpus.cann_bench("quant_matmul"), (levels, weight, scale), kwargs)


def int8_product(case, joined_scales=False, bug=None):
    x, weight, scale = case.args
    row_scale, bias = case.kwargs["pertoken_scale"][:, None], case.kwargs["bias"]
    if bug == "weight taken for column-major":
        weight = weight.view(weight.shape[::-1]).T
    sums = x.int() @ weight.int()
    if bug == "sums saturate in int16":
        sums = sums.clamp(-32768, 32767)
    if bug == "first row's scale for all":
        row_scale = row_scale[:1]
    if bug == "bias added before the row scale":
        return ((sums.float() * scale + bias.float()) * row_scale).to(bias.dtype)
    if joined_scales:
        return pieces.fma(sums.float(), scale * row_scale, bias).to(bias.dtype)
    return (sums.float() * scale * row_scale + bias.float()).to(bias.dtype)


@frozen
def gpt_oss_router(width, experts):
    config = hugging_face("gpt_oss", "GptOssConfig")(hidden_size=width, num_local_experts=experts)
    return initialised(hugging_face("gpt_oss", "GptOssTopKRouter")(config), width**-0.5)


@sizes((53, 90, 12), (64, 256, 32), (35, 2880, 20))
def draw_router(sample, tokens, width, experts):
    return Case(gpt_oss_router(sample.dtype, width, experts), (sample.activation(tokens, width),), {})


def router(case, product=tiled_product, choose_on_stored=False, bug=None):
    dtype = case.args[0].dtype
    x, weight, bias = floats(case.args[0], case.reference.weight, case.reference.bias)
    if bug == "accumulator in bf16":
        product = partial(tiled_product, tile=16, accumulator=torch.bfloat16)
    logits = product(x, weight.T) + (0 if bug == "no bias" else bias)
    if choose_on_stored:
        logits = rounded(logits, dtype)
    values, indices = pieces.top_k(logits, case.reference.top_k, prefer_last=choose_on_stored)
    if bug == "third choice not struck out":
        values[:, -1], indices[:, -1] = values[:, -2], indices[:, -2]
    shares = pieces.softmax(logits).gather(1, indices) if bug == "softmax over all experts" else pieces.softmax(values)
    return logits.to(dtype), shares.to(dtype), indices


@sizes((9, 3, 20, 28), (16, 4, 64, 64), (21, 2, 1050, 36))
def draw_gru(sample, length, batch, width, hidden):
    def parameter(*shape):
        return [sample.uniform(3 * hidden, *shape, low=-(hidden**-0.5), high=hidden**-0.5).to(sample.dtype)]

    args = sample.activation(length, batch, width), parameter(width), parameter(hidden), width, hidden
    return Case(corpus.cann_bench("gru"), args, {"bias_ih": parameter(), "bias_hh": parameter()})


def gru(case, product=tiled_product, stores_state=False, bug=None):
    given, (input_weight,), (state_weight,), _, hidden = case.args
    x, input_weight, state_weight = floats(given, input_weight, state_weight)
    input_bias, state_bias = floats(*case.kwargs["bias_ih"], *case.kwargs["bias_hh"])
    state, outs = torch.zeros(x.shape[1], hidden), []
    for from_input in product(x, input_weight.T) + input_bias:
        from_state = product(rounded(state, given.dtype), state_weight.T) + state_bias
        reset, keep = pieces.sigmoid((from_input + from_state)[:, : 2 * hidden]).chunk(2, 1)
        if bug == "gates in the other order":
            reset, keep = keep, reset
        recalled = reset * from_state[:, 2 * hidden :]
        if bug == "bias outside the reset gate":
            recalled = recalled + (1 - reset) * state_bias[2 * hidden :]
        fresh = torch.tanh(from_input[:, 2 * hidden :] + recalled)
        state = fresh + keep * (state - fresh)
        if stores_state or bug == "state held in bf16":
            state = rounded(state, given.dtype if stores_state else torch.bfloat16)
        outs.append(state)
    final = outs[-2] if bug == "final state from the other buffer" else state
    return torch.stack(outs).to(given.dtype), final[None].to(given.dtype)


@frozen
def kernelbench_conv_pool(channels, filters):
    return corpus.kernelbench(2, 67)(channels, filters, 3)


@sizes((9, 3, 30, 9, 11), (8, 16, 32, 10, 10), (5, 2, 44, 35, 37))
def draw_conv_pool(sample, batch, channels, filters, height, width):
    x = sample.activation(batch, channels, height, width)
    return Case(kernelbench_conv_pool(sample.dtype, channels, filters), (x,), {})


def conv_pool(case, product=tiled_product, total=pieces.lane_sum, stores_conv=False, bug=None):
    dtype, conv = case.args[0].dtype, case.reference.conv
    x, weight, bias = floats(case.args[0], conv.weight, conv.bias)
    out = product(weight.flatten(1), pieces.patches(x, 3)) + (0 if bug == "no bias" else bias[:, None])
    if stores_conv:
        out = rounded(out, dtype)
    out = out * pieces.sigmoid(1.702 * out) if bug == "quick GELU" else pieces.gelu_erf(out)
    count = x[0, 0].numel() if bug == "divided by the input's area" else out.shape[2]
    if bug == "last pixels lost":
        out = pieces.without_tail(out, 32)
    return (total(out)[..., 0] * (1 / count)).to(dtype)


OPERATORS = [
    Operator(
        "linear_group_norm_swish",
        "kernelbench: level2/88",
        draw_linear_norm,
        {
            "fused": linear_norm,
            "stored product": partial(
                linear_norm, product=split_k_product, moments=pieces.two_pass_moments, stores_product=True
            ),
        },
        [
            planted(linear_norm, "TF32 products", "lower precision", FP32),
            planted(linear_norm, "last tile of the sum lost", "lost terms"),
            planted(linear_norm, "unbiased variance", "wrong constant", NOT_BF16),
            planted(linear_norm, "eps outside the root", "eps", FP32, scaled(draw_linear_norm, 0.01)),
        ],
    ),
    Operator(
        "geglu_mlp",
        "transformers: gemma2.Gemma2MLP",
        draw_geglu_mlp,
        {"fused": geglu_mlp, "split-K": partial(geglu_mlp, product=split_k_product, stores_projections=True)},
        [
            planted(geglu_mlp, "projections taken for interleaved", "stride"),
            planted(geglu_mlp, "erf GELU for tanh GELU", "other function", FP32),
            planted(geglu_mlp, "hidden units stored in bf16", "lower precision", FP32),
            planted(geglu_mlp, "last columns unwritten", "tail"),
        ],
    ),
    Operator(
        "capped_window_attention",
        "transformers: gemma2.eager_attention_forward",
        draw_capped_attention,
        {
            "flash": capped_attention,
            "split keys": partial(capped_attention, attend=partial(split_flash, block=128, prescale=True)),
        },
        [
            planted(capped_attention, "heads tiled", "head mapping"),
            planted(capped_attention, "window one key too wide", "mask", NOT_BF16),
            planted(capped_attention, "cap applied before the scale", "other", NOT_BF16),
            planted(capped_attention, "no cap", "missing step", FP32),
        ],
    ),
    Operator(
        "paged_latent_decode",
        "sgl_kernel_npu: decode_mla_golden",
        draw_latent_decode,
        {"flash": latent_decode, "split keys": partial(latent_decode, attend=partial(split_flash, prescale=True))},
        [
            planted(latent_decode, "splits merged with equal shares", "missing step"),
            planted(latent_decode, "stale slots of the last page seen", "mask"),
            planted(latent_decode, "last page lost", "lost terms"),
            planted(latent_decode, "rotary keys in fp8", "lower precision", NOT_BF16),
        ],
    ),
    Operator(
        "int8_product",
        "cann_bench: quant_matmul",
        draw_int8_product,
        {"two scales": int8_product, "joined scales": partial(int8_product, joined_scales=True)},
        [
            planted(int8_product, "weight taken for column-major", "stride"),
            planted(int8_product, "sums saturate in int16", "lower precision"),
            planted(int8_product, "first row's scale for all", "stride"),
            planted(int8_product, "bias added before the row scale", "other"),
        ],
        HALVES,
    ),
    Operator(
        "router",
        "transformers: gpt_oss.GptOssTopKRouter",
        draw_router,
        {"fused": router, "stored logits": partial(router, product=split_k_product, choose_on_stored=True)},
        [
            planted(router, "accumulator in bf16", "lower precision", NOT_BF16),
            planted(router, "no bias", "missing step"),
            planted(router, "third choice not struck out", "mask"),
            planted(router, "softmax over all experts", "other function"),
        ],
    ),
    Operator(
        "gru",
        "cann_bench: gru",
        draw_gru,
        {"fp32 state": gru, "stored state": partial(gru, product=split_k_product, stores_state=True)},
        [
            planted(gru, "gates in the other order", "other function"),
            planted(gru, "bias outside the reset gate", "other"),
            planted(gru, "state held in bf16", "lower precision", FP32),
            planted(gru, "final state from the other buffer", "other"),
        ],
    ),
    Operator(
        "conv_gelu_pool",
        "kernelbench: level2/67",
        draw_conv_pool,
        {
            "fused": conv_pool,
            "sequential": partial(conv_pool, product=split_k_product, total=pieces.sequential_sum, stores_conv=True),
        },
        [
            planted(conv_pool, "no bias", "missing step"),
            planted(conv_pool, "quick GELU", "other function"),
            planted(conv_pool, "divided by the input's area", "wrong constant"),
            planted(conv_pool, "last pixels lost", "lost terms", NOT_BF16),
        ],
    ),
]

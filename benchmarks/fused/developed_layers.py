"""Rotary embeddings, MLPs, gating and a mixture of experts."""

from functools import partial

import torch

from . import corpus, pieces
from .corpus import FP32, NOT_BF16, Case, Operator, frozen, hugging_face, initialised, planted, sizes
from .pieces import floats, rounded, split_k_product, tiled_product


@sizes((1, 4, 2, 13, 32), (2, 4, 1, 16, 64), (1, 6, 2, 37, 128))
def draw_rotary(sample, batch, heads, kv_heads, length, width):
    angles = pieces.rotary_angles(torch.arange(length) + sample.integers(batch, 1, high=2000), width).repeat(1, 1, 2)
    # A model hands over transposed views of its projections.
    q, k = (sample.activation(batch, length, count, width).transpose(1, 2) for count in (heads, kv_heads))
    args = q, k, angles.cos().to(sample.dtype), angles.sin().to(sample.dtype)
    return Case(hugging_face("llama", "apply_rotary_pos_emb"), args, {})


def rotary(case, fused=False, bug=None):
    dtype = case.args[0].dtype
    q, k, cos, sin = floats(*case.args)
    cos, sin = (table[:, None].chunk(2, -1)[0] for table in (cos, sin))
    if bug == "tables held in bf16":
        cos, sin = rounded(cos, torch.bfloat16), rounded(sin, torch.bfloat16)
    if bug == "query taken for contiguous":
        q = q.transpose(1, 2).reshape(q.shape)
    q, k = (pieces.rotated(x, cos, sin, bug == "interleaved pairs", fused) for x in (q, k))
    if bug == "last token's key left unrotated":
        k[:, :, -1] = case.args[1][:, :, -1]
    return q.to(dtype), k.to(dtype)


@sizes((11, 3, 48, 24), (16, 4, 64, 32), (29, 5, 128, 64))
def draw_partial_rotary(sample, tokens, heads, width, rotary_width):
    angles = pieces.rotary_angles(torch.arange(tokens) + sample.integers(1, high=2000), rotary_width)
    table = torch.cat([angles.cos(), angles.sin()], -1).to(sample.dtype)
    args = sample.activation(tokens, heads, width), sample.activation(tokens, 1, width), table, width, rotary_width
    reference = corpus.sgl_kernel("test_fused_rope_qk_mqa", "forward_native", "apply_rotary_emb")
    return Case(reference, args, {"is_neox_style": False})


def partial_rotary(case, fused=False, bug=None):
    q, k, table = floats(*case.args[:3])
    width = case.args[4]
    if bug == "position one behind":
        table = torch.cat([table[:1], table[:-1]])
    cos, sin = table[:, None].chunk(2, -1)
    if bug == "sine of the other sign":
        sin = -sin
    for x in (q, k):
        turned = pieces.rotated(x[..., :width], cos, sin, True, fused)
        if bug == "first of a pair overwritten before use":
            turned[..., 1::2] = x[..., 1:width:2] * cos + turned[..., ::2] * sin
        end = width - 2 if bug == "last pair left unrotated" else width
        x[..., :end] = turned[..., :end]
    return q.to(case.args[0].dtype), k.to(case.args[0].dtype)


@frozen
def llama_mlp(width, inner):
    config = hugging_face("llama", "LlamaConfig")(hidden_size=width, intermediate_size=inner, num_attention_heads=1)
    return initialised(hugging_face("llama", "LlamaMLP")(config), width**-0.5)


@sizes((7, 72, 200), (16, 128, 256), (5, 96, 1400))
def draw_swiglu_mlp(sample, tokens, width, inner):
    return Case(llama_mlp(sample.dtype, width, inner), (sample.activation(tokens, width),), {})


def swiglu_mlp(case, product=tiled_product, stores_projections=False, bug=None):
    dtype, mlp = case.args[0].dtype, case.reference
    x, *weights = floats(case.args[0], mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
    gate, up = product(x, weights[0].T), product(x, weights[1].T)
    if stores_projections:
        gate, up = rounded(gate, dtype), rounded(up, dtype)
    if bug == "gate and up swapped":
        gate, up = up, gate
    hidden = rounded((pieces.gelu_erf if bug == "GELU for SiLU" else pieces.silu)(gate) * up, dtype)
    if bug == "last hidden units lost":
        hidden = pieces.without_tail(hidden, 8)
    if bug == "accumulator in bf16":
        product = partial(tiled_product, tile=16, accumulator=torch.bfloat16)
    return product(hidden, weights[2].T).to(dtype)


@frozen
def gpt2_mlp(width, inner):
    config = hugging_face("gpt2", "GPT2Config")(n_embd=width)
    return initialised(hugging_face("gpt2", "GPT2MLP")(inner, config), width**-0.5)


@sizes((9, 60, 250), (16, 64, 256), (5, 100, 2000))
def draw_gelu_mlp(sample, tokens, width, inner):
    return Case(gpt2_mlp(sample.dtype, width, inner), (sample.activation(tokens, width),), {})


def gelu_mlp(case, product=tiled_product, gelu=pieces.gelu_tanh, bug=None):
    dtype, up, down = case.args[0].dtype, case.reference.c_fc, case.reference.c_proj
    x, up_weight, up_bias, down_weight, down_bias = floats(case.args[0], up.weight, up.bias, down.weight, down.bias)
    operand = pieces.tf32 if bug == "TF32 products" else partial(rounded, dtype=dtype)
    hidden = product(operand(x), operand(up_weight)) + up_bias
    if bug == "quick GELU":
        hidden = hidden * pieces.sigmoid(1.702 * hidden)
    else:
        hidden = (pieces.gelu_erf if bug == "erf GELU for tanh GELU" else gelu)(hidden)
    if bug == "bias added by each of two splits":
        down_bias = 2 * down_bias
    return (product(operand(hidden), operand(down_weight)) + down_bias).to(dtype)


@sizes((101, 10, 2), (64, 64, 4), (45, 250, 8))
def draw_top_k_gating(sample, tokens, experts, k):
    return Case(corpus.cann_bench("moe_gating_top_k_softmax"), (sample.activation(tokens, experts),), {"k": k})


def top_k_gating(case, choose_on_logits=False, bug=None):
    (x,), k = floats(*case.args), case.kwargs["k"]
    shares = pieces.softmax(x, pieces.sequential_sum if choose_on_logits else pieces.lane_sum)
    if bug == "padding lanes hold zero":
        shares = pieces.softmax(torch.nn.functional.pad(x, (0, 32 - x.shape[1] % 32)))[:, : x.shape[1]]
    keys = x if choose_on_logits else shares
    if bug == "last quarter of the experts never chosen":
        keys = keys[:, : keys.shape[1] * 3 // 4]
    indices = pieces.top_k(keys, k, prefer_last=choose_on_logits)[1]
    values = shares.gather(1, indices)
    if bug == "weights renormalised":
        values = values / values.sum(1, keepdim=True)
    rows = torch.arange(indices.numel(), dtype=torch.int32)
    rows = rows.view(-1, k) if bug == "row numbers in row-major order" else rows.view(k, -1).T.contiguous()
    return values.to(case.args[0].dtype), indices.int(), rows


@frozen
def mixtral_block(width, inner, experts):
    config = hugging_face("mixtral", "MixtralConfig")(
        hidden_size=width, intermediate_size=inner, num_local_experts=experts, experts_implementation="eager"
    )
    return initialised(hugging_face("mixtral", "MixtralSparseMoeBlock")(config), width**-0.5)


@sizes((13, 40, 72, 4), (32, 64, 128, 8), (9, 48, 1100, 3))
def draw_moe_block(sample, tokens, width, inner, experts):
    return Case(mixtral_block(sample.dtype, width, inner, experts), (sample.activation(1, tokens, width),), {})


def moe_block(case, product=tiled_product, stores_steps=False, bug=None):
    dtype, block = case.args[0].dtype, case.reference
    x, router, ups, downs = floats(case.args[0][0], block.gate.weight, *block.experts.parameters())
    stored = partial(rounded, dtype=dtype if stores_steps else torch.float32)
    # The router is a layer of its own in production, so its logits are always stored.
    shares, chosen = pieces.top_k(pieces.softmax(rounded(product(x, router.T), dtype)), block.top_k)
    if bug != "weights not renormalised":
        shares = shares * shares.sum(1, keepdim=True).reciprocal()
    if bug == "weights of the two experts swapped":
        shares = shares.flip(1)
    out = torch.zeros_like(x)
    for expert in chosen.unique():
        tokens, slots = torch.where(chosen == expert)
        if bug == "an expert's last token dropped":
            tokens, slots = tokens[:-1], slots[:-1]
        inputs, share = x[tokens], shares[tokens, slots, None]
        if bug == "weight applied to the input":
            inputs, share = rounded(inputs * share, dtype), 1
        gate, up = stored(product(inputs, ups[expert].T)).chunk(2, -1)
        out[tokens] += stored(product(rounded(pieces.silu(gate) * up, dtype), downs[expert].T) * share)
    return out[None].to(dtype)


OPERATORS = [
    Operator(
        "rotary",
        "transformers: llama.apply_rotary_pos_emb",
        draw_rotary,
        {"fp32": rotary, "fused multiply-add": partial(rotary, fused=True)},
        [
            planted(rotary, "interleaved pairs", "other function"),
            planted(rotary, "tables held in bf16", "lower precision", NOT_BF16),
            planted(rotary, "query taken for contiguous", "stride"),
            planted(rotary, "last token's key left unrotated", "tail"),
        ],
    ),
    Operator(
        "partial_rotary",
        "sgl_kernel_npu: test_fused_rope_qk_mqa.forward_native",
        draw_partial_rotary,
        {"fp32": partial_rotary, "fused multiply-add": partial(partial_rotary, fused=True)},
        [
            planted(partial_rotary, "position one behind", "other"),
            planted(partial_rotary, "sine of the other sign", "other function"),
            planted(partial_rotary, "first of a pair overwritten before use", "other"),
            planted(partial_rotary, "last pair left unrotated", "tail", NOT_BF16),
        ],
    ),
    Operator(
        "swiglu_mlp",
        "transformers: llama.LlamaMLP",
        draw_swiglu_mlp,
        {"fused": swiglu_mlp, "split-K": partial(swiglu_mlp, product=split_k_product, stores_projections=True)},
        [
            planted(swiglu_mlp, "gate and up swapped", "other function"),
            planted(swiglu_mlp, "GELU for SiLU", "other function"),
            planted(swiglu_mlp, "last hidden units lost", "lost terms"),
            planted(swiglu_mlp, "accumulator in bf16", "lower precision", NOT_BF16),
        ],
    ),
    Operator(
        "gelu_mlp",
        "transformers: gpt2.GPT2MLP",
        draw_gelu_mlp,
        {"tiled": gelu_mlp, "split-K": partial(gelu_mlp, product=split_k_product, gelu=pieces.gelu_tanh_by_sigmoid)},
        [
            planted(gelu_mlp, "TF32 products", "lower precision", FP32),
            planted(gelu_mlp, "erf GELU for tanh GELU", "other function", FP32),
            planted(gelu_mlp, "quick GELU", "other function", NOT_BF16),
            planted(gelu_mlp, "bias added by each of two splits", "other"),
        ],
    ),
    Operator(
        "top_k_gating",
        "cann_bench: moe_gating_top_k_softmax",
        draw_top_k_gating,
        {"first of ties": top_k_gating, "last of tied logits": partial(top_k_gating, choose_on_logits=True)},
        [
            planted(top_k_gating, "padding lanes hold zero", "mask"),
            planted(top_k_gating, "last quarter of the experts never chosen", "lost terms"),
            planted(top_k_gating, "weights renormalised", "other function"),
            planted(top_k_gating, "row numbers in row-major order", "stride"),
        ],
    ),
    Operator(
        "moe_block",
        "transformers: mixtral.MixtralSparseMoeBlock",
        draw_moe_block,
        {"fused": moe_block, "stored steps": partial(moe_block, product=split_k_product, stores_steps=True)},
        [
            planted(moe_block, "weights not renormalised", "missing step", NOT_BF16),
            planted(moe_block, "weights of the two experts swapped", "other"),
            planted(moe_block, "an expert's last token dropped", "lost terms"),
            planted(moe_block, "weight applied to the input", "other function"),
        ],
    ),
]

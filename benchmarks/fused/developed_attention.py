"""Attention: masked, causal with grouped heads, paged decoding, and latent."""

from functools import partial
from types import SimpleNamespace

import torch

from . import corpus, pieces
from .corpus import FP32, NOT_BF16, Case, Operator, planted, sizes
from .pieces import causal, flash, floats, rounded, split_flash

prescaled_split_flash = partial(split_flash, block=128, prescale=True)


@sizes((2, 4, 2, 19, 19, 32), (2, 4, 2, 64, 64, 64), (2, 4, 2, 3, 1030, 32))
def draw_masked_attention(sample, batch, heads, kv_heads, queries, keys, width):
    visible = causal(queries, keys).repeat(batch, 1, 1, 1)
    visible[-1, ..., keys - keys // 4 :] = False
    mask = torch.zeros(visible.shape, dtype=sample.dtype).masked_fill(~visible, torch.finfo(sample.dtype).min)
    layer = SimpleNamespace(num_key_value_groups=heads // kv_heads, training=False)
    q = sample.activation(batch, heads, queries, width)
    k, v = (sample.activation(batch, kv_heads, keys, width) for _ in range(2))
    reference = corpus.hugging_face("llama", "eager_attention_forward")
    return Case(reference, (layer, q, k, v, mask), {"scaling": width**-0.5})


def masked_attention(case, attend=flash, bug=None):
    dtype, scale = case.args[1].dtype, case.kwargs["scaling"]
    q, k, v, mask = floats(*case.args[1:])
    heads = torch.arange(q.shape[1])
    kv_head = heads % k.shape[1] if bug == "heads tiled" else heads // case.args[0].num_key_value_groups
    k, v, visible = k[:, kv_head], v[:, kv_head], mask == 0
    if bug == "first sequence's mask for all":
        visible = visible[:1]
    if bug == "keys and values in fp8":
        k, v = rounded(k, torch.float8_e4m3fn), rounded(v, torch.float8_e4m3fn)
    if bug == "exp2 without its factor":
        scale *= pieces.LN_2
    out = attend(q, k, v, visible, scale, dtype)[0]
    return out.transpose(1, 2).contiguous().to(dtype), pieces.attention_weights(q @ k.mT * scale, visible, dtype)


@sizes((2, 6, 2, 21, 45, 40), (1, 8, 2, 64, 128, 64), (1, 4, 2, 4, 2050, 32))
def draw_causal_gqa(sample, batch, heads, kv_heads, queries, keys, width):
    q = sample.activation(batch, queries, heads, width)
    k, v = (sample.activation(batch, keys, kv_heads, width) for _ in range(2))
    return Case(corpus.cann_bench("gqa"), (q, k, v), {"is_causal": True})


def causal_gqa(case, attend=flash, bug=None):
    dtype = case.args[0].dtype
    q, k, v = (x.transpose(1, 2) for x in floats(*case.args))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    shift = {"mask aligned top left": queries - keys, "one future key seen": 1}.get(bug, 0)
    if bug == "accumulator in bf16":
        attend = partial(flash, block=16, accumulator=torch.bfloat16)
    out = attend(q, k, v, causal(queries, keys, shift), q.shape[-1] ** -0.5, dtype)[0]
    if bug == "last query unwritten":
        out = pieces.without_tail(out, 1, 2)
    return out.transpose(1, 2).contiguous().to(dtype)


@sizes(((5, 37, 70), 6, 2, 32, 16), ((128, 256), 8, 2, 64, 64), ((1201, 90), 4, 2, 48, 32))
def draw_paged_decode(sample, lengths, heads, kv_heads, width, page):
    pages = -(-max(lengths) // page)
    table = sample.permutation(len(lengths) * pages).view(len(lengths), pages).int()
    q = sample.activation(len(lengths), heads, width)
    k, v = (sample.activation(table.numel(), page, kv_heads, width) for _ in range(2))
    args = q, k, v, [1] * len(lengths), list(lengths), table, width**-0.5
    return Case(corpus.sgl_kernel("test_decode_attention", "decode_gqa_golden"), args, {})


def paged_decode(case, attend=flash, bug=None):
    q, key_cache, value_cache, _, lengths, table, scale = case.args
    kv_heads = key_cache.shape[2]
    if bug == "splits merged in base e":
        attend = partial(split_flash, merge_power=torch.exp)
    if bug == "key pages taken for head-major":
        key_cache = key_cache.view(len(key_cache), kv_heads, -1, q.shape[-1]).transpose(1, 2)
    outs = []
    for query, length, pages in zip(q.float(), lengths, table, strict=True):
        if bug == "newest key lost":
            length -= 1
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1).float() for cache in (key_cache, value_cache))
        if bug == "values of the first head for all":
            v = v[:1]
        visible = torch.ones(length, dtype=torch.bool)
        outs.append(attend(query.unflatten(0, (kv_heads, -1)), k, v, visible, scale, q.dtype)[0].flatten(0, 1))
    return torch.stack(outs).to(q.dtype)


@sizes((2, 3, 9, 41, 48, 16), (1, 8, 16, 128, 128, 32), (1, 4, 2, 1500, 64, 16))
def draw_mla(sample, batch, heads, queries, keys, latent, rope):
    q = [sample.activation(batch, queries, heads, width) for width in (latent, rope)]
    k = [sample.activation(batch, keys, 1, width) for width in (latent, rope)]
    return Case(corpus.cann_bench("mla"), (*q, *k, k[0].clone()), {"is_causal": True})


def mla(case, attend=flash, bug=None):
    dtype = case.args[0].dtype
    q_latent, q_rope, k_latent, k_rope, v = (x.transpose(1, 2) for x in floats(*case.args))
    if bug == "rotary part of the scores lost":
        q_rope = torch.zeros_like(q_rope)
    q, k = torch.cat([q_latent, q_rope], -1), torch.cat([k_latent, k_rope], -1)
    scale = (q_latent if bug == "scale from the latent width" else q).shape[-1] ** -0.5
    visible = causal(q.shape[2], k.shape[2])
    if bug == "no mask among the new tokens":
        visible = torch.ones_like(visible)
    weights_dtype = torch.float16 if bug == "weights rounded to fp16" else dtype
    return attend(q, k, v, visible, scale, weights_dtype)[0].transpose(1, 2).contiguous().to(dtype)


OPERATORS = [
    Operator(
        "masked_attention",
        "transformers: llama.eager_attention_forward",
        draw_masked_attention,
        {"flash": masked_attention, "split keys": partial(masked_attention, attend=prescaled_split_flash)},
        [
            planted(masked_attention, "heads tiled", "head mapping"),
            planted(masked_attention, "first sequence's mask for all", "mask"),
            planted(masked_attention, "keys and values in fp8", "lower precision"),
            planted(masked_attention, "exp2 without its factor", "wrong constant"),
        ],
    ),
    Operator(
        "causal_gqa",
        "cann_bench: gqa",
        draw_causal_gqa,
        {"flash": causal_gqa, "scaled query": partial(causal_gqa, attend=partial(flash, block=128, prescale=True))},
        [
            planted(causal_gqa, "mask aligned top left", "mask"),
            planted(causal_gqa, "one future key seen", "mask", NOT_BF16),
            planted(causal_gqa, "accumulator in bf16", "lower precision", NOT_BF16),
            planted(causal_gqa, "last query unwritten", "tail"),
        ],
    ),
    Operator(
        "paged_decode",
        "sgl_kernel_npu: decode_gqa_golden",
        draw_paged_decode,
        {"flash": paged_decode, "split keys": partial(paged_decode, attend=prescaled_split_flash)},
        [
            planted(paged_decode, "splits merged in base e", "other function"),
            planted(paged_decode, "key pages taken for head-major", "stride"),
            planted(paged_decode, "newest key lost", "lost terms"),
            planted(paged_decode, "values of the first head for all", "head mapping"),
        ],
    ),
    Operator(
        "mla",
        "cann_bench: mla",
        draw_mla,
        {"flash": mla, "split keys": partial(mla, attend=prescaled_split_flash)},
        [
            planted(mla, "rotary part of the scores lost", "lost terms"),
            planted(mla, "scale from the latent width", "wrong constant"),
            planted(mla, "no mask among the new tokens", "mask", NOT_BF16),
            planted(mla, "weights rounded to fp16", "lower precision", FP32),
        ],
    ),
]

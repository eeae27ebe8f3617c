"""Flash attention, on whole sequences and on a paged cache."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import by_device, tensor_at, torch_function

_QUERY_BLOCK, _KEY_BLOCK = 128, 512
_TILED: dict[str, Any] = {"view": (32, 64), "tile": (16, 32)}


def _online_softmax(
    rows: tl.Span, width: int, keys: Iterator[tl.Span], block: Callable[[tl.Span], tuple[tl.Tile, tl.Tile]]
) -> tl.Tile:
    """Returns softmax(scores) @ values in fp32. `block` gives the scores and the values of one block of keys."""

    def step(span: tl.Span, top: tl.Tile, total: tl.Tile, weighted: tl.Tile) -> tuple[tl.Tile, ...]:
        scores, values = block(span)
        new_top = tl.maximum(top, tl.max(scores))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        return new_top, total * fade + tl.sum(weights), weighted * fade + tl.dot(weights.to(values.dtype), values)

    # The maximum starts finite, so that a block with no visible key gives zeros and not -inf - -inf.
    start = tl.full(tp.FP32.min, rows, 1), tl.full(0, rows, 1), tl.full(0, rows, width)
    _, total, weighted = tl.fold(step, start, keys)
    return weighted / tl.maximum(total, 1)  # The total is at least 1, unless the row saw no key.


def _scale(q: Any, scale: float) -> float:
    """Returns `scale`, or 1 / sqrt(D) if it is 0, where D is the size of the last axis of `q`."""
    return scale or 1 / math.sqrt(q.shape[-1])


def _batches(q: Any, k: Any, v: Any) -> tp.Shape:
    """Returns the output's leading axes. The last is that of the heads, of which k and v may have fewer than q."""
    heads = q.shape[-3] if q.ndim > 2 else 1
    shapes = [
        (*x.shape[:-3], 1) if x.ndim > 2 and x.shape[-3] and heads % x.shape[-3] == 0 else tuple(x.shape[:-2])
        for x in (k, v)
    ]
    return tp.broadcast(*(tp.TensorType(shape, tp.FP32) for shape in (tuple(q.shape[:-2]), *shapes))).shape


def _attended(
    q: tp.TensorType, k: tp.TensorType, v: tp.TensorType, mask: Any, key_lengths: Any, window: int, **_: Any
) -> tp.TensorType:
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or 0 in k.shape[-2:]:
        raise tp.BadInput(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, but must end in (L, D), (S, D) and (S, V), "
            "with S and D above 0"
        )
    batches = _batches(q, k, v)
    scores = tp.TensorType((*batches, q.shape[-2], k.shape[-2]), tp.BOOL)
    if mask and (mask.ndim < 2 or mask.shape[-1] != k.shape[-2] or tp.broadcast(scores, mask).shape != scores.shape):
        raise tp.BadInput(f"mask has shape {mask.shape}, but must broadcast to {scores.shape}, and have every key")
    if key_lengths and (not batches or key_lengths.shape != batches[:1]):
        raise tp.BadInput(
            f"key_lengths has shape {key_lengths.shape}, but needs one length for each of {batches[:1] or 'no'} batches"
        )
    if window < 0:
        raise tp.BadInput(f"window is {window}, but must be a number of keys, or 0 for all")
    return tp.TensorType((*batches, q.shape[-2], v.shape[-1]), q.dtype)


def _check_lengths(name: str, lengths: tp.Array | None, most: int) -> None:
    if lengths is not None and (outside := lengths[(lengths < 0) | (lengths > most)]).size:
        raise tp.BadInput(f"{name} holds {outside[0]}, but a length must be from 0 to {most}")


def _hidden(q: Any, k: Any, mask: Any, key_lengths: Any, causal: bool, window: int, rank: int, count: Any) -> Any:
    """Returns where a query may not see a key, or None if it sees all. `count(n)` gives the numbers below n."""
    queries, keys = count(q.shape[-2])[:, None], count(k.shape[-2])
    rules = [mask, keys > queries if causal else None, keys <= queries - window if window else None]
    rules.append(None if key_lengths is None else keys >= key_lengths.reshape(-1, *[1] * (rank - 1)))
    found = None
    for rule in (rule for rule in rules if rule is not None):
        found = rule if found is None else found | rule
    return found


def _softmax_of_visible(scores: tp.Array, hidden: tp.Array | None) -> Any:
    """Returns the softmax of each row over the keys that are not hidden, and zeros for a row that has none."""
    is_blind = False if hidden is None else hidden.all(-1, keepdims=True)
    scores = scores if hidden is None else np.where(is_blind, 0, np.where(hidden, -np.inf, scores))
    weights = tp.exp(scores - scores.max(-1, keepdims=True))
    weights = weights / weights.sum(-1, keepdims=True)
    return np.where(is_blind, 0, weights) if np.any(is_blind) else weights


def _attention(
    q: tp.Array, k: tp.Array, v: tp.Array, mask: Any, key_lengths: Any, causal: bool, scale: float, window: int
) -> Any:
    batches = _batches(q, k, v)
    k, v = (np.repeat(x, batches[-1] // x.shape[-3], -3) if x.ndim > 2 and x.shape[-3] > 1 else x for x in (k, v))
    hidden = _hidden(q, k, mask, key_lengths, causal, window, len(batches) + 2, np.arange)
    return _softmax_of_visible(q @ k.swapaxes(-1, -2) * _scale(q, scale), hidden) @ v


def _matrix_of(batch: tl.Number, batches: tp.Shape, x: tl.Tensor) -> tl.Number:
    """Returns which of the matrices of `x` belongs to a flat batch number, with broadcasting and grouped heads."""
    number: tl.Number = 0
    sizes = ((1,) * len(batches) + x.shape[:-2])[len(x.shape[:-2]) :]
    if sizes == batches:
        return batch
    for axis, size in enumerate(sizes):
        if size > 1:
            number = number * size + batch // math.prod(batches[axis + 1 :]) % batches[axis] // (batches[axis] // size)
    return number


def _as_matrix(x: tl.Tensor) -> tl.Tensor:
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _attention_kernel(
    q: tl.Tensor, k: tl.Tensor, v: tl.Tensor, mask: Any, key_lengths: Any, causal: bool, scale: float, window: int
) -> tl.Tensor:
    batches, (length, depth), (keys, width) = _batches(q, k, v), q.shape[-2:], v.shape[-2:]
    query_block, key_block = tl.block_sizes(_QUERY_BLOCK, _KEY_BLOCK)
    out = tl.empty((math.prod(batches) * length, width), q.dtype)

    def read(x: tl.Tensor, batch: tl.Number, rows: tl.Span | int, columns: tl.Span | int) -> tl.Tile:
        rows = tl.Span(0, 1, 1) if x.shape[-2] == 1 or isinstance(rows, int) else rows
        return tl.read(_as_matrix(x), rows + _matrix_of(batch, batches, x) * x.shape[-2], columns)

    def attend(batch: tl.Number, rows: tl.Span) -> tl.Tile:
        def block(span: tl.Span) -> tuple[tl.Tile, tl.Tile]:
            scores = tl.dot(read(q, batch, rows, depth), read(k, batch, span, depth), transposed=True) * _scale(
                q, scale
            )
            scores = tl.where(tl.tril(rows, span), scores, -math.inf) if causal else scores
            scores = tl.where(tl.tril(rows, span, -window), -math.inf, scores) if window else scores
            scores = tl.where(read(mask, batch, rows, span), -math.inf, scores) if mask else scores
            return scores, read(v, batch, span, width)

        # Blocks of keys that no query of this block sees are skipped.
        stop = tl.entry(key_lengths, batch // math.prod(batches[1:])) if key_lengths else keys
        stop = tl.least(stop, rows.start + rows.valid) if causal else stop
        first = tl.least(tl.greatest(rows.start - window + 1, 0), stop) if window else 0
        return _online_softmax(
            rows, width, (span + first for span in tl.blocks(stop - first, min(key_block, keys))), block
        )

    for batch in tl.loop(math.prod(batches)):
        for rows in tl.blocks(length, query_block):
            tl.write(out, rows + batch * length, width, attend(batch, rows).to(q.dtype))
    return out


def _torch_attention(
    q: Any, k: Any, v: Any, mask: Any, key_lengths: Any, causal: bool, scale: float, window: int
) -> Any:
    batches, only_causal = _batches(q, k, v), mask is None and key_lengths is None and not window
    k, v = (
        x.repeat_interleave(batches[-1] // x.shape[-3], -3) if x.ndim > 2 and x.shape[-3] > 1 else x for x in (k, v)
    )
    attend = torch_function("nn.functional.scaled_dot_product_attention")
    if only_causal:
        return attend(q, k, v, is_causal=causal, scale=_scale(q, scale))
    hidden = _hidden(q, k, mask, key_lengths, causal, window, len(batches) + 2, _counting_on(q))
    return attend(*(x.expand(*batches, -1, -1) for x in (q, k, v)), ~hidden, scale=_scale(q, scale))


def _counting_on(tensor: Any) -> Callable[[int], Any]:
    return lambda count: torch_function("arange")(count, device=tensor.device)


def _npu_attention(
    torch_npu: Any, q: Any, k: Any, v: Any, mask: Any, key_lengths: Any, causal: bool, scale: float, window: int
) -> Any:
    batches = _batches(q, k, v)
    hidden = _hidden(q, k, mask, key_lengths, causal, window, len(batches) + 2, _counting_on(q))
    if v.shape[-1] > q.shape[-1] or not q.numel() or (hidden is not None and hidden.all(-1).any()):
        raise tp.Unsupported("npu_fusion_attention needs V up to D, at least one query, and a key for every query")
    *outer, heads = batches or (1,)
    shared = math.lcm(*(x.shape[-3] if x.ndim > 2 else 1 for x in (k, v)))

    def in_bnsd(x: Any, count: int) -> Any:
        x = x.repeat_interleave(count // x.shape[-3], -3) if x.ndim > 2 else x
        return x.expand(*outer, count, -1, -1).reshape(-1, count, *x.shape[-2:]).contiguous()

    hidden = None if hidden is None else in_bnsd(hidden.expand(*hidden.shape[:-2], q.shape[-2], -1), heads)
    operands = in_bnsd(q, heads), in_bnsd(k, shared), in_bnsd(v, shared)
    out = torch_npu.npu_fusion_attention(*operands, heads, "BNSD", atten_mask=hidden, scale=_scale(q, scale))[0]
    return out.reshape(*batches, q.shape[-2], v.shape[-1])


def _lengths(request: tp.data.Request, most: int) -> tp.Array:
    """Returns random lengths. The first ones are the longest, 1, a block of 32 and one more, and 0."""
    lengths = request.uniform(1, most)
    special = np.minimum([most, 1, 33, 32, 0], most)[: lengths.size]
    lengths[: special.size] = special
    return lengths


def _attention_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    for causal in (False, True):
        yield tp.sample((37, 40), (70, 40), (70, 50), causal=causal, smoke=True, **_TILED)
        yield tp.sample((2, 3, 17, 32), (2, 1, 33, 32), (2, 1, 33, 16), causal=causal, scale=0.3, **_TILED)
        for length, keys, depth in ((1, 1, 1), (1, 300, 64), (33, 31, 3), (16, 32, 2), (0, 4, 4), (130, 130, 64)):
            yield tp.sample((length, depth), (keys, depth), (keys, depth), causal=causal)
    not_finite = tp.data.Data("infinite", lambda request: tp.data.planted(request, np.array([np.inf, np.nan]), 40))
    for values in (tp.data.SUBNORMAL, tp.data.POSITIVE, tp.data.RARE, not_finite):
        yield tp.sample((9, 4), (20, 4), (20, 70), data=[None, None, values], **_TILED)
    yield tp.sample((9, 4), (2000, 4), (2000, 4), data=tp.data.POSITIVE)
    yield tp.sample((9, 4), (40, 4), (40, 4), data=[tp.data.between(-9, -8), tp.data.between(8, 9), None], **_TILED)
    grouped = (2, 4, 19, 32), (2, 2, 40, 32), (2, 2, 40, 32)
    yield tp.sample(*grouped, smoke=True, tile=(32, 32))
    yield tp.sample(*grouped, (2, 1, 19, 40), causal=True, **_TILED)
    yield tp.sample((19, 32), (40, 32), (40, 32), (1, 40), smoke=True, **_TILED)
    yield tp.sample((5, 3, 16), (5, 70, 16), (5, 70, 16), None, (5,), smoke=True, **_TILED)
    yield tp.sample((50, 16), (50, 16), (50, 16), causal=True, window=20, smoke=True, **_TILED)
    yield tp.sample((70, 16), (40, 16), (40, 16), window=7, **_TILED)
    for depth in (128, 256):
        yield tp.sample((1, 4, 200, depth), (1, 2, 200, depth), (1, 2, 200, depth), causal=True)


attention = tp.Spec(
    name="attention",
    operands=[
        *(tp.Operand(name, domain=(-2, 2)) for name in "qkv"),
        tp.Operand("mask", dtypes=(tp.BOOL,), optional=True, by_name=True),
        tp.Operand(
            "key_lengths",
            dtypes=(tp.INT32,),
            data=tp.data.Data("", lambda request: _lengths(request, tensor_at(request, 1).shape[-2])),
            optional=True,
            by_name=True,
        ),
    ],
    attributes={"causal": tp.attributes.flag(), "scale": tp.attributes.number(0), "window": tp.attributes.integer(0)},
    output=_attended,
    validate=lambda q, k, v, mask, key_lengths, **_: _check_lengths("key_lengths", key_lengths, k.shape[-2]),
    reference=_attention,
    kernel=_attention_kernel,
    torch=by_device(_npu_attention, _torch_attention),
    any_data=False,
    samples=_attention_samples,
)


def _paged_type(
    q: Any, key_cache: Any, value_cache: Any, block_table: Any, lengths: Any, scale: float
) -> tp.TensorType:
    if q.ndim != 3 or 0 in q.shape[1:]:
        raise tp.BadInput(f"q has shape {q.shape}, but must be (batch, heads, D), with heads and D above 0")
    if key_cache.ndim != 4 or not key_cache.size or key_cache.shape[3] != q.shape[2] or q.shape[1] % key_cache.shape[2]:
        raise tp.BadInput(
            f"key_cache has shape {key_cache.shape}, "
            f"but must be (blocks, block size, a divisor of {q.shape[1]}, {q.shape[2]})"
        )
    if value_cache.ndim != 4 or value_cache.shape[:3] != key_cache.shape[:3]:
        raise tp.BadInput(f"value_cache has shape {value_cache.shape}, but must begin as key_cache's {key_cache.shape}")
    if block_table.ndim != 2 or block_table.shape[0] != q.shape[0] or not block_table.shape[1]:
        raise tp.BadInput(f"block_table has shape {block_table.shape}, but must be ({q.shape[0]}, pages)")
    if lengths.shape != q.shape[:1]:
        raise tp.BadInput(f"lengths has shape {lengths.shape}, but must be {q.shape[:1]}")
    return tp.TensorType((*q.shape[:2], value_cache.shape[3]), q.dtype)


def _check_pages(q: Any, key_cache: Any, value_cache: Any, block_table: Any, lengths: Any, scale: float) -> None:
    blocks, block_size = key_cache.shape[:2]
    _check_lengths("lengths", lengths, block_table.shape[1] * block_size)
    used = block_table[np.arange(block_table.shape[1]) * block_size < lengths[:, None]]
    if (outside := used[(used < 0) | (used >= blocks)]).size:
        raise tp.BadInput(
            f"block_table names the block {outside[0]} within a length, but the cache has {blocks} blocks"
        )


def _paged_attention(q: Any, key_cache: Any, value_cache: Any, block_table: Any, lengths: Any, scale: float) -> Any:
    (batch, heads, depth), (_, block_size, shared, _) = q.shape, key_cache.shape
    hidden = np.arange(block_table.shape[1] * block_size) >= lengths[:, None]
    pages = block_table.clip(0, len(key_cache) - 1)

    def gathered(cache: tp.Array) -> Any:
        tokens = cache[pages].reshape(batch, hidden.shape[1], shared, cache.shape[3])
        return np.where(hidden[:, :, None, None], 0, tokens).swapaxes(1, 2)

    scores = q.reshape(batch, shared, heads // shared, depth) @ gathered(key_cache).swapaxes(-1, -2) * _scale(q, scale)
    out = _softmax_of_visible(scores, hidden[:, None, None]) @ gathered(value_cache)
    return out.reshape(batch, heads, value_cache.shape[3])


def _paged_kernel(
    q: tl.Tensor, key_cache: tl.Tensor, value_cache: tl.Tensor, block_table: tl.Tensor, lengths: tl.Tensor, scale: float
) -> tl.Tensor:
    (batch, heads, depth), (blocks, block_size, shared, width) = q.shape, value_cache.shape
    out, group = tl.empty((batch * heads, width), q.dtype), heads // shared

    def attend(sequence: tl.Number, head: tl.Number, rows: tl.Span) -> tl.Tile:
        def block(span: tl.Span) -> tuple[tl.Tile, tl.Tile]:
            page = tl.entry(block_table, sequence * block_table.shape[1] + span.start // block_size)
            slots = tl.Span(page * block_size, span.size, span.valid)
            keys, values = (
                tl.read(cache.reshape((blocks * block_size, shared * size)), slots, tl.Span(head * size, size, size))
                for cache, size in ((key_cache, depth), (value_cache, width))
            )
            return tl.dot(tl.read(_as_matrix(q), rows, depth), keys, transposed=True) * _scale(q, scale), values

        return _online_softmax(rows, width, tl.blocks(tl.entry(lengths, sequence), block_size), block)

    for sequence in tl.loop(batch):
        for head in tl.loop(shared):
            rows = tl.Span(sequence * heads + head * group, group, group)
            tl.write(out, rows, width, attend(sequence, head, rows).to(q.dtype))
    return out


def _torch_paged(q: Any, key_cache: Any, value_cache: Any, block_table: Any, lengths: Any, scale: float) -> Any:
    out = q.new_zeros(*q.shape[:2], value_cache.shape[3])
    for at, length in enumerate(lengths.tolist()):
        pages = block_table[at, : -(-length // key_cache.shape[1])].long()
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1).float() for cache in (key_cache, value_cache))
        scores = q[at].float().unflatten(0, (len(k), -1)) @ k.mT * _scale(q, scale)
        out[at] = (scores.softmax(-1) @ v).flatten(0, 1)
    return out


def _npu_paged(
    torch_npu: Any, q: Any, key_cache: Any, value_cache: Any, block_table: Any, lengths: Any, scale: float
) -> Any:
    _, block_size, shared, _ = key_cache.shape
    if q.element_size() != 2 or block_size % 16 or key_cache.shape != value_cache.shape or not lengths.all():
        raise tp.Unsupported(
            "npu_incre_flash_attention needs 16-bit floats, a block size that is a multiple of 16, "
            "caches of one shape, and no empty sequence"
        )
    out = torch_npu.npu_incre_flash_attention(
        q.flatten(1)[:, None],
        key_cache.flatten(2),
        value_cache.flatten(2),
        actual_seq_lengths=lengths.tolist(),
        block_table=block_table.clamp_min(0),
        num_heads=q.shape[1],
        scale_value=_scale(q, scale),
        input_layout="BSH",
        num_key_value_heads=shared,
        block_size=block_size,
    )
    return out.reshape(q.shape)


def _block_table(request: tp.data.Request) -> tp.Array:
    """Returns shuffled blocks, which sequences share if the cache is small, and -1 past each length."""
    blocks, block_size = tensor_at(request, 1).shape[:2]
    table = np.resize(request.stream.permutation(blocks), request.tensor.shape)
    return np.where(np.arange(table.shape[1]) * block_size < request.input("lengths")[:, None], table, -1)


def _paged_lengths(request: tp.data.Request) -> tp.Array:
    return _lengths(request, tensor_at(request, 3).shape[1] * tensor_at(request, 1).shape[1])


def _paged_shapes(shape: tp.Shape, block_size: int = 128) -> list[tp.Shape]:
    """Returns the operands' shapes for `--shape BATCHxHEADSxKV_HEADSxDxKEYS`."""
    if len(shape) != 5:
        raise tp.BadInput(f"paged_attention: the shape is {shape}, but must be BATCHxHEADSxKV_HEADSxDxKEYS")
    batch, heads, shared, depth, keys = shape
    pages = -(-keys // block_size)
    cache = (batch * pages + 2, block_size, shared, depth)
    return [(batch, heads, depth), cache, cache, (batch, pages), (batch,)]


def _paged_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    usual = _paged_shapes((5, 8, 2, 64, 96), 32)
    yield tp.sample(*usual, smoke=True, view=(32, 64))
    yield tp.sample(*_paged_shapes((2, 3, 3, 24, 40), 16), smoke=True, scale=0.3)
    yield tp.sample(*_paged_shapes((1, 24, 2, 128, 512)), smoke=True)
    yield tp.sample((3, 4, 32), (4, 16, 1, 32), (4, 16, 1, 48), (3, 3), (3,))
    for shape in ((1, 1, 1, 1, 1), (4, 32, 8, 128, 200), (2, 12, 1, 256, 1000), (0, 2, 1, 8, 8)):
        yield tp.sample(*_paged_shapes(shape))
    not_finite = tp.data.Data("infinite", lambda request: tp.data.planted(request, np.array([np.inf, np.nan]), 200))
    for values in (tp.data.SUBNORMAL, tp.data.POSITIVE, not_finite):
        yield tp.sample(*usual, data=[None, None, values, None, None])


paged_attention = tp.Spec(
    name="paged_attention",
    operands=[
        *(tp.Operand(name, domain=(-2, 2)) for name in ("q", "key_cache", "value_cache")),
        tp.Operand("block_table", dtypes=(tp.INT32,), data=tp.data.Data("", _block_table)),
        tp.Operand("lengths", dtypes=(tp.INT32,), data=tp.data.Data("", _paged_lengths)),
    ],
    attributes={"scale": tp.attributes.number(0)},
    output=_paged_type,
    validate=_check_pages,
    reference=_paged_attention,
    kernel=_paged_kernel,
    torch=by_device(_npu_paged, _torch_paged),
    shapes_for=_paged_shapes,
    any_data=False,
    largest_stress_size=513,
    samples=_paged_samples,
)

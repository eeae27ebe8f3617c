"""The routing of a mixture of experts: choosing each token's experts, sending it there, and merging the results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.move import gather_along
from tileproof_ops.shared import MOVED, RAGGED, TILED, by_device, positions

_MOST_EXPERTS_ON_NPU = 2048
# Ascend sorts experts' numbers as fp32, so they and their count must stay below this.
_SORT_LIMIT = 2**24 - 1


@dataclass(frozen=True)
class _Gate:
    """The attributes of moe_gating_topk."""

    k: int
    score: str
    renorm: bool
    groups: int
    k_groups: int
    group_score: str
    scale: float
    eps: float

    @property
    def normalises(self) -> bool:
        """Returns whether the chosen scores are divided by their sum, which those of sigmoid always are."""
        return self.renorm or self.score == "sigmoid"

    @property
    def drops_groups(self) -> bool:
        return self.k_groups < self.groups


def _gate_types(x: tp.TensorType, bias: tp.TensorType | None, **attributes: Any) -> tuple[tp.TensorType, ...]:
    gate = _Gate(**attributes)
    if x.ndim != 2 or not x.shape[1]:
        raise tp.BadInput(f"x has shape {x.shape}, but must be (tokens, experts), with at least 1 expert")
    tokens, experts = x.shape
    if bias is not None and bias.shape != (experts,):
        raise tp.BadInput(f"bias has shape {bias.shape}, but needs one value for each expert, {(experts,)}")
    if gate.groups < 1 or experts % gate.groups:
        raise tp.BadInput(f"groups is {gate.groups}, but must be a positive divisor of x's {experts} experts")
    if not 1 <= gate.k_groups <= gate.groups:
        raise tp.BadInput(f"k_groups is {gate.k_groups}, but must be from 1 to groups, {gate.groups}")
    if gate.group_score == "top2" and experts < 2 * gate.groups:
        raise tp.BadInput(f"group_score is top2, but each of the {gate.groups} groups has only 1 expert")
    if not 1 <= gate.k <= (eligible := experts // gate.groups * gate.k_groups):
        raise tp.BadInput(f"k is {gate.k}, but must be from 1 to {eligible}, the number of experts in the kept groups")
    return tp.TensorType((tokens, gate.k), x.dtype), tp.TensorType((tokens, gate.k), tp.INT32)


def _gated(x: Any, bias: Any, **attributes: Any) -> tuple[Any, Any]:
    """Returns the weights and the numbers of each token's k best experts, from torch tensors.

    The bias counts in the choice but not in the weights. This is not written in numpy, which has no topk: the traced
    budget accepts any order of tied experts only where one step selects exactly the output's indices.
    """
    gate = _Gate(**attributes)
    scores = x.softmax(1) if gate.score == "softmax" else x.sigmoid()
    # Scores that underflow in fp32 count as tied.
    merits = scores.clamp(min=tp.FP32.smallest_normal) if bias is None else scores + bias
    if gate.drops_groups:
        grouped = merits.unflatten(1, (gate.groups, -1))
        of_groups = grouped.amax(2) if gate.group_score == "max" else grouped.topk(2).values.sum(2)
        kept = of_groups.topk(gate.k_groups, sorted=False).indices
        is_dropped = kept.new_ones(of_groups.shape).scatter(1, kept, 0).bool()
        merits = grouped.masked_fill(is_dropped[..., None], -math.inf).flatten(1)
    experts = merits.topk(gate.k).indices
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(1, keepdim=True) + gate.eps) if gate.normalises else weights
    return weights * gate.scale, experts


def _in_the_best_groups(merits: tl.Tensor, gate: _Gate) -> Any:
    """Returns `merits`, with -inf for the experts of every group that is not among a token's best."""
    tokens, experts = merits.shape
    grouped = merits.reshape((tokens * gate.groups, experts // gate.groups))

    def of_group(merit: tl.Tile) -> tl.Tile:
        best = tl.max(merit)
        if gate.group_score == "max":
            return best
        is_best = merit == best
        return best + tl.where(tl.sum(is_best.to(tp.FP32)) > 1, best, tl.max(tl.where(is_best, -math.inf, merit)))

    with tl.automatic_tiling():
        of_groups = tl.rows(of_group, grouped, axis=[1]).reshape((tokens, gate.groups))
        order = tl.rows(lambda tile: tl.argsort(tile, descending=True), of_groups, axis=[1])
        ranks = tl.rows(lambda tile: tl.argsort(tile.to(tp.FP32)), order, axis=[1]).reshape((order.size, 1))
    masked = tl.map(lambda merit, rank: tl.where(rank.to(tp.FP32) < gate.k_groups, merit, -math.inf), grouped, ranks)
    return masked.reshape(merits.shape)


def _gate_kernel(x: tl.Tensor, bias: tl.Tensor | None, **attributes: Any) -> Any:
    gate = _Gate(**attributes)

    def scored(tile: tl.Tile) -> tl.Tile:
        wide = tile.to(tp.FP32)
        if gate.score == "sigmoid":
            small = tl.exp(-tl.abs(wide))  # Unlike exp(-x), this can't overflow.
            return tl.where(wide < 0, small, 1) / (small + 1)
        powers = tl.exp(wide - tl.max(wide))
        return powers / tl.sum(powers)

    def weighted(chosen: tl.Tile) -> tl.Tile:
        return ((chosen / (tl.sum(chosen) + gate.eps) if gate.normalises else chosen) * gate.scale).to(x.dtype)

    scores = tl.rows(scored, x, axis=[1])
    merits = scores if bias is None else tl.map(lambda score, shift: score + shift.to(tp.FP32), scores, bias)
    merits = _in_the_best_groups(merits, gate) if gate.drops_groups else merits
    order = tl.rows(lambda tile: tl.argsort(tile, descending=True), merits, axis=[1])
    experts = tl.move(order, [None, np.arange(gate.k)])
    with tl.automatic_tiling():
        chosen = gather_along(scores, experts, 1)
    return tl.rows(weighted, chosen, axis=[1]), experts


def _gate_on_npu(torch_npu: Any, x: Any, bias: Any, **attributes: Any) -> Any:
    gate = _Gate(**attributes)
    if gate.renorm and gate.score == "softmax":
        if bias is not None or gate.drops_groups or gate.scale != 1 or gate.eps > 2**-64 or gate.k > 1024:
            raise tp.Unsupported("npu_moe_gating_top_k_softmax_v2 has no bias, groups, scale or eps, and k up to 1,024")
        return tuple(torch_npu.npu_moe_gating_top_k_softmax_v2(x, k=gate.k, renorm=1)[:2])
    size = x.shape[1] // gate.groups
    if size <= 2 or -(-size // 32) * 32 * gate.groups > _MOST_EXPERTS_ON_NPU:
        raise tp.Unsupported(
            f"npu_moe_gating_top_k needs over 2 experts in a group, and at most {_MOST_EXPERTS_ON_NPU:,} in all when "
            "each group is padded to a multiple of 32"
        )
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(
        x,
        gate.k,
        bias=bias,
        k_group=gate.k_groups,
        group_count=gate.groups,
        group_select_mode=int(gate.group_score == "top2"),
        norm_type=int(gate.score == "sigmoid"),
        routed_scaling_factor=gate.scale,
        eps=gate.eps,
    )
    return weights, experts


def _gate_on_torch(x: Any, bias: Any, **attributes: Any) -> Any:
    weights, experts = _gated(x.float(), None if bias is None else bias.float(), **attributes)
    return weights.to(x.dtype), experts.int()


def _gate_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    deepseek: dict[str, Any] = {"score": "sigmoid", "groups": 8, "k_groups": 4, "group_score": "top2", "scale": 2.5}
    yield tp.sample(RAGGED, k=4, smoke=True, **TILED)
    yield tp.sample((19, 256), (256,), k=8, smoke=True, **deepseek, **TILED)
    yield tp.sample((33, 8), k=2, renorm=True, smoke=True)
    yield tp.sample(RAGGED, k=6, groups=5, k_groups=2, scale=16, data=tp.data.NEGATIVE, smoke=True, **TILED)
    yield tp.sample((19, 256), k=8, data=tp.data.WHOLE, **deepseek)
    # A dropped group must lose even to experts whose biased scores are negative.
    yield tp.sample((9, 64), (64,), k=8, data=[None, tp.data.between(-2.2, -2)], **deepseek)
    yield tp.sample(RAGGED, (100,), k=40, score="sigmoid", eps=0.5, **TILED)
    yield tp.sample(RAGGED, k=100, data=tp.data.between(-12, 12), **TILED)
    yield tp.sample(RAGGED, k=3, score="sigmoid", data=tp.data.between(-50, -44))
    yield tp.sample((9, 33), k=2, data=tp.data.RARE)
    yield tp.sample((9, 33), k=2, renorm=True, scale=dtype.smallest_normal)
    yield tp.sample((9, 33), k=1, score="sigmoid", eps=-0.5, scale=dtype.max)
    yield tp.sample((0, 8), k=2)
    yield tp.sample((1, 3))
    yield tp.sample((5, 384), (384,), k=8, score="sigmoid", scale=2.827)
    yield tp.sample((5, 512), k=10, renorm=True)


moe_gating_topk = tp.Spec(
    name="moe_gating_topk",
    operands=[tp.Operand("x"), tp.Operand("bias", domain=(-0.25, 0.25), optional=True)],
    attributes={
        "k": tp.attributes.integer(1),
        "score": tp.attributes.choice("softmax", "sigmoid"),
        "renorm": tp.attributes.flag(),
        "groups": tp.attributes.integer(1),
        "k_groups": tp.attributes.integer(1),
        "group_score": tp.attributes.choice("max", "top2"),
        "scale": tp.attributes.number(1),
        "eps": tp.attributes.number(1e-20),
    },
    output=_gate_types,
    output_names=("weights", "experts"),
    reference=tp.on_torch(_gated),
    kernel=_gate_kernel,
    torch=by_device(_gate_on_npu, _gate_on_torch),
    shapes_for=lambda shape: [shape, shape[-1:]],
    any_data=False,
    samples=_gate_samples,
)


def _permuted_types(tokens: tp.TensorType, experts: tp.TensorType) -> tuple[tp.TensorType, ...]:
    if tokens.ndim != 2:
        raise tp.BadInput(f"tokens has shape {tokens.shape}, but must be (tokens, hidden)")
    if experts.shape[:-1] != tokens.shape[:1] or not experts.shape[-1]:
        raise tp.BadInput(f"experts has shape {experts.shape}, but must be ({tokens.shape[0]}, k), with k at least 1")
    if experts.size >= _SORT_LIMIT:
        raise tp.BadInput(f"experts has {experts.size:,} elements, but must have fewer than {_SORT_LIMIT:,}")
    return tp.TensorType((experts.size, tokens.shape[1]), tokens.dtype), tp.TensorType((experts.size,), tp.INT32)


def _check_experts(tokens: tp.Array, experts: tp.Array) -> None:
    if (outside := experts[(experts < 0) | (experts >= _SORT_LIMIT)]).size:
        raise tp.BadInput(f"experts holds {outside[0]}, but each must be from 0 to {_SORT_LIMIT - 1:,}")


def _permuted(tokens: tp.Array, experts: tp.Array) -> tuple[tp.Array, tp.Array]:
    """Returns a copy of each token for each of its experts, sorted by expert, and the row to which each copy went.

    The copies for one expert keep the order of their tokens.
    """
    order, rows = np.argsort(experts.reshape(-1), kind="stable"), np.empty(experts.size, np.int64)
    rows[order] = np.arange(experts.size)
    return tokens[order // experts.shape[1]], rows


def _permute_kernel(tokens: tl.Tensor, experts: tl.Tensor) -> Any:
    """Returns the permuted tokens and their rows, by a radix sort.

    PyPTO sorts only fp32, and leaves equal keys in any order. So each pass sorts one digit of the experts' numbers,
    with the current position in the rest of fp32's 24 bits.
    """
    count, k = experts.size, experts.shape[1]
    if (bits := 24 - count.bit_length()) < 1:
        raise tp.Unsupported("the kernel sorts fewer than 2^23 copies, so that a digit and a position fit in fp32")

    def by_digit(expert: tl.Tile, position: tl.Tile, shift: int) -> tl.Tile:
        upper = tl.floor(expert * 2.0**-shift)
        digit = upper - tl.floor(upper * 2.0**-bits) * 2.0**bits
        return tl.argsort(digit * count + position.to(tp.FP32))

    with tl.automatic_tiling():
        keys = tl.map(lambda expert: expert.to(tp.INT32).to(tp.FP32), experts.reshape((count,)))
        in_turn = positions((count,), 0)
        order = tl.rows(partial(by_digit, shift=0), keys, in_turn, axis=[0])
        for shift in range(bits, 24, bits):
            step = tl.rows(partial(by_digit, shift=shift), tl.move(keys, [order]), in_turn, axis=[0])
            order = tl.move(order, [step])
        sources = tl.map(lambda copy: copy // k, order)
        rows = tl.rows(lambda copy: tl.argsort(copy.to(tp.FP32)), order, axis=[0])
    return tl.move(tokens, [sources, None]), rows


def _permute_on_npu(torch_npu: Any, tokens: Any, experts: Any) -> Any:
    if tokens.dtype != tp.torch_dtype(tp.BF16) or experts.shape[1] > 512:
        raise tp.Unsupported("npu_moe_token_permute takes bf16, and at most 512 experts for a token")
    return tuple(torch_npu.npu_moe_token_permute(tokens, experts.long()))


def _permute_on_torch(tokens: Any, experts: Any) -> Any:
    order = experts.flatten().argsort(stable=True)
    return tokens.index_select(0, order // experts.shape[1]), order.argsort().int()


def _routing(request: tp.data.Request, count: int = 64) -> tp.Array:
    """Returns distinct experts for each token, out of `count`. Some experts get most of the tokens, and some none."""
    (tokens, k), stream = request.tensor.shape, request.stream
    count = max(count, 2 * k)
    luck = stream.uniform(0, 1, tokens * count).reshape(tokens, count) + stream.uniform(0, 2, count)
    return np.argsort(luck, 1, kind="stable")[:, :k]


def _permute_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    yield tp.sample(RAGGED, (37, 3), smoke=True, **TILED)
    yield tp.sample((9, 126), (9, 1), data=tp.data.SPECIAL, smoke=True)
    yield tp.sample(RAGGED, (37, 2), data=[None, tp.data.between(5, 5)], smoke=True, **TILED)
    yield tp.sample(RAGGED, tp.TensorType((37, 6), tp.INT64), **TILED)
    yield tp.sample(RAGGED, (37, 2), data=[None, tp.data.between(_SORT_LIMIT - 9, _SORT_LIMIT - 1)])
    yield tp.sample((1030, 5), (1030, 8), data=[None, tp.data.between(0, _SORT_LIMIT - 1)])
    yield tp.sample((0, 32), (0, 2))
    yield tp.sample((5, 7168), (5, 8), data=[None, tp.data.Data("of_256", lambda request: _routing(request, 256))])


moe_permute = tp.Spec(
    name="moe_permute",
    operands=[
        tp.Operand("tokens"),
        tp.Operand("experts", dtypes=(tp.INT32, tp.INT64), data=tp.data.Data("", _routing)),
    ],
    dtypes=(*tp.FLOATS, tp.INT8),
    output=_permuted_types,
    output_names=("permuted", "rows"),
    validate=_check_experts,
    reference=_permuted,
    budget=MOVED,
    kernel=_permute_kernel,
    torch=by_device(_permute_on_npu, _permute_on_torch),
    shapes_for=lambda shape: [shape, (*shape[:1], 8)],
    samples=_permute_samples,
)


def _merged_type(permuted: tp.TensorType, rows: tp.TensorType, weights: tp.TensorType | None) -> tp.TensorType:
    if permuted.ndim != 2:
        raise tp.BadInput(f"permuted has shape {permuted.shape}, but must be (tokens * k, hidden)")
    if rows.shape != permuted.shape[:1]:
        raise tp.BadInput(f"rows has shape {rows.shape}, but must list every row of permuted, {permuted.shape[:1]}")
    if weights is None:
        return permuted
    if weights.ndim != 2 or weights.size != rows.size or not weights.shape[1]:
        raise tp.BadInput(
            f"weights has shape {weights.shape}, but must be (tokens, k), with {rows.size} elements and k at least 1"
        )
    return tp.TensorType((weights.shape[0], permuted.shape[1]), permuted.dtype)


def _check_rows(permuted: tp.Array, rows: tp.Array, weights: Any) -> None:
    if (missing := np.setdiff1d(np.arange(rows.size), rows)).size:
        raise tp.BadInput(f"rows lacks {missing[0]}, but must hold each number from 0 to {rows.size - 1} once")


def _merged(permuted: tp.Array, rows: tp.Array, weights: Any) -> Any:
    """Returns each token's weighted sum of its k rows. Without weights, it only puts the rows back in order."""
    if weights is None:
        return permuted[rows]
    return (permuted[rows.reshape(weights.shape)] * weights[..., None]).sum(1)


def _unpermute_kernel(permuted: tl.Tensor, rows: tl.Tensor, weights: tl.Tensor | None) -> Any:
    def body(copies: tl.Tile, weight: tl.Tile) -> tl.Tile:
        return tl.sum(copies.to(tp.FP32) * weight.to(tp.FP32)).to(permuted.dtype)

    if weights is None:
        return tl.move(permuted, [rows, None])
    with tl.automatic_tiling():
        copies = tl.move(permuted, [rows, None]).reshape((*weights.shape, permuted.shape[1]))
    return tl.rows(body, copies, weights.reshape((*weights.shape, 1)), axis=[1])


def _unpermute_on_npu(torch_npu: Any, permuted: Any, rows: Any, weights: Any) -> Any:
    if permuted.dtype != tp.torch_dtype(tp.BF16) or (weights is not None and weights.dtype == tp.torch_dtype(tp.FP16)):
        raise tp.Unsupported("npu_moe_token_unpermute takes bf16, with weights of bf16 or fp32")
    return torch_npu.npu_moe_token_unpermute(permuted, rows, probs=weights)


def _unpermute_on_torch(permuted: Any, rows: Any, weights: Any) -> Any:
    copies = permuted.index_select(0, rows)
    if weights is None:
        return copies
    return (copies.unflatten(0, weights.shape).float() * weights.float()[..., None]).sum(1).to(permuted.dtype)


def _unpermute_shapes(merged: tp.Shape, k: int = 8) -> list[tp.Shape]:
    copies = math.prod(merged[:1]) * k
    return [(copies, *merged[1:]), (copies,), (*merged[:1], k)]


def _unpermute_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    def sample(merged: tp.Shape, k: int, weights: tp.DType = dtype, **options: Any) -> tp.Sample:
        permuted, rows, shape = _unpermute_shapes(merged, k)
        return tp.sample(permuted, rows, tp.TensorType(shape, weights), **options)

    tiled: dict[str, Any] = {"view": (16, 8, 64), "tile": (8, 2, 32)}
    yield sample(RAGGED, 3, smoke=True, **tiled)
    yield sample((9, 126), 8, tp.FP32, smoke=True)
    yield tp.sample(RAGGED, RAGGED[:1], data=tp.data.SPECIAL, smoke=True, **TILED)
    yield sample(RAGGED, 2, data=tp.data.RARE, **tiled)
    yield sample(RAGGED, 2, data=tp.data.SUBNORMAL)
    yield sample((9, 33), 2, data=[tp.data.WIDE, None, tp.data.between(1, 4)])
    yield sample((9, 33), 64, data=tp.data.POSITIVE, **tiled)
    # Stress cases change one size at a time, so they can't change the tokens, of which the rows are a multiple.
    for tokens, k in ((0, 2), (1, 6), (33, 1), (129, 10), (1025, 4), (35_001, 2)):
        yield sample((tokens, 5), k)
    yield sample((5, 7168), 8)


moe_unpermute = tp.Spec(
    name="moe_unpermute",
    operands=[
        tp.Operand("permuted"),
        tp.Operand(
            "rows", dtypes=(tp.INT32,), data=tp.data.Data("", lambda asked: asked.stream.permutation(asked.tensor.size))
        ),
        tp.Operand("weights", dtypes=tp.FLOATS, domain=(0, 1), optional=True),
    ],
    output=_merged_type,
    validate=_check_rows,
    reference=_merged,
    kernel=_unpermute_kernel,
    torch=by_device(_unpermute_on_npu, _unpermute_on_torch),
    shapes_for=lambda shape: _unpermute_shapes(shape),
    samples=_unpermute_samples,
)

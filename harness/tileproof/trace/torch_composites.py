"""Decompositions of the torch operators that a kernel computes in several steps."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from tileproof.trace.steps import ROLES

# torch's decompositions of these operators are used in addition to its core ones.
_ALSO_DECOMPOSED = """_log_softmax native_layer_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_no_update _batch_norm_with_update linalg_vector_norm dist elu leaky_relu polar
    grid_sampler_2d upsample_bicubic2d _addmm_activation"""


def _wide(x: Any) -> Any:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _with_bias(product: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Returns a function like `addmm`, which adds a bias to `product` before the result is rounded."""

    def call(bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        total = product(_wide(a), _wide(b))
        total = total if alpha == 1 else total * alpha
        return (total if beta == 0 else total + (_wide(bias) if beta == 1 else _wide(bias) * beta)).to(a.dtype)

    return call


def _with_alpha(combine: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[..., Any]:
    def call(a: Any, b: Any, alpha: Any = 1) -> Any:
        a, b = (b, a) if swapped else (a, b)
        if alpha == 1 or not isinstance(b, torch.Tensor):
            return NotImplemented
        return combine(a, _wide(b) * alpha).to(torch.result_type(a, b))

    return call


def _mv(a: Any, x: Any) -> Any:
    return a.mm(x.unsqueeze(1)).squeeze(1)


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return torch.var(x, dim, correction=1 if correction is None else correction, keepdim=keepdim), x.mean(dim, keepdim)


def _std_mean(x: Any, *args: Any, **options: Any) -> Any:
    variance, mean = _var_mean(_wide(x), *args, **options)
    return variance.sqrt().to(x.dtype.to_real()), mean.to(x.dtype)


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Returns scaled_dot_product_attention, computed in a kernel's order. A fully masked row gives zeros."""
    q, k, v = map(_wide, (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype is torch.bool else scores + _wide(attn_mask)
        is_masked = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(is_masked, 0).softmax(-1).masked_fill(is_masked, 0)
    return (torch.nn.functional.dropout(weights, dropout_p) @ v).to(query.dtype)


def _with_gain(normal: Any, weight: Any, bias: Any) -> Any:
    """Returns `normal * weight + bias`. The weight and the bias have one value for each channel, or are None."""
    shape = (-1, *[1] * (normal.ndim - 2))
    normal = normal if weight is None else normal * _wide(weight).reshape(shape)
    return normal if bias is None else normal + _wide(bias).reshape(shape)


def _group_norm(x: Any, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float) -> Any:
    rows = _wide(x).reshape(batch, groups, channels // groups * area)
    variance, mean = _var_mean(rows, [2], correction=0, keepdim=True)
    scale, dtype = (variance + eps).rsqrt(), x.dtype if weight is None else weight.dtype
    result = _with_gain(((rows - mean) * scale).reshape(x.shape), weight, bias).to(x.dtype)
    return result, mean.squeeze(2).to(dtype), scale.squeeze(2).to(dtype)


def _batch_norm(
    x: Any, weight: Any, bias: Any, means: Any, variances: Any, training: bool, step: float, eps: float
) -> Any:
    """Returns the result, the mean and the scale. As in torch, it normalises with the rounded mean and scale."""
    dtype = next(each.dtype for each in (weight, bias, means, x) if each is not None)
    if training:
        variance, mean = _var_mean(_wide(x), [0, *range(2, x.ndim)], correction=0)
        count = x.numel() // max(x.shape[1], 1)
        for running, new in ((means, mean), (variances, variance * (count / max(count - 1, 1)))):
            if running is not None:
                running.copy_(_wide(running) * (1 - step) + new * step)
    else:
        variance, mean = _wide(variances), means
    mean, scale, shape = mean.to(dtype), (variance + eps).rsqrt().to(dtype), (-1, *[1] * (x.ndim - 2))
    result = _with_gain((_wide(x) - _wide(mean).reshape(shape)) * _wide(scale).reshape(shape), weight, bias).to(x.dtype)
    return (result, mean, scale) if training else (result, mean[:0], scale[:0])


def _scaled_mm(
    a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any = None, _: Any = None, dtype: Any = None, *__: Any
) -> Any:
    total = a.float().mm(b.float()) * a_scale * b_scale
    return (total if bias is None else total + bias.float()).to(dtype or a.dtype)


def _divided(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    return NotImplemented if rounding_mode is None else getattr(torch, rounding_mode)(a / b)


def _rounded_to_decimals(x: Any, *, decimals: int = 0) -> Any:
    return ((_wide(x) * 10.0**decimals).round() / 10.0**decimals).to(x.dtype) if decimals else NotImplemented


_OURS: dict[str, Callable[..., Any]] = {
    "add": _with_alpha(torch.add),
    "sub": _with_alpha(torch.sub),
    "rsub": _with_alpha(lambda a, b: a - b, swapped=True),
    "addmm": _with_bias(torch.mm),
    "baddbmm": _with_bias(torch.bmm),
    "addbmm": _with_bias(lambda a, b: a.bmm(b).sum(0)),
    "addmv": _with_bias(_mv),
    "mv": _mv,
    "dot": lambda a, b: _mv(a.unsqueeze(0), b).squeeze(0),
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "std": lambda *args, **options: _std_mean(*args, **options)[0],
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_scaled_mm": _scaled_mm,
    "_weight_int8pack_mm": lambda a, b, scales: (_wide(a).mm(b.float().T) * _wide(scales)).to(a.dtype),
    "div": _divided,
    "round": _rounded_to_decimals,
}


@cache
def composite(func: Any) -> Callable[..., Any] | None:
    """Returns a function that computes the operator in simpler steps, or None. It may return NotImplemented."""
    name = func.overloadpacket.__name__
    if name in _OURS:
        return _OURS[name]
    if name in ROLES:
        return None
    if name.startswith("_foreach_"):
        return _for_each(name.removeprefix("_foreach_"))
    is_wanted = func in _core_decompositions() or name in _ALSO_DECOMPOSED.split()
    return decomposition_table.get(func) if is_wanted else None


def _for_each(name: str) -> Callable[..., Any]:
    def call(tensors: Any, *args: Any, **options: Any) -> Any:
        rows = [[each[at] if isinstance(each, list) else each for each in args] for at in range(len(tensors))]
        if name.startswith("addc") and len(args) == 3:  # The single form takes its factor by name.
            return [getattr(x, name)(*row[:2], value=row[2]) for x, row in zip(tensors, rows, strict=True)]
        return [getattr(x, name)(*row, **options) for x, row in zip(tensors, rows, strict=True)]

    return call


_core_decompositions = cache(lambda: set(core_aten_decompositions()))

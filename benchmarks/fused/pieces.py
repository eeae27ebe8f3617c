"""Building blocks of the simulated kernels. They take and return fp32, as a kernel's registers hold it."""

import math

import numpy as np
import torch
from torch.nn import functional

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)


def floats(*tensors):
    return [tensor.to(torch.float32, copy=True) for tensor in tensors]


def rounded(x, dtype):
    return x.to(dtype).float()


def tf32(x):
    """Drops the 13 low bits, as a tensor core does when it is given fp32."""
    return (x.contiguous().view(torch.int32) & -8192).view(torch.float32)


def at_most_16_bits(dtype):
    return torch.float16 if dtype == torch.float32 else dtype


def fma(a, b, c):
    return (a.double() * b.double() + c.double()).float()


def without_tail(x, tile, dim=-1):
    """Leaves the last tile along `dim` at zero, whether it is ragged or whole."""
    start = (x.shape[dim] - 1) // tile * tile
    return x.index_fill(dim, torch.arange(start, x.shape[dim]), 0)


def tiles(x, width, fill=0.0):
    return functional.pad(x, (0, -x.shape[-1] % width), value=fill).unflatten(-1, (-1, width))


def running_sum(x, dim=-1):
    """Adds strictly in order and in fp32. Torch's own cumsum keeps an fp64 accumulator."""
    return torch.from_numpy(np.add.accumulate(x.numpy(), axis=dim, dtype=np.float32))


def sequential_sum(x):
    return running_sum(x)[..., -1:]


def lane_sum(x, lanes=64, accumulator=torch.float32):
    """Each lane adds its strided share in order, and a tree then joins the lanes."""
    total = 0
    for tile in tiles(x, lanes).unbind(-2):
        total = rounded(total + tile, accumulator)
    while total.shape[-1] > 1:
        low, high = total.chunk(2, -1)
        total = rounded(low + high, accumulator)
    return total


def two_pass_moments(x, total=lane_sum):
    mean = total(x) * (1 / x.shape[-1])
    return mean, total((x - mean).square()) * (1 / x.shape[-1])


def welford_moments(x, lanes=128):
    count = mean = squares = 0
    for tile, live in zip(tiles(x, lanes).unbind(-2), tiles(torch.ones(x.shape[-1]), lanes), strict=True):
        count = count + live
        delta = (tile - mean) * live
        mean = mean + delta / count.clamp(min=1)
        squares = squares + delta * (tile - mean)
    while len(count) > 1:
        (count_a, count_b), (mean_a, mean_b) = count.chunk(2), mean.chunk(2, -1)
        count = count_a + count_b
        share, delta = count_b / count.clamp(min=1), mean_b - mean_a
        mean = mean_a + delta * share
        squares = sum(squares.chunk(2, -1)) + delta * delta * count_a * share
    return mean, squares / count


def tiled_product(a, b, tile=32, accumulator=torch.float32):
    total = 0
    for a_tile, b_tile in zip(a.split(tile, -1), b.split(tile, -2), strict=True):
        total = rounded(total + a_tile @ b_tile, accumulator)
    return total


def split_k_product(a, b, splits=4):
    parts = zip(a.chunk(splits, -1), b.chunk(splits, -2), strict=True)
    return sum(tiled_product(a_part, b_part, 128) for a_part, b_part in parts)


def patches(x, size):
    """Lays out a square convolution's windows as the columns of an implicit product."""
    return functional.unfold(x, size)


def exp(x):
    return torch.exp2(x * LOG2_E)


def sigmoid(x):
    return (1 + exp(-x)).reciprocal()


def silu(x):
    return x * sigmoid(x)


def gelu_erf(x):
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def gelu_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


def gelu_tanh_by_sigmoid(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def softmax(x, total=lane_sum):
    powers = exp(x - x.amax(-1, keepdim=True))
    return powers * total(powers).reciprocal()


def top_k(x, k, prefer_last=False):
    """Breaks ties towards the first index, or towards the last."""
    order = (x.flip(-1) if prefer_last else x).argsort(dim=-1, descending=True, stable=True)[..., :k]
    indices = x.shape[-1] - 1 - order if prefer_last else order
    return x.gather(-1, indices), indices


def saturated(x):
    return x.clamp(-128, 127).to(torch.int8)


def causal(queries, keys, shift=0):
    """Says which keys each query sees, with the last query on the last key."""
    return torch.arange(keys) <= torch.arange(queries)[:, None] + (keys - queries + shift)


def flash(q, k, v, visible, scale, dtype, block=64, prescale=False, adjust=None, accumulator=torch.float32):
    """Runs an online softmax over blocks of keys. Returns the output and the base-2 log of each row's sum."""
    if prescale:
        q, scale = rounded(q * scale, dtype), 1.0
    peak, total, out = torch.tensor(-1e30), 0, 0
    for keys, values, seen in zip(k.split(block, -2), v.split(block, -2), visible.split(block, -1), strict=True):
        scores = q @ keys.mT
        scores = adjust(scores * scale) * LOG2_E if adjust else scores * (scale * LOG2_E)
        scores = scores.masked_fill(~seen, -math.inf)
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        powers, rescale = torch.exp2(scores - new_peak), torch.exp2(peak - new_peak)
        total = total * rescale + powers.sum(-1, keepdim=True)
        out = rounded(out * rescale + rounded(powers, dtype) @ values, accumulator)
        peak = new_peak
    return out * torch.where(total > 0, total.reciprocal(), 0), peak + torch.log2(total)


def split_flash(q, k, v, visible, scale, dtype, splits=3, merge_power=torch.exp2, **options):
    """Splits the keys as flash decoding does, and merges the fp32 partial outputs."""
    parts = zip(k.chunk(splits, -2), v.chunk(splits, -2), visible.chunk(splits, -1), strict=True)
    outs, logs = map(torch.stack, zip(*(flash(q, *part, scale, dtype, **options) for part in parts), strict=True))
    peak = logs.amax(0).clamp(min=-1e30)
    shares = merge_power(logs - peak)
    total = shares.sum(0)
    return (outs * shares).sum(0) / total.clamp(min=1e-30), peak + torch.log2(total)


def attention_weights(scores, visible, dtype):
    """Stores a softmax for the operators that return their weights."""
    return softmax(scores.masked_fill(~visible, -math.inf)).to(dtype)


def rotated(x, cos, sin, interleaved=False, fused=False):
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    if fused:
        pair = fma(first, cos, -second * sin), fma(second, cos, first * sin)
    else:
        pair = first * cos - second * sin, second * cos + first * sin
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def rotary_angles(positions, width):
    return positions[..., None] * 10000 ** (-torch.arange(0, width, 2) / width)

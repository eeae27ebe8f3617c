"""Convolution of images."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import torch_function

Pair: TypeAlias = tuple[int, int]
_TILED: dict[str, Any] = {"view": (32, 64), "tile": (16, 32, 32)}


def _pair(least: int) -> tp.attributes.Attribute:
    """Returns an attribute for the height and the width. One number stands for both, and `least` is the default."""

    def check(value: Any, _: tp.TensorType) -> tuple[int, ...]:
        pair = tuple(map(tp.attributes.whole_number, value if isinstance(value, tuple | list) else [value] * 2))
        if len(pair) != 2 or min(pair) < least:
            raise tp.BadInput(f"is {value!r}, but must be one or two whole numbers of at least {least}")
        return pair

    return tp.attributes.Attribute(least, check)


def _convolved_type(
    x: tp.TensorType, weight: tp.TensorType, bias: Any, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> tp.TensorType:
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise tp.BadInput(f"x has shape {x.shape}, but must be (batch, channels, height, width), of nonempty images")
    if weight.ndim != 4 or not weight.size:
        raise tp.BadInput(
            f"weight has shape {weight.shape}, but must be (filters, channels / groups, height, width), and not empty"
        )
    channels, filters = x.shape[1], weight.shape[0]
    if groups < 1 or channels % groups or filters % groups:
        raise tp.BadInput(
            f"groups is {groups}, but must be positive, and divide the {channels} channels of x and the {filters} "
            "filters of weight"
        )
    if weight.shape[1] != channels // groups:
        raise tp.BadInput(
            f"weight has shape {weight.shape}, but its axis 1 must be {channels // groups}, since x has {channels} "
            f"channels and groups is {groups}"
        )
    if bias and bias.shape != (filters,):
        raise tp.BadInput(f"bias has shape {bias.shape}, but must have shape {(filters,)}: one value for each filter")
    padded = tuple(size + 2 * pad for size, pad in zip(x.shape[2:], padding, strict=True))
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True))
    sizes = [(size - span) // step + 1 for size, span, step in zip(padded, spans, stride, strict=True)]
    if min(sizes) < 1:
        raise tp.BadInput(f"weight spans {spans} with its dilation, but must fit x, which is {padded} with its padding")
    return tp.TensorType((x.shape[0], filters, *sizes), x.dtype)


def _conv2d(x: tp.Array, weight: tp.Array, bias: Any, stride: Pair, padding: Pair, dilation: Pair, groups: int) -> Any:
    """Returns the convolution as one matrix product, so that its budget allows any order of all the terms."""
    padded = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in padding)])
    by_axis = [
        [slice(tap * gap, size - (taps - 1 - tap) * gap, step) for tap in range(taps)]
        for size, taps, step, gap in zip(padded.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    ]
    shifted = np.stack([padded[..., down, across] for down, across in itertools.product(*by_axis)], 2)
    (height, width), terms = shifted.shape[-2:], weight[0].size
    filters, patches = weight.reshape(groups, -1, terms), shifted.reshape(len(x), groups, terms, height * width)
    if bias is not None:  # It is one of the terms, since a kernel may start its sum from it.
        filters = np.concatenate([bias.reshape(groups, -1, 1), filters], -1)
        patches = np.pad(patches, [(0, 0), (0, 0), (1, 0), (0, 0)], constant_values=1)
    return (filters @ patches).reshape(len(x), len(weight), height, width)


def _patches(x: tl.Tensor, taps: tp.Shape, sizes: tp.Shape, stride: Pair, padding: Pair, dilation: Pair) -> tl.Tensor:
    """Returns what each tap of a filter reads, as [batch, channel, tap's row, tap's column, row, column]."""
    if any(padding):
        edges = (
            np.pad(np.arange(size), pad, constant_values=-1) for size, pad in zip(x.shape[2:], padding, strict=True)
        )
        x = tl.move(x, [None, None, *edges], tp.Element(x.dtype, 0))
    if taps == stride == (1, 1):
        return x
    read = (
        np.add.outer(np.arange(count) * gap, np.arange(size) * step).reshape(-1)
        for count, size, step, gap in zip(taps, sizes, stride, dilation, strict=True)
    )
    gathered = tl.move(x, [None, None, *read]).reshape((*x.shape[:2], taps[0], sizes[0], taps[1], sizes[1]))
    return tl.transpose(gathered, (0, 1, 2, 4, 3, 5))


def _conv2d_kernel(x: tl.Tensor, weight: tl.Tensor, bias: Any, groups: int, **how: Pair) -> tl.Tensor:
    batch, filters, height, width = _convolved_type(x, weight, bias, groups=groups, **how).shape
    terms = weight.size // filters
    with tl.automatic_tiling():
        patches = _patches(x, weight.shape[2:], (height, width), **how)

    def epilogue(product: tl.Tile, *rest: tl.Tile) -> tl.Tile:
        return (product + rest[0].to(tp.FP32) if bias else product).to(x.dtype)

    return tl.contraction(
        weight.reshape((groups, filters // groups, terms)),
        patches.reshape((batch, groups, terms, height * width)),
        epilogue,
        *([bias.reshape((groups, filters // groups, 1))] if bias else []),
    )


def _shapes(shape: tp.Shape, groups: Any = 1) -> list[tp.Shape]:
    """Returns the shapes for `--shape NxCxHxW`, with C filters of 3x3."""
    if len(shape) != 4:
        raise tp.BadInput(f"the shape is {shape}, but must be NxCxHxW, or that and the weight's, after a comma")
    return [shape, (shape[1], shape[1] // groups if isinstance(groups, int) and groups > 0 else 1, 3, 3)]


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    data, x, weight, bias = tp.data, (2, 5, 9, 13), (37, 5, 3, 3), (37,)
    yield tp.sample(x, weight, bias, padding=1, smoke=True, **_TILED)
    uneven: dict[str, Any] = {"stride": (2, 3), "padding": (1, 2), "dilation": (3, 2), "groups": 2}
    yield tp.sample((2, 12, 19, 29), (38, 6, 2, 3), (38,), smoke=True, **uneven, **_TILED)
    yield tp.sample(x, weight, data=data.WHOLE, smoke=True, **_TILED)
    # With such small weights, no order of the sum overflows.
    small = data.between(-0.02, 0.02)
    yield tp.sample(x, weight, data=[data.EDGES, small], padding=1, stride=2, **_TILED)
    yield tp.sample(x, weight, data=[data.RARE, small], padding=1, smoke=True, **_TILED)
    yield tp.sample(x, weight, data=[data.SUBNORMAL, None])
    yield tp.sample(x, weight, bias, view=(20, 50), tile=(16, 64, 32))
    for values in (data.POSITIVE, data.WHOLE, data.CONSTANT, data.NARROW):
        yield tp.sample((1, 457, 5, 6), (9, 457, 3, 3), data=values)
    # These are depthwise, with one filter and with two for each channel.
    yield tp.sample((2, 6, 3, 300), (6, 1, 3, 3), (6,), padding=1, groups=6, smoke=True)
    yield tp.sample((1, 6, 9, 13), (12, 1, 5, 5), padding=2, stride=2, groups=6)
    for options in ({}, {"stride": 2}, {"padding": (0, 2)}):
        yield tp.sample((2, 40, 9, 13), (37, 40, 1, 1), bias, **options, **_TILED)
    yield tp.sample(x, (7, 5, 1, 7), padding=(0, 3))
    yield tp.sample(x, (7, 5, 7, 1), padding=(3, 0))
    yield tp.sample(x, (7, 5, 9, 13))
    yield tp.sample(x, (7, 5, 3, 3), padding=4, dilation=4)
    yield tp.sample(x, (7, 5, 2, 2), (7,), padding=3, stride=5)
    yield tp.sample((1, 1, 1, 1), (1, 1, 1, 1))
    yield tp.sample((1, 3, 1, 1), (4, 3, 3, 3), padding=1)
    yield tp.sample((0, *x[1:]), weight, bias, padding=1)
    # These are a ResNet's first layer, a ViT's patches, and Whisper's first layer, whose images are one row high.
    yield tp.sample((1, 3, 30, 224), (64, 3, 7, 7), stride=2, padding=3)
    yield tp.sample((1, 3, 28, 224), (1024, 3, 14, 14), (1024,), stride=14)
    yield tp.sample((1, 80, 1, 300), (384, 80, 1, 3), (384,), padding=(0, 1))


conv2d = tp.Spec(
    name="conv2d",
    operands=[tp.Operand("x"), tp.Operand("weight"), tp.Operand("bias", optional=True)],
    attributes={"stride": _pair(1), "padding": _pair(0), "dilation": _pair(1), "groups": tp.attributes.integer(1)},
    output=_convolved_type,
    reference=_conv2d,
    kernel=_conv2d_kernel,
    torch=torch_function("nn.functional.conv2d"),
    shapes_for=_shapes,
    any_data=False,
    samples=_samples,
)

"""Resizing the last two axes."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import RAGGED, TILED, torch_function


def _resized(x: tp.TensorType, size: tp.Shape, **options: Any) -> tp.TensorType:
    if x.ndim < 2 or len(size) != 2:
        raise tp.BadInput(f"needs x with at least 2 dimensions and size with 2 values, not shape {x.shape} and {size}")
    if 0 in x.shape[-2:] and all(size):
        raise tp.BadInput(f"x has shape {x.shape}, but an empty image can't be resized to {size}")
    if options["mode"] == "bilinear" and not x.dtype.is_float:
        raise tp.BadInput(f"x is {x.dtype}, but bilinear mode needs a float dtype")
    if options["align_corners"] and options["half_pixel_centers"]:
        raise tp.BadInput("align_corners and half_pixel_centers are both set, but at most one may be")
    return tp.TensorType((*x.shape[:-2], *size), x.dtype)


def _resize(
    x: tp.Array, size: tp.Shape, mode: str, align_corners: bool, half_pixel_centers: bool, rounding: str
) -> Any:
    """Returns `x` with its last two axes resized. Coordinates are exact fractions, so none picks a wrong pixel."""
    for axis, new in zip((-2, -1), size, strict=True):
        old, half = x.shape[axis], Fraction(1, 2)
        scale = (
            Fraction(old - 1, new - 1)
            if align_corners and new > 1
            else Fraction(old, max(new, 1)) * (not align_corners)
        )
        centre = half * half_pixel_centers
        at = [min(max((o + centre) * scale - centre, Fraction(0)), Fraction(old - 1)) for o in range(new)]
        if mode == "bilinear":
            weight = np.array([float(each % 1) for each in at]).reshape(-1, *[1] * (-1 - axis))
            low, high = (x.take(np.array(list(map(side, at)), int), axis) for side in (math.floor, math.ceil))
            x = np.where(weight == 0, low, low * (1 - weight) + high * weight)
        else:
            nudge = half if align_corners else centre
            picks = [math.ceil(each - half) if rounding == "webnn" else math.floor(each + nudge) for each in at]
            x = x.take(np.array(picks, int), axis)
    return x


def _coordinates(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> tuple[tp.Array, int]:
    """Returns the input coordinate of each output pixel on one axis, as (numerators, common denominator)."""
    if align_corners:
        return 2 * np.arange(new) * (old - 1), 2 * max(new - 1, 1)
    numerators = (2 * np.arange(new) + half_pixel_centers) * old - half_pixel_centers * new
    return numerators.clip(0, 2 * new * max(old - 1, 0)), 2 * max(new, 1)


def _nearest(old: int, new: int, align_corners: bool, half_pixel_centers: bool, rounding: str) -> Any:
    top, bottom = _coordinates(old, new, align_corners, half_pixel_centers)
    nudge = bottom // 2 - 1 if rounding == "webnn" else bottom // 2 * (align_corners or half_pixel_centers)
    return (top + nudge) // bottom


def _resize_kernel(
    x: tl.Tensor, size: tp.Shape, mode: str, align_corners: bool, half_pixel_centers: bool, rounding: str
) -> Any:
    images = x.reshape((math.prod(x.shape[:-2]), *x.shape[-2:]) if x.ndim > 2 else x.shape)
    kept, pairs = [None] * (images.ndim - 2), list(zip(x.shape[-2:], size, strict=True))
    if mode == "nearest":
        return tl.move(
            images, [*kept, *(_nearest(*pair, align_corners, half_pixel_centers, rounding) for pair in pairs)]
        )
    sides, weights = [], []
    for name, (old, new), shape in zip(("down", "across"), pairs, ((size[0], 1), (size[1],)), strict=True):
        top, bottom = _coordinates(old, new, align_corners, half_pixel_centers)
        sides.append((top // bottom, -(-top // bottom)))
        weights.append(tl.constant(name, (top % bottom / bottom).astype(np.float32).reshape(shape)))

    def blend(down: tl.Tile, across: tl.Tile, *corners: tl.Tile) -> tl.Tile:
        a, b, c, d = (corner.to(tp.FP32) for corner in corners)
        upper, lower = a * (1 - across) + b * across, c * (1 - across) + d * across
        return (upper * (1 - down) + lower * down).to(x.dtype)

    return tl.map(blend, *weights, *(tl.move(images, [*kept, *corner]) for corner in itertools.product(*sides)))


def _error(
    r: tp.budgets.Rounding,
    x: tp.Array,
    size: tp.Shape,
    mode: str,
    align_corners: bool,
    half_pixel_centers: bool,
    **_: Any,
) -> Any:
    """Returns the error allowed in a bilinear resize, or None for nearest mode, which must be exact.

    A coordinate computed in fp32 is off by a few roundoffs of the image's size, which the local slope magnifies. It may
    also cross a pixel's edge, so the neighbours of the blended pixels count too.
    """
    if mode == "nearest":
        return None
    most = np.abs(x)
    for axis, new in zip((-2, -1), size, strict=True):
        top, bottom = _coordinates(x.shape[axis], new, align_corners, half_pixel_centers)
        most = reduce(np.maximum, (most.take(top // bottom + step, axis, mode="clip") for step in (-1, 0, 1, 2)))
    # It is undefined whether an infinite pixel of weight 0 affects its neighbours.
    return tp.budgets.Bound(r.u * (8 + 6 * sum(x.shape[-2:])) * most, undefined=~np.isfinite(most))


def _torch_resize(
    x: Any, size: tp.Shape, mode: str, align_corners: bool, half_pixel_centers: bool, rounding: str
) -> Any:
    nearest = mode == "nearest"
    if (align_corners or rounding == "webnn") if nearest else not (align_corners or half_pixel_centers):
        raise tp.Unsupported(f"torch has no {mode} resize with this align_corners, half_pixel_centers and rounding")
    if not x.numel() or not all(size):
        return x.new_empty(*x.shape[:-2], *size)
    interpolate, images = torch_function("nn.functional.interpolate"), x.reshape(-1, 1, *x.shape[-2:])
    if nearest:
        resized = interpolate(images, size, mode="nearest-exact" if half_pixel_centers else "nearest")
    else:  # In 16 bits, torch would round the weights too.
        resized = interpolate(images.float(), size, mode=mode, align_corners=align_corners)
    return resized.reshape(*x.shape[:-2], *size).to(x.dtype)


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    modes = ("bilinear", "nearest") if dtype.is_float else ("nearest",)
    for shape, options in tp.suites.shapes():
        if len(shape) > 1 and all(shape):
            size = (shape[-2] * 3 // 2 + 1, shape[-1] * 2 // 3 + 1)
            yield tp.sample(shape, size=size, mode=modes[0], half_pixel_centers=True, **options)
    for mode, size, corners in itertools.product(modes, ((74, 50), (1, 1), (20, 133)), (False, True)):
        yield tp.sample(RAGGED, size=size, mode=mode, align_corners=corners, **TILED)
    nearest: dict[str, Any] = {"mode": "nearest", "half_pixel_centers": True, **TILED}
    yield tp.sample(RAGGED, size=(74, 200), data=tp.data.SPECIAL, smoke=True, **nearest)
    yield tp.sample(RAGGED, size=(74, 50), rounding="webnn", **nearest)
    yield tp.sample((126, 32), size=(11, 22), **nearest)
    yield tp.sample((0, 3, 4), size=(5, 6), mode="nearest")


def _reads_an_edge(x: tp.Array, size: tp.Shape, half_pixel_centers: bool, **_: Any) -> bool | None:
    """Returns None (torch may fail) if an inexact scale puts a coordinate on a pixel's edge, or else False."""
    for old, new in zip(x.shape[-2:], size, strict=True):
        reads = (2 * np.arange(1, new) + half_pixel_centers) * old
        if new and Fraction(old, new) != old / new and (reads % (2 * new) == 0).any():
            return None
    return False


_ROUNDED_SCALE = "torch rounds the scale: resizing 126 rows to 11, its row 5 reads row 62, but should read row 63"
resize = tp.Spec(
    name="resize",
    operands=[tp.Operand("x")],
    dtypes=tp.NUMBERS,
    attributes={
        "size": tp.attributes.shape((50, 70)),
        "mode": tp.attributes.choice("bilinear", "nearest"),
        "align_corners": tp.attributes.flag(),
        "half_pixel_centers": tp.attributes.flag(),
        "rounding": tp.attributes.choice("nncase", "webnn"),
    },
    output=_resized,
    reference=_resize,
    budget=tp.budgets.Propagated(_error, signed_zero=True),
    kernel=_resize_kernel,
    torch=_torch_resize,
    any_data=False,
    expected_failures=[
        tp.ExpectedFailure("resize-uint8-126x32-size=11,22-mode=nearest-half*", "torch", _ROUNDED_SCALE, "cpu"),
        tp.ExpectedFailure("resize-*-mode=nearest*", "torch", _ROUNDED_SCALE, "cpu", _reads_an_edge),
    ],
    samples=_samples,
)

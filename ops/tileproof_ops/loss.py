"""Loss functions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.move import gather_along
from tileproof_ops.shared import RAGGED, TILED, by_device, tensor_at, torch_function

_MOST_ROWS_ON_NPU = 200_000


def _loss_type(
    logits: tp.TensorType,
    target: tp.TensorType,
    weight: tp.TensorType | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> tp.TensorType:
    if logits.ndim != 2 or not logits.shape[1]:
        raise tp.BadInput(f"logits has shape {logits.shape}, but must be (rows, classes), with at least 1 class")
    if target.shape != logits.shape[:1]:
        raise tp.BadInput(f"target has shape {target.shape}, but needs one class for each row, {logits.shape[:1]}")
    if weight is not None and weight.shape != logits.shape[1:]:
        raise tp.BadInput(f"weight has shape {weight.shape}, but needs one value for each class, {logits.shape[1:]}")
    if not -(2**31) <= ignore_index < 2**31:
        raise tp.BadInput(f"ignore_index is {ignore_index}, but must fit in int32")
    if not 0 <= label_smoothing < 1:
        raise tp.BadInput(f"label_smoothing is {label_smoothing:g}, but must be at least 0 and below 1")
    return tp.TensorType(target.shape if reduction == "none" else (1,), logits.dtype)


def _check_target(logits: tp.Array, target: tp.Array, weight: Any, ignore_index: int, **_: Any) -> None:
    classes = logits.shape[1]
    if (outside := target[(target != ignore_index) & ((target < 0) | (target >= classes))]).size:
        raise tp.BadInput(
            f"target holds {outside[0]}, but each must be from 0 to {classes - 1}, or ignore_index, {ignore_index}"
        )


def _cross_entropy(
    logits: tp.Array, target: tp.Array, weight: Any, reduction: str, ignore_index: int, label_smoothing: float
) -> Any:
    """Returns -log_softmax(logits) at each row's target, or the sum or the mean of those.

    An ignored row gives 0, whatever its logits hold. The mean is over the weights of the other rows, so it is NaN if
    there are none.
    """
    counted = target != ignore_index
    classes = np.where(counted, target, 0)
    gaps = logits.max(1, keepdims=True) - logits
    log_total = np.log(np.exp(-gaps).sum(1))
    losses = gaps[np.arange(len(target)), classes] + log_total
    losses = losses if weight is None else losses * weight[classes]
    if label_smoothing:
        of_all = gaps + log_total[:, None]
        of_all = of_all if weight is None else of_all * weight
        losses = losses * (1 - label_smoothing) + of_all.sum(1) * (label_smoothing / logits.shape[1])
    losses = np.where(counted, losses, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum(keepdims=True)
    return losses.sum(keepdims=True) / (counted if weight is None else np.where(counted, weight[classes], 0)).sum()


def _kernel(
    logits: tl.Tensor,
    target: tl.Tensor,
    weight: tl.Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Any:
    rows, classes = logits.shape

    def row_loss(tile: tl.Tile, picked: tl.Tile, *weights: tl.Tile) -> tl.Tile:
        wide = tile.to(tp.FP32)
        most = tl.max(wide)
        log_total = tl.log(tl.sum(tl.exp(wide - most)))
        loss = most - picked.to(tp.FP32) + log_total
        loss = loss * weights[0] if weights else loss
        if not label_smoothing:
            return loss
        of_all = most - wide + log_total
        spread = tl.sum(of_all * weights[1] if weights else of_all)
        return loss * (1 - label_smoothing) + spread * (label_smoothing / classes)

    def reduced(loss: tl.Tile, counted: tl.Tile, *weights: tl.Tile) -> tl.Tile:
        loss = tl.where(counted > 0, loss, 0)
        loss = loss if reduction == "none" else tl.sum(loss)
        if reduction == "mean":
            loss = loss / tl.sum(tl.where(counted > 0, weights[0], 0) if weights else counted)
        return loss.to(logits.dtype)

    def read(label: tl.Tile) -> tuple[tl.Tile, tl.Tile]:
        narrow = label.to(tp.INT32)
        return tl.minimum(tl.maximum(narrow, 0), classes - 1), (narrow != ignore_index).to(tp.FP32)

    with tl.automatic_tiling():
        labels, counted = tl.map(read, target)
        picked = gather_along(logits, labels.reshape((rows, 1)), 1)
        own = [] if weight is None else [tl.move(weight.reshape((classes, 1)), [labels, None])]
    weights = [] if weight is None else [*own, weight] if label_smoothing else own
    losses = tl.rows(row_loss, logits, picked, *weights, axis=[1]).reshape((rows,))
    divisors = [each.reshape((rows,)) for each in own if reduction == "mean"]
    return tl.rows(reduced, losses, counted, *divisors, axis=[] if reduction == "none" else [0])


def _on_npu(torch_npu: Any, logits: Any, target: Any, weight: Any, **attributes: Any) -> Any:
    rows, classes = logits.shape
    if not 0 < rows <= _MOST_ROWS_ON_NPU or attributes["ignore_index"] >= classes:
        raise tp.Unsupported(
            f"npu_cross_entropy_loss takes 1 to {_MOST_ROWS_ON_NPU:,} rows, and an ignore_index below the classes"
        )
    return torch_npu.npu_cross_entropy_loss(logits, target.long(), weight, **attributes)[0]


def _on_torch(logits: Any, target: Any, weight: Any, **attributes: Any) -> Any:
    loss = torch_function("nn.functional.cross_entropy")(logits.float(), target.long(), weight, **attributes)
    return loss.reshape(-1).to(logits.dtype)


def _targets(request: tp.data.Request) -> tp.Array:
    """Returns random classes, starting with the last and the first. Every fifth row is ignored."""
    last = tensor_at(request, 0).shape[1] - 1
    targets = request.uniform(0, last)
    targets[:1], targets[1:2], targets[2::5] = last, 0, request.attributes["ignore_index"]
    return targets


def _confident(request: tp.data.Request) -> tp.Array:
    """Returns logits that favour the target by ever more, so that the loss comes close to 0."""
    rows, classes = request.tensor.shape
    logits = tp.convert(request.ordinary(), tp.FP64).reshape(rows, classes)
    logits[np.arange(rows), request.input("target") % classes] = np.linspace(4, 24, rows)
    return logits


def _masked(request: tp.data.Request) -> tp.Array:
    """Returns logits with -inf for the first half of the classes, except the target, and NaN in ignored rows."""
    rows, classes = request.tensor.shape
    logits, target = request.ordinary().reshape(rows, classes), request.input("target")
    logits[(np.arange(classes) < classes // 2) & (np.arange(classes) != target[:, None])] = -np.inf
    logits[target == request.attributes["ignore_index"]] = np.nan
    return logits


def _impossible(request: tp.data.Request) -> tp.Array:
    """Returns logits with -inf at the first row's target, whose loss is then infinite."""
    logits = request.ordinary().reshape(request.tensor.shape)
    logits[0, request.input("target")[0] % logits.shape[1]] = -np.inf
    return logits


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    ragged, weighted = (RAGGED, RAGGED[:1]), (RAGGED, RAGGED[:1], RAGGED[1:])
    tiny = dtype.smallest_normal / 8
    yield tp.sample(*ragged, reduction="none", smoke=True, **TILED)
    yield tp.sample(*ragged, data=tp.data.Data("masked", _masked), smoke=True, **TILED)
    yield tp.sample(*weighted, label_smoothing=0.1, ignore_index=3, smoke=True, **TILED)
    yield tp.sample((3, 126), (3,), reduction="sum", data=tp.data.NEGATIVE, smoke=True)
    for data in (tp.data.Data("confident", _confident), tp.data.RARE, tp.data.NEGATIVE):
        yield tp.sample(*ragged, reduction="none", data=data, **TILED)
    for reduction in ("mean", "sum", "none"):
        yield tp.sample(*weighted, reduction=reduction, **TILED)
        yield tp.sample(*ragged, reduction=reduction, data=[None, tp.data.between(-100, -100)])
        yield tp.sample((0, 5), (0,), reduction=reduction)
    yield tp.sample(*ragged, reduction="none", label_smoothing=0.25, **TILED)
    yield tp.sample(RAGGED, tp.TensorType(RAGGED[:1], tp.INT32), ignore_index=-1, **TILED)
    yield tp.sample((9, 33), (9,), (33,), reduction="none", data=[None, None, tp.data.between(0, tiny)])
    yield tp.sample((9, 33), (9,), reduction="none", data=tp.data.Data("impossible", _impossible))
    yield tp.sample((33, 1), (33,))
    yield from (tp.sample((4099, 10), (4099,), reduction=reduction) for reduction in ("mean", "none"))
    yield tp.sample((3, 151_936), (3,), reduction="none")


cross_entropy = tp.Spec(
    name="cross_entropy",
    operands=[
        tp.Operand("logits"),
        tp.Operand("target", dtypes=(tp.INT64, tp.INT32), data=tp.data.Data("", _targets)),
        tp.Operand("weight", dtypes=(tp.FP32,), domain=(0.1, 1), optional=True),
    ],
    attributes={
        "reduction": tp.attributes.choice("mean", "sum", "none"),
        "ignore_index": tp.attributes.integer(-100),
        "label_smoothing": tp.attributes.number(0),
    },
    output=_loss_type,
    validate=_check_target,
    reference=_cross_entropy,
    kernel=_kernel,
    torch=by_device(_on_npu, _on_torch),
    shapes_for=lambda shape: [shape, shape[:1]],
    any_data=False,
    samples=_samples,
)

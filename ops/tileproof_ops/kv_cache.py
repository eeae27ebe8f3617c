"""Writing new keys and values into a paged cache."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import MOVED, TILED, by_device, tensor_at

_PADDING = -1


def _cache_types(
    key: tp.TensorType, value: tp.TensorType, key_cache: tp.TensorType, value_cache: tp.TensorType, slots: tp.TensorType
) -> tuple[tp.TensorType, tp.TensorType]:
    if key.ndim != 3:
        raise tp.BadInput(f"key has shape {key.shape}, but must be (tokens, heads, width)")
    if value.shape[:-1] != key.shape[:-1]:
        raise tp.BadInput(f"value has shape {value.shape}, but needs key's tokens and heads, {key.shape[:-1]}")
    for name, new, cache in (("key", key, key_cache), ("value", value, value_cache)):
        if cache.shape[2:] != new.shape[1:]:
            raise tp.BadInput(
                f"{name}_cache has shape {cache.shape}, but must be (blocks, block size, {new.shape[1]}, "
                f"{new.shape[2]}), to hold {name}'s heads"
            )
    if value_cache.shape[:2] != key_cache.shape[:2]:
        raise tp.BadInput(
            f"value_cache has shape {value_cache.shape}, but needs key_cache's blocks and block size, "
            f"{key_cache.shape[:2]}"
        )
    if slots.shape != key.shape[:1]:
        raise tp.BadInput(f"slots has shape {slots.shape}, but needs one slot for each token, {key.shape[:1]}")
    return key_cache, value_cache


def _check_slots(key: tp.Array, value: tp.Array, key_cache: tp.Array, value_cache: tp.Array, slots: tp.Array) -> None:
    room, used = math.prod(key_cache.shape[:2]), np.sort(slots[slots != _PADDING])
    if (outside := used[(used < 0) | (used >= room)]).size:
        raise tp.BadInput(f"slots holds {outside[0]}, but each must be from 0 to {room - 1}, or -1 for padding")
    if (repeated := used[1:][used[1:] == used[:-1]]).size:
        raise tp.BadInput(f"slots holds {repeated[0]} more than once, but each token needs a slot of its own")


def _written(key: tp.Array, value: tp.Array, key_cache: tp.Array, value_cache: tp.Array, slots: tp.Array) -> Any:
    """Returns both caches with each token's key and value in its slot. Slots are counted through the blocks."""
    real, keys, values = slots != _PADDING, key_cache.copy(), value_cache.copy()
    place = np.divmod(slots[real], max(key_cache.shape[1], 1))
    keys[place], values[place] = key[real], value[real]
    return keys, values


def _kernel(key: tl.Tensor, value: tl.Tensor, key_cache: tl.Tensor, value_cache: tl.Tensor, slots: tl.Tensor) -> Any:
    """Returns the new caches. A scatter writes every row, so padding goes to a spare row, which is then dropped."""
    tokens, room = slots.size, math.prod(key_cache.shape[:2])

    def row_of(slot: tl.Tile) -> tl.Tile:
        narrow = slot.to(tp.INT32)
        return narrow - tl.minimum(narrow, 0) * (room + 1)

    def written(new: tl.Tensor, cache: tl.Tensor) -> Any:
        width = math.prod(new.shape[1:])
        rows, old = new.reshape((tokens, width)), cache.reshape((room, width))
        with tl.automatic_tiling():
            spacious = tl.concat([old, tl.move(rows, [np.arange(min(tokens, 1)), None])], 0)
        return tl.move(tl.scatter(spacious, rows, slots.reshape((tokens, 1)), row_of), [np.arange(room), None])

    return written(key, key_cache), written(value, value_cache)


def _on_npu(torch_npu: Any, key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any) -> Any:
    """Returns the caches from the operator that skips padding, which npu_scatter_pa_kv_cache's docs exclude."""
    if key.element_size() > 2 or not key.numel():
        raise tp.Unsupported("_npu_reshape_and_cache is called only for fp16, bf16 and int8 keys that are not empty")
    keys, values = key_cache.contiguous().clone(), value_cache.contiguous().clone()
    torch_npu._npu_reshape_and_cache(key, value, keys, values, slots.int())
    return keys, values


def _on_torch(key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any) -> Any:
    real = slots >= 0
    return tuple(
        cache.flatten(0, 1).index_copy(0, slots[real].long(), new[real]).reshape(cache.shape)
        for new, cache in ((key, key_cache), (value, value_cache))
    )


def _slots(request: tp.data.Request, padded: bool = True) -> tp.Array:
    """Returns distinct slots. About one token in five is padding, and so are those for which there is no room."""
    tokens, room = request.tensor.size, math.prod(tensor_at(request, 2).shape[:2])
    slots = request.stream.permutation(max(room, tokens))[:tokens]
    return np.where((slots >= room) | (padded & (request.stream.integers(1, 5, tokens) == 1)), _PADDING, slots)


def _ends(request: tp.data.Request) -> tp.Array:
    """Returns the last slot and the first, and then padding, which a wrapped or clamped -1 would write over them."""
    slots = np.full(request.tensor.size, _PADDING)
    slots[:2] = math.prod(tensor_at(request, 2).shape[:2]) - 1, 0
    return slots


def _shapes(key: tp.Shape, blocks: tp.Shape | None = None, value_width: int | None = None) -> list[Any]:
    """Returns the operands' shapes. By default, the blocks have 128 slots each, and room for twice the tokens."""
    blocks = blocks or (math.prod(key[:1]) // 64 + 1, 128)
    value = (*key[:-1], value_width) if value_width else key
    return [key, value, (*blocks, *key[1:]), (*blocks, *value[1:]), key[:1]]


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    def with_slots(slots: tp.data.Data) -> list[tp.data.Data | None]:
        return [None, None, None, None, slots]

    ragged = _shapes((37, 2, 50), (5, 16))
    unpadded = tp.data.Data("unpadded", lambda request: _slots(request, padded=False))
    yield tp.sample(*ragged, smoke=True, **TILED)
    yield tp.sample(*_shapes((21, 3, 24), (7, 5), 16), data=tp.data.SPECIAL, smoke=True)
    yield tp.sample(*ragged, data=with_slots(tp.data.Data("ends", _ends)), smoke=True, **TILED)
    yield tp.sample(*ragged, data=with_slots(tp.data.between(_PADDING, _PADDING)), **TILED)
    yield tp.sample(*ragged[:4], tp.TensorType((37,), tp.INT64), **TILED)
    yield tp.sample(*_shapes((48, 2, 32), (3, 16)), data=with_slots(unpadded), **TILED)
    yield tp.sample(*_shapes((21, 2, 50), (7, 5)), **TILED)
    yield tp.sample(*_shapes((0, 2, 32), (3, 16)))
    yield tp.sample(*_shapes((1, 8, 128), (2, 128)), data=with_slots(unpadded))
    yield tp.sample(*_shapes((9, 1, 576), (2, 128), 512))


kv_cache_write = tp.Spec(
    name="kv_cache_write",
    operands=[
        *map(tp.Operand, ("key", "value", "key_cache", "value_cache")),
        tp.Operand("slots", dtypes=(tp.INT32, tp.INT64), data=tp.data.Data("", _slots)),
    ],
    dtypes=(*tp.FLOATS, tp.INT8),
    output=_cache_types,
    output_names=("key_cache", "value_cache"),
    in_place={0: "key_cache", 1: "value_cache"},
    validate=_check_slots,
    reference=_written,
    budget=MOVED,
    kernel=_kernel,
    torch=by_device(_on_npu, _on_torch),
    shapes_for=lambda shape: _shapes(shape),
    samples=_samples,
)

"""Operators that carry a state along a sequence."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import TILED, by_device, positions, tensor_at, torch_function


def _convolved_types(
    x: tp.TensorType,
    weight: tp.TensorType,
    state: tp.TensorType,
    bias: tp.TensorType | None,
    starts: tp.TensorType | None,
    activation: str,
) -> tuple[tp.TensorType, tp.TensorType]:
    if x.ndim != (3 if starts is None else 2):
        raise tp.BadInput(
            f"x has shape {x.shape}, but must be (batch, length, channels), or (tokens, channels) if starts is given"
        )
    if starts is not None and (starts.ndim != 1 or not starts.size):
        raise tp.BadInput(f"starts has shape {starts.shape}, but must be (batch + 1,)")
    batch, channels = x.shape[0] if starts is None else starts.size - 1, x.shape[-1]
    if weight.shape[1:] != (channels,) or weight.shape[0] < 2:
        raise tp.BadInput(f"weight has shape {weight.shape}, but must be (taps, {channels}), with at least 2 taps")
    if state.shape != (wanted := (batch, weight.shape[0] - 1, channels)):
        raise tp.BadInput(f"state has shape {state.shape}, but must be (batch, taps - 1, channels), {wanted}")
    if bias is not None and bias.shape != (channels,):
        raise tp.BadInput(f"bias has shape {bias.shape}, but needs one value for each channel, {(channels,)}")
    return x, state


def _check_starts(x: tp.Array, weight: tp.Array, state: tp.Array, bias: Any, starts: Any, activation: str) -> None:
    if starts is None:
        return
    if starts[0] != 0 or starts[-1] != len(x):
        raise tp.BadInput(f"starts runs from {starts[0]} to {starts[-1]}, but must run from 0 to x's {len(x)} tokens")
    if (falls := np.flatnonzero(starts[1:] < starts[:-1])).size:
        raise tp.BadInput(f"starts falls from {starts[falls[0]]} to {starts[falls[0] + 1]}, but must never decrease")


def _causal_conv1d(x: tp.Array, weight: tp.Array, state: tp.Array, bias: Any, starts: Any, activation: str) -> Any:
    """Returns each channel's convolution over a token and those before it, and the new state.

    A state holds the taps - 1 tokens before its sequence, oldest first, so the last tap weighs the token itself.
    """
    (batch, kept, channels), tokens = state.shape, math.prod(x.shape[:-1])
    starts = np.arange(batch + 1) * x.shape[1] if starts is None else starts
    # Each sequence follows its state in one long line.
    token_places = np.arange(tokens) + kept * np.repeat(np.arange(1, batch + 1), np.diff(starts))
    state_places = (starts[:-1] + kept * np.arange(batch))[:, None] + np.arange(kept)
    line = np.concatenate([x.reshape(tokens, channels), state.reshape(batch * kept, channels)])
    line[token_places], line[state_places] = x.reshape(tokens, channels), state
    y = line[token_places - kept] * weight[0]
    for tap in range(1, kept + 1):
        y = y + line[token_places - kept + tap] * weight[tap]
    y = (y if bias is None else y + bias).reshape(x.shape)
    # As one step, silu gets the error of all its usual forms.
    y = tp.on_torch(torch_function("nn.functional.silu"))(y) if activation == "silu" else y
    return y, line[state_places + np.diff(starts)[:, None]]


def _batched_windows(x: tl.Tensor, state: tl.Tensor) -> tuple[list[tl.Tensor], tl.Tensor]:
    """Returns the tokens that each tap but the last weighs, and the new state."""
    line, length, kept = tl.concat([state, x], 1), x.shape[1], state.shape[1]
    earlier = [tl.move(line, [None, tap + np.arange(length), None]) for tap in range(kept)]
    return earlier, tl.move(line, [None, length + np.arange(kept), None])


def _packed_windows(x: tl.Tensor, state: tl.Tensor, starts: tl.Tensor) -> tuple[list[tl.Tensor], tl.Tensor]:
    """Returns the same as `_batched_windows`, for sequences that lie end to end in x."""
    (batch, kept, channels), tokens = state.shape, x.shape[0]
    pool = tl.concat([x, state.reshape((batch * kept, channels))], 0)

    def row(token: tl.Tile, start: tl.Tile, number: tl.Tile) -> tl.Tile:
        """Returns a token's row in the pool. One from before the sequence's start lies in that sequence's state."""
        return tl.where(token >= start, token, token - start + (number * kept + (tokens + kept))).to(tp.INT32)

    def of_taps(token: tl.Tile, start: tl.Tile) -> tuple[tl.Tile, ...]:
        at, begun = token.to(tp.FP32), start.to(tp.FP32) <= token.to(tp.FP32)
        own_start, number = tl.max(tl.where(begun, start.to(tp.FP32), 0)), tl.sum(begun.to(tp.FP32)) - 1
        return tuple(row(at - (kept - tap), own_start, number) for tap in range(kept))

    def of_state(*tiles: tl.Tile) -> tl.Tile:
        start, end, number, place = (tile.to(tp.FP32) for tile in tiles)
        return row(end - kept + place, start, number)

    if pool.shape[0] > 2**24:
        raise tp.Unsupported("the kernel counts tokens in fp32, so it takes at most 2^24")
    with tl.automatic_tiling():
        first, last = (tl.move(starts.reshape((batch + 1, 1)), [side + np.arange(batch), None]) for side in (0, 1))
        lookups = tl.rows(of_taps, positions((tokens, 1), 0), starts, axis=[1])
        newest = tl.map(of_state, first, last, positions((batch, 1), 0), positions((batch, kept), 1))
    return [tl.move(pool, [each, None]) for each in lookups], tl.move(pool, [newest, None])


def _convolution_kernel(
    x: tl.Tensor, weight: tl.Tensor, state: tl.Tensor, bias: tl.Tensor | None, starts: tl.Tensor | None, activation: str
) -> Any:
    taps = weight.shape[0]

    def body(*tiles: tl.Tile) -> tl.Tile:
        wide = [tile.to(tp.FP32) for tile in tiles]
        y = wide[0] * wide[taps]
        for tap in range(1, taps):
            y = y + wide[tap] * wide[taps + tap]
        y = y if bias is None else y + wide[-1]
        if activation == "silu":
            small = tl.exp(-tl.abs(y))  # Unlike exp(-y), this can't overflow.
            y = y * tl.where(y < 0, small, 1) / (small + 1)
        return y.to(x.dtype)

    earlier, new_state = _batched_windows(x, state) if starts is None else _packed_windows(x, state, starts)
    weights = [tl.move(weight, [np.array([tap]), None]) for tap in range(taps)]
    return tl.map(body, *earlier, x, *weights, *filter(None, [bias])), new_state


def _convolution_on_npu(
    torch_npu: Any, x: Any, weight: Any, state: Any, bias: Any, starts: Any, activation: str
) -> Any:
    batch, kept, channels = state.shape
    if not torch_npu.npu.get_device_name(x.device).startswith("Ascend950"):
        raise tp.Unsupported("npu_fused_causal_conv1d runs only on the 950")
    if x.element_size() != 2 or kept != 2 or bias is not None or activation != "none":
        raise tp.Unsupported("npu_fused_causal_conv1d takes fp16 or bf16 and 3 taps, and has no bias or activation")
    if channels % 16 or not 64 <= channels <= 16_384 or not 1 <= batch <= 256:
        raise tp.Unsupported("npu_fused_causal_conv1d takes 64 to 16,384 channels in steps of 16, and 1 to 256 states")
    # Its form with three axes is for speculative decoding, and needs a longer state, so a batch is packed too.
    if starts is None:
        starts = torch_function("arange")(batch + 1, device=x.device) * x.shape[1]
    lengths, packed = np.diff(starts.tolist()), x.flatten(0, -2)
    if not lengths.all() or len(packed) > 2**20 or not all(each.isfinite().all() for each in (x, weight, state)):
        raise tp.Unsupported("npu_fused_causal_conv1d takes up to 2^20 finite tokens, and no empty sequence")
    new_state = state.clone()
    y = torch_npu.npu_fused_causal_conv1d(
        packed, weight.contiguous(), new_state, query_start_loc=starts.int(), max_query_len=int(lengths.max())
    )
    return y.reshape(x.shape), new_state


def _convolution_on_torch(x: Any, weight: Any, state: Any, bias: Any, starts: Any, activation: str) -> Any:
    join = torch_function("cat")
    if starts is not None:
        parts = [
            _convolution_on_torch(x[None, start:end], weight, state[at, None], bias, None, activation)
            for at, (start, end) in enumerate(itertools.pairwise(starts.tolist()))
        ]
        return join([x[:0], *(y[0] for y, _ in parts)]), join([state[:0], *(new for _, new in parts)])
    line, length = join([state, x], 1), x.shape[1]
    y: Any = sum(line[:, tap : tap + length].float() * each.float() for tap, each in enumerate(weight))
    y = y if bias is None else y + bias.float()
    y = torch_function("nn.functional.silu")(y) if activation == "silu" else y
    return y.to(x.dtype), line[:, length:].contiguous()


def _starts(request: tp.data.Request) -> tp.Array:
    """Returns the starts of sequences of random lengths, and the end of the last."""
    tokens, batch = tensor_at(request, 0).shape[0], request.tensor.size - 1
    cuts = np.sort(request.stream.integers(0, tokens, max(batch - 1, 0)))
    return np.concatenate([[0], cuts, [tokens]])[: batch + 1]


def _short_starts(request: tp.data.Request) -> tp.Array:
    """Returns starts for sequences of 0, 1, 2... tokens, which keep part of their state. The last has the rest."""
    tokens = tensor_at(request, 0).shape[0]
    return np.append(np.cumsum([0, *range(request.tensor.size - 2)]).clip(max=tokens), tokens)


def _convolution_shapes(x: tp.Shape, taps: int = 4, bias: bool = True, batch: int = 4) -> list[Any]:
    """Returns the operands' shapes. An x of two axes holds `batch` packed sequences."""
    batch, starts = (batch, (batch + 1,)) if len(x) == 2 else (math.prod(x[:1]), None)
    return [x, (taps, *x[-1:]), (batch, taps - 1, *x[-1:]), x[-1:] if bias else None, starts]


def _convolution_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    shapes, short = _convolution_shapes, tp.data.Data("short", _short_starts)
    yield tp.sample(*shapes((2, 37, 100)), activation="silu", smoke=True, **TILED)
    yield tp.sample(*shapes((37, 100), batch=6), data=[None] * 4 + [short], activation="silu", smoke=True, **TILED)
    yield tp.sample(*shapes((5, 1, 80), 3, bias=False), smoke=True)
    for x in ((2, 37, 100), (37, 100)):
        yield tp.sample(*shapes(x, 2), data=tp.data.RARE, **TILED)
        yield tp.sample(*shapes(x, bias=False), data=[tp.data.SUBNORMAL, None, tp.data.SUBNORMAL, None][: 6 - len(x)])
    yield tp.sample(*shapes((2, 2, 33)), data=tp.data.SPECIAL)
    yield tp.sample(*shapes((2, 0, 33)))
    yield tp.sample(*shapes((3, 9, 33), 7))
    yield tp.sample(*shapes((300, 128), 3, bias=False, batch=3))
    yield tp.sample(*shapes((1030, 33), batch=130), activation="silu")
    yield tp.sample(*shapes((9, 33), batch=1))
    yield tp.sample(*shapes((40, 8), batch=2500))  # A 16-bit sum could not count so many sequences.
    yield tp.sample(*shapes((2, 1, 8192), bias=False), activation="silu")


causal_conv1d = tp.Spec(
    name="causal_conv1d",
    operands=[
        tp.Operand("x"),
        tp.Operand("weight", domain=(-1, 1)),
        tp.Operand("state"),
        tp.Operand("bias", domain=(-1, 1), optional=True),
        tp.Operand("starts", dtypes=(tp.INT32,), data=tp.data.Data("", _starts), optional=True),
    ],
    attributes={"activation": tp.attributes.choice("none", "silu")},
    output=_convolved_types,
    output_names=("y", "state"),
    in_place={1: "state"},
    validate=_check_starts,
    reference=_causal_conv1d,
    kernel=_convolution_kernel,
    torch=by_device(_convolution_on_npu, _convolution_on_torch),
    shapes_for=lambda shape: [each for each in _convolution_shapes(shape) if each is not None],
    any_data=False,
    equivalent_faults={"reduction padded with zeros": "the only maximum is over starts, which are not negative"},
    samples=_convolution_samples,
)

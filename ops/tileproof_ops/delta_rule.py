"""The gated delta rule: the recurrence of linear attention in Qwen3-Next and its relatives."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import by_device, torch_function

_MOST_NPU_STEPS = 8


def _delta_types(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, scale: float) -> tuple[tp.TensorType, ...]:
    if q.ndim != 4 or k.shape != q.shape or 0 in q.shape[1:]:
        raise tp.BadInput(
            f"q and k have shapes {q.shape} and {k.shape}, but must both be (batch, T, heads, K), "
            "with T, heads and K above 0"
        )
    if v.ndim != 4 or v.shape[:2] != q.shape[:2] or v.shape[2] % q.shape[2]:
        raise tp.BadInput(
            f"v has shape {v.shape}, but must be ({q.shape[0]}, {q.shape[1]}, a multiple of {q.shape[2]}, V)"
        )
    wanted = {"g": v.shape[:3], "beta": v.shape[:3], "state": (v.shape[0], *v.shape[2:], q.shape[3])}
    for (name, shape), given in zip(wanted.items(), (g, beta, state), strict=True):
        if given.shape != shape:
            raise tp.BadInput(f"{name} has shape {given.shape}, but must be {shape}")
    return v, state


def _scale(q: Any, scale: float) -> float:
    return scale or 1 / math.sqrt(q.shape[-1])


def _delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, scale: float) -> tuple[Any, Any]:
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], 2)[:, :, :, None] for x in (q, k))
    outputs = []
    for at in range(v.shape[1]):
        state = state * np.exp(g[:, at, :, None, None])
        change = (v[:, at] - (state * k[:, at]).sum(-1)) * beta[:, at, :, None]
        state = state + change[..., None] * k[:, at]
        outputs.append((state * q[:, at]).sum(-1) * _scale(q, scale))
    return np.stack(outputs, 1), state


def _delta_kernel(
    q: tl.Tensor, k: tl.Tensor, v: tl.Tensor, g: tl.Tensor, beta: tl.Tensor, state: tl.Tensor, scale: float
) -> tuple[tl.Tensor, ...]:
    (batch, length, heads, width), (*_, shared, depth) = v.shape, q.shape
    out, final = tl.empty((v.size, 1), v.dtype), tl.empty((batch * heads * width, depth), state.dtype)

    def read(x: tl.Tensor, rows: tl.Span, columns: int) -> tl.Tile:
        return tl.read(x.reshape((x.size // columns, columns)), rows, columns).to(tp.FP32)

    def scan(sequence: tl.Number, head: tl.Number, rows: tl.Span) -> None:
        def step(time: tl.Span, memory: tl.Tile) -> list[tl.Tile]:
            token = sequence * length + time.start
            own, of_keys = (
                tl.Span(token * heads + head, 1, 1),
                tl.Span(token * shared + head // (heads // shared), 1, 1),
            )
            key, values = read(k, of_keys, depth), rows + own.start * width
            memory = memory * tl.exp(read(g, own, 1))
            memory = memory + (read(v, values, 1) - tl.sum(memory * key)) * read(beta, own, 1) * key
            tl.write(out, values, 1, (tl.sum(memory * read(q, of_keys, depth)) * _scale(q, scale)).to(v.dtype))
            return [memory]

        place = rows + (sequence * heads + head) * width
        (last,) = tl.fold(step, [read(state, place, depth)], tl.blocks(length, 1))
        tl.write(final, place, depth, last.to(state.dtype))

    for sequence in tl.loop(batch):
        for head in tl.loop(heads):
            for rows in tl.blocks(width, tl.block_sizes(128, depth)[0]):
                scan(sequence, head, rows)
    return out, final


def _torch_delta(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, scale: float) -> tuple[Any, Any]:
    queries, keys = (x.float().repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    memory, outputs = state.float(), []
    for query, key, value, gate, rate in zip(
        *(x.unbind(1) for x in (queries, keys, v.float(), g.exp(), beta.float())), strict=True
    ):
        memory = memory * gate[..., None, None]
        memory = memory + (value[..., None] - memory @ key) * rate[..., None, None] @ key.mT
        outputs.append((memory @ query)[..., 0] * _scale(q, scale))
    return torch_function("stack")(outputs, 1).to(v.dtype), memory.to(state.dtype)


def _npu_delta(torch_npu: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, scale: float) -> tuple[Any, Any]:
    torch, (batch, length) = tp.import_torch(), q.shape[:2]
    if q.dtype != torch.bfloat16 or length > _MOST_NPU_STEPS:
        raise tp.Unsupported(f"npu_recurrent_gated_delta_rule takes bf16, and at most {_MOST_NPU_STEPS} steps")
    # It starts from the slot of a sequence's first token, and stores a state in the slot of every token.
    slots, integers = state.repeat_interleave(length, 0), {"dtype": torch.int32, "device": q.device}
    out = torch_npu.npu_recurrent_gated_delta_rule(
        *(x.flatten(0, 1) for x in (q, k, v)),
        slots,
        beta=beta.flatten(0, 1),
        scale=_scale(q, scale),
        actual_seq_lengths=torch.full((batch,), length, **integers),
        ssm_state_indices=torch.arange(batch * length, **integers),
        g=g.flatten(0, 1),
    )
    return out.reshape(v.shape), slots[length - 1 :: length].contiguous()


def _unit_rows(request: tp.data.Request) -> tp.Array:
    """Returns rows whose length is about 1 or less. The recurrence is unstable with longer keys."""
    bound = math.sqrt(2 / max(request.tensor.shape[-1], 2))
    return request.uniform(-bound, bound)


def _delta_shapes(shape: tp.Shape) -> list[tp.Shape]:
    """Returns the operands' shapes for `--shape BATCHxTxKEY_HEADSxVALUE_HEADSxKxV`."""
    if len(shape) != 6:
        raise tp.BadInput(f"gated_delta_rule: the shape is {shape}, but must be BATCHxTxKEY_HEADSxVALUE_HEADSxKxV")
    batch, length, shared, heads, depth, width = shape
    keys, gates = (batch, length, shared, depth), (batch, length, heads)
    return [keys, keys, (*gates, width), gates, gates, (batch, heads, width, depth)]


def _delta_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    usual = _delta_shapes((2, 5, 3, 3, 32, 24))
    yield tp.sample(*usual, smoke=True, view=(16, 32), tile=(16, 32))
    yield tp.sample(*_delta_shapes((1, 3, 2, 4, 40, 16)), smoke=True, scale=0.3)
    for shape in ((1, 1, 1, 1, 1, 1), (0, 2, 1, 1, 8, 8), (1, 70, 1, 2, 16, 16), (2, 4, 2, 4, 128, 128)):
        yield tp.sample(*_delta_shapes(shape))
    for values in (tp.data.SUBNORMAL, tp.data.RARE):
        yield tp.sample(*usual, data=[None, None, values, None, None, values])
    yield tp.sample(*_delta_shapes((3, 1, 1, 1, 8, 128)), data=[None, None, tp.data.SPECIAL, None, None, None])
    yield tp.sample(*_delta_shapes((1, 2, 1, 1, 1030, 8)), data=[tp.data.POSITIVE, *[None] * 4, tp.data.POSITIVE])


gated_delta_rule = tp.Spec(
    name="gated_delta_rule",
    operands=[
        *(tp.Operand(name, data=tp.data.Data("", _unit_rows)) for name in "qk"),
        tp.Operand("v"),
        tp.Operand("g", dtypes=(tp.FP32,), domain=(-1, 0)),
        tp.Operand("beta", domain=(0, 1)),
        tp.Operand("state"),
    ],
    attributes={"scale": tp.attributes.number(0)},
    output=_delta_types,
    output_names=("out", "state"),
    reference=_delta_rule,
    kernel=_delta_kernel,
    torch=by_device(_npu_delta, _torch_delta),
    shapes_for=_delta_shapes,
    any_data=False,
    largest_stress_size=129,
    samples=_delta_samples,
)

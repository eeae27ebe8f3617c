"""A stand-in for PyPTO on a card. It has only public names, and runs a kernel eagerly at the next synchronize."""

import builtins
import os
from pathlib import Path
from types import SimpleNamespace

import torch

assert os.environ.get("ASCEND_HOME_PATH"), "imported before CANN was set up"

DT_FP32, DT_FP16, DT_BF16 = torch.float32, torch.float16, torch.bfloat16
DT_INT8, DT_INT16, DT_INT32, DT_INT64 = torch.int8, torch.int16, torch.int32, torch.int64
CastMode = SimpleNamespace(CAST_RINT="rint", CAST_TRUNC="trunc")
SaturationMode = SimpleNamespace(ON="on")
min = builtins.min
add, sub, mul, div, exp, sum, amax = torch.add, torch.sub, torch.mul, torch.div, torch.exp, torch.sum, torch.amax
index_select = torch.index_select


class PyptoError(Exception):
    """As in the real one, it is no RuntimeError."""


def _jit(function):
    assert torch.npu.is_available()  # As CANN 9.1's does, before it imports torch_npu.
    from torch_npu import FAULTS, NpuTensor, state

    state.free -= 34 << 20
    with Path(os.environ.get("CARD_LOG", os.devnull)).open("a") as log:
        print(function.__name__, file=log)

    def launch(*tensors):
        for tensor, declared in zip(tensors, function.__annotations__.values(), strict=True):
            assert isinstance(tensor, NpuTensor) and tensor.is_contiguous()
            assert (list(tensor.shape), tensor.dtype) == declared
        if "core-fault" in FAULTS and function.__name__ == "exp_kernel":
            state.dead = True
        if "bad-pass" in FAULTS and (state.dead or function.__name__ == "exp_kernel"):
            state.dead = True
            raise PyptoError("Run pass failed")
        if "overwrites" in FAULTS:
            state.pending.append(tensors[0].zero_)
        if "idle" not in FAULTS and state.free >= 0:  # An allocation that fails is only logged.
            state.pending.insert(0, lambda: function(*tensors))

    return launch


frontend = SimpleNamespace(jit=_jit)


def Tensor(shape, dtype):
    return shape, dtype


def Element(dtype, value):
    return value


def set_vec_tile_shapes(*sizes):
    assert all(size > 0 for size in sizes)


def set_cube_tile_shapes(m, k, n):
    assert all(outer % inner == 0 for inner, outer in (m, k, n))


def loop(count, **_):
    return range(count)


def view(tensor, shape, offsets, valid_shape=None):
    for axis, (start, size) in enumerate(zip(offsets, valid_shape or shape, strict=True)):
        tensor = tensor.narrow(axis, start, size)
    return tensor


def assemble(value, offsets, out):
    view(out, value.shape, offsets).copy_(value)


def full(shape, value, dtype, valid_shape=None):
    return torch.full(valid_shape or shape, value, dtype=dtype)


def expand_clone(tensor, shape, valid_shape=None):
    return tensor.expand(valid_shape or shape).clone()


def reshape(tensor, shape, valid_shape=None):
    return tensor.reshape(valid_shape or shape)


def cast(tensor, dtype, *_):
    return tensor.to(dtype)


def maximum(tensor, other):
    return tensor.clamp(min=other)


def minimum(tensor, other):
    return tensor.clamp(max=other)


def matmul(left, right, dtype):
    return (left.double() @ right.double()).to(dtype)


def index_put_(tensor, indices, values):
    tensor.index_put_(tuple(index.long() for index in indices), values)

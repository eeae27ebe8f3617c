"""A stand-in for torch_npu and a card: CPU tensors in separate memory that say they are on an NPU.

It has the documented traps. CARD_FAULT, a list of names, turns on misbehaviour.
"""

import os
import warnings
from types import ModuleType, SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

FAULTS = os.environ.get("CARD_FAULT", "").split()
_FALLBACK_DISABLED = os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1" and "loaded-early" not in FAULTS
state = SimpleNamespace(device=None, pending=[], dead=False)


class NpuTensor(torch.Tensor):
    @property
    def device(self):
        return torch.device("npu", state.device)

    def cpu(self):
        assert not state.pending, "read before synchronize"
        return self.as_subclass(torch.Tensor).clone()


def _is_npu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("npu")


def _on_card(tensor):
    assert state.device is not None, "no set_device"
    return (tensor.float() if tensor.dtype == torch.float64 else tensor).clone().as_subclass(NpuTensor)


class _Card(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "to" and len(args) > 1 and _is_npu(args[1]):
            return _on_card(args[0])
        if _is_npu(kwargs.get("device")):
            return _on_card(function(*args, **{**kwargs, "device": "cpu"}))
        if name == "exp" and "no-exp" in FAULTS:
            if _FALLBACK_DISABLED:
                raise RuntimeError("aten::exp, but CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1.")
            warnings.warn("CAUTION: 'aten::exp' is not supported and will fall back to run on the CPU.", stacklevel=1)
        if name == "matmul" and npu.matmul.allow_hf32 and args[0].dtype == torch.float32:
            return function(*(arg.half().float() for arg in args))
        return function(*args, **kwargs)


def _set_device(index):
    if f"dead{index}" in FAULTS:
        raise RuntimeError("error code is 507033: failed to start the device")
    state.device = index


def _synchronize():
    pending, state.pending = state.pending, []
    if state.dead:
        raise RuntimeError("error code is 507015: aicore execution is abnormal")
    for work in pending:
        work()


npu = ModuleType("torch_npu.npu")
vars(npu).update(
    is_available=lambda: True,
    device_count=lambda: len(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1").split(",")),
    set_device=_set_device,
    get_device_name=lambda index: os.environ.get("CARD_NAME", "Ascend910B3"),
    synchronize=_synchronize,
    matmul=SimpleNamespace(allow_hf32=True),
    conv=SimpleNamespace(allow_hf32=True),
    utils=SimpleNamespace(get_cann_version=lambda _: "8.5.0", is_support_inf_nan=lambda: "saturates" not in FAULTS),
)
torch.utils.rename_privateuse1_backend("npu")
torch.npu = npu
_Card().__enter__()

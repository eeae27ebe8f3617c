"""A stand-in for torch_npu and a card: CPU tensors in separate memory that say they are on an NPU.

It has the traps that the real wheel shows in test_torch_npu.py. CARD_FAULT, a list of names, turns on misbehaviour.
"""

import os
import threading
from types import ModuleType, SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

FAULTS = os.environ.get("CARD_FAULT", "").split()
state = SimpleNamespace(pending=[], dead=False, warned=False, free=int(os.environ.get("CARD_BYTES", 32 << 30)))


class _Thread(threading.local):
    device = 0
    computes = False  # What an operator copies on the card is no transfer.


_thread = _Thread()


class NpuTensor(torch.Tensor):
    @property
    def device(self):
        return torch.device("cpu") if _thread.computes else torch.device("npu", _thread.device)

    def cpu(self):
        assert not state.pending, "read before synchronize"
        return _transferred(self, torch.Tensor)


def _is_npu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("npu")


def _transferred(tensor, kind):
    with torch._C.DisableTorchFunction():
        narrowed = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        return torch.empty(tensor.shape, dtype=narrowed).as_subclass(kind).copy_(tensor)


def _on_the_cpu(function, tensor):
    """Only some releases know the variable. The others warn once, from C++."""
    if os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1" and "old-release" not in FAULTS:
        raise RuntimeError("aten::exp, but CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1.")
    if not state.warned:
        state.warned = os.write(2, b"Warning: CAUTION: The operator 'aten::exp' will fall back to run on the CPU.\n")
    return _transferred(function(tensor.cpu()), NpuTensor)


class _Card(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "to" and len(args) > 1 and _is_npu(args[1]):
            return _transferred(args[0], NpuTensor)
        if name == "exp" and "no-exp" in FAULTS and isinstance(args[0], NpuTensor):
            return _on_the_cpu(function, args[0])
        before, _thread.computes = _thread.computes, True
        try:
            if _is_npu(kwargs.get("device")):
                return _transferred(function(*args, **{**kwargs, "device": "cpu"}), NpuTensor)
            return function(*args, **kwargs)
        finally:
            _thread.computes = before


class _Hf32:
    def __init__(self, allowed):
        vars(self)["allow_hf32"] = allowed

    def __setattr__(self, name, value):
        if "no-compiler" in FAULTS:
            raise RuntimeError("AclSetCompileopt failed, error code is 500001")
        vars(self)[name] = value


def _set_device(index):
    if f"dead{index}" in FAULTS:
        raise RuntimeError("error code is 507033: failed to start the device")
    _thread.device = index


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
    current_device=lambda: _thread.device,
    get_device_name=lambda index: os.environ.get("CARD_NAME", "Ascend910B3"),
    mem_get_info=lambda index: (state.free, 32 << 30),
    synchronize=_synchronize,
    matmul=_Hf32(False),
    conv=_Hf32(True),
    utils=SimpleNamespace(get_cann_version=lambda _: "8.5.0", is_support_inf_nan=lambda: "saturates" not in FAULTS),
)
torch.utils.rename_privateuse1_backend("npu")
torch.npu = npu
torch.Tensor.npu = lambda tensor: _transferred(tensor, NpuTensor)
_Card().__enter__()

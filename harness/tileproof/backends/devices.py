"""A torch device, with the guards that keep an NPU from quietly computing something else."""

import importlib
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from tileproof.backends.poison import poison_bits
from tileproof.errors import BackendUnavailable, BadInput, KernelError, Unsupported, first_line
from tileproof.kernel.soc import DEFAULT_SOC, Soc, find_soc
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FP64, Array, dtype
from tileproof.scalars.rounding import widen
from tileproof.scalars.tensors import import_torch, to_numpy, to_torch
from tileproof.spec.call import Call

_NO_FALLBACK = "TORCH_NPU_FALLBACK_CPU_DISABLE"
_FALLBACK_WARNING = r"(?s).*fall ?back to (run on the )?CPU"
# glibc hands a larger block back to the system as soon as it is freed.
_LARGEST_REUSED_BLOCK = 32 << 20
_WARM_UPS, _TIMED_LAUNCHES = 2, 7
_SET_UP_CANN = "install CANN and source its set_env.sh"


class Device:
    def __init__(self, name: str, soc: Soc | None) -> None:
        parsed = re.fullmatch(r"(cpu)|(npu|cuda)(?::(\d+))?|(\d+)", name.lower())
        if not parsed:
            raise BadInput(f"unknown device {name!r}; use cpu, cuda, npu, or cards' numbers such as 0, 0-7 or 0,2")
        self.kind = parsed[1] or parsed[2] or "npu"
        self.index = index = int(parsed[3] or parsed[4] or 0)
        self.name = "cpu" if self.kind == "cpu" else f"{self.kind}:{index}"
        self.soc = soc or DEFAULT_SOC
        self.model = "the CPU"
        self.versions: dict[str, str] = {}
        self.has_inf_nan = True
        self.last_seconds = 0.0
        self.torch = import_torch()
        if self.kind == "npu":
            self._open_npu(index, soc)
        elif self.kind == "cuda":
            self._select(index)

    def check_types(self, call: Call) -> None:
        if self.kind == "npu" and any(tensor.dtype is FP64 for tensor in (*call.inputs, *call.outputs)):
            raise Unsupported("an NPU has no fp64: torch_npu would compute in fp32 without saying so")
        for tensor in (*call.inputs, *call.outputs):
            if tensor.dtype.torch is None:
                raise Unsupported(f"torch has no type for {tensor.dtype}")

    def check_values(self, inputs: Sequence[Array]) -> None:
        for array in () if self.has_inf_nan else inputs:
            if dtype(array.dtype).is_float and not np.isfinite(widen(array)).all():
                raise Unsupported("the card is in saturation mode, which has no NaN or infinity")

    def upload(self, array: Array) -> Any:
        return to_torch(array).to(self.name)

    def made_here(self, result: Any) -> Any:
        where = result.device.type if isinstance(result, self.torch.Tensor) else "cpu"
        if where != self.kind:
            raise KernelError(f"the result is on {where}, so it was not made on {self.name}")
        return result

    def poison_free_memory(self, outputs: Sequence[TensorType], poison: int) -> None:
        """torch allocates its own results, from the blocks that were freed last: so free poisoned ones."""
        blocks = []
        for output in outputs:
            bits = output.dtype.bits
            if self.kind != "cpu" or output.size * output.dtype.size < _LARGEST_REUSED_BLOCK:
                signed = (poison_bits(output.dtype, poison) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
                kind = getattr(self.torch, f"int{bits}")
                blocks.append(self.torch.full(output.shape, signed, dtype=kind, device=self.name))

    def read_back(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        """Copies the device's inputs over the host's, so that a change to them shows."""
        if self.kind != "cpu":
            for tensor, array in zip(tensors, arrays, strict=True):
                array[...] = to_numpy(tensor)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Waits for the work started inside, since a device reports its errors late."""
        with warnings.catch_warnings():
            # The variable is read once, so it misses a torch_npu that was loaded before us; the warning doesn't.
            warnings.filterwarnings("error", _FALLBACK_WARNING)
            try:
                if self.kind != "cpu":
                    # A user's file may have chosen another device as it was imported.
                    getattr(self.torch, self.kind).set_device(self.index)
                self._synchronize()
                start = time.perf_counter()
                yield
                self._synchronize()
                self.last_seconds = time.perf_counter() - start
            except (RuntimeError, Warning) as error:
                if _NO_FALLBACK in str(error) or re.match(_FALLBACK_WARNING, str(error)):
                    raise Unsupported(f"torch_npu would run this on the CPU ({first_line(error)})") from None
                raise

    def time(self, launch: Callable[[], object]) -> float:
        """The median time that `launch` spends inside `running`, after warm-up."""
        seconds = []
        for _ in range(_WARM_UPS + _TIMED_LAUNCHES):
            launch()
            seconds.append(self.last_seconds)
        return float(np.median(seconds[_WARM_UPS:]))

    def _synchronize(self) -> None:
        if self.kind != "cpu":
            getattr(self.torch, self.kind).synchronize()

    def _select(self, index: int) -> None:
        module, count = getattr(self.torch, self.kind), device_count(self.kind)
        if index >= count:
            raise BackendUnavailable(f"there is no device {self.name}: torch sees {count} {self.kind} devices")
        try:
            module.set_device(index)
            self.model = module.get_device_name(index)
        except RuntimeError as error:
            raise BackendUnavailable(f"{self.name} does not start ({first_line(error)})") from None

    def _open_npu(self, index: int, asked: Soc | None) -> None:
        torch_npu = _import_torch_npu()
        self._select(index)
        try:
            self.soc = find_soc(self.model)
        except BadInput:
            if asked is None:
                raise BackendUnavailable(f"no memory sizes are known for {self.model}; name a --soc") from None
        if asked not in (None, self.soc):
            raise BadInput(f"--soc does not match the card, which is an {self.model}")
        self.torch.npu.matmul.allow_hf32 = False
        self.torch.npu.conv.allow_hf32 = False
        self.has_inf_nan = bool(torch_npu.npu.utils.is_support_inf_nan())
        self.versions = {"cann": str(torch_npu.npu.utils.get_cann_version("CANN"))}


def device_count(kind: str) -> int:
    """Those that torch sees, so those that ASCEND_RT_VISIBLE_DEVICES names. Counting starts none of them."""
    if kind == "npu":
        _import_torch_npu()
    module = getattr(import_torch(), kind)
    return int(module.device_count()) if module.is_available() else 0


def _import_torch_npu() -> Any:
    if "torch_npu" not in sys.modules and find_spec("torch_npu") is None:
        raise BackendUnavailable(
            "an NPU needs torch_npu, which is not installed; install the torch-npu that matches "
            f"torch {import_torch().__version__}, or use --backend sim"
        )
    import_torch()
    os.environ[_NO_FALLBACK] = "1"
    try:
        return importlib.import_module("torch_npu")
    except Exception as error:
        raise BackendUnavailable(
            f"torch_npu is installed but does not load ({first_line(error).rstrip('.')}); "
            f"{_SET_UP_CANN}, or use --backend sim"
        ) from None

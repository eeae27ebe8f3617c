"""torch's own operator, on an NPU, a GPU or the CPU."""

import re
from collections.abc import Sequence
from typing import Any

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.devices import Device
from tileproof.backends.own import own_launcher
from tileproof.backends.poison import FIRST_POISON
from tileproof.errors import Unsupported, first_line
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import to_numpy, to_torch
from tileproof.spec.call import Call


class TorchOperator(Backend):
    name = "torch"

    def __init__(self, device: str, soc: Soc | None) -> None:
        self._device = Device(device, soc)
        self.device, self.soc = self._device.name, self._device.soc

    @property
    def description(self) -> str:
        return f"torch on {self._device.model}"

    def measure(self, call: Call, tiling: Tiling, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        return {"kernel_seconds": self._device.time(lambda: kernel(inputs, FIRST_POISON))}

    def take_thread(self) -> None:
        self._device.take_thread()

    def versions(self) -> dict[str, str]:
        return self._device.versions

    def program(self, call: Call, tiling: Tiling) -> None:
        return None

    def prepare(self, call: Call, tiling: Tiling) -> Kernel:
        form, device = call.spec.torch, self._device
        if own := call.spec.own_kernel:
            if own.on_pypto:
                raise Unsupported(f"{own.name} is a PyPTO kernel; use --backend pypto or pypto-cpu")
            return own_launcher(own, call, tiling, device)
        if form is None:
            raise Unsupported(f"the spec of {call.spec.name} has no torch form")
        device.check_types(call)

        def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
            device.check_values(inputs)
            tensors = [device.upload(array) for array in inputs]
            device.poison_free_memory(call.outputs, poison)
            try:
                with device.running(call):
                    returned = form(*torch_arguments(call, tensors, device.name), **call.attributes)
            except (NotImplementedError, RuntimeError) as error:
                if re.search("not implemented for|is not supported|not support", str(error), re.IGNORECASE):
                    raise Unsupported(f"torch has no such kernel ({first_line(error)})") from None
                raise
            results = returned if isinstance(returned, tuple) else (returned,)
            device.read_back(tensors, inputs)
            return [to_numpy(device.made_here(result)) for result in results]

        return kernel


def torch_arguments(call: Call, tensors: Sequence[Any], device: str) -> list[Any]:
    """An Element becomes a Python number; where no tensor tells the device and type, a tensor of its own."""
    if tensors:
        return call.arguments(tensors, lambda scalar: scalar.value)
    return call.arguments([], lambda scalar: to_torch(scalar.as_operand(call.compute)).to(device))

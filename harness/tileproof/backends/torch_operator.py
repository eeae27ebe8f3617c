"""torch's own operator, on an NPU, a GPU or the CPU."""

import re
from collections.abc import Sequence
from typing import Any

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.devices import Device
from tileproof.backends.poison import poison_bits
from tileproof.errors import KernelError, Unsupported, first_line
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
        return f"torch's own operators on {self._device.model}"

    def versions(self) -> dict[str, str]:
        return self._device.versions

    def program(self, call: Call, tiling: Tiling) -> None:
        return None

    def prepare(self, call: Call, tiling: Tiling) -> Kernel:
        form, device = call.spec.torch, self._device
        if form is None:
            raise Unsupported(f"the spec of {call.spec.name} has no torch form")
        device.check_types(call)
        for tensor in (*call.inputs, *call.outputs):
            if tensor.dtype.torch is None:
                raise Unsupported(f"torch has no type for {tensor.dtype}")

        def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
            tensors = [device.upload(array) for array in inputs]
            self._poison_free_memory(call, poison)
            try:
                with device.running():
                    returned = form(*torch_arguments(call, tensors, device.name), **call.attributes)
            except (NotImplementedError, RuntimeError) as error:
                if re.search("not implemented for|is not supported|not support", str(error), re.IGNORECASE):
                    raise Unsupported(f"torch has no such kernel ({first_line(error)})") from None
                raise
            results = returned if isinstance(returned, tuple) else (returned,)
            for result in results:
                if result.device.type != device.kind:
                    raise KernelError(f"the result is on {result.device}, so it was not made on {device.name}")
            device.read_back(tensors, inputs)
            return [to_numpy(result) for result in results]

        return kernel

    def _poison_free_memory(self, call: Call, poison: int) -> None:
        """torch allocates its own results, from the blocks that were freed last: so free poisoned ones."""
        torch = self._device.torch
        blocks: list[Any] = []
        for output in call.outputs:
            bits = output.dtype.bits
            signed = (poison_bits(output.dtype, poison) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
            blocks.append(torch.full(output.shape, signed, dtype=getattr(torch, f"int{bits}"), device=self.device))


def torch_arguments(call: Call, tensors: Sequence[Any], device: str) -> list[Any]:
    """An Element becomes a Python number; where no tensor tells the device and type, a tensor of its own."""
    if tensors:
        return call.arguments(tensors, lambda scalar: scalar.value)
    return call.arguments([], lambda scalar: to_torch(scalar.as_operand(call.compute)).to(device))

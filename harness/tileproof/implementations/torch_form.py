"""torch's built-in operator, as the `torch` field of a spec calls it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.choose import open_backend
from tileproof.backends.on_device import Launcher, launch_on
from tileproof.backends.poison import FIRST_POISON
from tileproof.errors import Unsupported, first_line
from tileproof.implementations.base import Implementation, source_of
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import to_torch
from tileproof.spec.call import Call
from tileproof.spec.spec import Spec


class TorchForm(Implementation):
    backends = ("torch",)

    @staticmethod
    def applies(spec: Spec, backend: str | None) -> bool:
        return spec.user_kernel is None and backend == "torch"

    def prepare(self, call: Call, tiling: Tiling, backend: Backend) -> Kernel:
        form, device = self.spec.torch, backend.torch_device
        if form is None or device is None:
            raise Unsupported(f"the spec of {self.spec.name} has no torch form")
        device.check_types(call)

        def run(tensors: Sequence[Any]) -> Any:
            return form(*torch_arguments(call, tensors, device.name), **call.attributes)

        launcher = Launcher(f"{self.spec.name}'s torch form", run, _explained, guarded=False)
        return partial(launch_on, device, launcher, call)

    def source(self, call: Call, tiling: Tiling, backend: Backend) -> str:
        return source_of(self.spec.torch)


def torch_on_the_cpu(call: Call, inputs: Sequence[Array]) -> list[Array] | None:
    """Returns the outputs of the spec's `torch` function on the CPU, or None if it has none for this call."""
    with suppress(Unsupported):
        kernel = TorchForm(call.spec).prepare(call, Tiling(), open_backend("torch", "cpu"))
        return kernel([x.copy() for x in inputs], FIRST_POISON)
    return None


def _explained(error: Exception) -> Exception:
    if isinstance(error, RuntimeError) and re.search("(?i)not implemented for|not support", str(error)):
        return Unsupported(f"torch has no such kernel ({first_line(error)})")
    return error


def torch_arguments(call: Call, tensors: Sequence[Any], device: str) -> list[Any]:
    """Returns the operands for a torch function. Scalars become Python numbers, or 0-d tensors if all are scalars."""
    if tensors:
        return call.arguments(tensors, lambda scalar: scalar.value)
    return call.arguments([], lambda scalar: to_torch(scalar.as_operand(call.compute)).to(device))

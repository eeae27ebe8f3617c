"""The interface of a back end: a place where kernels run."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tileproof.backends.devices import Device
from tileproof.backends.poison import FIRST_POISON
from tileproof.errors import Unsupported
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call
from tileproof.targets.base import Target
from tileproof.targets.pypto.target import PYPTO

# It takes the inputs, and the number of the poison that the outputs are filled with first. It returns the outputs.
# Any change that it makes to its inputs, on any device, must show in the arrays that were passed.
Kernel: TypeAlias = Callable[[Sequence[Array], int], list[Array]]


class Backend:
    """`description` says what runs and where. It must never read like an NPU where there is none."""

    name: str
    description: str
    soc: Soc
    target: Target = PYPTO
    torch_device: Device | None = None  # The device on which it can call a function with torch tensors.
    may_change_inputs = True
    needs_renewal = False  # This process holds so much of the card's memory that a new one should take over.

    @property
    def device(self) -> str:
        return self.torch_device.name if self.torch_device else "cpu"

    def load_compiler(self) -> None:
        """Loads what generated kernels need, so that a run of them is refused at once if that fails."""

    def compile(self, call: Call, tiling: Tiling) -> Kernel:
        """Returns the kernel that runs the call's tile program. This or that kernel may raise Unsupported."""
        raise Unsupported(f"the back end {self.name} runs no generated kernels")

    def wrap(self, call: Call, tiling: Tiling, kernel: Kernel) -> Kernel:
        """Returns a kernel that calls Python code on `torch_device`, with what this back end needs around that."""
        return kernel

    def time(self, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        """Returns `kernel_seconds`, if the kernel runs on a device that can be timed."""
        device = self.torch_device
        return {"kernel_seconds": device.time(lambda: kernel(inputs, FIRST_POISON))} if device else {}

    def model(self, call: Call, tiling: Tiling, inputs: Sequence[Array]) -> dict[str, float]:
        """Returns `modelled_cycles` for the call's tile program, if this back end has a cost model."""
        return {}

"""What the two PyPTO back ends share: a generated kernel is loaded from its source, and launched like any other."""

import importlib
import runpy
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.devices import Device
from tileproof.backends.on_device import Launcher, launch_on
from tileproof.backends.pypto.workspace import logged_errors, new_workspace
from tileproof.backends.sim.machine import Batch, simulate
from tileproof.errors import BackendUnavailable, KernelError, Unsupported, first_line
from tileproof.kernel.program import Apply, Node, Program, Store
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call
from tileproof.spec.importing import without_pyptos_logging
from tileproof.targets.base import Generated
from tileproof.targets.pypto.limits import check_shapes, is_finite, why_not_finite
from tileproof.targets.pypto.spellings import spelling

# This attribute is set on the module `pypto` if it was imported with CANN hidden, and so can't use a card.
WITHOUT_CANN = "_tileproof_without_cann"


class PyptoBackend(Backend):
    torch_device: Device

    def __init__(self, device: str, soc: Soc | None) -> None:
        self.torch_device, self.folder = Device(device, soc), new_workspace()
        self.soc = self.torch_device.soc
        self._modules: dict[str, dict[str, Any]] = {}

    def isolated(self, kernel: Kernel, key: Hashable) -> Kernel:
        """Returns the kernel, wrapped in what PyPTO needs for each launch. Equal keys mean the same compiled code."""
        raise NotImplementedError

    def wrap(self, call: Call, tiling: Tiling, kernel: Kernel) -> Kernel:
        check_shapes(call)
        return self.isolated(kernel, (call.spec, str(call), str(tiling)))  # jit may compile again for any of these.

    def compile(self, call: Call, tiling: Tiling) -> Kernel:
        return self.kernel_of(call, self.target.generate(call, self.soc, tiling))

    def kernel_of(self, call: Call, generated: Generated) -> Kernel:
        self.torch_device.check_types(call)
        isolated = self.isolated(self.launching(call, generated), generated.source)

        def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
            check_values(generated.program, inputs)
            return isolated(inputs, poison)

        return kernel

    def launching(self, call: Call, generated: Generated) -> Kernel:
        """Returns a kernel that calls the generated launcher in this process."""

        def run(tensors: Sequence[Any]) -> None:
            self.load(generated)[generated.launcher](*tensors)

        def explain(error: Exception) -> Exception:
            return KernelError(f"{first_line(error)} {logged_errors(sorted(self.folder.rglob('*.log')))}".strip())

        launcher = Launcher(generated.launcher, run, explain, takes_outputs=True)
        return partial(launch_on, self.torch_device, launcher, call)

    def load(self, generated: Generated) -> dict[str, Any]:
        """Runs the generated source and returns its globals. The source is saved first, since jit reads the file."""
        if generated.source not in self._modules:
            path = self.folder / f"kernel{len(self._modules)}.py"
            path.write_text(generated.source, encoding="utf-8")
            self._modules[generated.source] = runpy.run_path(str(path))
        return self._modules[generated.source]


def import_pypto() -> None:
    try:
        with without_pyptos_logging():
            importlib.import_module("pypto")
    except ModuleNotFoundError as error:
        raise BackendUnavailable(f"{error.name} is not installed; install tileproof's `pypto` extra") from None
    except Exception as error:
        raise BackendUnavailable(f"pypto is installed but does not load ({first_line(error)})") from None


def check_values(program: Program, inputs: Sequence[Array]) -> None:
    """Raises Unsupported if, on these inputs, a PyPTO operation would get values that PyPTO's docs exclude."""
    added_to: list[int] = []

    class Watching(Batch):
        def compute(self, node: Node, args: list[Array]) -> Array:
            excludes = isinstance(node, Apply) and spelling(node.primitive).finite_second
            if excludes and not is_finite(self.valid_lanes(args[1], node.args[1].shape)):
                raise Unsupported(why_not_finite(node))
            return super().compute(node, args)

        def copy_out(self, store: Store, *blocks: Array) -> None:
            if store.combine and self.lanes[-1].start == 0:
                added_to.extend(blocks[0].reshape(-1).tolist())
            super().copy_out(store, *blocks)

    if not all(map(is_finite, inputs)) or any(store.combine for stage in program.steps for store in stage.stores):
        outputs = [np.zeros(buffer.shape, buffer.dtype.numpy) for buffer in program.located("output")]
        simulate(program, inputs, outputs, Watching)
    if len(set(added_to)) < len(added_to):
        raise Unsupported("PyPTO's docs leave index_put_ undefined where an index repeats")

"""The generated kernel on an Ascend card, through PyPTO's public API alone."""

import importlib
import os
import runpy
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.devices import Device
from tileproof.backends.poison import poisoned
from tileproof.backends.pypto.limits import check_values
from tileproof.backends.pypto.source import Generated, generate
from tileproof.backends.pypto.workspace import logged_errors, new_workspace, output_variables
from tileproof.errors import BackendUnavailable, BadInput, KernelError, first_line
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import to_numpy, to_torch
from tileproof.spec.call import Call


class PyptoCard(Backend):
    name = "pypto"

    def __init__(self, device: str, soc: Soc | None) -> None:
        if device.lower().startswith(("cpu", "cuda")):
            raise BadInput(f"pypto runs on an NPU, not on {device!r}; for the CPU use the pypto-cpu back end")
        self._device = Device(device, soc)
        self.device, self.soc = self._device.name, self._device.soc
        # Without this variable, PyPTO's jit chooses its cost model, which writes no outputs.
        if not os.environ.get("ASCEND_HOME_PATH"):
            raise BackendUnavailable("ASCEND_HOME_PATH is not set; source CANN's set_env.sh first")
        if find_spec("pypto") is None:
            raise BackendUnavailable("pypto is not installed; install tileproof's `pypto` extra")
        self._folder = new_workspace()
        for name, value in output_variables(self._folder).items():
            os.environ.setdefault(name, value)
        try:
            importlib.import_module("pypto")
        except Exception as error:
            raise BackendUnavailable(f"pypto is installed but does not load ({first_line(error)})") from None
        self._launchers: dict[str, Callable[..., Any]] = {}

    @property
    def description(self) -> str:
        return f"generated PyPTO kernels on {self._device.model}"

    def versions(self) -> dict[str, str]:
        return self._device.versions

    def prepare(self, call: Call, tiling: Tiling) -> Kernel:
        device = self._device
        device.check_types(call)
        generated = generate(call, self.soc, tiling)

        def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
            check_values(generated.program, inputs)
            tensors = [device.upload(array) for array in inputs]
            outputs = [to_torch(poisoned(out.shape, out.dtype, poison)).to(device.name) for out in call.outputs]
            try:
                with device.running():
                    self._launcher(generated)(*tensors, *outputs)
            except RuntimeError as error:
                raise KernelError(
                    f"{first_line(error)} {logged_errors(sorted(self._folder.rglob('*.log')))}".strip()
                ) from None
            device.read_back(tensors, inputs)
            return [to_numpy(output) for output in outputs]

        return kernel

    def _launcher(self, generated: Generated) -> Callable[..., Any]:
        """Cases that differ only in their data share one compiled kernel."""
        if generated.source not in self._launchers:
            # jit parses a function's source, so it must lie in a file.
            path = self._folder / f"kernel{len(self._launchers)}.py"
            path.write_text(generated.source, encoding="utf-8")
            self._launchers[generated.source] = runpy.run_path(str(path))[generated.launcher]
        return self._launchers[generated.source]

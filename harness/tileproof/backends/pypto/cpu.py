"""The generated kernel through PyPTO's own passes and interpreter, on the CPU."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.devices import Device
from tileproof.backends.own import own_launcher
from tileproof.backends.poison import FIRST_POISON, poisoned
from tileproof.backends.pypto.calculator import calculator
from tileproof.backends.pypto.dumps import Dumps, dump_bytes
from tileproof.backends.pypto.limits import check_values
from tileproof.backends.pypto.own_on_cpu import interpreted
from tileproof.backends.pypto.source import Generated, generate
from tileproof.backends.pypto.workspace import logged_errors, new_workspace, output_variables
from tileproof.errors import BackendUnavailable, KernelError, Unsupported
from tileproof.kernel.soc import DEFAULT_SOC, Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array, dtype
from tileproof.scalars.tensors import AUTOLOAD
from tileproof.spec.call import Call
from tileproof.spec.fitting import check_pypto_shapes

PYPTO_VERSION = "0.2.0"
MOST_DUMP_BYTES = 2**30


class PyptoCpu(Backend):
    name = "pypto-cpu"

    def __init__(self, soc: Soc | None = None) -> None:
        self.soc = soc or DEFAULT_SOC
        try:
            installed = metadata.version("pypto")
        except metadata.PackageNotFoundError:
            installed = "not"
        if installed != PYPTO_VERSION:
            raise BackendUnavailable(
                f"pypto-cpu is tied to pypto {PYPTO_VERSION}, whose private names it uses, and pypto is "
                f"{installed} installed; run `pip install pypto=={PYPTO_VERSION}`"
            )
        if self.soc is not DEFAULT_SOC:
            raise BackendUnavailable(f"without a card, PyPTO {PYPTO_VERSION} compiles for {DEFAULT_SOC.name} alone")
        self._folder, self._calculator = new_workspace(), calculator()
        self._server: subprocess.Popen[str] | None = None

    @property
    def description(self) -> str:
        return f"kernels through PyPTO {PYPTO_VERSION}'s passes and interpreter, on the CPU"

    def load_compiler(self) -> None:
        self._start()

    def prepare(self, call: Call, tiling: Tiling) -> Kernel:
        if own := call.spec.own_kernel:
            check_pypto_shapes(call)
            return interpreted(own_launcher(own, call, tiling, Device("cpu", self.soc)), self._folder, self._calculator)
        generated = generate(call, self.soc, tiling)
        size = dump_bytes(generated.program)
        if size > MOST_DUMP_BYTES:
            raise Unsupported(
                f"PyPTO's interpreter would dump {size >> 20:,} MiB, and the limit is {MOST_DUMP_BYTES >> 20:,}; "
                "larger views dump less"
            )

        def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
            check_values(generated.program, inputs)
            outputs = [poisoned(output.shape, output.dtype, poison) for output in call.outputs]
            first_output = len(inputs) + len(generated.program.located("constant"))
            with self.interpreted(generated, [*inputs, *outputs]) as folder:
                dumps = Dumps(folder)
                for at, array in enumerate(inputs):
                    dumps.read_input(at, array)
                for at, array in enumerate(outputs, first_output):
                    dumps.read_output(at, array)
            return outputs

        return kernel

    def measure(self, call: Call, tiling: Tiling, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        """The cycles of a generated kernel, from PyPTO's cost model, where it writes a report."""
        if call.spec.own_kernel:
            return {}
        arrays = [*inputs, *(poisoned(output.shape, output.dtype, FIRST_POISON) for output in call.outputs)]
        with (
            suppress(KernelError),
            self.interpreted(generate(call, self.soc, tiling), arrays, cost_model=True) as folder,
        ):
            for report in folder.rglob("*simulate.stat.report.txt"):
                if found := re.search(r"^Total Cycles\.*:\s*(\d+)", report.read_text(), re.MULTILINE):
                    return {"modelled_cycles": int(found[1])}
        return {}

    @contextmanager
    def interpreted(self, generated: Generated, arrays: Sequence[Array], cost_model: bool = False) -> Iterator[Path]:
        """Runs the kernel, and gives the folder of PyPTO's output, which is removed afterwards."""
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            (folder / "kernel.py").write_text(generated.source, encoding="utf-8")
            for at, array in enumerate(arrays):
                array.tofile(folder / f"{at}.bin")
            tensors = [(dtype(array.dtype).torch, array.shape) for array in arrays]
            job = {
                "kernel": generated.kernel,
                "launcher": generated.launcher,
                "tensors": tensors,
                "cost_model": cost_model,
            }
            (folder / "job.json").write_text(json.dumps(job))
            (folder / "environment.json").write_text(json.dumps(output_variables(folder)))
            status = self._ask(folder)
            try:
                if status:
                    raise KernelError(f"PyPTO stopped: {_cause(folder, status)}")
                yield folder / "output"
            except KernelError as error:
                raise KernelError(f"{error}. {logged_errors([folder / 'printed.txt'])}".strip()) from None

    def _start(self) -> subprocess.Popen[str]:
        if self._server is None or self._server.poll() is not None:
            environment = {**os.environ, **output_variables(self._folder), AUTOLOAD: "0"}
            environment["ASCEND_SLOG_PRINT_TO_STDOUT"] = "1"  # so that each job has its own log
            environment.pop("ASCEND_HOME_PATH", None)
            command = [sys.executable, "-P", str(Path(__file__).with_name("interpreter.py")), str(self._calculator)]
            log = self._folder / "server.log"
            with log.open("w") as errors:
                pipe = subprocess.PIPE
                self._server = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=environment, cwd=self._folder
                )
            if self._reply(self._server) != "ready":
                cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise BackendUnavailable(f"pypto does not load ({cause})")
        return self._server

    def _ask(self, folder: Path) -> int:
        server = self._start()
        try:
            print(json.dumps(str(folder)), file=server.stdin, flush=True)
            return int(self._reply(server))
        except BaseException:
            server.kill()  # else its late reply would answer the next job
            server.wait()
            raise

    @staticmethod
    def _reply(server: subprocess.Popen[str]) -> str:
        assert server.stdout is not None
        return server.stdout.readline().strip()


def _cause(folder: Path, status: int) -> str:
    """The exception that reached Python, else what PyPTO printed as it ended, less its stack traces."""
    raised = folder / "error.txt"
    text = (raised if raised.exists() else folder / "printed.txt").read_text(errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip() and not re.match(r"lib\w|location:", line)]
    return " ".join(lines[:2])[:600] or f"its process ended with status {status}"

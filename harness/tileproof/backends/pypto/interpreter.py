"""A server that runs jit kernels through PyPTO 0.2.0's passes and interpreter.

This is the only module that runs kernels through PyPTO's private names. It runs as a script, and reads the folder
of one job from each line of its input. A failed pass leaves a process unusable, so each job gets a fork; the
server itself never computes, since a fork hangs once torch has started its threads.
"""

import ctypes
import json
import os
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1


# A bug report carries the source of the next two functions, so they use nothing else of this module.
def use_interpreter(pypto: "Any", kernel: "Any") -> None:
    """Makes a jit kernel run on PyPTO 0.2.0's interpreter, which dumps its results."""
    kernel._runtime_options["run_mode"] = pypto.RunMode.SIM.value
    kernel._verify_options = {"enable_pass_verify": True, "pass_verify_pass_filter": ["InferDynShape"]}
    kernel._host_options = {"compile_stage": pypto.CompStage.CODEGEN_INSTRUCTION}
    kernel._run_with_cpu = lambda *_: None
    # An argument is dumped only if it has a golden. What the goldens hold does not matter.
    kernel._setup_verify_data = lambda arguments: pypto.set_verify_golden_data(arguments, arguments)


def interpret_once(pypto: "Any", torch: "Any", kernel: "Any", launcher: "Any", inputs: "Any", outputs: "Any") -> "Any":
    """Builds PyPTO's calculator, which takes a minute, and returns the last dumps from after tiling."""
    import pathlib

    pypto._utils.BuildOnlineManager().build_and_load_calculator()
    use_interpreter(pypto, kernel)
    launcher(*inputs, *outputs)
    dumps = pathlib.Path(pypto.pypto_impl.LogTopFolder()).glob("verify_*/Pass_*/tensor~*.data")
    last = sorted((path for path in dumps if "~golden~" not in path.name), key=lambda path: path.stem[-16:])
    pairs = zip(last[-len(outputs) :], outputs, strict=True)
    return [torch.frombuffer(bytearray(path.read_bytes()), dtype=output.dtype) for path, output in pairs]


def use_the_card(pypto: Any, kernel: Any) -> None:
    """A jit kernel that declares PyPTO's cost model would write no outputs."""
    if hasattr(kernel, "_runtime_options"):
        kernel._runtime_options["run_mode"] = pypto.RunMode.NPU.value


def after_each_launch(pypto: Any, then: Callable[[list[Any]], None]) -> None:
    """Makes every jit kernel of this process run on the interpreter, and then calls `then` with its tensors."""
    wrapper = pypto.frontend.parser.entry.JitCallableWrapper
    launch = wrapper.__call__

    def interpreting(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        use_interpreter(pypto, kernel)
        launch(kernel, *arguments, **keywords)
        then(list(arguments[: len(kernel._cached_signature[0])]))

    wrapper.__call__ = interpreting


def print_into(file: Path) -> None:
    """From now on, and from PyPTO's C++ too."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def interpret(folder: Path, pypto: Any, torch: Any) -> None:
    job = json.loads((folder / "job.json").read_text())
    module = runpy.run_path(str(folder / "kernel.py"))
    tensors = [
        torch.frombuffer(bytearray((folder / f"{at}.bin").read_bytes()), dtype=getattr(torch, kind)).view(shape)
        for at, (kind, shape) in enumerate(job["tensors"])
    ]
    if not job["cost_model"]:  # which is what jit runs by itself where there is no CANN
        use_interpreter(pypto, module[job["kernel"]])
    module[job["launcher"]](*tensors)


def serve(calculator: str) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import pypto
    import torch

    ctypes.CDLL(calculator, mode=ctypes.RTLD_GLOBAL)
    print("ready", file=replies)
    for line in sys.stdin:
        folder = Path(json.loads(line))
        child = os.fork()
        if child:
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)
            continue
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        status = 1
        try:
            print_into(folder / "printed.txt")
            os.environ.update(json.loads((folder / "environment.json").read_text()))
            interpret(folder, pypto, torch)
            status = 0
        except BaseException as error:
            (folder / "error.txt").write_text(f"{type(error).__name__}: {error}")
        finally:
            libc.fflush(None)  # PyPTO never closes its tables of dumps
            os._exit(status)


if __name__ == "__main__":
    serve(sys.argv[1])

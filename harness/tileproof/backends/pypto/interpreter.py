"""Running jit kernels on PyPTO 0.2.0's interpreter. Only this module runs them through PyPTO's private names."""

from collections.abc import Callable
from typing import Any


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
    """Runs `launcher` on PyPTO's interpreter and returns the tiled outputs. Building its library takes a minute."""
    import pathlib

    pypto._utils.BuildOnlineManager().build_and_load_calculator()
    use_interpreter(pypto, kernel)
    launcher(*inputs, *outputs)
    dumps = pathlib.Path(pypto.pypto_impl.LogTopFolder()).glob("verify_*/Pass_*/tensor~*.data")
    last = sorted((path for path in dumps if "~golden~" not in path.name), key=lambda path: path.stem[-16:])
    pairs = zip(last[-len(outputs) :], outputs, strict=True)
    return [torch.frombuffer(bytearray(path.read_bytes()), dtype=output.dtype) for path, output in pairs]


def use_the_card(pypto: Any, kernel: Any) -> None:
    """Makes a jit kernel run on the NPU, even if it asks for PyPTO's cost model, which writes no outputs."""
    if hasattr(kernel, "_runtime_options"):
        kernel._runtime_options["run_mode"] = pypto.RunMode.NPU.value


def after_each_launch(pypto: Any, then: Callable[[list[Any]], None]) -> None:
    """Makes every jit kernel in this process run on the interpreter, and call `then` with its tensors afterwards."""
    wrapper = pypto.frontend.parser.entry.JitCallableWrapper
    launch = wrapper.__call__

    def interpreting(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        use_interpreter(pypto, kernel)
        launch(kernel, *arguments, **keywords)
        then(list(arguments[: len(kernel._cached_signature[0])]))

    wrapper.__call__ = interpreting

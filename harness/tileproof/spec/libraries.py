"""Finding out whether a reference function is written for numpy or for torch, and the types of its results."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FLOATS, Array, DType, as_dtype
from tileproof.trace.references import TorchReference, trace_of
from tileproof.trace.runs import Run


def in_its_library(
    name: str,
    function: Callable[..., Any],
    trial: Sequence[Array],
    attributes: Mapping[str, Any],
    numbers: tuple[int, ...],
    dtype: DType,
) -> tuple[Callable[..., Any], list[str]]:
    """Returns `function`, wrapped to take numpy arrays if it is written for torch, and the names of its results.

    It runs the function on the inputs in `trial` with both libraries. If they agree, it uses torch, whose dtypes show
    where the reference rounds. `numbers` are the positions of the scalar operands.
    """
    named, on_torch = libraries_named(function), TorchReference(function, numbers)
    with_numpy = None if _is_module(function) else _attempt(function, trial, attributes)
    if with_numpy and "numpy" in named:
        return function, []
    with_torch = _attempt(on_torch, trial, attributes)
    if not with_torch:  # If neither runs, the first case shows the error of the likelier one.
        return function if with_numpy or named == {"numpy"} else on_torch, []
    if not with_numpy or named == {"torch"}:
        return on_torch, with_torch[0].output_names
    pairs = list(zip(with_numpy[1], with_torch[1], strict=False))
    if len(with_numpy[1]) == len(with_torch[1]) and all(_agree(*pair) for pair in pairs):
        same_types = _types(*with_numpy, dtype) == _types(*with_torch, dtype)
        return (on_torch, with_torch[0].output_names) if same_types else (function, [])
    imported = _libraries_among(getattr(function, "__globals__", {}).values())
    if imported == {"numpy", "torch"}:
        raise BadInput(
            f"{name}: its reference gives other results on numpy arrays than on torch tensors; say which it takes, "
            "by annotating a parameter as np.ndarray or as torch.Tensor"
        )
    return (on_torch, with_torch[0].output_names) if imported == {"torch"} else (function, [])


def result_types(
    reference: Callable[..., Any], trial: Sequence[Array], attributes: Mapping[str, Any], dtype: DType
) -> list[TensorType]:
    run = Run(trace_of(reference, trial, attributes))
    return _types(run, run.results(), dtype)


def weight_types(function: Any) -> list[DType]:
    """Returns a list with the narrowest float dtype of a torch module's parameters. It is empty for a function."""
    found = {as_dtype(each.dtype) for each in function.parameters()} if _is_module(function) else set()
    return sorted(found & set(FLOATS), key=lambda dtype: dtype.bits)[:1]


def libraries_named(function: Callable[..., Any]) -> set[str]:
    """Returns which of "numpy" and "torch" the function refers to, in its annotations or else in its body."""
    if _is_module(function):
        return {"torch"}
    if not inspect.isfunction(function):
        return _libraries_among([function])
    if function.__module__ == TorchReference.__module__:  # tp.on_torch takes numpy arrays.
        return {"numpy"}
    annotations = " ".join(map(str, function.__annotations__.values())).lower()
    annotated = {library for library, word in (("numpy", "ndarray"), ("torch", "tensor")) if word in annotations}
    named = inspect.getclosurevars(function)
    return annotated or _libraries_among([*named.globals.values(), *named.nonlocals.values()])


def _libraries_among(values: Iterable[Any]) -> set[str]:
    homes = (each.__name__ if inspect.ismodule(each) else getattr(each, "__module__", "") for each in values)
    return {str(home).partition(".")[0] for home in homes} & {"numpy", "torch"}


def _is_module(function: Any) -> bool:
    return any(base.__module__.startswith("torch.nn.") for base in type(function).__mro__)


def _attempt(reference: Any, trial: Sequence[Array], attributes: Mapping[str, Any]) -> tuple[Run, list[Array]] | None:
    run = Run(trace_of(reference, trial, attributes))
    try:
        return run, run.results()
    except Exception:
        return None


def _types(run: Run, results: Sequence[Array], dtype: DType) -> list[TensorType]:
    """Returns the type of each result. A numpy reference computes in fp64, so its float results are given `dtype`."""
    dtypes = run.output_types or [dtype if as_dtype(x.dtype).is_float else as_dtype(x.dtype) for x in results]
    return [TensorType(x.shape, each) for x, each in zip(results, dtypes, strict=True)]


def _agree(one: Array, other: Array) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-9, atol=1e-12, equal_nan=True)

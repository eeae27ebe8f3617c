"""Using a plain function or torch module as the reference, in place of an operator's name or spec."""

import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.budget.base import Task
from tileproof.budget.traced.budget import Traced
from tileproof.budget.traced.trials import Recording
from tileproof.errors import running_spec_code
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FP32, FP64, Array, DType, as_dtype
from tileproof.scalars.tensors import is_tensor, to_numpy
from tileproof.spec.call import Call
from tileproof.spec.from_inputs import argument_names
from tileproof.spec.libraries import libraries_named
from tileproof.spec.spec import Operand, Spec
from tileproof.trace.numpy_calls import run_numpy
from tileproof.trace.references import as_tensor, run_torch, trace_of
from tileproof.trace.runs import Run, Trace


class _Bound:
    """A reference function with its arguments. Every tensor among them, even a nested one, is an operand."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.arguments = function, (list(args), dict(kwargs))
        found = [pair for name, each in _by_name(function, args, kwargs) for pair in _tensors_in(each, name)]
        self.names, self.originals = [name for name, _ in found], [tensor for _, tensor in found]
        self.inputs = list(map(to_numpy, self.originals))
        on_arrays = all(isinstance(each, np.ndarray) for each in self.originals)
        is_wrapped = getattr(function, "__module__", "") == as_tensor.__module__  # It is from tp.on_torch.
        self.on_torch = not is_wrapped and (not on_arrays or libraries_named(function) == {"torch"})

    def __call__(self, *operands: Array) -> tuple[Array, ...]:
        return tuple(Run(trace_of(self, operands, {})).results())

    def run_in(self, run: Run, operands: Sequence[Array], attributes: Mapping[str, Any]) -> list[Array]:
        if not self.on_torch:
            return run_numpy(self._call_on, run, operands, {})
        # The user's original tensors keep their strides, and whether they need gradients.
        rows = zip(operands, self.inputs, self.originals, strict=True)
        given = [as_tensor(original if x is known else x) for x, known, original in rows]
        return run_torch(run, self.function, *_with_tensors(self.arguments, iter(given)))

    def _call_on(self, *operands: Array) -> Any:
        args, kwargs = _with_tensors(self.arguments, iter(operands))
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Begun(Traced):
    """A traced error budget that reuses `exact_run`, the reference's first run, when the inputs are the same."""

    exact_run: Recording
    inputs: Sequence[Array]

    def record(self, task: Task) -> Recording:
        trace = task.trace()
        return self.exact_run if trace.has_operands(self.inputs) else Recording(trace)


def bind_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Call, list[Array], list[Any]]:
    """Returns a call with `function` as its reference, its inputs as numpy arrays, and the original input tensors."""
    bound, name = _Bound(function, args, kwargs), name_of(function)
    types = [TensorType(x.shape, as_dtype(x.dtype)) for x in bound.inputs]
    trace: Trace = trace_of(bound, bound.inputs, {}, [each.dtype for each in types])
    with running_spec_code(name if name == "reference" else f"the reference {name}"):
        exact = Recording(trace)
    floats = [each.dtype for each in types if each.dtype.is_float]
    dtype = trace.narrow or (trace.work if floats or not types else types[0].dtype)
    # A numpy reference computes in fp64, and its results are to have the type of its operands.
    dtypes = exact.output_types or [_of_result(as_dtype(x.dtype), floats) for x in exact.golden]
    outputs = tuple(TensorType(x.shape, each) for x, each in zip(exact.golden, dtypes, strict=True))
    declared = tuple(Operand(each) for each in bound.names)
    budget = Begun(exact, bound.inputs)
    spec = Spec(
        name=name,
        operands=declared,
        reference=bound,
        samples=lambda _: (),
        budget=budget,
        output_names=exact.output_names,
    )
    call = Call(spec, dtype, trace.work, declared, tuple(types), {}, outputs)
    return call, bound.inputs, bound.originals


def name_of(function: Any) -> str:
    return _identifier(getattr(function, "__name__", type(function).__name__).replace("<lambda>", "reference"))


def _identifier(text: str) -> str:
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    if name.isidentifier() and not keyword.iskeyword(name):
        return name
    return f"{name}_" if name[:1].isalpha() else f"_{name}"


def _of_result(dtype: DType, floats: Sequence[DType]) -> DType:
    return (floats or [FP32])[0] if dtype is FP64 else dtype


def _by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [*zip(argument_names(function, len(args)), args, strict=True), *kwargs.items()]


def _is_operand(value: Any) -> bool:
    """Returns whether the value is a tensor that is not complex. A complex tensor is treated as a constant."""
    return is_tensor(value) and "complex" not in str(value.dtype)


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if _is_operand(value):
        yield _identifier(name), value
    elif type(value) in (list, tuple, dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(each, f"{name}__{key}")


def _with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    if type(value) is dict:
        return {key: _with_tensors(each, tensors) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(each, tensors) for each in value)
    return next(tensors) if _is_operand(value) else value

"""References that are written in torch, with any arguments and any nesting of results."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tileproof.errors import BadInput
from tileproof.process_state import DEFAULT_DTYPE, undone
from tileproof.scalars.dtypes import Array, DType, as_dtype
from tileproof.scalars.tensors import import_torch, is_tensor, to_torch
from tileproof.trace.numpy_calls import Tracked, run_numpy
from tileproof.trace.runs import ACTIVE, Run, Trace


def _default_dtype() -> str:
    return str(import_torch().get_default_dtype()).removeprefix("torch.") if "torch" in sys.modules else "float32"


@dataclass(frozen=True, eq=False)
class TorchReference:
    """A torch function or module that serves as a spec's reference. It takes its operands in their real types.

    The operands at the positions in `numbers` are passed as Python numbers. It runs with the default dtype that torch
    had when this object was created.
    """

    function: Callable[..., Any]
    numbers: tuple[int, ...] = ()
    default_dtype: str = field(default_factory=_default_dtype)

    def __call__(self, *operands: Any, **attributes: Any) -> tuple[Array, ...]:
        return tuple(Run(trace_of(self, operands, attributes)).results())

    def run_in(self, run: Run, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Array]:
        args = [x if x is None else x.item() if at in self.numbers else as_tensor(x) for at, x in enumerate(operands)]
        wanted = {DEFAULT_DTYPE: getattr(import_torch(), self.default_dtype)}
        with nullcontext() if self.default_dtype == _default_dtype() else undone(wanted):
            return run_torch(run, self.function, args, attributes)


def takes_real_types(reference: Any) -> bool:
    return hasattr(reference, "run_in")


def trace_of(
    reference: Any, operands: Sequence[Any], attributes: Mapping[str, Any], types: Sequence[DType] = ()
) -> Trace:
    """Returns a Trace of `reference` on `operands`, which must be in their real types."""
    if takes_real_types(reference):
        return Trace(lambda run: reference.run_in(run, operands, attributes), operands, types)
    return Trace(lambda run: run_numpy(reference, run, operands, attributes), operands, types)


def on_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a wrapper of a torch function that takes fp64 numpy arrays, for use as or in a numpy reference."""

    def reference(*operands: Any, **attributes: Any) -> Any:
        return _call_in_fp64(function, operands, attributes)

    return reference


def _call_in_fp64(function: Callable[..., Any], operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    run, arrays = ACTIVE.get(), [x if x is None else np.asarray(x, order="C") for x in operands]
    if run is None or not any(isinstance(x, Tracked) for x in operands):
        return function(*(x if x is None else to_torch(x) for x in arrays), **attributes)
    import_torch()
    from tileproof.trace.torch_calls import tracing
    from tileproof.trace.torch_tensors import new_shadow

    shadows = [x if x is None else new_shadow(x, to_torch(x).dtype, run.trace.work) for x in arrays]
    with tracing(run) as mode, mode:
        return function(*shadows, **attributes)


def run_torch(run: Run, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Array]:
    """Returns the results of `function` as arrays. If it returns None, returns the arguments that it wrote to."""
    torch, trace = import_torch(), run.trace
    from tileproof.trace.torch_tensors import make_real

    random_state = torch.get_rng_state()
    try:
        results = _run_torch(run, function, args, kwargs)
        # Random numbers are fine if no result depends on them, as when a new module gets its weights replaced.
        if run.random_operator and not trace.ignores_its_random_numbers:
            trace.ignores_its_random_numbers = True
            again = Run(trace).results()
            if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(results, again, strict=True)):
                trace.ignores_its_random_numbers = False
                advice = "pass them in as an input, or call .eval() on a module with dropout"
                raise BadInput(f"the reference draws random numbers in {run.random_operator}; {advice}")
        return results
    finally:
        make_real(run)
        torch.set_rng_state(random_state)


def _run_torch(run: Run, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Array]:
    from tileproof.trace.torch_calls import tracing

    def stand_in(tensor: Any) -> Any:
        detached = tensor.detach()
        mode.operands[id(detached)] = detached
        mode.names[id(detached)] = run.trace.input_name(len(given))
        given.append(mode.shadow(detached).requires_grad_(tensor.requires_grad))
        return given[-1]

    given: list[Any] = []
    torch = import_torch()
    owner = getattr(function, "__self__", function)
    module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
    with tracing(run) as mode, _state_kept(module):
        mode.names |= {id(each): name for name, each in (*module.named_parameters(), *module.named_buffers())}
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, stand_in, (list(args), dict(kwargs)))
        run.inputs = [each.traced_values() for each in given]
        with mode:
            returned = function(*args, **kwargs)
            results = named_results([each for each in given if each.memory.written] if returned is None else returned)
        if not results:
            raise BadInput(
                f"the reference returns {type(returned).__name__}, and no tensor; it must return at least one"
            )
        tensors = [mode.shadow(as_tensor(each)) for each in results.values()]
    run.output_names, run.output_types = list(results), [as_dtype(each.dtype) for each in tensors]
    return [each.traced_values() for each in tensors]


def named_results(results: Any, name: str = "") -> dict[str, Any]:
    """Returns a dict from path to tensor, for each tensor inside nested tuples, lists, dicts and dataclasses.

    A number counts as a tensor, and a complex tensor gets a last axis for its two parts. Other values are ignored.
    """
    if isinstance(results, SimpleNamespace) or (is_dataclass(results) and not isinstance(results, Mapping)):
        results = vars(results)
    if isinstance(results, Mapping | list | tuple):
        items = results.items() if isinstance(results, Mapping) else enumerate(results)
        return {k: v for key, each in items for k, v in named_results(each, f"{name}.{key}".lstrip(".")).items()}
    if isinstance(results, int | float | np.generic):
        results = np.asarray(results)
    if is_tensor(results) and not isinstance(results, np.ndarray) and results.is_complex():
        results = import_torch().view_as_real(results.resolve_conj())
    return {name or "0": results} if is_tensor(results) else {}


def in_order(results: Any, names: Sequence[str]) -> list[Any]:
    """Returns a kernel's results as a list, in the order of the reference's output `names`."""
    found = named_results(results)
    if found.keys() == set(names):
        return [found[name] for name in names]
    if all(any(not name.replace(".", "").isdecimal() for name in each) for each in (found, names)):
        keys, expected = ", ".join(found), ", ".join(names)
        raise BadInput(f"the results have the keys {keys}, and the reference's have {expected}; they must match")
    return list(found.values())


def as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return to_torch(np.asarray(value) if value.flags.writeable else value.copy())


@contextmanager
def _state_kept(module: Any) -> Iterator[None]:
    """Restores a module's attributes, buffers and parameters on exit, so that every run starts in the same state."""
    tables = [table for each in module.modules() for table in (vars(each), each._buffers, each._parameters)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, saved in zip(tables, before, strict=True):
            table.clear()
            table.update(saved)

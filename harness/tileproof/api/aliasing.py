"""Rejecting an output that shares memory with an input, because the kernel may have overwritten that input."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tileproof.api.plain_references import Begun
from tileproof.errors import BadInput
from tileproof.golden.compute import task_of
from tileproof.scalars.dtypes import Array, as_dtype
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.spec.call import Call
from tileproof.trace.runs import Run


def refuse_shared_memory(call: Call, inputs: Sequence[Array], originals: Sequence[Any], actual: Sequence[Any]) -> None:
    """Raises BadInput if an output in `actual` shares memory with an input or weight that it may have overwritten.

    `originals` are the user's input tensors, and `inputs` are the same as numpy arrays, which may be copies.
    """
    held = call.spec.budget.exact_run.trace.held_tensors.values() if isinstance(call.spec.budget, Begun) else ()
    if any(_overlap(tensor, found) for tensor in held for found in actual):
        raise BadInput(
            f"{call.spec.name}: `actual` shares memory with a weight or another tensor that the reference holds, so "
            "the kernel may have changed the values that the golden is made from; give the kernel a clone of it"
        )
    for at, original in enumerate(originals):
        for output, found in enumerate(actual[: len(call.outputs)]):
            if _overlap(original, found) and not _is_harmless(call, inputs, at, output):
                name = call.input_names[at]
                copy = f"{name}.copy()" if isinstance(original, np.ndarray) else f"{name}.clone()"
                raise BadInput(
                    f"{call.spec.name}: `actual` shares memory with {name}, so the kernel may have changed the values "
                    f"that the golden is made from; take {copy} before the kernel runs, and pass that copy as {name}"
                )


def _is_harmless(call: Call, inputs: Sequence[Array], at: int, output: int) -> bool:
    """Returns whether output number `output` may safely share memory with input number `at`.

    That is safe if the reference also returns a view of that input, or if its results do not depend on the input's
    values. Both are tested with new values, because the kernel may have overwritten the given ones.
    """
    x, position = inputs[at], call.arguments(range(1, len(inputs) + 1), lambda _: None).index(at + 1)
    ramp = np.linspace(-3, 3, x.size).reshape(x.shape)
    found, are_views = [], []
    for values in (convert(each, as_dtype(x.dtype)) for each in (ramp, 1 - ramp)):
        run = Run(task_of(call, [*inputs[:at], values, *inputs[at + 1 :]]).trace())
        run.trace.shares_inputs = False
        try:
            found.append(run.results())
        except Exception:
            return False
        given = run.inputs[position]
        are_views.append(np.may_share_memory(found[-1][output], given) and np.array_equal(given, to_fp64(values)))
    return all(are_views) or all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*found, strict=True))


def _overlap(one: Any, other: Any) -> bool:
    if str(getattr(one, "device", "cpu")) != str(getattr(other, "device", "cpu")):
        return False
    try:
        return bool(np.shares_memory(_addresses(one), _addresses(other), max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: Any) -> Array:
    """Returns a numpy array over the tensor's memory, only for overlap tests. The memory may be a device's."""
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    if not tensor.numel():
        return np.zeros(0)
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(size * each for each in tensor.stride())}
    interface = {"version": 3, "typestr": f"|V{size}", "data": (tensor.data_ptr(), True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))

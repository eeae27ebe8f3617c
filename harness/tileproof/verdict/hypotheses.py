"""Possible faults of a kernel, each modelled as a change to the reference or to how it is called."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tileproof.errors import BadInput
from tileproof.golden.compute import task_of
from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import is_tensor, to_numpy
from tileproof.spec.call import Call, bind
from tileproof.trace.changes.change import Change
from tileproof.trace.changes.survey import Survey
from tileproof.trace.runs import Run


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A possible fault of a kernel. `results(amount)` returns the outputs that it would give, or None."""

    cause: str
    describe: Callable[[Any], str]
    results: Callable[[Any], list[Array] | None]
    amounts: tuple[Any, ...] = (None,)
    varies: bool = False
    key: Hashable = None  # It is the same in every case of an operator.


def hypotheses(call: Call, inputs: Sequence[Array], originals: Sequence[Any] = ()) -> tuple[list[Hypothesis], int]:
    """Returns the possible faults, likeliest first, and the cost of one run of the reference.

    `originals` are the inputs as the kernel got them, with their strides.
    """
    task = task_of(call, inputs)
    survey = Survey(task.trace())

    def changed(change: Change, amount: Any) -> list[Array] | None:
        results = survey.changed(change, amount)
        with suppress(BadInput):
            return results and task.checked(results)
        return None

    def called(other: Call, arrays: Sequence[Array], _: None) -> list[Array] | None:
        with suppress(BadInput):
            return task.checked(Run(task_of(other, arrays).trace()).results())
        return None

    calls = _other_calls(call, inputs, originals)
    found = [
        Hypothesis(cause, text.format, partial(called, other, arrays), key=text) for cause, text, other, arrays in calls
    ]
    found += [Hypothesis(c.cause, c.describe, partial(changed, c), c.amounts, c.varies, c.key) for c in survey.changes]
    return found, survey.work


def _other_calls(
    call: Call, inputs: Sequence[Array], originals: Sequence[Any]
) -> Iterator[tuple[str, str, Call, Sequence[Array]]]:
    for name, attribute in call.spec.attributes.items():
        for value in (each for each in attribute.options if each != call.attributes[name]):
            with suppress(BadInput):
                other = bind(call.spec, call.operands, {**call.attributes, name: value})
                if other.outputs == call.outputs:
                    yield "other function", f"it computes the form with {name}={value!r}", other, inputs
    misread = {at: x for at, each in enumerate(originals) if (x := _misread(each)) is not None}
    for chosen in dict.fromkeys([tuple(misread), *((at,) for at in misread)] if misread else []):
        text = f"it reads {' and '.join(call.input_names[at] for at in chosen)} as contiguous, and ignores the strides"
        yield "stride", text, call, [misread[at] if at in chosen else x for at, x in enumerate(inputs)]


def _misread(tensor: Any) -> Array | None:
    """Returns what a kernel would read if it ignored the strides of a non-contiguous torch tensor, or else None."""
    if not is_tensor(tensor) or isinstance(tensor, np.ndarray) or tensor.is_contiguous():
        return None
    with suppress(RuntimeError):  # Its memory may be too short for that.
        return to_numpy(tensor.as_strided((tensor.numel(),), (1,))).reshape(tensor.shape)
    return None

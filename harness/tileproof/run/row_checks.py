"""Checks that launch a kernel on other rows of a case: batch invariance, and tensors past 2^31 elements."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tileproof.backends.base import Kernel
from tileproof.backends.poison import FIRST_POISON
from tileproof.errors import Unsupported
from tileproof.run.launching import launch
from tileproof.scalars.dtypes import Array, bits_of
from tileproof.scalars.tensors import checksum
from tileproof.spec.call import Call
from tileproof.stress.rows import batched_inputs, on_rows, with_row_count
from tileproof.verdict.launch import Launch
from tileproof.verdict.verdict import Verdict

Prepare: TypeAlias = Callable[[Call, Sequence[Array]], Kernel]


def check_batch_invariance(call: Call, inputs: Sequence[Array], prepare: Prepare) -> str:
    """Returns how a row's bits depend on the other rows or on their number, or nothing if they don't."""
    count = (*call.outputs[0].shape, 1)[0]
    if count < 2 or not all(output.size for output in call.outputs):
        return ""
    if not (batched := batched_inputs(call, inputs)):
        raise Unsupported(
            "the reference does not treat the rows of its first axis apart, so it has no batch invariance"
        )
    every, whole = np.arange(count), prepare(call, inputs)([x.copy() for x in inputs], FIRST_POISON)
    batches = {
        "alone": every[-1:],
        "in a batch of half the size": every[: count // 2],
        "at another place": np.roll(every, 1),
    }
    batches |= {"beside copies of itself": every * 0, "in a batch of twice the size": np.tile(every, 2)}
    for where, rows in batches.items():
        smaller, its_inputs = on_rows(call, inputs, batched, rows)
        for found, expected in zip(
            prepare(smaller, its_inputs)([x.copy() for x in its_inputs], FIRST_POISON), whole, strict=True
        ):
            differs = (bits_of(found) != bits_of(expected[rows])).reshape(len(rows), -1).any(1)
            if differs.any():
                return (
                    f"not batch invariant: row {rows[differs.argmax()]} of {count} has other bits when it runs {where}"
                )
    return ""


def judge_repeated(
    call: Call, inputs: Sequence[Array], copies: int, prepare: Prepare, judge: Callable[[Launch], Verdict]
) -> Verdict:
    """Returns the verdict on a launch whose rows are the case's own, so many times over.

    Each block of rows has the case's golden. Only a block whose bits are new is judged.
    """
    batched, count = batched_inputs(call, inputs), call.outputs[0].shape[0]
    huge = with_row_count(call, batched, count * copies)
    tiled = [np.tile(x, (copies, *[1] * (x.ndim - 1))) if at in batched else x for at, x in enumerate(inputs)]
    whole = launch(prepare(huge, tiled), tiled)
    if [x.shape for x in whole.outputs] != [x.shape for x in huge.outputs]:
        return judge(whole)
    verdicts: dict[str, Verdict] = {}
    for start in range(0, count * copies, count):
        rows = slice(start, start + count)
        outputs = [x[rows] for x in whole.outputs]
        if (key := checksum(*outputs)) not in verdicts:
            unwritten = [mask[rows] if mask is not None and mask[rows].any() else None for mask in whole.unwritten]
            verdicts[key] = verdict = judge(replace(whole, outputs=outputs, unwritten=unwritten))
            if not verdict.passed:
                place = (
                    f"in rows {start:,} to {start + count - 1:,} of {count * copies:,}, counted from the first of them"
                )
                return replace(verdict, diagnosis=f"{place}: {verdict.diagnosis}")
    return max(verdicts.values(), key=lambda each: each.metrics["budget_used"])

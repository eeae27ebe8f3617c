"""Decision steps, where a small error in an operand makes the result jump: roundings, comparisons and clamps.

A few trials will not show a rare jump. So they only measure how far each operand may move, which is its margin. Further
runs then take every jump that lies within a margin.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tileproof.budget.summation import is_whole
from tileproof.budget.traced.spread import Effort, limit_of
from tileproof.scalars.dtypes import Array
from tileproof.trace.steps import Role, Step

DECIDING = (Role.JUMP, Role.COMPARISON, Role.CLAMP, Role.SELECTION)
# If a row has more possible jumps than this, the ordinary trials already show some of them.
_FEW_JUMPS = 8


def decided_by(step: Step) -> Array | None:
    """Returns the step's float operand, or the difference of its two float operands, or None if it has none."""
    floats = [x for x in step.operands[: 1 if step.role in (Role.JUMP, Role.SELECTION) else 2] if _is_real(x)]
    if not floats or not floats[0].size:
        return None
    return np.asarray(floats[0] - floats[1] if len(floats) == 2 else floats[0])


class Margins:
    """A record of how far the trials move the operand of each decision step from its exact value."""

    def __init__(self) -> None:
        self._squares: dict[Hashable, tuple[Array, int]] = {}

    def observe(self, step: Step, exact: Array | None) -> None:
        """Records how far the step's operand is from its `exact` value in one trial."""
        found = decided_by(step)
        if found is None or exact is None or found.shape != exact.shape:
            return
        if step.role is not Role.SELECTION and is_whole(found):
            return  # Whole numbers come from an earlier jump, which has its own margin.
        total, count = self._squares.get(step.key, (0, 0))
        squares = np.square(found - exact)
        # At a clamp, a move as large as the values also comes from an earlier jump, so it is ignored.
        most = np.nan_to_num(np.square(exact), posinf=0).mean() / 4 if step.role is Role.CLAMP else np.inf
        self._squares[step.key] = np.where(squares < most, squares, 0) + total, count + 1

    def limits(self, exact: dict[Hashable, Array], effort: Effort) -> dict[Hashable, Array]:
        moved = {key: (total, count) for key, (total, count) in self._squares.items() if total.any()}
        return {key: limit_of(total / count, exact[key], effort) for key, (total, count) in moved.items()}


def jumped(step: Step, result: Array, margin: Array, upwards: Any, only_rare: bool) -> tuple[Array, bool]:
    """Returns the step's result with its operand moved by `margin`, and whether that can change any element.

    `upwards` gives the direction of each move. With `only_rare`, rows where many elements can change stay as they are.
    """
    at = next(at for at, x in enumerate(step.operands) if _is_real(x))
    x = step.operands[at]
    up, down = (step.result(step.with_operand(at, np.asarray(x + move))) for move in (margin, -margin))
    if step.name in ("eq", "ne"):
        other = step.operands[1 - at]
        up = down = np.where((margin > 0) & (np.abs(x - other) <= margin), ~result, result)
    rises, falls = (up != result) & (up == up), (down != result) & (down == down)
    near = rises ^ falls if step.role is Role.CLAMP else rises | falls
    if only_rare:
        is_rare = step.role is not Role.CLAMP and np.atleast_1d(near).sum(-1, keepdims=True) <= _FEW_JUMPS
        near = (np.atleast_1d(near) & is_rare).reshape(np.shape(near))
    return np.where(near, np.where(upwards, up, down), result), bool(near.any())


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float64

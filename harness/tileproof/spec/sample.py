"""What a spec says about one of its cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tileproof.kernel.tiling import Tiling
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Shape
from tileproof.scalars.element import Element
from tileproof.spec.data import Data

SampleOperand: TypeAlias = Shape | TensorType | Element | None


@dataclass(frozen=True)
class Sample:
    operands: tuple[SampleOperand, ...]
    attributes: Mapping[str, Any]
    data: Data | Sequence[Data | None] | None
    tiling: Tiling
    smoke: bool


def sample(
    *operands: SampleOperand,
    data: Data | Sequence[Data | None] | None = None,
    view: Shape | None = None,
    tile: Shape | None = None,
    smoke: bool = False,
    **attributes: Any,
) -> Sample:
    """A case of the `full` suite, and with `smoke` of that suite too.

    An operand is a shape, a TensorType or an Element. `data` is one kind for every tensor of the case's type,
    or one for each tensor.
    """
    return Sample(operands, attributes, data, Tiling(view, tile), smoke)

"""Samples: the descriptions from which a spec's test cases are made."""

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
    sizes: Mapping[str, int] | None = None  # Its named sizes, where its shapes do not tell them.


def sample(
    *operands: SampleOperand,
    data: Data | Sequence[Data | None] | None = None,
    view: Shape | None = None,
    tile: Shape | None = None,
    smoke: bool = False,
    **attributes: Any,
) -> Sample:
    """Returns the description of one case of the `full` suite. With `smoke`, the case is in the smoke suite too.

    An operand is a shape, a TensorType or an Element. `data` is one generator for all tensors of the case's dtype, or a
    list with one for each tensor.
    """
    return Sample(operands, attributes, data, Tiling(view, tile), smoke)

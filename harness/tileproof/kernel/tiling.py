"""The view and the tile that a case asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

from tileproof.errors import TilingError
from tileproof.scalars.dtypes import Shape, format_shape


@dataclass(frozen=True)
class Tiling:
    """The sizes of a view (what one step of the outer loops covers) and of a tile. None lets the target choose.

    Sizes line up with the last axes. A view size of -1 takes the whole axis.
    """

    view: Shape | None = None
    tile: Shape | None = None

    def __post_init__(self) -> None:
        for name, whole in (("view", -1), ("tile", None)):
            sizes = getattr(self, name)
            if sizes is None:
                continue
            if not isinstance(sizes, Sequence) or not sizes or not all(hasattr(n, "__index__") for n in sizes):
                raise TilingError(f"{name} is {sizes!r}, but must be a sequence of sizes such as (8, 256)")
            if any(size < 1 and size != whole for size in sizes):
                raise TilingError(f"{name} {format_shape(tuple(sizes))} has a size below 1")
            object.__setattr__(self, name, tuple(map(int, sizes)))

"""One row of a case table, on its way to a case."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import starmap, zip_longest
from typing import Any, cast

from tileproof.errors import BadInput, Unsupported
from tileproof.kernel.tiling import Tiling
from tileproof.readers.tables import cells
from tileproof.readers.tables.cells import Value
from tileproof.readers.tables.file import column_key
from tileproof.scalars.dtypes import BOOL, DType, Shape
from tileproof.scalars.element import Element
from tileproof.spec.data import Data, between

_MISSPELT = 0.86  # The least likeness of a heading to the one that was meant.


class Columns:
    """The cells of a row, or the entries of a dict in one. It knows which of them have been read."""

    def __init__(self, texts: Mapping[str, str], headings: Mapping[str, str], noun: str = "column") -> None:
        self._texts, self._headings, self._noun = texts, headings, noun
        self._read: dict[str, str] = {}

    @classmethod
    def of_dict(cls, text: str) -> "Columns":
        entries = cells.record(text)
        texts = {column_key(key): value for key, value in entries.items() if value}
        return cls(texts, {column_key(key): key for key in entries}, "key")

    def __contains__(self, column: str) -> bool:
        return column_key(column) in self._texts

    def has_heading(self, column: str) -> bool:
        return column_key(column) in self._headings

    def is_unread(self, column: str) -> bool:
        return column in self and column_key(column) not in self._read

    def get(self, column: str, parse: Callable[[str], Value], default: Any = ...) -> Value:
        """The parsed cell. Without a default, it must be there."""
        self.pass_over(column)
        with self.blaming(column):
            if column in self:
                return parse(self._texts[column_key(column)])
            if default is ...:
                raise BadInput("is empty" if self.has_heading(column) else "is missing")
            return cast(Value, default)

    def pass_over(self, *columns: str) -> None:
        """For columns that are known to change nothing."""
        self._read.update((column_key(column), column) for column in columns)

    def refuse_unread(self) -> None:
        for key in (key for key in self._texts if key not in self._read):
            # A column that we lack is no mistake of the user's, but one that nearly has a known name is.
            for close in get_close_matches(key, self._read.keys() - self._headings.keys(), 1, _MISSPELT):
                raise BadInput(f"{self._noun} {self._headings[key]}: is unknown; did you mean {self._read[close]}?")
        for key in (key for key in self._texts if key not in self._read):
            raise Unsupported(f"{self._noun} {self._headings[key]}: is not understood")

    @contextmanager
    def blaming(self, column: str) -> Iterator[None]:
        try:
            yield
        except (BadInput, Unsupported) as error:
            raise type(error)(f"{self._noun} {self._headings.get(column_key(column), column)}: {error}") from None


@dataclass(frozen=True)
class Input:
    """A tensor of a row. `bounds` are its least and greatest value, and `special` draws within them its own way."""

    shape: Shape
    dtype: DType
    bounds: tuple[float, float] | None = None
    special: Data | None = None

    @property
    def data(self) -> Data | None:
        return self.special or (between(*self.bounds) if self.bounds else None)


class Draft:
    """What the usual columns say. An operation's form then rearranges it, and reads the other columns."""

    def __init__(self, columns: Columns, operator: str) -> None:
        self.columns, self.operator = columns, operator
        self.attributes: dict[str, Any] = {}
        self.remarks: list[str] = []
        shapes = columns.get("input_shape", cells.shapes)
        dtypes = self.for_each_input("input_dtype", cells.each(cells.data_type), len(shapes))
        ranges = self.for_each_input("input_datarange", cells.lists, len(shapes), [])
        with columns.blaming("input_datarange"):
            bounds = [self.drawn_range(*pair) for pair in zip(ranges, dtypes, strict=False)]
        self.inputs = list(starmap(Input, zip_longest(shapes, dtypes, bounds)))
        self.operands: list[Input | Element | None] = list(self.inputs)
        self.output_shapes = columns.get("output_shape", cells.shapes, [])
        self.output_types = columns.get("output_dtype", cells.each(cells.data_type), [])
        self.view: Shape | None = columns.get("view_shape", _view, None)
        self.tile: Shape | None = None
        # The type that tensors are converted to first, and whether the output may be converted afterwards.
        self.promoted_to: DType | None = None
        self.converts_outputs = False

    def for_each_input(
        self, column: str, parse: Callable[[str], list[Value]], count: int, default: Any = ...
    ) -> list[Value]:
        """One entry serves for all."""

        def one_each(text: str) -> list[Value]:
            items = parse(text)
            if len(items) not in (1, count):
                raise BadInput(f"has {len(items)} entries for {count} inputs")
            return items * count if len(items) == 1 else items

        return self.columns.get(column, one_each, default)

    def exactly(self, *counts: int) -> list[Input]:
        if len(self.inputs) not in counts:
            wanted = " or ".join(map(str, counts))
            raise BadInput(f"column input_shape: has {len(self.inputs)} tensors, and the operation takes {wanted}")
        return self.inputs

    def attribute(self, name: str, column: str, parse: Callable[[str], Any], default: Any = ...) -> None:
        """PyPTO's column for an attribute, unless the table has one under the attribute's own name."""
        if column in self.columns or name not in self.columns:
            self.attributes[name] = self.columns.get(column, parse, default)

    def scalar(self, column: str, type_column: str, usual: DType) -> Element:
        dtype = self.columns.get(type_column, cells.data_type, usual)
        return self.columns.get(column, lambda text: cells.element(dtype, text))

    def output_shape(self) -> Shape:
        """For the operations that it is an argument of."""
        return self.columns.get("output_shape", cells.shapes)[0]

    def drawn_range(self, items: list[str], dtype: DType) -> tuple[float, float]:
        low, high = cells.bounds(items, dtype)
        if low > high:
            self.remarks.append(f"the range [{low}, {high}] falls, and is read from its lower end")
            low, high = high, low
        if dtype.is_float:
            return low, high
        if not math.isfinite(low):
            raise Unsupported(f"{dtype} has no {low}, and C leaves its conversion undefined")
        if not (low <= dtype.max and high >= dtype.min and math.ceil(low) <= high):
            raise BadInput(f"[{low}, {high}] holds no value of {dtype}")
        # As in PyPTO's own driver, a range of integers leaves out its upper end.
        return low, high if low == high or dtype is BOOL else max(math.ceil(high) - 1, low)


def _view(text: str) -> Shape | None:
    """Some tables give one for each input; PyPTO's driver takes the first."""
    sizes = tuple(map(cells.integer, cells.lists(text)[0])) if text.count("[") > 1 else cells.integers(text)
    return Tiling(view=sizes or None).view

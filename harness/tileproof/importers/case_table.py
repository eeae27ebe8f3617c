"""PyPTO's operator case tables as cases."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from tileproof.errors import BadInput, Unsupported
from tileproof.importers import cells
from tileproof.importers.imported import Imported
from tileproof.importers.table_file import Row, column_key, read_rows
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FP64, DType, Shape, dtype, format_shape
from tileproof.scalars.element import Element
from tileproof.spec.case import Case, make_case
from tileproof.spec.data import Data, between
from tileproof.spec.loading import find_spec
from tileproof.spec.sample import sample

Value = TypeVar("Value")


@dataclass(frozen=True)
class Form:
    """How the tables of one PyPTO operation map to a spec: attribute -> (column, parser)."""

    operator: str
    attributes: Mapping[str, tuple[str, Callable[[str], Any]]] = field(default_factory=dict)
    scalar: bool = False


_REDUCTION = {"axis": ("dims", lambda text: cells.integers(cells.words(text))), "keepdims": ("keepDim", cells.flag)}
FORMS = {
    "add": Form("add"),
    "adds": Form("add", scalar=True),
    "exp": Form("exp"),
    "sum": Form("reduce_sum", _REDUCTION),
}
_COMMENTS = {"caseindex", "index", "comment", "comments", "note", "notes", "remark", "description"}


def read_table(path: Path, seed: int = 0) -> Iterator[Imported]:
    labels: Counter[str] = Counter()
    for row in read_rows(path):
        reader = _RowReader(row, f"{path.name}, line {row.line}")
        label = re.sub(r"\W+", "_", reader.get("case_name", str, "")).strip("_")[:80] or f"line{row.line}"
        labels[label] += 1
        label += f".{labels[label]}" * (labels[label] > 1)
        operation = reader.get("operation", str, "") or _operation_of(path)
        form = FORMS.get(operation.lower())
        entry = Imported(
            f"{path.name}:{row.line}", label, form.operator if form else re.sub(r"\W+", "_", operation.lower())
        )
        try:
            if reader.get("skip", cells.flag, False) or not reader.get("enable", cells.flag, True):
                yield replace(entry, status="skipped", reason=f"{reader.where}: the table marks it as skipped")
            elif form is None:
                raise Unsupported(f"{reader.where}: no operator reads tables of {operation}")
            else:
                case = reader.case(form, label, seed)
                yield replace(entry, case=case, remark=reader.remark)
        except (BadInput, Unsupported) as error:
            yield replace(entry, status="error" if isinstance(error, BadInput) else "unsupported", reason=str(error))


def _operation_of(path: Path) -> str:
    """`Add_st_test_cases.csv` and `add (copy).csv` both hold Add."""
    return re.split(r"[^A-Za-z0-9]", path.stem)[0]


class _RowReader:
    def __init__(self, row: Row, where: str) -> None:
        self.row, self.where = row, where
        self.understood = set(_COMMENTS)
        self.remark = ""

    def get(self, column: str, parse: Callable[[str], Value], default: Any = None) -> Value:
        """The parsed cell. Without a default, it must be there."""
        key = column_key(column)
        self.understood.add(key)
        try:
            if key in self.row.cells:
                return parse(self.row.cells[key])
            if default is None:
                raise BadInput("is empty" if key in self.row.headings else "is missing")
            return cast(Value, default)
        except BadInput as error:
            raise BadInput(f"{self.where}, column {self.row.headings.get(key, column)}: {error}") from None

    def case(self, form: Form, label: str, seed: int) -> Case:
        if self.row.surplus:
            raise BadInput(f"{self.where}: has more cells than the header; is a list not in quotes?")
        shapes = self.get("input_shape", cells.shapes)
        kinds = self.get("input_dtype", lambda text: _one_each(list(map(dtype, cells.words(text))), len(shapes)))
        operands: list[TensorType | Element] = list(map(TensorType, shapes, kinds))
        data = self.get(
            "input_datarange", lambda text: list(map(_range, _one_each(cells.lists(text), len(kinds)), kinds)), []
        )
        if form.scalar:
            scalar_type = self.get("scalar_type", dtype, kinds[0])
            operands.append(self.get("scalar", lambda text: Element.parse(scalar_type, text)))
        attributes = {name: self.get(*how) for name, how in form.attributes.items()}
        view, tile = (self.get(column, _sizes, ()) or None for column in ("view_shape", "tile_shape"))
        outputs = (
            self.get("output_shape", cells.shapes, []),
            self.get("output_dtype", lambda text: list(map(dtype, cells.words(text))), []),
        )
        for column in ("input_format", "output_format"):
            for layout in self.get(column, cells.words, []):
                if layout.upper() != "ND":
                    raise Unsupported(f"{self.where}: the {layout} layout is not supported")
        for key in self.row.cells.keys() - self.understood:
            raise Unsupported(f"{self.where}: the column {self.row.headings[key]} is not understood")
        try:
            drawn = sample(*operands, data=data or None, view=view, tile=tile, **attributes)
            case = make_case(find_spec(form.operator), kinds[0], drawn, seed, label)
        except BadInput as error:
            raise BadInput(f"{self.where}: {error}") from None
        self.check_outputs(case, *outputs)
        return case

    def check_outputs(self, case: Case, shapes: list[Shape], kinds: list[DType]) -> None:
        for output, kind in zip(case.call.outputs, kinds, strict=False):
            if kind is not output.dtype:
                raise Unsupported(f"{self.where}: output_dtype is {kind}, and the operator gives {output.dtype}")
        # The inputs decide the shape, and one of PyPTO's own rows misstates it.
        for output, shape in zip(case.call.outputs, shapes, strict=False):
            if shape != output.shape:
                self.remark = (
                    f"{self.where}: output_shape is {format_shape(shape)}, but its inputs give "
                    f"{format_shape(output.shape)}, which is what runs"
                )


def _one_each(items: list[Value], count: int) -> list[Value]:
    if len(items) not in (1, count):
        raise BadInput(f"has {len(items)} entries for {count} inputs")
    return items * count if len(items) == 1 else items


def _sizes(text: str) -> Shape:
    return cells.integers(cells.words(text))


def _range(bounds: list[str], kind: DType) -> Data:
    if len(bounds) != 2:
        raise BadInput(f"[{', '.join(bounds)}] is not a range such as [-1, 1]")
    low, high = (_bound(text, kind) for text in bounds)
    one_value = low == high or (math.isnan(low) and math.isnan(high))
    if not one_value and not -math.inf < low < high < math.inf:
        raise BadInput(f"[{', '.join(bounds)}] is neither one value nor a finite, rising range")
    if not kind.is_float and not (low <= kind.max and high >= kind.min and math.ceil(low) <= high):
        raise BadInput(f"[{', '.join(bounds)}] holds no value of {kind}")
    # As in PyPTO's own driver, a range of integers leaves out its upper end.
    return between(low, high if one_value or kind.is_float else max(math.ceil(high) - 1, low))


def _bound(text: str, kind: DType) -> float:
    if not kind.is_float and re.fullmatch(r"[+-]?\d{1,20}", text):
        return int(text)
    value: float = Element.parse(kind if text.lower() in ("min", "max") else FP64, text).value
    return value

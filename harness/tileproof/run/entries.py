"""The cases that one spec, table or model gives."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tileproof.errors import BadInput
from tileproof.importers.targets import is_model
from tileproof.kernel.tiling import Tiling
from tileproof.run.parsing import parse_dims, parse_shape
from tileproof.run.result import Result
from tileproof.run.settings import DRAWING_OPTIONS, Drawing, Settings, command_line, kernel_from
from tileproof.run.suites import DoesNotApply, draw_suite
from tileproof.scalars.dtypes import DType, dtype
from tileproof.spec.case import Case
from tileproof.spec.loading import catalogue, find_spec, specs_in_file, with_kernel
from tileproof.spec.spec import Spec


@dataclass(frozen=True)
class Origin:
    """Enough to draw some cases again in another process: an installed operator, one in a file, or a whole file."""

    operator: str | None
    file: Path | None
    drawing: Drawing

    @property
    def arguments(self) -> str:
        return " ".join([shlex.quote(str(self.file or self.operator)), *command_line(self.drawing)])

    def to_json(self, beside: Path) -> dict[str, Any]:
        """Files are named from `beside`, so that a project can be moved whole."""
        kernel = kernel_from(self.drawing.kernel, lambda file: os.path.relpath(file, beside))
        file = self.file and os.path.relpath(self.file, beside)
        return {"operator": self.operator, "file": file, "drawing": asdict(self.drawing) | {"kernel": kernel}}

    @classmethod
    def from_json(cls, record: dict[str, Any], beside: Path) -> Origin:
        stored = {name: value for name, value in record["drawing"].items() if name in DRAWING_OPTIONS}
        options: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        options["kernel"] = kernel_from(options.get("kernel"), lambda file: os.path.normpath(beside / file))
        file = record["file"] and Path(os.path.normpath(beside / record["file"]))
        return cls(record["operator"], file, Drawing(**options))

    def spec(self) -> Spec:
        if self.file is None:
            return find_spec(self.operator or "")
        for spec in specs_in_file(self.file):
            if spec.title == self.operator:
                return spec
        raise BadInput(f"{self.file} has no spec named {self.operator}")


@dataclass(frozen=True)
class Entry:
    """A case; or, with `status` and `reason`, a table's row that can't become one. Later `rounds` run later."""

    id: str
    operator: str
    origin: Origin
    case: Case | None = None
    smoke: bool = False
    source: str = ""
    status: str = ""
    reason: str = ""
    remark: str = ""
    check: Callable[[], None] | None = None
    round: int = 0

    @property
    def its_case(self) -> Case:
        assert self.case is not None
        return self.case

    @property
    def working_bytes(self) -> int:
        """About the most memory that its case takes. A golden that is not made in blocks needs fp64 copies."""
        call = self.its_case.call
        in_blocks = call.spec.batch_axes and call.spec.batch_axes(*call.operands, **call.attributes)
        return sum(x.size * (4 * x.dtype.size + (0 if in_blocks else 32)) for x in (*call.inputs, *call.outputs))

    def result(self, status: str, detail: str = "") -> Result:
        kind = self.case.call.dtype.name if self.case else ""
        result = Result(self.id, self.operator, kind, status, detail.partition("\n")[0], detail, self.source)
        if self.case is None:
            return result
        spec = self.case.call.spec
        is_the_users = spec.own_kernel or (self.origin.operator and spec is not catalogue().get(spec.name))
        return replace(result, kernel=spec.own_kernel.name if spec.own_kernel else "", required=bool(is_the_users))

    def without_running(self, settings: Settings) -> Result | None:
        """The result of an entry that is no case, or whose case is too large."""
        if self.case is None:
            return self.result(self.status, self.reason)
        if self.case.largest_tensor > settings.max_elements:
            size = f"its largest tensor has {self.case.largest_tensor:,} elements"
            return self.result("skipped", f"over --max-elements ({settings.max_elements:,}): {size}")
        return None


def entries_or_none(origin: Origin, notes: list[str] | None = None) -> dict[str, Entry]:
    """Returns none where the options don't suit the spec. If it has a user's kernel, `notes` then gets the reason."""
    try:
        return entries_of(origin)
    except DoesNotApply as refusal:
        if refusal.is_the_kernels:
            raise
        if notes is not None and (origin.drawing.kernel or origin.spec().own_kernel):
            notes.append(f"left out: {refusal}")
        return {}


@cache
def entries_of(origin: Origin, spec: Spec | None = None) -> dict[str, Entry]:
    """`spec` stands in for the origin's own."""
    kinds = [dtype(name) for names in origin.drawing.dtype for name in names.split(",")]
    entries: dict[str, Entry] = {}
    for entry in _from_spec(origin, kinds, spec) if origin.operator else _from_file(origin, kinds):
        entries.setdefault(entry.id, entry)
    return entries


def _from_spec(origin: Origin, kinds: list[DType], spec: Spec | None) -> Iterator[Entry]:
    spec = spec or (with_kernel(origin.spec(), origin.drawing.kernel) if origin.drawing.kernel else origin.spec())
    suite, remark = draw_suite(spec, kinds, origin.drawing)
    for drawn in suite:
        case = _retiled(drawn.case, origin.drawing)
        yield Entry(case.id, spec.name, origin, case, drawn.smoke, drawn.source, remark=remark, round=drawn.round)


def _from_file(origin: Origin, kinds: list[DType]) -> Iterator[Entry]:
    file, drawing = origin.file, origin.drawing
    assert file is not None
    if drawing.shape or drawing.attr:
        raise BadInput(f"{file}: gives its own shapes and attributes; pick cases with -k")
    if is_model(file):
        from tileproof.importers.onnx.model import read_model

        rows = read_model(file, parse_dims(drawing.dim), drawing.seed)
    else:
        from tileproof.importers.case_table import read_table

        rows = read_table(file, drawing.seed, drawing.encoding)
    on_their_kernel = cache(with_kernel)
    for row in rows:
        if (case := row.case) is None:
            name = f"{row.operator}-{row.label}"
            status = row.status or "error"
            yield Entry(name, row.operator, origin, None, False, row.source, status, row.reason, row.remark)
        elif not kinds or case.call.dtype in kinds:
            if drawing.kernel:
                case = replace(case, call=replace(case.call, spec=on_their_kernel(case.call.spec, drawing.kernel)))
            case = _retiled(case, drawing)
            yield Entry(case.id, row.operator, origin, case, source=row.source, remark=row.remark, check=row.check)


def _retiled(case: Case, drawing: Drawing) -> Case:
    if not drawing.view and not drawing.tile:
        return case
    sizes = (parse_shape(text, -1) if text else None for text in (drawing.view, drawing.tile))
    return replace(case, tiling=Tiling(*sizes))

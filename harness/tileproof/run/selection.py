"""From targets and options to cases."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tileproof.errors import BadInput, running_spec_code
from tileproof.importers.case_table import read_table
from tileproof.importers.targets import is_imported, is_model
from tileproof.kernel.tiling import Tiling
from tileproof.run.parsing import parse_attribute, parse_dims, parse_keyword, parse_operands, parse_shape
from tileproof.run.settings import DRAWING_OPTIONS, Drawing, command_line
from tileproof.scalars.dtypes import DType, dtype
from tileproof.spec.case import Case, make_case
from tileproof.spec.discovery import is_spec_file
from tileproof.spec.loading import catalogue, find_spec, specs_in_file
from tileproof.spec.sample import Sample, SampleOperand, sample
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
        """The file is named from `beside`, so that a project can be moved whole."""
        file = self.file and os.path.relpath(self.file, beside)
        return {"operator": self.operator, "file": file, "drawing": asdict(self.drawing)}

    @classmethod
    def from_json(cls, record: dict[str, Any], beside: Path) -> "Origin":
        stored = {name: value for name, value in record["drawing"].items() if name in DRAWING_OPTIONS}
        options: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        file = record["file"] and Path(os.path.normpath(beside / record["file"]))
        return cls(record["operator"], file, Drawing(**options))

    def spec(self) -> Spec:
        if self.file is None:
            return find_spec(self.operator or "")
        for spec in specs_in_file(self.file):
            if spec.name == self.operator:
                return spec
        raise BadInput(f"{self.file} has no spec named {self.operator}")


@dataclass(frozen=True)
class Entry:
    """A case; or, with `status` and `reason`, a table's row that can't become one."""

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


def select(targets: Sequence[str], drawing: Drawing, keyword: str | None = None) -> list[Entry]:
    """With no targets, the installed catalogue. Selecting nothing is an error."""
    origins = list(dict.fromkeys(origin for target in targets or catalogue() for origin in origins_of(target, drawing)))
    entries: dict[str, Entry] = {}
    refusals = []
    for origin in origins:
        try:
            drawn = entries_of(origin)
        except _DoesNotApply as refusal:
            refusals.append(refusal)
            continue
        for entry in drawn.values():
            other = entries.setdefault(entry.id, entry)
            if other is not entry and not (
                origin.operator and other.origin.operator and other.origin.spec() is origin.spec()
            ):
                raise BadInput(f"{other.origin.arguments} and {origin.arguments} both give the case {entry.id}")
    # Among all the catalogue's operators, or a file's, an option need not suit each one.
    if refusals and (not entries or any(refusal.origin.operator in targets for refusal in refusals)):
        raise refusals[0]
    matches = parse_keyword(keyword) if keyword else bool
    chosen = [entry for entry in entries.values() if matches(entry.id)]
    if not chosen:
        raise BadInput(f"-k {keyword!r} matches none of {len(entries)} cases" if entries else "no case is selected")
    if refusals and (drawing.attr or drawing.shape):
        names = ", ".join(str(refusal.origin.operator) for refusal in refusals)
        chosen[0] = replace(chosen[0], remark=f"left out, since the options don't suit them: {names}")
    return chosen


def origins_of(target: str, drawing: Drawing) -> list[Origin]:
    path = Path(target)
    if target.isidentifier() and (target in catalogue() or not path.exists()):
        return [Origin(find_spec(target).name, None, drawing)]
    if path.is_dir():
        inside = [
            file for file in sorted(path.rglob("*")) if not any(part[0] == "." for part in file.relative_to(path).parts)
        ]
        files = [file for file in inside if file.is_file() and is_spec_file(file)] or list(filter(is_imported, inside))
        found = [origin for file in files for origin in origins_in_file(file, drawing)]
    elif not path.exists():
        raise BadInput(f"{target}: no such file or folder")
    elif is_imported(path) or path.suffix == ".py":
        found = origins_in_file(path, drawing)
    else:
        raise BadInput(
            f"{target}: a target is an operator, a folder, or a .py, .csv, .tsv, .xlsx or .onnx file"
        )
    if not found:
        raise BadInput(f"{target}: holds no spec, case table or model")
    return found


def origins_in_file(path: Path, drawing: Drawing) -> list[Origin]:
    if is_imported(path):
        return [Origin(None, path, drawing)]
    return [Origin(spec.name, path, drawing) for spec in specs_in_file(path)]


class _DoesNotApply(BadInput):
    def __init__(self, origin: Origin, cause: object) -> None:
        super().__init__(str(cause))
        self.origin = origin


def entries_or_none(origin: Origin) -> dict[str, Entry]:
    try:
        return entries_of(origin)
    except _DoesNotApply:
        return {}


@cache
def entries_of(origin: Origin) -> dict[str, Entry]:
    kinds = [dtype(name) for names in origin.drawing.dtype for name in names.split(",")]
    entries: dict[str, Entry] = {}
    for entry in (_from_spec if origin.operator else _from_file)(origin, kinds):
        entries.setdefault(entry.id, entry)
    return entries


def _retiled(tiling: Tiling, drawing: Drawing) -> Tiling:
    if not drawing.view and not drawing.tile:
        return tiling
    return Tiling(*(parse_shape(text, -1) if text else None for text in (drawing.view, drawing.tile)))


def _from_file(origin: Origin, kinds: list[DType]) -> Iterator[Entry]:
    file, drawing = origin.file, origin.drawing
    assert file is not None
    if drawing.shape or drawing.attr:
        raise BadInput(f"{file}: gives its own shapes and attributes; pick cases with -k")
    if is_model(file):
        from tileproof.importers.onnx.model import read_model

        rows = read_model(file, parse_dims(drawing.dim), drawing.seed)
    else:
        rows = read_table(file, drawing.seed)
    for row in rows:
        if row.case is None:
            name = f"{row.operator}-{row.label}"
            yield Entry(name, row.operator, origin, source=row.source, status=row.status or "error", reason=row.reason)
        elif not kinds or row.case.call.dtype in kinds:
            case = replace(row.case, tiling=_retiled(row.case.tiling, drawing))
            yield Entry(case.id, row.operator, origin, case, source=row.source, remark=row.remark, check=row.check)


def _from_spec(origin: Origin, kinds: list[DType]) -> list[Entry]:
    spec, drawing = origin.spec(), origin.drawing
    attributes = dict(map(parse_attribute, drawing.attr))
    shapes = [parse_operands(text) for text in drawing.shape]
    entries = []
    refusal: object = f"{spec.name}: takes {', '.join(map(str, spec.dtypes))}, not {', '.join(map(str, kinds))}"
    for kind in (kind for kind in spec.dtypes if not kinds or kind in kinds):
        refusal = f"{spec.name}: has no case in the {drawing.suite} suite"
        for each in shapes or _suite(spec, kind, drawing.suite):
            try:
                drawn = each if isinstance(each, Sample) else _sample_of_shapes(spec, each)
                drawn = replace(drawn, attributes={**drawn.attributes, **attributes})
                case = make_case(spec, kind, drawn, drawing.seed)
            except BadInput as error:
                if not shapes and not attributes:
                    raise
                refusal = error
                continue
            case = replace(case, tiling=_retiled(case.tiling, drawing))
            entries.append(Entry(case.id, spec.name, origin, case, drawn.smoke))
    if not entries:
        raise _DoesNotApply(origin, refusal)
    return entries


def _suite(spec: Spec, kind: DType, suite: str) -> list[Sample]:
    with running_spec_code(f"{spec.name}'s samples"):
        samples = list(spec.samples(kind))
    # A spec that marks none for the smoke suite has all of its samples there.
    return [each for each in samples if each.smoke and suite == "smoke"] or samples


def _sample_of_shapes(spec: Spec, operands: list[SampleOperand]) -> Sample:
    if len(operands) == 1 and isinstance(operands[0], tuple):
        needed = sum(not operand.optional for operand in spec.operands)
        operands = list(spec.shapes_for(operands[0])) if spec.shapes_for else operands * needed
    required = {name: attribute.default for name, attribute in spec.attributes.items() if attribute.required}
    return sample(*operands, smoke=True, **required)

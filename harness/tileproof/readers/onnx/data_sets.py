"""The inputs and expected outputs in an ONNX test folder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, ValueInfoProto
from pydantic import BaseModel, Field

from tileproof.errors import BadInput
from tileproof.readers.onnx.model_file import reading, stored
from tileproof.readers.onnx.values import Unknown, Value, holds_numbers
from tileproof.scalars.dtypes import Array

_BF16_RTOL = 2**-6  # ONNX's test runner uses this too.


class _Tolerance(BaseModel):
    """The tolerance for a test folder's expected outputs. The defaults are ONNX's, and data.json may set others."""

    rtol: float = Field(default=1e-3, ge=0, allow_inf_nan=False)
    atol: float = Field(default=1e-7, ge=0, allow_inf_nan=False)


@dataclass(frozen=True)
class DataSet:
    folder: Path

    def tensors(self, role: str, declared: Sequence[ValueInfoProto]) -> dict[str, Value | Unknown]:
        """Returns the folder's "input" or "output" tensors by name. A file with no known name is matched by number."""
        names, found = [each.name for each in declared], {}
        for at, each in enumerate(declared):
            if holds_numbers(each.type.tensor_type.elem_type):
                file = self.folder / f"{role}_{at}.pb"
                with reading(file):
                    tensor = TensorProto.FromString(file.read_bytes())
                name = tensor.name if tensor.name in names else each.name
                if name in found:
                    raise BadInput(f"{file} is a second file for the {role} {name!r}")
                found[name] = stored(tensor, file, static=False)
        return found

    def check(self, ours: Mapping[str, Value], expected: Mapping[str, Value]) -> None:
        tolerance, file = _Tolerance(), self.folder.with_name("data.json")
        if file.is_file():
            with reading(file):
                tolerance = _Tolerance.model_validate_json(file.read_bytes())
        for name, value in ours.items():
            where, theirs = f"{self.folder}: the expected output {name!r}", expected[name]
            if (value.shape, value.onnx_type) != (theirs.shape, theirs.onnx_type):
                raise BadInput(f"{where} is {theirs}, but the reference gives {value}")
            mine, wanted = value.array(), theirs.array()
            agree = _agree(mine, wanted, value.onnx_type, tolerance)
            if not agree.all() and value.slack:
                # Any value within the budget agrees too, such as either integer next to a tie in quantisation.
                slack = np.nan_to_num(value.slack(*(source.array() for source in value.sources)), posinf=0)
                agree |= _within(mine, wanted, 0, slack) & (slack > 0)
            if len(wrong := np.argwhere(~agree)):
                at = tuple(wrong[0].tolist())
                raise BadInput(
                    f"{where} contradicts the reference in {len(wrong):,} of {value.size:,} elements: "
                    f"at {list(at)} it is {wanted[at]}, but the reference gives {mine[at]}"
                )


def data_sets(model: Path) -> list[DataSet]:
    """Returns the test_data_set_N folders beside a model. If there are several models, only model.onnx has them."""
    folders = [each for each in model.parent.glob("test_data_set_*") if re.fullmatch(r"test_data_set_\d+", each.name)]
    if folders and model.name != "model.onnx" and len(list(model.parent.glob("*.onnx"))) > 1:
        return []
    return [DataSet(folder) for folder in sorted(folders) if folder.is_dir()]


def _agree(ours: Array, expected: Array, onnx_type: int, tolerance: _Tolerance) -> Array:
    if "float" not in ours.dtype.name:
        return np.asarray(ours == expected)
    rtol = max(tolerance.rtol, _BF16_RTOL) if onnx_type == TensorProto.BFLOAT16 else tolerance.rtol
    return _within(ours, expected, rtol, tolerance.atol)


def _within(ours: Array, expected: Array, rtol: float, atol: Array | float) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.isclose(ours.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True))

"""Writing a case's inputs and expected outputs for other tools."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from tileproof.errors import BadInput
from tileproof.golden.manifest import write_tensors
from tileproof.scalars.dtypes import TABLE, Array, DType, as_dtype
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import convert, widen
from tileproof.spec.case import Case

Format: TypeAlias = Literal["npy", "bin", "manifest"]


def export_case(
    folder: Path, case: Case, inputs: Sequence[Array], outputs: Mapping[str, Sequence[Array]], form: Format
) -> None:
    """Writes a case's tensors to `folder`. A dtype that the format lacks is widened; case.json has the original."""
    call = case.call
    tensors = dict(zip(call.input_names, inputs, strict=True))
    for name, arrays in outputs.items():
        tensors |= {f"{name}{at}" if len(arrays) > 1 else name: array for at, array in enumerate(arrays)}
    operands = zip(call.declared, case.given, strict=False)
    scalars = {declared.name: given.to_json() for declared, given in operands if isinstance(given, Element)}
    about = {"case": case.id, "call": str(call), "seed": case.seed, "scalars": scalars}
    folder.mkdir(parents=True, exist_ok=True)
    if form == "manifest":
        with (folder / "tensors.weights").open("wb") as file:
            known = {name: convert(array, _manifest_dtype(as_dtype(array.dtype))) for name, array in tensors.items()}
            (folder / "tensors.manifest.json").write_bytes(write_tensors(file, known).to_bytes())
    for name, array in tensors.items():
        if form == "bin":
            array.tofile(folder / f"{name}.bin")
        elif form == "npy":
            native = array.dtype.type.__module__ == "numpy"
            np.save(folder / f"{name}.npy", array if native else widen(array), allow_pickle=False)
    types = {name: {"dtype": as_dtype(array.dtype).name, "shape": array.shape} for name, array in tensors.items()}
    (folder / "case.json").write_text(json.dumps({**about, "tensors": types}, indent=1) + "\n")


def _manifest_dtype(dtype: DType) -> DType:
    known = [row for row in TABLE if row.webnn and row.bits >= 8 and row.is_float == dtype.is_float]
    holding = sorted((row for row in known if row.holds(dtype)), key=lambda row: (row.bits, -row.min))
    if not holding:
        raise BadInput(f"the manifest format has no type that holds {dtype}; export as npy or bin")
    return holding[0]

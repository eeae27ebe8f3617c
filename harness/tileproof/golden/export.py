"""Writing a case's inputs and expected outputs for other tools."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from tileproof.errors import BadInput
from tileproof.golden.manifest import write_tensors
from tileproof.scalars.dtypes import TABLE, Array, DType, dtype
from tileproof.scalars.rounding import convert, widen

Format: TypeAlias = Literal["npy", "bin", "manifest"]


def export_tensors(folder: Path, tensors: Mapping[str, Array], form: Format, about: Mapping[str, object]) -> None:
    """A type that the format lacks is widened exactly; `case.json` keeps the true one."""
    folder.mkdir(parents=True, exist_ok=True)
    if form == "manifest":
        with (folder / "tensors.weights").open("wb") as file:
            known = {name: convert(array, _upstream_type(dtype(array.dtype))) for name, array in tensors.items()}
            (folder / "tensors.manifest.json").write_bytes(write_tensors(file, known).to_bytes())
    for name, array in tensors.items():
        if form == "bin":
            array.tofile(folder / f"{name}.bin")
        elif form == "npy":
            native = array.dtype.type.__module__ == "numpy"
            np.save(folder / f"{name}.npy", array if native else widen(array), allow_pickle=False)
    types = {name: {"dtype": dtype(array.dtype).name, "shape": array.shape} for name, array in tensors.items()}
    (folder / "case.json").write_text(json.dumps({**about, "tensors": types}, indent=1) + "\n")


def _upstream_type(kind: DType) -> DType:
    known = [row for row in TABLE if row.webnn and row.bits >= 8 and row.is_float == kind.is_float]
    holding = sorted((row for row in known if row.holds(kind)), key=lambda row: (row.bits, -row.min))
    if not holding:
        raise BadInput(f"upstream's manifests have no type that holds {kind}; export as npy or bin")
    return holding[0]

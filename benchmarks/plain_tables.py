"""The test file that a user would write for PyPTO's tables: `speed.py` runs it under pytest, beside `rows.json`.

It is spared the work of reading tables, and of drawing indices: those are prepared for it.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tileproof as tp
from tileproof.spec.loading import find_spec

ROWS = json.loads(Path("rows.json").read_text())


def operand(given, rng):
    if not isinstance(given, dict):
        return given
    kind = getattr(torch, given["dtype"])
    if "file" in given:
        return torch.from_numpy(np.load(given["file"])).to(kind)
    return torch.from_numpy(rng.uniform(*given["range"], given["shape"])).to(kind)


def attribute(given):
    if isinstance(given, dict):
        return tp.dtype(given["dtype"]) if "dtype" in given else tp.Element.from_json(given)
    return tuple(map(attribute, given)) if isinstance(given, list) else given


@pytest.mark.parametrize("row", ROWS, ids=[row["id"] for row in ROWS])
def test_row(row):
    rng, function = np.random.default_rng(0), find_spec(row["op"]).torch
    operands = [operand(given, rng) for given in row["operands"]]
    attributes = {name: attribute(value) for name, value in row["attributes"].items()}
    actual = function(*operands, **attributes)
    wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in operands]
    golden = function(*wide, **attributes)
    for one, other in zip(*((x if isinstance(x, tuple) else (x,)) for x in (actual, golden)), strict=True):
        torch.testing.assert_close(one, other.to(one.dtype), equal_nan=True)

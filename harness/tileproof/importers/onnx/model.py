"""The way in to the ONNX importer, which works without onnx as far as saying that it is missing."""

from collections.abc import Iterator
from pathlib import Path

from tileproof.errors import BadInput
from tileproof.importers.imported import Imported


def read_model(path: Path, dims: dict[str, int], seed: int = 0) -> Iterator[Imported]:
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise BadInput(f"{path}: reading a model needs the onnx extra: pip install 'tileproof[onnx]'") from None
    from tileproof.importers.onnx.rows import rows_of

    return rows_of(path, dims, seed)

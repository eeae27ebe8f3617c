"""The reader of ONNX models. This module loads without onnx, so that it can say that onnx is missing."""

from collections.abc import Iterator

from tileproof.errors import BadInput
from tileproof.readers.entry import Entry, Origin
from tileproof.spec.parsing import parse_dims


def read(origin: Origin) -> Iterator[Entry]:
    assert origin.file is not None
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise BadInput(f"{origin.file}: reading a model needs the onnx extra: pip install 'tileproof[onnx]'") from None
    from tileproof.readers.onnx.rows import rows_of

    return rows_of(origin.file, parse_dims(origin.options.dim), origin.options.seed)

"""Telling the files that hold cases by their names. Every pytest start loads this, so it imports nothing heavy."""

from pathlib import Path


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def is_imported(path: Path) -> bool:
    """A case table or a model. Excel keeps a `~$` file beside a workbook that is open."""
    is_table = path.suffix.lower() in (".csv", ".tsv", ".xlsx") and not path.name.startswith("~$")
    return (is_table or is_model(path)) and path.is_file()

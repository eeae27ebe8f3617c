"""Recognising a spec file from its text, because importing any other Python file could run a script."""

import re
from pathlib import Path

_MAKES_A_SPEC = re.compile(rb"\b(Spec|elementwise|operator|with_kernel)(\(| as )")


def is_test_file(path: Path) -> bool:
    return bool(re.fullmatch(r"test_.*|.*_test|conftest|__main__", path.stem))


def has_unused_spec(path: Path) -> bool:
    """Returns whether `path` is a test file that defines a spec at its top level and never uses it."""
    text = path.read_bytes() if path.suffix == ".py" and is_test_file(path) else b""
    names = re.findall(rb"^(\w+) = (?:tp|tileproof)\.(?:Spec|elementwise|operator|with_kernel)\(", text, re.MULTILINE)
    return any(len(re.findall(rb"(?<![\"'])\b%s\b" % name, text)) == 1 for name in names)


def is_spec_file(path: Path, named: bool = False) -> bool:
    """Returns whether the file seems to define specs. If the user `named` it, it only has to import tileproof."""
    if path.suffix != ".py" or is_test_file(path):
        return False
    text = path.read_bytes()
    imports = re.search(rb"^(import (.*, *)?|from )tileproof\b", text, re.MULTILINE)
    return bool(imports and (named or _MAKES_A_SPEC.search(text)))

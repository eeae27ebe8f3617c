"""Finding specs and kernels: in installed catalogues, and in files."""

import difflib
import importlib
import importlib.util
import pkgutil
import re
import sys
import traceback
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from tileproof.errors import BadInput, first_line, running_spec_code
from tileproof.scalars.tensors import without_device_autoload
from tileproof.spec.own_kernel import OwnKernel, own_kernel
from tileproof.spec.spec import Spec

ENTRY_POINT = "tileproof.catalogues"


@cache
def catalogue() -> dict[str, Spec]:
    """The operators of every installed catalogue, by name."""
    specs: dict[str, Spec] = {}
    for module in _catalogue_modules():
        for spec in _specs_in(module):
            if specs.setdefault(spec.name, spec) is not spec:
                raise BadInput(f"two installed specs are named {spec.name!r}; one is in {module.__name__}")
    return dict(sorted(specs.items()))


def find_spec(name: str | Spec) -> Spec:
    if isinstance(name, Spec):
        return name
    specs, plain = catalogue(), re.sub("^(binary|unary)_", "", name)  # nncase's names are accepted too
    if name in specs or plain in specs:
        return specs.get(name) or specs[plain]
    close = difflib.get_close_matches(name.lower(), specs, 1)
    raise BadInput(
        f"unknown operator {name!r}; {f'did you mean {close[0]}? ' if close else ''}`tileproof ops` lists them"
    )


def with_kernel(operator: str | Spec, kernel: Any) -> Spec:
    """The operator's spec, to be run on a user's kernel: a function, or `FILE.py:NAME`."""
    own = load_kernel(kernel) if isinstance(kernel, str) else own_kernel(kernel)
    spec = find_spec(operator)
    # Those of another kernel don't excuse this one.
    return replace(spec, own_kernel=own, expected_failures=())


@cache
def load_kernel(reference: str) -> OwnKernel:
    """From `FILE.py:NAME` or `MODULE:NAME`."""
    source, _, name = reference.rpartition(":")
    if not source or not all(map(str.isidentifier, name.split("."))):
        raise BadInput(f"a kernel is named as FILE.py:NAME or MODULE:NAME, not {reference!r}")
    if source.endswith(".py") and not Path(source).is_file():
        raise BadInput(f"{source}: no such file")
    with running_spec_code(f"importing {source}"), without_device_autoload():
        found: Any = _module_at(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), 1)
            raise BadInput(f"{source} has no {name}" + (f"; did you mean {close[0]}?" if close else ""))
        found = getattr(found, part)
    return own_kernel(found, name.rpartition(".")[2])


def specs_in_file(path: Path) -> list[Spec]:
    return _specs_in(_module_at(path.resolve()))


@cache
def _catalogue_modules() -> list[ModuleType]:
    modules = []
    with without_device_autoload():
        for entry in entry_points(group=ENTRY_POINT):
            package = importlib.import_module(entry.module)
            inside = pkgutil.walk_packages(getattr(package, "__path__", []), f"{package.__name__}.")
            modules += [package, *(importlib.import_module(module.name) for module in inside)]
    return modules


@cache
def _catalogue_files() -> dict[Path, ModuleType]:
    return {Path(module.__file__).resolve(): module for module in _catalogue_modules() if module.__file__}


@cache
def _module_at(path: Path) -> ModuleType:
    if path in _catalogue_files():
        return _catalogue_files()[path]
    # The file's folder becomes a package of a name of its own, so that a user's `ops` or `golden` hides
    # nothing, and relative imports work. Plain imports of its neighbours work through the search path.
    package = f"_tileproof_specs_{xxhash.xxh32_hexdigest(bytes(path.parent))}"
    if package not in sys.modules:
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(path.parent)]
        sys.path.append(str(path.parent))
    name = f"{package}.{path.stem.replace('.', '_')}"
    if name in sys.modules:
        return sys.modules[name]
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    try:
        with without_device_autoload():
            found.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise BadInput(f"{path}{f', line {line}' if line else ''}: {first_line(error)}") from None
    return module


def _specs_in(module: ModuleType) -> list[Spec]:
    """Those at its top level, alone or in a list, tuple or dict."""
    values = [
        list(v.values()) if isinstance(v, dict) else v for name, v in vars(module).items() if name != "__builtins__"
    ]
    found = [each for v in values for each in (v if isinstance(v, list | tuple) else [v]) if isinstance(each, Spec)]
    return list(dict.fromkeys(found))

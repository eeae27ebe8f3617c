"""Computing a digest of code from its syntax tree and, recursively, from everything that it refers to.

Comments, docstrings, annotations, layout, file names and the Python version don't count. Functions of the standard
library, of maths libraries and of tileproof itself count by name alone.
"""

import ast
import builtins
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from tileproof.errors import BadInput
from tileproof.scalars.dtypes import DType
from tileproof.scalars.tensors import checksum, is_tensor, to_numpy

LIBRARIES = {"numpy", "torch", "scipy", "ml_dtypes", "numba", "mpmath", "xxhash", *sys.stdlib_module_names}
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
_Definition = ast.FunctionDef | ast.Lambda


def fingerprint(*objects: object) -> str:
    """Returns a digest that changes when the code or the data behind any of the objects does."""
    return xxhash.xxh3_128_hexdigest(_Describer().describe(objects).encode())


class _Describer:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, bool | int | float | complex | bytes | DType | range | slice):
            return repr(value)
        if isinstance(value, str | PurePath | Enum | np.dtype):
            return ascii(str(value))
        if isinstance(value, np.generic) or is_tensor(value):
            array = to_numpy(value)
            return f"{array.dtype.name}{array.shape}{checksum(array)}"
        if isinstance(value, ModuleType):
            return value.__name__.rpartition(".")[2]
        if isinstance(value, tuple | list):
            return f"[{','.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        if id(value) in self.seen:
            return f"#{self.seen[id(value)][0]}"
        self.seen[id(value)] = len(self.seen), value
        return self.describe_composite(value)

    def describe_composite(self, value: Any) -> str:
        # A lambda has no name, and a closure holds its caller's values, so those are described in full.
        if _is_ours(value) and "<" not in value.__qualname__:
            return str(value.__qualname__)
        if isinstance(value, Mapping):
            return self.describe(list(value.items()))
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if type(value).__name__ == "CustomOpDef":
            return self.describe(_registered(value))
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, functools.cached_property):
            return self.describe(value.func)
        if isinstance(value, FunctionType) and not _from_library(value.__globals__.get("__name__")):
            return self.describe_function(value)
        for wrapped in ("py_func", "__wrapped__", "pyfunc"):  # numba, functools and numpy.vectorize set these.
            inner = getattr(value, wrapped, None)
            if isinstance(inner, FunctionType) and not _from_library(inner.__module__):
                return self.describe(inner)
        if inspect.isclass(value) and not _from_library(value.__module__):
            return self.describe_class(value)
        if hasattr(value, "__name__"):
            return str(value.__name__)
        return self.describe([type(value), _state(value)])

    def describe_class(self, cls: type) -> str:
        members = {
            name: member
            for name, member in sorted(vars(cls).items())
            if _written_by_hand(member) or not name.startswith(("__", "_abc_"))
        }
        return self.describe([cls.__bases__, members])

    def describe_function(self, function: FunctionType) -> str:
        text, chains, imports = _analyse(function.__code__, function.__code__.co_filename)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        package = function.__globals__.get("__package__")
        used = []
        for name, *attributes in chains:
            if name in imports:
                value = _imported(*imports[name], package)
            elif name in cells:
                value = cells[name].cell_contents
            else:
                value = function.__globals__.get(name, name if hasattr(builtins, name) else None)
            while attributes and isinstance(value, ModuleType) and not _from_library(value.__name__):
                value = getattr(value, attributes.pop(0), None)
            if attributes[:1] == ["ops"] and value is sys.modules.get("torch"):
                value = sys.modules["torch"]._library.custom_ops.OPDEFS.get("::".join(attributes[1:3]), value)
            used.append(value)
        used += [pair for pair in vars(function).items() if not pair[0].startswith("_")]
        return text + self.describe([used, function.__defaults__, function.__kwdefaults__])


def _is_ours(value: object) -> bool:
    """Returns whether the value is a function or class defined in tileproof, and not a user's wrapper of one."""
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else getattr(value, "__module__", "")
    return isinstance(value, FunctionType | type) and str(module).partition(".")[0] == "tileproof"


def _from_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


def _written_by_hand(member: object) -> bool:
    """Returns whether a class member is a user's method. Generated methods differ between Python versions."""
    if not isinstance(member, FunctionType) or _from_library(member.__globals__.get("__name__")):
        return False
    return not member.__code__.co_filename.startswith("<") and member.__code__.co_name != "__annotate__"


def _state(instance: object) -> object:
    if dataclasses.is_dataclass(instance):
        return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    if hasattr(instance, "state_dict"):
        modules: Any = getattr(instance, "modules", list)()
        return [repr(instance), instance.state_dict(), *([type(each), _settings(each)] for each in modules)]
    if _from_library(type(instance).__module__):
        try:
            reduced = instance.__reduce_ex__(2)  # This gives the state that a copy would get, and pickles nothing.
        except TypeError:
            return re.sub(" at 0x[0-9a-f]+", "", repr(instance))
        return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
    return getattr(instance, "__dict__", {name: getattr(instance, name) for name in getattr(instance, "__slots__", ())})


def _settings(owner: Any, depth: int = 2) -> object:
    """Returns the public numbers, strings, tensors and functions held by a torch module or its config objects."""
    plain = (bool, int, float, str, tuple, list, dict, FunctionType)
    public = {name: value for name, value in vars(owner).items() if name[0] != "_"}
    nested = [
        _settings(each, depth - 1)
        for each in public.values()
        if depth and hasattr(each, "__dict__") and not callable(each)
    ]
    unsaved = [owner._buffers[name] for name in sorted(getattr(owner, "_non_persistent_buffers_set", ()))]
    values = {name: each for name, each in public.items() if isinstance(each, plain) or is_tensor(each)}
    return [values, nested, unsaved]


def _registered(operator: Any) -> list[object]:
    """Returns the user's functions behind a `torch.library.custom_op`."""
    wrappers = map(inspect.unwrap, operator._backend_fns.values())
    return [operator._init_fn, *(inspect.getclosurevars(each).nonlocals.get("fn") for each in wrappers)]


def _imported(module: str, name: str | None, package: str | None) -> object:
    """Returns the object that an import statement inside a function refers to, or only its name for a library."""
    if _from_library(module):
        return f"{module}.{name}"
    loaded = importlib.import_module(module, package)
    if name is None:
        return loaded
    return getattr(loaded, name) if hasattr(loaded, name) else importlib.import_module(f"{loaded.__name__}.{name}")


@functools.cache
def _analyse(code: CodeType, file: str) -> tuple[str, list[tuple[str, ...]], dict[str, tuple[str, str | None]]]:
    """Returns a function's syntax tree as text, the non-local dotted names that it reads, and its imports."""
    definition = _definition(code, file)
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    nodes = [node for statement in body for node in _walk(statement)]
    imports: dict[str, tuple[str, str | None]] = {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                imports[alias.asname or alias.name] = "." * node.level + (node.module or ""), alias.name
            else:
                top = alias.name.partition(".")[0]
                imports[alias.asname or top] = alias.name if alias.asname else top, None
    local = set(code.co_varnames + code.co_cellvars) - set(imports)
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    chains = [_dotted(node) for node in nodes if id(node) not in inner]
    # Which names of a comprehension count as the function's locals differs between Python versions.
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    outside = sorted({chain for chain in chains if chain and chain[0] not in local})
    text = _dump([definition.args, body])
    return f"not {text}" if _was_edited(code, file) else text, outside, imports


def _was_edited(code: CodeType, file: str) -> bool:
    """Returns whether the source file has changed since `code` was loaded. Code that pytest rewrote is exempt."""
    return code not in _compiled(file) and "@pytest_ar" not in code.co_names


@functools.cache
def _compiled(file: str) -> set[CodeType]:
    with warnings.catch_warnings(action="ignore"):  # Importing the file has already shown its warnings.
        found = [compile(_tree_of(file), file, "exec", dont_inherit=True)]
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return set(found)


def _definition(code: CodeType, file: str) -> _Definition:
    """Returns the syntax tree of the `def` or lambda in `file` from which `code` was compiled."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    ]

    def holds_code(node: _Definition) -> bool:
        if isinstance(node, ast.FunctionDef):
            return node.name == code.co_name
        start, end = ((node.body.lineno, node.body.col_offset), (node.end_lineno or 0, node.end_col_offset or 0))
        is_inside = not spans or any(start <= first and last <= end for first, last in spans)
        return code.co_name == "<lambda>" and is_inside

    candidates = [node for node in _definitions_in(file).get(code.co_firstlineno, []) if holds_code(node)]
    arguments = code.co_varnames[: code.co_argcount]
    for node in candidates:
        if tuple(each.arg for each in node.args.posonlyargs + node.args.args) == arguments:
            return node
    raise BadInput(f"the source of {code.co_name} in {file} can't be read, so its goldens can't be checked")


@functools.cache
def _tree_of(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


@functools.cache
def _definitions_in(file: str) -> dict[int, list[_Definition]]:
    by_line: dict[int, list[_Definition]] = {}
    for node in ast.walk(_tree_of(file)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            decorators = getattr(node, "decorator_list", [])
            by_line.setdefault(min(each.lineno for each in [node, *decorators]), []).append(node)
    return by_line


def _fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)


def _walk(node: object) -> Iterator[ast.AST]:
    if isinstance(node, list):
        for item in node:
            yield from _walk(item)
    elif isinstance(node, ast.AST) and not isinstance(node, ast.Raise):
        yield node
        yield from _walk([value for _, value in _fields(node)])


def _dotted(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*head, node.attr) if (head := _dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _dump(node: object) -> str:
    if isinstance(node, list):
        kept = [item for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))]
        return f"[{','.join(map(_dump, kept))}]"
    if isinstance(node, ast.Raise):  # The wording of an error changes no golden.
        return "raise"
    if isinstance(node, ast.JoinedStr):  # Some Python versions keep empty text between the fields of an f-string.
        return _dump([part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")])
    if isinstance(node, ast.AST):
        fields = (f"{name}={_dump(value)}" for name, value in _fields(node) if value is not None and value != [])
        return f"{type(node).__name__}({','.join(fields)})"
    return ascii(node)

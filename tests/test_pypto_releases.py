"""What generated kernels use of PyPTO, against its source. PYPTO_SOURCE names checkouts, with colons between them."""

import ast
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

import tileproof as tp
from tileproof.kernel import program, routine
from tileproof.kernel.soc import SOCS
from tileproof.readers.entry import STRESS
from tileproof.run.selection import select
from tileproof.settings import CaseOptions
from tileproof.targets.pypto.spellings import spelling
from tileproof.targets.pypto.target import PYPTO

CHECKOUTS = [Path(each) for each in os.environ.get("PYPTO_SOURCE", "").split(":") if each]
pytestmark = [pytest.mark.conformance, pytest.mark.parametrize("checkout", CHECKOUTS, ids=lambda path: path.name)]
OPERATION_OF = {
    program.Scan: "cumsum",
    program.Sort: "argsort",
    program.Swap: "transpose",
    program.Take: "index_select",
}
# The C++ checks an operation's types under its own name in capitals, or under one of these.
CHECKED_AS = dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), "COMPARE") | {"index_select": "GATHER"}


@cache
def used():
    """Returns the dotted names, the forms of the calls, and each SoC, operation and type, over the full suite."""
    names, calls, types, sources = set(), set(), set(), set()
    for entry in select([], CaseOptions("full")):
        for soc in () if entry.source == STRESS else SOCS.values():  # Stress cases differ only in sizes and values.
            with suppress(tp.Unsupported, tp.BadInput):
                generated = PYPTO.generate(entry.case.call, soc, entry.case.tiling)
                sources.add(generated.definitions)
                types |= {(soc.name, *each) for stage in generated.program.steps for each in operations(stage)}
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Attribute) and (name := ast.unparse(node)).startswith("pypto."):
            names.add(name.removeprefix("pypto."))
        elif isinstance(node, ast.Call) and (name := ast.unparse(node.func)).startswith("pypto."):
            calls.add((name.removeprefix("pypto."), len(node.args), tuple(each.arg for each in node.keywords)))
    return names, calls, types


def operations(stage):
    for node in stage.nodes:
        match node:
            case program.Apply():
                yield spelling(node.primitive).function, node.args[-1].dtype.pypto
            case program.Reduce():
                yield spelling(node.reduction).function, node.dtype.pypto
            case program.Cast() if not isinstance(node.args[0], program.Matmul):
                yield "cast", node.args[0].dtype.pypto, node.dtype.pypto
            case program.Matmul():
                yield "matmul", node.left.buffer.dtype.pypto
            case routine.Dot():
                yield "matmul", node.args[0].dtype.pypto
            case routine.Fill():
                yield "full", node.dtype.pypto
            case program.Expand() if isinstance(node.args[0], program.Scalar):
                yield "full", node.dtype.pypto
            case program.Expand() if any(
                a != b and n > 1 for a, b, n in zip(node.shape, node.args[0].shape, stage.view, strict=True)
            ):
                yield "expand_clone", node.dtype.pypto
            case program.Scan() | program.Sort():
                yield OPERATION_OF[type(node)], node.args[0].dtype.pypto
            case program.Swap() | program.Take():
                yield OPERATION_OF[type(node)], node.dtype.pypto
    for store in stage.stores:
        if store.rows is not None:
            yield "index_put_" + " accumulate" * bool(store.combine), store.value.dtype.pypto


@cache
def definitions(checkout):
    """Returns each name that the package defines, with the source of its functions and constructors."""
    package, found = checkout / "python/pypto", {}
    for path in (*package.glob("*.py"), *package.glob("op/*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef):
                found.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.ClassDef):
                found[node.name] = [each for each in node.body if getattr(each, "name", "") == "__init__"]
            elif isinstance(node, ast.Assign):
                found[ast.unparse(node.targets[0])] = [ast.unparse(node.value)]
    return {name: found.get(each[0], []) if each and isinstance(each[0], str) else each for name, each in found.items()}


def accepts(function, count, keywords):
    """A keyword that goes to `**kwargs` must be named in the function."""
    signature = function.args
    by_place = [each.arg for each in signature.posonlyargs + signature.args]
    by_place = by_place[1:] if function.name == "__init__" else by_place
    named = {*by_place[count:], *(each.arg for each in signature.kwonlyargs)}
    named |= set(re.findall(r"\w+", ast.unparse(function))) if signature.kwarg else set()
    required = by_place[count : len(by_place) - len(signature.defaults)]
    return (count <= len(by_place) or signature.vararg) and set(required) <= set(keywords) <= named


def test_every_name_exists(checkout):
    bindings = "".join(path.read_text() for path in checkout.glob("python/src/**/*.cpp"))
    members = set(re.findall(r"(\w+)::(\w+)\)", bindings))
    jit = re.search(r"\bjit\b", (checkout / "python/pypto/frontend/__init__.py").read_text())
    known = {
        *definitions(checkout),
        *(".".join(pair) for pair in members),
        *(["frontend", "frontend.jit"] if jit else []),
    }
    print(f"{len(used()[0])} names")
    assert len(used()[0]) > 50 and not used()[0] - known


def test_every_call_fits_a_signature(checkout):
    functions = definitions(checkout)
    print(f"{len(used()[1])} forms of calls")
    assert not [call for call in used()[1] if not any(accepts(each, *call[1:]) for each in functions[call[0]])]


def plain(name):
    return name.upper().replace("_", "")


def documented(checkout, soc, operation):
    """Returns the lines of an operation's page that hold for this SoC, up to its example; None if it has no page."""
    name, _, condition = operation.partition(" ")
    pages = [path for path in checkout.glob("docs/**/api/operation/pypto-*.md") if plain(path.stem[6:]) == plain(name)]
    if not pages:
        return None
    (page,) = pages
    text = page.read_text().replace("\\_", "_").partition("## 参数说明")[2].partition("## 调用示例")[0]
    ours, theirs = ("950", "A2") if soc == "950" else ("A2", "950")
    lines, heading = [], ""
    for line in text.splitlines():
        heading = line if line.startswith("#") else heading
        if "不支持DT" not in line and not any(theirs in each and ours not in each for each in (heading, line)):
            lines.append(line)
    return [line for line in lines if condition and f"{condition}为True" in line and "DT_" in line] or lines


def enforced(checkout, soc):
    """Returns the types that the C++ lets each operation have, where it names them in a set."""
    found = {}
    for path in checkout.glob("framework/src/interface/operation/**/*.cpp"):
        sets = {}
        pattern = r"(\w+) = \{\s*((?:DataType::)?DT_[^}]*)}|(\w+) =\s*GetSupportedDataTypesByArch\((\w+),\s*(\w+)\)|"
        for each in re.finditer(
            pattern + r'CheckTensorDataType\((?:self|input)\b[^;]*?, (\w+), "(\w+)"\)', path.read_text()
        ):
            if each[1]:
                sets[each[1]] = set(re.findall(r"DT_\w+", each[2]))
            elif each[3]:
                sets[each[3]] = sets.get(each[5 if soc == "950" else 4], set())
            elif sets.get(each[6]):
                found.setdefault(plain(each[7]), set()).update(sets[each[6]])
    return found


def refused_among(checkout, soc, uses):
    in_the_source, refused, checked = enforced(checkout, soc), [], 0
    for operation, *kinds in uses:
        # A cast's source comes first in its line.
        pattern = rf"^[^D]*{kinds[0]}\b.*{kinds[1]}\b" if operation == "cast" else rf"{kinds[0]}(?![A-Z0-9])"
        allowed = in_the_source.get(CHECKED_AS.get(operation, plain(operation)), kinds)
        checked += allowed is not kinds
        lines = documented(checkout, soc, operation)
        is_listed = allowed is not kinds if lines is None else any(re.search(pattern, line) for line in lines)
        if kinds[0] not in allowed or not is_listed:
            refused.append((operation, *kinds))
    print(f"{len(uses)} uses of a type against the docs, and {checked} of them against the C++ too")
    return refused


@pytest.mark.parametrize("soc", SOCS)
def test_every_type_is_allowed(checkout, soc):
    uses = sorted(use[1:] for use in used()[2] if use[0] == soc)
    assert len(uses) > 100 and not refused_among(checkout, soc, uses)


def test_what_pypto_lacks_is_noticed(checkout):
    lacking = [("exp", "DT_INT32"), ("cast", "DT_INT64", "DT_FP16"), ("matmul", "DT_INT16")]
    if "explicit_dtype" in (checkout / "python/pypto/tensor.py").read_text():  # It is 9.1 or later.
        lacking += [("eq", "DT_BF16"), ("index_put_ accumulate", "DT_INT64")]
    assert refused_among(checkout, "910B", lacking) == lacking
    assert not any(accepts(each, 2, ("axis",)) for each in definitions(checkout)["sum"])

"""Turning a model's nodes into named entries. Duplicate cases are merged, and every node is counted."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from onnx import ModelProto

from tileproof.errors import BadInput, counted
from tileproof.readers.entry import Entry
from tileproof.readers.onnx.data_sets import DataSet, data_sets
from tileproof.readers.onnx.graph import Outcome, Scope, Walk
from tileproof.readers.onnx.inputs import declared_in, inputs_of, weights_of
from tileproof.readers.onnx.model_file import default_opset, load_model
from tileproof.readers.onnx.values import Value, digest_of

_LONGEST_NAME = 48


def rows_of(path: Path, dims: Mapping[str, int], seed: int) -> Iterator[Entry]:
    model = load_model(path)
    graph, weights, sets = model.graph, weights_of(model.graph, path), data_sets(path)
    for data_set in sets or (None,):
        inputs, sizes = inputs_of(graph, path, dims, data_set)
        scope, (name, label) = weights | inputs, _names(path, data_set if len(sets) > 1 else None)
        walk = Walk(path, seed, default_opset(model), declared_in(graph, sizes))
        rows, counts = _rows(model, list(walk.through(graph.node, scope)), name, label)
        check, unchecked = _check(model, scope, data_set) if data_set else (None, [])
        rows = rows or [_all_folded(name, label, check)]
        summary = f"{name}: {counted(counts.total(), 'node')}: "
        summary += ", ".join(f"{count} {fate}" for fate, count in counts.items() if count or fate != "in error")
        summary += "".join(f"; its expected output {each!r} can't be checked" for each in unchecked)
        # A model of one node needs no summary, and a folder may hold thousands of them.
        remark = summary if counts.total() > 1 or unchecked else ""
        yield from (replace(row, check=check, remark=remark) for row in rows)


def _all_folded(name: str, label: str, check: Callable[[], None] | None) -> Entry:
    """Returns the one entry of a model that gives no cases: an error if `check` fails, and otherwise a skip."""
    try:
        if check:
            check()
    except BadInput as error:
        return Entry(name, label, "model", status="error", reason=str(error))
    return Entry(
        name, label, "model", status="skipped", reason=f"{name}: its nodes are all folded, so there is nothing to test"
    )


def _rows(model: ModelProto, outcomes: list[Outcome], name: str, label: str) -> tuple[list[Entry], Counter[str]]:
    rows: list[Entry] = []
    seen: set[str] = set()
    counts = Counter(dict.fromkeys(("covered", "merged", "folded", "unsupported", "in error"), 0))
    for at, (node, outcome) in enumerate(zip(model.graph.node, outcomes, strict=True)):
        source = f"{name}, node {at} {node.name!r}" if node.name else f"{name}, node {at}"
        node_label = f"{label}.{at}" + f"_{_word(node.name)}".rstrip("_")
        row = Entry(source, node_label, _word(node.op_type))
        new = {case.description: case for case in outcome.cases if case.description not in seen}
        seen |= new.keys()
        for case in new.values():
            rows.append(replace(row, operator=case.call.spec.name, case=replace(case, label=node_label)))
        if outcome.problem:
            status = "error" if isinstance(outcome.problem, BadInput) else "unsupported"
            rows.append(replace(row, status=status, reason=f"{source}: {outcome.problem}"))
            counts["in error" if status == "error" else status] += 1
        else:
            counts["covered" if new else "merged" if outcome.cases else "folded"] += 1
    return rows, counts


def _check(model: ModelProto, scope: Scope, data_set: DataSet) -> tuple[Callable[[], None], list[str]]:
    """Returns a function that checks the data set's expected outputs, and the names of the outputs it can't check."""
    expected = {name: v for name, v in data_set.tensors("output", model.graph.output).items() if isinstance(v, Value)}
    ours = {name: value for name in expected if isinstance(value := scope.get(name), Value) and value.known}
    unchecked = [each.name for each in model.graph.output if each.name not in ours]
    return cache(partial(data_set.check, ours, expected)), unchecked


def _names(path: Path, data_set: DataSet | None) -> tuple[str, str]:
    """Returns the model's name for messages, and its label for case ids.

    Many files are called model.onnx, so the label includes a digest of the path. The path is relative to the project's
    root, if there is one, so that ids are the same in every clone.
    """
    place = path.parent.resolve() / path.name
    root = next((each for each in reversed(place.parents) if (each / "pyproject.toml").is_file()), place.anchor)
    plain = path.stem == "model"
    name = f"{place.parent.name}/{path.name}" if plain else path.name
    label = f"{_word(place.parent.name if plain else path.stem)}.{digest_of(place.relative_to(root).parts)[:8]}"
    if data_set is None:
        return name, label
    return f"{name} on {data_set.folder.name}", f"{label}.{data_set.folder.name.removeprefix('test_data_')}"


def _word(text: str) -> str:
    """Returns the text with only letters, digits and underscores. Of a long text, it keeps the end."""
    return re.sub(r"[^A-Za-z0-9]+", "_", str(text))[-_LONGEST_NAME:].strip("_")

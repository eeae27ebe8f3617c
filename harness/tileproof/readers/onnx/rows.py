"""A model's nodes as named cases, with duplicates merged and every node counted."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from onnx import ModelProto

from tileproof.errors import BadInput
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
        summary = f"{name}: {counts.total()} node{'s' * (counts.total() != 1)}: "
        summary += ", ".join(f"{count} {fate}" for fate, count in counts.items() if count or fate != "in error")
        summary += "".join(f"; its expected output {each!r} can't be checked" for each in unchecked)
        # The rows of a single node say it all, and a folder may hold thousands of such models.
        remark = summary if counts.total() > 1 or unchecked else ""
        yield from (replace(row, check=check, remark=remark) for row in rows)


def _all_folded(name: str, label: str, check: Callable[[], None] | None) -> Entry:
    """No case is left to carry the check, so it runs here."""
    try:
        if check:
            check()
    except BadInput as error:
        return Entry(name, label, "model", status="error", reason=str(error))
    return Entry(name, label, "model", status="skipped", reason=f"{name}: its nodes are all folded")


def _rows(model: ModelProto, outcomes: list[Outcome], name: str, label: str) -> tuple[list[Entry], Counter[str]]:
    rows: list[Entry] = []
    seen: set[str] = set()
    counts = Counter(dict.fromkeys(("covered", "merged", "folded", "unsupported", "in error"), 0))
    for at, (node, outcome) in enumerate(zip(model.graph.node, outcomes, strict=True)):
        source = f"{name}, node {at}" + f" {node.name!r}" * bool(node.name)
        own = f"{label}.{at}" + f"_{_word(node.name)}".rstrip("_")
        row = Entry(source, own, _word(node.op_type))
        new = {case.description: case for case in outcome.cases if case.description not in seen}
        seen |= new.keys()
        rows += [replace(row, operator=case.call.spec.name, case=replace(case, label=own)) for case in new.values()]
        if outcome.problem:
            invalid = isinstance(outcome.problem, BadInput)
            rows.append(
                replace(row, status="error" if invalid else "unsupported", reason=f"{source}: {outcome.problem}")
            )
            counts["in error" if invalid else "unsupported"] += 1
        else:
            counts["covered" if new else "merged" if outcome.cases else "folded"] += 1
    return rows, counts


def _check(model: ModelProto, scope: Scope, data_set: DataSet) -> tuple[Callable[[], None], list[str]]:
    """The check that all of a data set's cases share, and the outputs that it leaves out."""
    expected = {name: v for name, v in data_set.tensors("output", model.graph.output).items() if isinstance(v, Value)}
    ours = {name: value for name in expected if isinstance(value := scope.get(name), Value) and value.known}
    unchecked = [each.name for each in model.graph.output if each.name not in ours]
    return cache(partial(data_set.check, ours, expected)), unchecked


def _names(path: Path, data_set: DataSet | None) -> tuple[str, str]:
    """The model's name in messages, and in ids.

    Many files are called model.onnx, so an id holds a digest of the path. That counts from the project's root,
    where there is one, so that ids are the same in every clone.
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
    """The end of a long name tells most."""
    return re.sub(r"[^A-Za-z0-9]+", "_", str(text))[-_LONGEST_NAME:].strip("_")

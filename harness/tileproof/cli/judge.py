"""`tileproof judge`."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from tileproof.api.calls import bind_values, judge_outputs
from tileproof.errors import BadInput
from tileproof.golden.tensor_files import is_tensor_file, read_tensor
from tileproof.kernel.tracing import TensorType
from tileproof.readers.locating import origins_of
from tileproof.run.context import criteria_of
from tileproof.scalars.dtypes import Array, DType, as_dtype
from tileproof.scalars.element import Element
from tileproof.settings import load_settings
from tileproof.spec.loading import catalogue
from tileproof.spec.parsing import parse_attribute, parse_operands
from tileproof.spec.spec import Spec


def judge(arguments: Namespace) -> int:
    settings = load_settings({name: getattr(arguments, name) for name in ("attr", "standard", "also", "accept")})
    target, *files = arguments.targets
    spec = _spec(target, settings.project_targets)
    attributes = dict(map(parse_attribute, settings.case_options.attr))
    operands = _operands(spec, files, arguments.shape, arguments.dtype and as_dtype(arguments.dtype), attributes)
    call, inputs = bind_values(spec, operands, attributes)
    if len(arguments.actual) != len(call.outputs):
        raise BadInput(f"{spec.name} has {len(call.outputs)} outputs, but --actual names {len(arguments.actual)}")
    pairs = zip(arguments.actual, call.outputs, strict=True)
    actual = [read_tensor(text, output.shape, output.dtype) for text, output in pairs]
    verdict = judge_outputs(call, inputs, actual, criteria_of(replace(settings, frozen=False)))
    if spec.name == target and catalogue().get(target, spec) is not spec:
        print(f"note: {target} is the project's operator, not the built-in one")
    print(f"{call}\n{verdict}")
    return int(not verdict.passed)


def _spec(target: str, project: tuple[str, ...]) -> Spec:
    """Returns the one spec that `target` names: an operator, a spec file, or `FILE.py:NAME`."""
    file, _, name = target.rpartition(":") if ".py:" in target else (target, "", "")
    specs = [origin.spec() for origin in origins_of(file, project=project) if origin.operator]
    chosen = {spec.name: spec for spec in specs if name in ("", spec.name)}
    if len(chosen) != 1:
        raise BadInput(f"{target}: name one operator as {file}:NAME; it has {', '.join(spec.name for spec in specs)}")
    return chosen.popitem()[1]


def _operands(
    spec: Spec, texts: list[str], shapes: str | None, dtype: DType | None, attributes: dict[str, Any]
) -> list[Any]:
    """Returns the operands that `texts` name: a tensor for each file, and a scalar or None for any other text.

    `shapes` has one shape for each file, or a single shape from which the spec derives them all.
    """
    listed: list[Any] = parse_operands(shapes) if shapes else []
    count = sum(map(is_tensor_file, texts))
    if len(listed) == 1 and isinstance(listed[0], tuple):
        listed = spec.spread(listed[0], attributes, count)
    listed = [each for each in listed if isinstance(each, tuple | TensorType)]
    if listed and len(listed) < count:
        raise BadInput(f"--shape gives {len(listed)} shapes for {count} files, but each file needs one")
    operands: list[Array | Element | None] = []
    for text, declared in zip(texts, [*spec.operands_for(len(texts)), *[None] * len(texts)], strict=False):
        if not is_tensor_file(text):
            operands.append(_scalar(text))
            continue
        given = listed.pop(0) if listed else None
        if isinstance(given, TensorType):
            operands.append(read_tensor(text, given.shape, given.dtype, strict=True))
        else:
            allowed = declared.dtypes if declared else None
            known = (allowed[0] if len(allowed) == 1 else None) if allowed else dtype
            operands.append(read_tensor(text, given, known, strict=True))
    return operands


def _scalar(text: str) -> Element | None:
    """Returns the scalar for a text such as `0.5` or `fp16:0.5`, and None for `none`."""
    dtype, colon, value = text.partition(":")
    if colon:
        return Element.parse(dtype, value)
    return None if text == "none" else Element.of(parse_attribute(f"_={text}")[1])

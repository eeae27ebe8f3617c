"""Reading what users type: shapes, attributes and `-k` expressions."""

import ast
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from tileproof.errors import BadInput
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Shape, as_dtype
from tileproof.scalars.element import Element
from tileproof.spec.sample import SampleOperand

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf"), "-inf": -float("inf"), "nan": float("nan")}


def parse_shape(text: str, lowest: int = 0) -> Shape:
    if text.strip().lower() == "scalar":
        return ()
    sizes = re.split(r"[xX*,]", text.strip(" []()"))
    if not all(re.fullmatch(r"\s*-?\d{1,20}\s*", size) and int(size) >= lowest for size in sizes):
        raise BadInput(f"{text!r} is not a shape such as 37x100")
    return tuple(map(int, sizes))


def parse_operands(text: str) -> list[SampleOperand]:
    """Returns the operands in a comma-separated list, each written like `37x100`, `19x1:int64` or `fp32:0.5`."""
    operands: list[SampleOperand] = []
    for part in text.split(","):
        head, colon, tail = part.strip().partition(":")
        if head == "none":
            operands.append(None)
        elif not colon:
            operands.append(parse_shape(head))
        elif head[:1].isdigit() or head == "scalar":
            operands.append(TensorType(parse_shape(head), as_dtype(tail)))
        else:
            operands.append(Element.parse(head, tail))
    return operands


def parse_attribute(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise BadInput(f"--attr takes NAME=VALUE, not {text!r}")
    if value.lower() in _WORDS:
        return name, _WORDS[value.lower()]
    if re.fullmatch(r"-?\d+:-?\d+(,-?\d+:-?\d+)*", value):  # A case id writes pairs in this way.
        return name, [tuple(map(int, pair.split(":"))) for pair in value.split(",")]
    if re.fullmatch(r"[a-z]\w*:.+", value):
        return name, Element.parse(*value.split(":", 1))
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def parse_dims(texts: Iterable[str]) -> dict[str, int]:
    sizes = {}
    for text in (part for each in texts for part in each.split(",")):
        name, _, size = (part.strip() for part in text.rpartition("="))
        if not name or not re.fullmatch(r"\d{1,18}", size):
            raise BadInput(f"--dim takes NAME=SIZE, not {text!r}")
        sizes[name] = int(size)
    return sizes


def parse_keyword(expression: str) -> Callable[[str], bool]:
    """Returns a function that tests a case id against a `-k` expression. It works as in pytest, and allows `*`."""
    tokens = re.findall(r"[()]|[^\s()]+", expression)[::-1]
    malformed = BadInput(f"-k {expression!r} is not an expression such as 'fp16 and not special'")

    def accept(word: str) -> bool:
        return bool(tokens) and tokens[-1] == word and bool(tokens.pop())

    def chain(word: str, part: Callable[[], Callable[[str], bool]], combine: Any) -> Callable[[str], bool]:
        parts = [part()]
        while accept(word):
            parts.append(part())
        return lambda text: bool(combine(each(text) for each in parts))

    def either() -> Callable[[str], bool]:
        return chain("or", lambda: chain("and", single, all), any)

    def single() -> Callable[[str], bool]:
        if accept("not"):
            inner = single()
            return lambda text: not inner(text)
        if accept("("):
            inner = either()
            if not accept(")"):
                raise malformed
            return inner
        if not tokens or tokens[-1] in ("and", "or", ")"):
            raise malformed
        pattern = f"*{tokens.pop().lower()}*"
        return lambda text: fnmatchcase(text.lower(), pattern)

    matches = either()
    if tokens:
        raise malformed
    return matches

"""Parsing the cells of a case table."""

import re

from tileproof.errors import BadInput
from tileproof.scalars.dtypes import Shape


def words(text: str) -> list[str]:
    """`a, b`, with or without brackets."""
    inside = text.strip().removeprefix("[").removesuffix("]")
    return [word.strip().strip("'\"") for word in inside.split(",")] if inside.strip() else []


def lists(text: str) -> list[list[str]]:
    """`[a, b], [c]`, with or without outer brackets."""
    if not re.fullmatch(r"\[?\s*(\[[^][]*\]\s*,?\s*)+\]?", text) or text.count("[") != text.count("]"):
        raise BadInput(f"{text!r} is not one or more lists such as [2, 3]")
    return [words(inside) for inside in re.findall(r"\[([^][]*)\]", text)]


def integers(items: list[str]) -> Shape:
    for item in items:
        if not re.fullmatch(r"[+-]?\d{1,20}(\.0*)?", item):
            raise BadInput(f"{item!r} is not a whole number")
    return tuple(int(item.partition(".")[0]) for item in items)


def shapes(text: str) -> list[Shape]:
    found = [integers(items) for items in lists(text)]
    if any(size < 0 for shape in found for size in shape):
        raise BadInput(f"{text!r} has a negative size")
    return found


def flag(text: str) -> bool:
    truth = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
    if text.lower() not in truth:
        raise BadInput(f"{text!r} is neither true nor false")
    return truth[text.lower()]

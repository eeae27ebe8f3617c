"""The supported chips (SoCs), with the memory sizes from PyPTO's configuration files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tileproof.errors import BadInput

BLOCK_BYTES = 32


@dataclass(frozen=True, eq=False)
class Soc:
    name: str
    memories: Mapping[str, int]
    flushes_subnormals: bool = False  # It says whether exp, log, sqrt and divide flush subnormals by default.


_SHARED = {"L1": 524_288, "L0A": 65_536, "L0B": 65_536}
SOCS = {
    "910B": Soc("910B", {"UB": 196_608, **_SHARED, "L0C": 131_072}),
    "950": Soc("950", {"UB": 253_952, **_SHARED, "L0C": 262_144}, flushes_subnormals=True),
}
DEFAULT_SOC = SOCS["910B"]
# Atlas A2 and A3 (whose chips are named Ascend910_93..) have the same memories.
_PREFIXES = {"910B": "910B", "910_93": "910B", "A2": "910B", "A3": "910B", "950": "950"}


def find_soc(name: str | None) -> Soc:
    """Returns the chip with this name, such as `910B`, `A2` or `Ascend910B3`. None gives the default chip."""
    plain = (name or DEFAULT_SOC.name).upper().removeprefix("ASCEND").lstrip(" _")
    for prefix, family in _PREFIXES.items():
        if plain.startswith(prefix):
            return SOCS[family]
    raise BadInput(f"unknown SoC {name!r}; the SoCs are {', '.join(SOCS)}")


def soc_of_card(name: str) -> Soc | None:
    """Returns the chip for a card's name, or None if it is unsupported, like the first-generation `Ascend910B`."""
    return find_soc(name) if re.match(r"Ascend(910B\d|910_93|950)", name) else None


def align_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

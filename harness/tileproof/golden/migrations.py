"""Keeping stored goldens fresh where a release rewrote code and left its values alone."""

import json
import lzma
from dataclasses import dataclass
from functools import cache
from importlib import resources
from types import MethodType, ModuleType
from typing import Any

from tileproof.golden.fingerprint import Describer

# A digest of a released reference and budget, and that of the code which stands for them today. Add a row only after
# `tileproof golden check` finds no drift in a store of that release. A later change to the code ends its effect.
REWRITTEN = {
    "baf2d0c567cfcb900fa8c59692d3ae09": "82410be53609f583ec81b82d8a14c4ee",  # attention
    "0854606832245156affe4bc32abeccf6": "4baaba50a38ad9782ab0da202a4bc5be",  # exp
    "c62fb09793f589aa74de82c3dd176f9e": "ff5a9bb9e96e1c9cb538406645a9f736",  # layer_norm
    "4e1d43c20a5cfc556d2ffa47ac52a8ad": "d705e60d2e787683846c6f42b741491d",  # log_softmax
    "be86746a8ece33f498f27d8ef07d192a": "7ea7e7eb0dd25e68c423c63affc9c749",  # quantize
    "f5ad7469bc0d34d96f9b121c8dbeb744": "71ba985a685b19d023b872ee6f989c1b",  # rms_norm
    "51b5e3fdc24124f35f1a99374e6d1f9d": "f2abc582260afe12f0548d02b0fae215",  # sigmoid
    "a88d89ec6f3146db25131c2bc7fabbb1": "bcb683e0bd01e4881d66755b4eb7db95",  # silu
    "b395a385726ff567c70d0194d2849f5e": "63c35df39d10daa31a534f885c8b5e89",  # softmax
    "69065eb0ff56a1c2b91515ebd3654da0": "13751e3e52036ed25a599af595933e4c",  # swiglu
    "84f8975a530725a3e66159905484f774": "4b041bc999646365bfd41ca27f208680",  # variance
}


@dataclass(frozen=True, eq=False)
class _Recorded:
    """A function, class or table as it was described: text, and the numbers of the others that it refers to."""

    parts: list[str | int]


class AsFirstReleased(Describer):
    """The first releases took tileproof's own code into a golden's digest. This gives those digests from a record."""

    def describe(self, value: Any) -> str:
        return super().describe(_record()[0].get(_name_of(value), value))

    def describe_composite(self, value: Any) -> str:
        if not isinstance(value, _Recorded):
            return super().describe_composite(value)
        return "".join(part if isinstance(part, str) else self.describe(_record()[1][part]) for part in value.parts)


@cache
def _record() -> tuple[dict[str, _Recorded], list[_Recorded]]:
    stored = json.loads(lzma.decompress(resources.files(__package__).joinpath("released_code.json.xz").read_bytes()))
    nodes = list(map(_Recorded, stored["nodes"]))
    return {name: nodes[at] for name, at in stored["names"].items()}, nodes


def _name_of(value: object) -> str:
    if isinstance(value, MethodType | ModuleType):
        return ""
    package = str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]
    return f"{package}:{getattr(value, '__qualname__', None) or getattr(value, '__name__', None)}"

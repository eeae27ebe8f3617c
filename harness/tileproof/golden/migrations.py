"""Keeping stored goldens fresh where a release rewrote code and left its values alone."""

import json
import lzma
from dataclasses import dataclass
from functools import cache
from importlib import resources
from types import MethodType, ModuleType
from typing import Any, get_origin

from tileproof.golden.fingerprint import LIBRARIES, Describer, package_of

# A digest of a released reference and budget, and that of the code which stands for them today. Add a row only after
# `tileproof golden check` finds no drift in a store of that release. A later change to the code ends its effect.
REWRITTEN = {
    "8e3ce0b6efdc63401217526b719cecce": "1902963a81985e135298184109e44bef",  # argsort
    "0854606832245156affe4bc32abeccf6": "aa98f0dc3d43d1d7b2781145140d9b47",  # exp
    "6d138015d3a5029d410d63714ec8924f": "079550d6be890ddbcd7e4a54afe657c3",  # fmod
    "c62fb09793f589aa74de82c3dd176f9e": "83e0155f0de08cbf28447128d73d4684",  # layer_norm
    "ff5a9bb9e96e1c9cb538406645a9f736": "83e0155f0de08cbf28447128d73d4684",  # layer_norm
    "be86746a8ece33f498f27d8ef07d192a": "e45bf6ee1cca541fdda6d93a5dac58db",  # quantize
    "7ea7e7eb0dd25e68c423c63affc9c749": "e45bf6ee1cca541fdda6d93a5dac58db",  # quantize
    "cec8f1689d82e62f869a5df3c4325766": "ee9a9345f2a4e56e31fcad387ec21da1",  # reduce_mean
    "51b5e3fdc24124f35f1a99374e6d1f9d": "4f42417212fd170cc4b3c7ec0391895e",  # sigmoid
    "a88d89ec6f3146db25131c2bc7fabbb1": "dd83dfdff3b839d0603079d6deefaba6",  # silu
    "b395a385726ff567c70d0194d2849f5e": "31b6ddec741906dee5a366a209b85b26",  # softmax
    "e43bb154cee6d8440d368ba14f33c9b6": "3626c2a70a12d62ca3214b66d60667bf",  # topk
    "84f8975a530725a3e66159905484f774": "aa9412e7130708039b024ac0cbb45a4b",  # variance
    "4b041bc999646365bfd41ca27f208680": "aa9412e7130708039b024ac0cbb45a4b",  # variance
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
    is_known = package_of(value) == "tileproof" or package_of(value) in LIBRARIES
    if not is_known or isinstance(value, MethodType | ModuleType) or get_origin(value):
        return ""
    package = str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]
    return f"{package}:{getattr(value, '__qualname__', None) or getattr(value, '__name__', None)}"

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
    "baf2d0c567cfcb900fa8c59692d3ae09": "f301549ff2ea81a1480d0947593dbcce",  # attention
    "0854606832245156affe4bc32abeccf6": "aa98f0dc3d43d1d7b2781145140d9b47",  # exp
    "6d138015d3a5029d410d63714ec8924f": "079550d6be890ddbcd7e4a54afe657c3",  # fmod
    "a6148161f1670254c8c5bdb9f01e1cb5": "f5382f7f2971eeebdb4425ada52b4471",  # index_add
    "b264c040891531efddeef9ea782e0ba2": "23f852fe52789074f309e03e7bb9fd3d",  # index_add_scaled
    "28edd2eaf52bcd42a6cead506408ea4c": "c263cde9300b0ea5b5145899f8079b78",  # index_put
    "c62fb09793f589aa74de82c3dd176f9e": "83e0155f0de08cbf28447128d73d4684",  # layer_norm
    "ff5a9bb9e96e1c9cb538406645a9f736": "83e0155f0de08cbf28447128d73d4684",  # layer_norm
    "4e1d43c20a5cfc556d2ffa47ac52a8ad": "f1c717eb5fe23d413e78570bf2600af2",  # log_softmax
    "be86746a8ece33f498f27d8ef07d192a": "e45bf6ee1cca541fdda6d93a5dac58db",  # quantize
    "7ea7e7eb0dd25e68c423c63affc9c749": "e45bf6ee1cca541fdda6d93a5dac58db",  # quantize
    "cec8f1689d82e62f869a5df3c4325766": "ee9a9345f2a4e56e31fcad387ec21da1",  # reduce_mean
    "f5ad7469bc0d34d96f9b121c8dbeb744": "2a99a00bf4e5ef6222dcec4cf7f91cd5",  # rms_norm
    "71ba985a685b19d023b872ee6f989c1b": "2a99a00bf4e5ef6222dcec4cf7f91cd5",  # rms_norm
    "ac54dd07eac0e82a824034145f0eec90": "6c1952c6efe27c140f479967b1e4e667",  # scatter
    "cf1758cd734a2222662d2a1e35f725ca": "8d8047b7f583c51e9902920b21ae0616",  # scatter_elements
    "fe8fc88cd7e7744ca17884133e638f49": "965ae26759529d0b8272960c2cc053e4",  # scatter_nd
    "51b5e3fdc24124f35f1a99374e6d1f9d": "4f42417212fd170cc4b3c7ec0391895e",  # sigmoid
    "a88d89ec6f3146db25131c2bc7fabbb1": "dd83dfdff3b839d0603079d6deefaba6",  # silu
    "b395a385726ff567c70d0194d2849f5e": "31b6ddec741906dee5a366a209b85b26",  # softmax
    "69065eb0ff56a1c2b91515ebd3654da0": "d2a0c01b95dbf80a359e55a817c70f56",  # swiglu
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

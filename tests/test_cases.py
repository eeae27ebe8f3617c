import numpy as np
import pytest

import tileproof as tp
from support import case_of
from tileproof.run.selection import select
from tileproof.scalars.stream import Stream
from tileproof.scalars.tensors import checksum
from tileproof.settings import CaseOptions
from tileproof.spec.parsing import parse_keyword


def test_the_stream_is_splitmix64():
    import xxhash

    state, wanted = xxhash.xxh64_intdigest(b"name"), []
    for _ in range(5):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        wanted.append(z ^ z >> 31)
    assert Stream("name").bits(5).tolist() == wanted
    shares = [(bits >> 12) / 2**52 for bits in wanted]
    assert Stream("name").uniform(-3, 7.1, 5).tolist() == [-3 * (1 - share) + 7.1 * share for share in shares]


def test_inputs_keep_their_bits():
    """Stored goldens go stale if this changes."""
    kinds = (tp.data.UNIFORM, tp.data.SPECIAL, tp.data.WIDE, tp.data.SORTED, tp.data.ALTERNATING)
    cases = [case_of("add", kind, (300, 200), (200,), data=data) for kind in tp.NUMBERS for data in kinds]
    assert (
        checksum(*(array for case in cases for array in case.generate_inputs())) == "543def90c22e0c8528f2f1f20d740c52"
    )


def test_the_seed_changes_the_inputs_and_the_tiling_does_not():
    plain, tiled, reseeded = (
        case_of("exp", tp.FP32, (9, 9), **options).generate_inputs()[0]
        for options in ({}, {"tile": (2, 8)}, {"seed": 1})
    )
    assert np.array_equal(plain, tiled) and not np.array_equal(plain, reseeded)


def test_ids_are_readable():
    assert case_of("softmax", tp.FP16, (37, 100), axis=1).id == "softmax-fp16-37x100"
    case = case_of("add", tp.BF16, tp.Element("fp32", 0.1), (), data=tp.data.SPECIAL, tile=(8, 32))
    assert case.id == "add-bf16-fp32:0.1,scalar-special-tile8x32"


def test_smoke_is_part_of_full_and_full_has_the_awkward_cases():
    operators = ("add", "exp", "cast", "softmax", "reduce_sum", "pad")
    chosen = [*operators, "attention", "matmul", "scatter_nd"]
    smoke, full = ({entry.id: entry for entry in select(chosen, CaseOptions(suite))} for suite in ("smoke", "full"))
    assert smoke.keys() < full.keys()
    for operator in operators:
        cases = [entry.case for entry in full.values() if entry.operator == operator]
        assert {case.call.inputs[0].shape for case in cases} >= {(), (0, 5), (3, 126), (33, 1), (7, 31), (9, 33)}
        assert any(case.data[0] is tp.data.SPECIAL for case in cases)


def test_options_shape_the_cases():
    def ids(operator, **options):
        return [entry.id for entry in select([operator], CaseOptions(dtype=("fp16",), **options))]

    assert ids("matmul", shape=("3x4x5",)) == ids("matmul", shape=("3x4,4x5",)) == ["matmul-fp16-3x4,4x5"]
    assert ids("add", shape=("3x4,int8:5",), tile="2x16") == ["add-fp16-3x4,int8:5-tile2x16"]
    assert ids("pad", shape=("3x4",), attr=("pads=1:2,0:3", "mode=edge")) == ["pad-fp16-3x4-pads=1:2,0:3-mode=edge"]
    assert all("axis=0" in name or name.endswith(("scalar", "-1000")) for name in ids("softmax", attr=("axis=0",)))


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (["sofmax"], {}, "did you mean softmax"),
        (["add", "exp"], {"dtype": ("int8",)}, "exp: takes fp32, fp16, bf16, not int8"),
        (["exp"], {"shape": ("3y4",)}, "not a shape"),
        (["softmax"], {"attr": ("dim=1",)}, "no attribute 'dim'"),
        (["softmax"], {"attr": ("axis=7",)}, "out of range"),
        (["exp"], {"tile": "0x8"}, "below 1"),
        (["missing.py"], {}, "no such file"),
    ],
)
def test_a_bad_selection_names_its_cause(targets, options, message):
    with pytest.raises(tp.BadInput, match=message):
        select(targets, CaseOptions(**options))


def test_keywords():
    matches = parse_keyword("FP16 and not (special or 37x*-rare)")
    assert [matches(name) for name in ("a-fp16", "a-fp32", "a-fp16-special", "a-fp16-37x9-rare")] == [1, 0, 0, 0]
    for malformed in ("a and", "(a", "a b"):
        with pytest.raises(tp.BadInput, match="not an expression"):
            parse_keyword(malformed)
    with pytest.raises(tp.BadInput, match="matches none"):
        select(["exp"], CaseOptions(), "nothing")

import json
import math
import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tileproof as tp
from tileproof import Element
from tileproof.scalars.dtypes import TABLE, dtype_from_code
from tileproof.scalars.rounding import ROUNDINGS, widen
from tileproof.scalars.tensors import to_numpy, to_torch

NARROW_FLOATS = [tp.FP16, tp.BF16, tp.dtype("e4m3"), tp.dtype("e5m2")]
E2M1, E8M0 = tp.dtype("e2m1"), tp.dtype("e8m0")
EVERY_BYTE = np.arange(256, dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("fp16", ["float16", "DT_FP16", "half", " FP16", np.float16, np.dtype("f2"), torch.float16]),
        ("bf16", ["bfloat16", "pypto.DT_BF16", ml_dtypes.bfloat16, torch.bfloat16]),
        ("fp32", ["FLOAT", "float32"]),
        ("fp64", ["DT_DOUBLE", "double"]),
        ("fp8e4m3", ["FLOAT8E4M3FN", torch.float8_e4m3fn]),
        ("fp8e8m0", ["e8m0", "DT_FP8E8M0", ml_dtypes.float8_e8m0fnu]),
        ("fp4e2m1", ["fp4", "e2m1", "FLOAT4E2M1", ml_dtypes.float4_e2m1fn]),
        ("hf8", ["hifloat8", "DT_HF8"]),
    ],
)
def test_every_spelling_gives_one_type(name, spellings):
    assert {tp.dtype(spelling).name for spelling in spellings} == {name}


@pytest.mark.parametrize("spelling", ["fp17", "", None, np.complex64, 7, ">f4"])
def test_an_unknown_type_is_an_error(spelling):
    with pytest.raises(tp.BadInput, match="unknown data type"):
        tp.dtype(spelling)


def test_codes():
    pypto = "int4 int8 int16 int32 int64 fp8 fp16 fp32 bf16 hf4 hf8 uint8 uint16 uint32 uint64 bool fp64"
    pypto += " fp8e5m2 fp8e4m3 fp8e8m0 fp4_e2m1x2 fp4_e1m2x2 bottom"
    nncase = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 fp16 fp32 fp64 bf16"
    assert [dtype_from_code("pypto", code).name for code in range(23)] == pypto.split()
    assert [dtype_from_code("nncase", code).name for code in range(12)] == nncase.split()


def test_ranges():
    assert (tp.INT64.min, tp.UINT64.max, tp.dtype("int4").max) == (-(2**63), 2**64 - 1, 7)
    assert (tp.FP16.max, tp.BF16.epsilon, tp.FP16.smallest_subnormal) == (65504, 2**-7, 2**-24)
    assert tp.FP16.holds(tp.UINT8) and tp.BF16.holds(tp.INT8)
    assert not tp.FP32.holds(tp.INT32) and not tp.BF16.holds(tp.FP16) and not tp.FP16.holds(tp.BF16)


def nearest_even(value, kind):
    """By exact arithmetic."""
    exact = Fraction(value)
    exponent = max(abs(exact).numerator.bit_length() - exact.denominator.bit_length(), kind.min_exponent)
    gap = Fraction(2) ** (exponent - kind.mantissa_bits)
    rounded = round(exact / gap) * gap
    return float(rounded) if abs(rounded) <= kind.max else math.copysign(math.inf, value)


@given(st.sampled_from([tp.FP16, tp.BF16, tp.FP32]), st.floats(allow_nan=False, allow_infinity=False))
def test_floats_round_once(kind, value):
    assert float(tp.convert(value, kind)) == float(tp.convert([value], kind)[0]) == nearest_even(value, kind)


@pytest.mark.parametrize("kind", [*NARROW_FLOATS, E2M1])
def test_every_tie_and_its_neighbours(kind):
    with np.errstate(invalid="ignore"):
        values = np.arange(2 ** (kind.bits - 1), dtype=f"u{kind.size}").view(kind.numpy).astype(np.float64)
    values = values[np.isfinite(values)]
    ties, evens = (values[:-1] + values[1:]) / 2, values[(np.arange(len(values) - 1) + 1) // 2 * 2]
    for sign in (1, -1):
        for given_values, wanted in (
            (ties, evens),
            (np.nextafter(ties, 0), values[:-1]),
            (np.nextafter(ties, np.inf), values[1:]),
        ):
            assert tp.convert(sign * given_values, kind).tobytes() == (sign * wanted).astype(kind.numpy).tobytes()
            for at in (0, 1, 2, 17 % len(ties), -1):  # a scalar takes another way
                assert tp.convert(sign * given_values[at], kind) == sign * wanted[at]
        assert tp.convert(np.float32(sign * ties), kind).tobytes() == (sign * evens).astype(kind.numpy).tobytes()


@given(st.sampled_from([tp.BF16, tp.FP32]), st.integers(0, 38), st.integers(2**23, 2**25), st.integers(-1, 1))
def test_wide_integers_round_once(kind, shift, top, nudge):
    for value in ((top << shift) + nudge, -(((top >> 16 | 1) << 16 + shift) + nudge)):
        if abs(value) < 2**63:
            assert float(tp.convert(np.int64(value), kind)) == nearest_even(value, kind)


def test_every_fp16_widens_as_in_numpy():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(widen(every), every.astype(np.float32))
    np.testing.assert_array_equal(np.signbit(widen(every)), np.signbit(every))


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (tp.dtype("int4"), [*range(8), *range(-8, 0)]),
        (tp.dtype("uint4"), range(16)),
        (E2M1, [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]),
        (E8M0, [*(2.0**exponent for exponent in range(-127, 128)), math.nan]),
    ],
)
def test_every_code_has_its_value_and_comes_back(kind, values):
    codes = EVERY_BYTE[: 2**kind.bits]
    for wider in (tp.FP64, tp.FP32, tp.BF16):
        wide = tp.convert(codes.view(kind.numpy), wider)
        np.testing.assert_array_equal(wide.astype(np.float64), list(values))
        for mode in (None, *ROUNDINGS):
            assert tp.convert(wide, kind, mode).tobytes() == codes.tobytes()


def test_e2m1_saturates_and_rounds_by_mode():
    assert tp.convert([7, 1e300, -np.inf, np.nan], E2M1).tolist() == [6, 6, -6, 0]
    assert tp.convert([5, -100], E2M1).tolist() == [4, -6]
    for mode, wanted in {"round": [0.5, -3, 6, 6], "floor": [0, -3, 4, 6], "ceil": [0.5, -2, 6, 6]}.items():
        assert tp.convert([0.25, -2.5, 5, 9], E2M1, mode).tolist() == wanted


def test_e8m0_rounds_once_between_every_two_codes():
    codes, powers = EVERY_BYTE[:255], 2.0 ** np.arange(-127, 128)
    for values, mode, wanted in (
        (np.nextafter(1.5 * powers, 0), None, codes),
        (1.5 * powers, None, codes + 1),
        (np.float32(1.25 * powers), None, codes),
        (np.nextafter(2 * powers, 0), "floor", codes),
        (np.nextafter(powers, np.inf), "ceil", codes + 1),
    ):
        assert tp.convert(values, E8M0, mode).tobytes() == wanted.tobytes()
    for mode in (None, *ROUNDINGS):
        assert tp.convert([1e-300, 0, -1, np.inf, np.nan], E8M0, mode).view(np.uint8).tolist() == [0, *[255] * 4]
        assert tp.convert([4, 0, -4], E8M0, mode).view(np.uint8).tolist() == [129, 255, 255]


def hifloat8_value(code):
    """By reading the bits one field at a time."""
    sign, bits = -1 if code & 0x80 else 1, f"{code & 0x7F:07b}"
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits, 2) - 23) if int(bits, 2) else math.nan if sign < 0 else 0.0
    if bits == "1101111":
        return sign * math.inf
    width, prefix = next((n, each) for n, each in enumerate(["0001", "001", "01", "10", "11"]) if bits.startswith(each))
    exponent, fraction = bits[len(prefix) :][:width], bits[len(prefix) + width :]
    power = (-1) ** int(exponent[0]) * int("1" + exponent[1:], 2) if width else 0
    return sign * int("1" + fraction, 2) * 2.0 ** (power - len(fraction))


def test_every_hifloat8_code_has_its_value_and_comes_back():
    values = tp.decode_hifloat8(EVERY_BYTE)
    np.testing.assert_array_equal(values, [hifloat8_value(code) for code in range(256)])
    assert values[[0x01, 0x08, 0x6E]].tolist() == [2.0**-22, 1, 2.0**15]
    for kind in (tp.FP64, *tp.FLOATS):
        assert tp.encode_hifloat8(tp.convert(values, kind)).tobytes() == EVERY_BYTE.tobytes()


@pytest.mark.parametrize("sign", [1, -1])
def test_every_hifloat8_tie_goes_away_from_zero(sign):
    values = np.sort(tp.decode_hifloat8(EVERY_BYTE[:128])).astype(np.float64)
    ties = np.minimum((values[:-1] + values[1:]) / 2, 1.25 * 2**15)
    for given_values, wanted in ((ties, values[1:]), (np.nextafter(ties, 0), values[:-1])):
        np.testing.assert_array_equal(tp.decode_hifloat8(tp.encode_hifloat8(sign * given_values)), sign * wanted)


def test_hifloat8_at_its_limits():
    assert tp.encode_hifloat8([1e9, -np.inf, np.nan, -0.0]).tolist() == [0x6F, 0xEF, 0x80, 0]
    assert tp.encode_hifloat8([1e9, -np.inf, np.nan, -0.0], saturate=True).tolist() == [0x6E, 0xEE, 0, 0]
    assert tp.decode_hifloat8(tp.encode_hifloat8(17)) == 16
    with pytest.raises(tp.BadInput, match="must be uint8, not int8"):
        tp.decode_hifloat8(np.int8(-1))


def test_floats_truncate_and_saturate_to_integers():
    values = np.array([1.9, -1.9, 1e30, -1e30, np.nan, 2.0**63])
    assert tp.convert(values, tp.INT64).tolist() == [1, -1, 2**63 - 1, -(2**63), 0, 2**63 - 1]


@pytest.mark.parametrize("kind", [*tp.NUMBERS, tp.BOOL, *NARROW_FLOATS[2:]])
def test_torch_round_trip(kind):
    array = tp.convert(np.arange(6).reshape(2, 3), kind)
    assert to_torch(array).dtype == tp.torch_dtype(kind)
    assert to_numpy(to_torch(array).T).tobytes() == array.T.tobytes()


def test_an_element_holds_without_narrowing():
    assert Element("fp16", 0.1).value == 0.1
    assert Element("int8", 300).value == 300
    assert Element().dtype.name == "bottom"


def test_integer_arithmetic_is_that_of_c():
    def i(value):
        return Element("int32", value)

    assert [(i(-7) / i(2)).value, (i(-7) % i(2)).value, (i(7) % i(-2)).value] == [-3, -1, 1]
    assert (i(2**63 - 1) + i(1)).value == (i(-(2**63)) / i(-1)).value == -(2**63)
    assert (Element("uint8", 0) - Element("uint8", 1)).value == 2**64 - 1
    assert (i(2**53 + 1) * i(1)) != i(2**53)
    for operation in (lambda: i(1) / i(0), lambda: i(1) % i(0)):
        with pytest.raises(ZeroDivisionError):
            operation()


def test_float_arithmetic_and_equality():
    def f(value):
        return Element("fp32", value)

    assert (f(-1) / f(0)).value == -math.inf and math.isnan((f(0) / f(0)).value)
    assert f(0) == f(9e-10) and f(0) < f(9e-10) and f(0) != f(1e-9)
    assert f(math.inf) == f(math.inf) and f(math.nan) != f(math.nan)
    assert not f(1e-9) and f(2e-9) and not f(math.nan)
    for operation in (lambda: f(1) % f(1), lambda: hash(f(1)), lambda: f(1) + 1):
        with pytest.raises(TypeError):
            operation()


@pytest.mark.parametrize("method", ["add", "sub", "mul", "truediv", "mod", "eq", "ne", "lt", "le", "gt", "ge"])
def test_types_must_be_equal(method):
    with pytest.raises(TypeError):
        getattr(Element("int8", 1), f"__{method}__")(Element("int16", 1))


def test_identical_compares_bytes_in_the_type():
    assert Element("fp16", 0.1).identical(Element("fp16", 0.09999))
    assert Element("fp32", math.nan).identical(Element("fp32", math.nan))
    assert not Element("fp32", 0.0).identical(Element("fp32", -0.0))
    assert not Element("fp32", 1).identical(Element("fp16", 1))


def test_cast():
    assert Element("int32", 300).cast("int8") == 44 and Element("int32", -1).cast("uint64") == 2**64 - 1
    assert Element("int32", 9).cast("int4") == -7
    assert Element("fp32", -2.9).cast("int8") == -2 and Element("fp32", -0.5).cast("uint8") == 0
    assert Element("fp64", 1 + 2**-11 + 2**-30).cast("fp16") == 1 + 2**-10
    assert isinstance(Element("fp64", 1).cast("bf16"), ml_dtypes.bfloat16)
    assert not Element("fp32", 1e-10).cast("bool")
    for value in (math.nan, math.inf, 128.0):
        with pytest.raises(ValueError, match="int8"):
            Element("fp32", value).cast("int8")
    assert Element.to_int_vector([Element("fp32", 2.7), Element("int64", 2**32 + 1)]) == [2, 1]
    assert Element.to_float_vector([Element("fp64", 0.1)]) == [float(np.float32(0.1))]


@given(st.data())
def test_json_round_trip(data):
    kind = data.draw(st.sampled_from([row for row in TABLE[:-1] if row.pypto]))
    lane = tp.UINT64 if kind.kind == "unsigned" else tp.INT64
    element = Element(kind, data.draw(st.floats() if kind.is_float else st.integers(lane.min, lane.max)))
    assert repr(Element.from_json(json.loads(json.dumps(element.to_json(), allow_nan=False)))) == repr(element)


def test_json_rules():
    assert repr(Element.from_json({"data_type": 7, "value": 2})) == "Element('fp32', 2.0)"
    assert Element.from_json({"data_type": 7, "value": None}).identical(Element())
    for bad in ({"value": 1}, {"data_type": 7}, {"data_type": 99, "value": 1}, {"data_type": 3, "value": "x"}, []):
        with pytest.raises(tp.BadInput):
            Element.from_json(bad)


def test_text_never_passes_through_a_float():
    assert Element.parse("int64", "9007199254740993").value == 2**53 + 1
    assert Element.parse("uint64", "MAX").value == 2**64 - 1
    assert Element.parse("int32", "1E+3").value == 1000
    for text in ("1.5", "nan", "1e999999999", "abc"):
        with pytest.raises(tp.BadInput):
            Element.parse("int32", text)


def test_exp_agrees_with_numpy_to_the_last_place():
    random = np.random.default_rng(0)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 709.78, 709.79, -745.13, -745.14, 1e308, -1e308, 5e-324]
    x = np.concatenate([special, random.uniform(-750, 712, 200_000), random.normal(0, 1, 200_000)])
    with np.errstate(all="ignore"):
        assert tp.compare(tp.exp(x), np.exp(x), atol=5e-324) and tp.exp(x)[0] == 1


def test_a_loop_is_compiled_again_when_one_that_it_calls_changes(tmp_path):
    (tmp_path / "outer.py").write_text(
        "import tileproof as tp\nfrom inner import one\n@tp.jit\ndef two():\n    return 2 * one()\nprint(two())\n"
    )
    for value in (1, 21):
        (tmp_path / "inner.py").write_text(f"import tileproof as tp\n@tp.jit\ndef one():\n    return {value}\n")
        assert int(subprocess.check_output([sys.executable, tmp_path / "outer.py"])) == 2 * value

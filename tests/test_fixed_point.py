import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, strategies as st

import tileproof as tp


@given(st.data(), st.sampled_from(tp.INTEGERS), st.integers(1, 70), st.booleans())
def test_carry_shift_is_exact(data, kind, shift, banker):
    tie = (data.draw(st.integers(-9, 9)) << shift) + (1 << shift - 1)
    value = data.draw(st.integers(kind.min, kind.max) | st.just(min(max(tie, kind.min), kind.max)))
    exact = Fraction(value, 2**shift)
    wanted = round(exact) if banker else math.floor(exact + Fraction(1, 2))
    assert tp.carry_shift(value, shift, banker) == wanted
    assert tp.carry_shift(np.array([value], kind.numpy), shift, banker).tolist() == [wanted]


def test_the_cases_that_nncase_gets_wrong():
    assert [tp.carry_shift(value, 2, banker=True) for value in (-5, -2, -6)] == [-1, 0, -2]
    assert tp.carry_shift(3, -2) == 12 and tp.carry_shift(np.int32([3, 3]), np.int8([-2, 1])).tolist() == [12, 2]


def test_the_other_helpers():
    assert tp.mul_and_carry_shift(2**30, 2**30, 31) == 2**29 and tp.mul_and_carry_shift(2**30, 4, 1) == -(2**31)
    assert tp.mul_and_carry_shift(np.int32([5, 7]), 1, 1, banker=True).dtype == np.int32
    assert tp.clamp_bits(200, 8) == 127 and tp.clamp_bits(np.int8([-100, 3]), 4).tolist() == [-8, 3]
    assert tp.count_leading_zeros(1, 16) == 15 and tp.count_leading_zeros(np.int32([0, -1, 5])).tolist() == [32, 0, 29]
    assert tp.bit_mask(3) == 7 and tp.bit_mask(np.array([0, 64])).tolist() == [0, 2**64 - 1]


def test_fixed_multipliers():
    assert tp.FixedMul.of(0.75) == tp.FixedMul(0.75 * 2**31, 31)
    assert tp.FixedMul.of(3.0, bits=8).shift == 5 and tp.FixedMul.of(3.0, bits=8, signed=False).shift == 6
    assert tp.FixedMul.of(2.5 / 16, max_shift=4).rounded_mul == 2
    with pytest.raises(tp.BadInput):
        tp.FixedMul.of(math.nan)


def test_ranges_and_parameters():
    assert tp.ValueRange.full("bf16").max == math.inf and tp.ValueRange.full("int8").length == 255
    assert tp.ValueRange.nonnegative("fp16") == tp.ValueRange(0, 65504)
    assert (tp.Padding(1, 2) + tp.Padding(3, -1)).sum == 5
    param = tp.QuantParam.from_range(tp.ValueRange(-1, 4.1), "int8")
    assert param.almost_equal(tp.QuantParam(-78, 0.02)) and not param.almost_equal(tp.QuantParam(-77, 0.02))
    assert (param.range("int8").min, param.range("int8").max) == pytest.approx((-1, 4.1))
    assert tp.QuantParam.from_range(tp.ValueRange(1, 255), "uint8") == tp.QuantParam(0, 1)

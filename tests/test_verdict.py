import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tileproof as tp
from support import case_of
from tileproof.budget.summation import moments

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-4, 4, (16, 4096)).astype(np.float32)


def f32(*values):
    return np.array(values, np.float32)


def test_the_known_blind_spots_fail():
    half = X.astype(np.float16)
    for wrong in (np.full_like(half, np.nan), np.zeros_like(half)):
        assert not tp.judge("softmax", half, actual=wrong)
    right = tp.reference("softmax", X)
    right[3, 7] *= 1.0001
    verdict = tp.judge("softmax", X, actual=right)
    assert not verdict and verdict.metrics["wrong_elements"] == 1 and "[3, 7]" in verdict.diagnosis


def test_right_matmuls_pass_and_a_10_bit_one_fails():
    a, b = X[:, :1000], np.ascontiguousarray(X.T[:1000])
    assert tp.judge("matmul", a, b, actual=a @ b)
    assert tp.judge("matmul", a, b, actual=np.cumsum(a[:, :, None] * b, 1)[:, -1])
    assert not tp.judge("matmul", a, b, actual=a.astype(np.float16).astype(np.float32) @ b)


@pytest.mark.parametrize("data", ["CONSTANT", "NARROW", "SORTED", "ALTERNATING", "POSITIVE"])
def test_a_sequential_sum_passes_on_awkward_data(data):
    (x,) = case_of("reduce_sum", tp.FP32, (4, 30_000), data=getattr(tp.data, data)).generate_inputs()
    for ordered in (x, x[:, ::-1]):
        assert tp.judge("reduce_sum", x, axis=1, actual=np.cumsum(ordered, 1)[:, -1])


def test_an_fp16_accumulator_fails():
    x = np.abs(X).astype(np.float16)
    assert not tp.judge("reduce_sum", x, axis=1, actual=np.cumsum(x, 1)[:, -1])


def test_one_lost_term_shows_among_whole_numbers():
    x = np.ones((2, 10**6), np.float32)
    assert not tp.judge("reduce_sum", x, axis=1, actual=f32(10**6, 10**6 - 1))


def test_a_partial_sum_may_overflow():
    x = f32(3e38, 3e38, -3e38)
    verdicts = [tp.judge("reduce_sum", x, actual=np.float32(value)) for value in (3e38, np.inf, -np.inf, np.nan)]
    assert [verdict.passed for verdict in verdicts] == [True, True, False, False]


def test_infinities_and_nan():
    x = f32(np.nan, np.inf, -np.inf, 100, -200)
    right = f32(np.nan, np.inf, 0, np.inf, 0)
    assert tp.judge("exp", x, actual=right)
    for at, value in ((0, 0), (1, -np.inf), (1, tp.FP32.max), (2, np.nan), (3, tp.FP32.max), (4, 1e-38)):
        wrong = right.copy()
        wrong[at] = value
        assert not tp.judge("exp", x, actual=wrong), (at, value)


def test_the_sign_of_zero_counts_in_a_cast_and_not_in_a_sum():
    assert not tp.judge("cast", f32(-0.0), to="fp16", actual=np.zeros(1, np.float16))
    assert tp.judge("add", f32(-0.0), f32(-0.0), actual=f32(0.0))


def test_integers_are_not_compared_through_floats():
    x = np.array([2**62], np.int64)
    verdict = tp.judge("add", x, 1, actual=x.copy())
    assert not verdict and verdict.metrics["max_abs_error"] == 1


def test_a_scalar_keeps_its_own_type():
    x = X.astype(np.float16)
    narrowed = x + np.float16(0.1)
    assert tp.judge("add", x, tp.Element("fp16", 0.1), actual=narrowed)
    assert not tp.judge("add", x, tp.Element("fp32", 0.1), actual=narrowed)
    assert tp.judge("add", 0.1, x, actual=(x.astype(np.float32) + np.float32(0.1)).astype(np.float16))


def test_any_writer_may_win_a_repeated_index():
    operands = f32(0, 0, 0), np.array([[1], [-2], [2]]), f32(5, 6, 7)
    outputs = f32(0, 5, 7), f32(0, 6, 7), f32(0, 7, 7), f32(0, 0, 7), f32(5, 6, 7)
    assert [tp.judge("scatter_nd", *operands, actual=out).passed for out in outputs] == [1, 1, 0, 0, 0]


def test_a_wrong_shape_or_type_is_never_broadcast():
    assert "wrong shape" in tp.judge("exp", f32(0, 0), actual=f32(1)).diagnosis
    assert "wrong type" in tp.judge("exp", f32(0), actual=np.ones(1)).diagnosis
    assert "wrong shape" in tp.compare(f32(1, 1), f32(1)).diagnosis


def test_metrics():
    expected = RANDOM.uniform(1, 2, 200_000).astype(np.float32)
    actual = (expected + RANDOM.normal(0, 1e-4, expected.size)).astype(np.float32)
    a, g = actual.astype(np.float64), expected.astype(np.float64)
    error, metrics = abs(a - g), tp.compare(actual, expected, rtol=1e-3).metrics
    wanted = {"rms_error": math.sqrt(np.mean(error**2)), "cosine": a @ g / math.sqrt((a @ a) * (g @ g))}
    for name, values in (("abs", error), ("rel", error / g), ("ulp", error * 2**23)):
        wanted |= {f"max_{name}_error": values.max(), f"mean_{name}_error": values.mean()}
    wanted |= {"budget_used": (error / g).max() / 1e-3, "elements": 200_000, "wrong_elements": 0}
    wanted["max_allowed_error"] = g.max() * 1e-3
    assert metrics == pytest.approx(wanted, rel=1e-6)  # they are summed in fp32
    assert tp.compare(f32(np.nan), f32(1)).metrics["max_abs_error"] == math.inf


def test_compare():
    assert tp.compare(f32(1 + 2**-23, np.nan, np.inf), f32(1, np.nan, np.inf))
    assert not tp.compare(f32(1 + 2**-22), f32(1))
    assert not tp.compare(f32(5), f32(np.inf), rtol=1)
    assert tp.compare(f32(0.5), f32(0), atol=0.5) and not tp.compare(f32(0.5), f32(0), atol=0.4999999999)
    assert not tp.compare(np.array([True]), np.array([False]))


@given(st.data(), st.sampled_from([tp.FP32, tp.FP16, tp.BF16]), st.integers(0, 3000))
def test_compare_is_exact_at_the_edge_of_its_interval_whatever_the_size(data, kind, seed):
    tolerance = st.sampled_from([0, 1e-45, 1e-39, 2.0**-23, 2.0**-10, 1e-3, 1, 1e30])
    rtol, atol, random = data.draw(tolerance), data.draw(tolerance), np.random.default_rng(seed)
    scale = 2.0 ** data.draw(st.integers(kind.min_exponent - 8, -kind.min_exponent))
    expected = tp.convert(random.uniform(-2, 2, seed + 1) * scale, kind)
    g = tp.convert(expected, tp.FP64)
    room = atol + rtol * abs(g)
    actual = tp.convert(g + room * np.where(random.random(g.size) < 0.002, 1, 0.1), kind)
    a = tp.convert(actual, tp.FP64)
    wrong = np.count_nonzero((a < g - room) | (a > g + room))
    assert tp.compare(actual, expected, rtol, atol).metrics["wrong_elements"] == wrong


def test_a_large_failure_names_its_worst_elements_and_their_box():
    expected = np.ones((3, 1100, 1000), np.float32)
    actual = expected.copy()
    actual[1:, 7:1050, 20:] = 1.5
    actual[2, 900, 33], actual[1, 8, 999] = 9, 5
    lines = tp.compare(actual, expected).diagnosis.splitlines()
    assert lines[0] == "2,044,280 of 3,300,000 elements are wrong, within [1:3, 7:1050, 20:1000]"
    assert [line.split("]")[0].strip() for line in lines[2:5]] == ["[2, 900, 33", "[1, 8, 999", "[1, 7, 20"]


def test_torch_tensors_strided_and_with_gradients():
    x = torch.from_numpy(X).to(torch.bfloat16).requires_grad_().T
    tp.assert_matches("softmax", x, axis=0, actual=x.softmax(0))
    assert tp.reference("softmax", x).dtype == ml_dtypes.bfloat16
    with pytest.raises(AssertionError, match="softmax failed"):
        tp.assert_matches("softmax", x, axis=1, actual=x.softmax(0))


def test_blocks_give_the_same_golden_as_the_whole():
    a, b = RANDOM.normal(size=(1, 300, 1)).astype(np.float32), RANDOM.normal(size=700).astype(np.float32)
    np.testing.assert_array_equal(tp.reference("add", a, b), a + b)
    a, b = RANDOM.normal(size=(3, 1, 600_000)).astype(np.float32), f32([1], [2])
    np.testing.assert_array_equal(tp.reference("add", a, b), a + b)
    x = RANDOM.integers(-99, 99, (300, 5, 700))
    np.testing.assert_array_equal(tp.reference("reduce_sum", x, axis=1), x.sum(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tp.reference("add", f32(1, 2), f32(1, 2, 3)), "add: shapes 2 and 3 don't broadcast"),
        (lambda: tp.reference("add", f32(1)), r"add: takes 2"),
        (lambda: tp.reference("add", f32(1), np.ones(1, np.float16)), "b must be fp32, not fp16"),
        (lambda: tp.reference("add", np.ones(1, np.int8), 300), r"add: Element\('int64', 300\) does not fit int8"),
        (lambda: tp.reference("add", np.ones(1, np.int8), 0.5), "does not fit int8"),
        (lambda: tp.reference("exp", [1.0]), "not list"),
        (lambda: tp.reference("cast", f32(1)), "needs the attribute 'to'"),
        (lambda: tp.reference("matmul", X, X), "MxK and KxN"),
        (lambda: tp.execute("scatter_nd", f32(1), np.array([[1]]), f32(1)), "index 1 is out of range"),
        (lambda: tp.execute("exp", X, backend="gpu"), "unknown back end"),
    ],
)
def test_a_bad_call_names_its_cause(call, message):
    with pytest.raises(tp.BadInput, match=message):
        call()


def test_a_subnormal_just_outside_its_room_fails_among_ordinary_values():
    expected, least = f32(1, 2, 6 * 2.0**-149), f32(0, 2.0**-22, 2.0**-149)
    assert tp.compare(expected + least, expected, rtol=0.1).metrics["wrong_elements"] == 1
    assert tp.compare(expected + least, expected, rtol=0.2)


@pytest.mark.parametrize("kind", tp.FLOATS, ids=str)
@pytest.mark.parametrize("small", [1, 2.0**-20, 2.0**-135])
def test_metrics_against_a_budget(kind, small):
    x = tp.convert(RANDOM.uniform(0.5, 2, 9000) * np.where(np.arange(9000) % 7, 1, small), kind)
    scale = tp.convert(RANDOM.uniform(0.9, 1, x.size), kind)
    g = tp.convert(x, tp.FP64) / tp.convert(scale, tp.FP64)
    gap = tp.ulp(g, kind)
    actual = tp.convert(g + gap * RANDOM.uniform(-1, 1, x.size), kind)
    error = abs(tp.convert(actual, tp.FP64) - g)
    wanted = {"max_abs_error": error.max(), "max_ulp_error": max(error / gap), "mean_ulp_error": np.mean(error / gap)}
    ulps = tp.budgets.ULP_LIMITS["div"] if kind is tp.FP32 else 2
    wanted |= {"budget_used": max((error - gap / 2) / (ulps * gap)), "max_allowed_error": (ulps + 0.5) * gap.max()}
    metrics = tp.judge("div", x, scale, actual=actual).metrics
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


def test_the_marks_of_one_comparison_do_not_show_in_the_next():
    expected = np.ones(3 << 20, np.float32)
    assert not tp.compare(expected + 1, expected)
    actual = expected.copy()
    actual[1_500_000] = 2
    assert tp.compare(actual, expected).diagnosis.startswith("1 of 3,145,728 elements are wrong, within [1500000]")


@pytest.mark.parametrize("axes", [(), (0,), (1,), (3,), (0, 2), (1, 3), (2, 3), (0, 1, 2, 3)])
def test_moments(axes):
    x = RANDOM.normal(size=(3, 4, 5, 19))
    np.testing.assert_allclose(moments(x, axes), [x.sum(axes, keepdims=True), (x * x).sum(axes, keepdims=True)])


def test_a_small_bias_on_narrow_data_is_not_truncation():
    x = RANDOM.uniform(0.62, 0.68, (1000, 1)) * 2.0**-10 + 1  # each rounds up, but only just
    actual = np.ones(x.shape, np.float16)
    terms = np.hstack([actual, (x - 1).astype(np.float16)])
    assert tp.judge("reduce_sum", terms, axis=1, keepdims=True, actual=actual)

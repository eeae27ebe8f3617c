"""Other people's standards, what a user accepts, and the traced budget."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tileproof as tp
from support import case_of
from tileproof.scalars.tensors import to_torch
from tileproof.spec.loading import find_spec
from tileproof.verdict.standards import Outputs, apply_standard

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-4, 4, (16, 4096)).astype(np.float32)


def answer(name, actual, golden, kind=tp.FP32, benchmark=None, operator="add", terms=1):
    actual, other = (None if x is None else tp.convert(np.array(x, float), kind) for x in (actual, benchmark))
    return apply_standard(name, Outputs(actual, np.array(golden, float), lambda: other, operator, terms))


def ones_but(count, *values):
    return [*values, *[1.0] * (count - len(values))]


@pytest.mark.parametrize(
    ("name", "passes", "fails", "golden"),
    [
        ("cann-mere", [1 + 2**-14], [1 + 2**-13 + 2**-22], [1]),
        ("cann-mere", ones_but(99, 1 + 9 * 2**-13), ones_but(99, 1 + 11 * 2**-13), ones_but(99)),
        ("cann-mixed", [1 + 2**-12], [1 + 2**-12 + 2**-23], [1]),
        ("cann-mixed", ones_but(100, 1.009), ones_but(100, 1.009, 1.009), ones_but(100)),
        ("cann-mixed", ones_but(100, 1.009), ones_but(100, 1.011), ones_but(100)),
        ("cann-mixed", [2**20 + 4], [2**20 + 4.125], [2**20]),
        ("cann-mixed-2026-07", [1 + 2**-10 + 2**-16], [1 + 2**-10 + 2**-15], [1]),
        ("pypto", ones_but(400, 9, 9), ones_but(400, 9, 9, 9), ones_but(400)),
        ("pypto", [0] * 1000 + [1e-3], [0] * 1001, [1e-3] * 1001),
        ("msprobe", [1e-4, 1.2e-4], [1e-4, -1e-4], [1e-4, 1e-4]),
        ("msprobe", ones_but(2000, 1.1), ones_but(2000, 1.1, 1.1), ones_but(2000)),
        ("webnn", [1 + 2**-23], [1 + 2**-22], [1]),
    ],
)
def test_each_threshold(name, passes, fails, golden):
    assert (answer(name, passes, golden), answer(name, fails, golden)) == (True, False)


def test_the_dual_standards_compare_with_a_benchmark():
    levels = ("cann-dual-l0", "cann-dual-l1", "cann-dual-l2")
    for error, wanted in ((11, [1, 1, 1]), (14, [1, 1, 0]), (19, [1, 0, 0]), (21, [0, 0, 0])):
        assert [answer(name, [1 + error * 2**-20], [1], benchmark=[1 + 10 * 2**-20]) for name in levels] == wanted
    assert [answer(levels[0], [1e-6] * n + [0] * (9 - n), [0] * 9, benchmark=[0] * 9) for n in (2, 3)] == [True, False]
    assert answer(levels[0], [1], [1]) is None


@given(st.sampled_from(tp.FLOATS), st.floats(width=32), st.floats(-0.02, 0.02), st.sampled_from([1, 1e-1, 1e-4]))
def test_torchs_standard_is_assert_close(kind, value, error, scale):
    golden = tp.convert(np.array([value]), kind)
    actual = tp.convert(np.array([value * (1 + error * scale)]), kind)
    try:
        torch.testing.assert_close(to_torch(actual), to_torch(golden))
    except AssertionError:
        wanted = False
    else:
        wanted = True
    assert answer("torch", actual, golden, kind) is wanted


def test_the_blind_spots_are_kept():
    half = X.astype(np.float16)
    assert tp.judge("softmax", half, actual=np.full_like(half, np.nan), standard="pypto")
    zeros = tp.judge("softmax", half / 4, actual=np.zeros_like(half), standard="cann-mixed")
    assert zeros.passed and zeros.standards == {"cann-mixed": True, "tileproof": False}
    a, b = X.reshape(256, 256), X.reshape(256, 256).T.copy()
    right = tp.judge("matmul", a, b, actual=a @ b, also="cann-mere,torch")
    assert right.passed and right.standards == {"cann-mere": False, "torch": False}


def test_a_standard_with_no_rule_gives_no_pass():
    x = tp.convert(X, tp.BF16)
    with pytest.raises(tp.Unsupported, match="webnn has no rule"):
        tp.judge("exp", x, actual=tp.reference("exp", x), standard="webnn")


def hf32(x):
    return x.astype(np.float16).astype(np.float32)


TINY = np.float32([1e-39, 2e-38, 1])


@pytest.mark.parametrize(
    ("name", "operator", "operands", "actual", "still_wrong"),
    [
        ("hf32", "matmul", (X, X.T), hf32(X) @ hf32(X).T, X @ X.T * 1.01),
        ("flush-subnormals", "exp", (np.float32([-100, -80]),), np.float32([0, np.exp(-80)]), np.float32([0, 0])),
        ("flush-subnormals", "add", (TINY, TINY[[1, 0, 2]]), np.float32([2e-38, 2e-38, 2]), np.float32([0, 0, 2])),
        ("saturation", "exp", (np.float16([12, 11]),), np.float16([65504, 59874]), np.float16([65504, 65504])),
        ("approximation=10", "exp", (X,), hf32(np.exp(X)), np.exp(X) * 1.002),
        ("rtol=1e-2,atol=0.1", "exp", (X,), np.exp(X) * 1.009 + 0.09, np.exp(X) + 0.2),
    ],
)
def test_accepting_less_by_name(name, operator, operands, actual, still_wrong):
    assert not tp.judge(operator, *operands, actual=actual)
    verdict = tp.judge(operator, *operands, actual=actual, accept=name)
    assert verdict.passed and f"accepting {verdict.accepted}" in str(verdict) and name[:4] in verdict.accepted
    assert tp.judge(replace(find_spec(operator), accept=[name]), *operands, actual=actual)
    assert not tp.judge(operator, *operands, actual=still_wrong, accept=name)


@pytest.mark.parametrize("options", [{"accept": "fast"}, {"accept": "rtol=-1"}, {"standard": "x"}, {"standard": "all"}])
def test_an_unknown_name_is_an_error(options):
    with pytest.raises(tp.BadInput):
        tp.judge("exp", X, actual=X, **options)


def test_the_traced_budget_allows_cancellation_but_no_narrow_step():
    spec = tp.elementwise("less_one", body=lambda x: tp.tl.exp(x) - 1, reference=lambda x: np.exp(x) - 1)
    x = X * np.float32(1e-3)
    assert tp.judge(spec, x, actual=np.exp2(x * np.float32(np.log2(np.e))) - 1)
    assert not tp.judge(spec, x, actual=hf32(np.exp(x)) - 1)


@pytest.mark.parametrize("data", ["CONSTANT", "NARROW", "SORTED", "ALTERNATING"])
def test_the_traced_budget_allows_a_sequential_sum(data):
    spec = replace(find_spec("reduce_sum"), budget=tp.budgets.Traced())
    (x,) = case_of(spec, tp.FP32, (4, 30_000), data=getattr(tp.data, data)).generate_inputs()
    assert tp.judge(spec, x, axis=1, actual=np.cumsum(x, 1)[:, -1])


def test_the_report_shows_standards_and_acceptances(project):
    words = ("exp", "--dtype", "fp16", "--standard", "cann-mixed", "--also", "pypto", "--accept", "saturation")
    printed = project.run("run", *words)
    assert "decided by cann-mixed; accepting saturation" in printed.splitlines()[0]
    row = project.results().iloc[0]
    assert (row.standard, row.accepted, row.passes_pypto, row.passes_tileproof) == ("cann-mixed", "saturation", 1, 1)


def traced(reference, reduces=False):
    output = {"output": lambda x: tp.TensorType(x.shape[:-1], x.dtype)} if reduces else {}
    return tp.Spec(name="mine", operands=[tp.Operand("x")], reference=reference, samples=tp.suites.unary, **output)


def f32(*values):
    return np.array(values, np.float32)


RAMP, TENTHS = np.linspace(-6, 6, 2000, dtype=np.float32), np.full((1, 4096), 0.1, np.float32)
ROW_MAX, ROW_SUM = traced(lambda x: x.max(-1), True), traced(lambda x: x.sum(-1), True)


@pytest.mark.parametrize(
    ("spec", "x", "right", "wrong"),
    [
        (
            traced(lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
            RAMP,
            torch.nn.functional.gelu(torch.from_numpy(RAMP), approximate="tanh"),
            torch.nn.functional.gelu(torch.from_numpy(RAMP)),
        ),
        (traced(lambda x: np.log(x - 2)), RAMP + 11, np.log(RAMP + 9), hf32(np.log(RAMP + 9))),
        (traced(tp.on_torch(torch.sigmoid)), RAMP, 1 / (1 + np.exp(-RAMP)), hf32(1 / (1 + np.exp(-RAMP)))),
        (traced(np.floor), f32(1, 2), f32(1, 2), f32(2, 3)),
        (traced(lambda x: np.where(x > 0, x, 0).sum(-1), True), TENTHS, np.cumsum(TENTHS, -1)[:, -1], f32(409)),
        (ROW_MAX, X, X.max(-1), hf32(X.max(-1))),
        (ROW_MAX, f32([1, 3e38, 2]), f32(3e38), f32(np.nan)),
        (ROW_SUM, f32([3e38, -3e38, 3e38]), f32(3e38), f32(-np.inf)),
        (ROW_SUM, f32([np.inf, 3e38, 1]), f32(np.inf), f32(np.nan)),
    ],
)
def test_the_traced_budget_tells_right_from_wrong(spec, x, right, wrong):
    assert tp.judge(spec, x, actual=right) and not tp.judge(spec, x, actual=wrong)


def test_a_sum_that_may_overflow_is_inconclusive_where_it_does():
    assert tp.judge(ROW_SUM, f32([3e38, -3e38, 3e38]), actual=f32(np.inf)).inconclusive

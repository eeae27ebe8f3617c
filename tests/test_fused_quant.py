"""The fused norms and quantisations: against others' references, on known values, and on bad calls."""

import numpy as np
import pytest
import torch

import tileproof as tp
from outside import cann_bench, sgl_function
from tileproof.scalars.tensors import to_numpy

pytestmark = pytest.mark.usefixtures("one_thread")


def normal(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_passes(operator, *operands, **options):
    verdict = tp.judge(operator, *operands, **options)
    assert verdict.passed, str(verdict)


@pytest.mark.parametrize("row", [(96,), (3, 32)])
def test_add_rms_norm_agrees_with_torch(row):
    x, residual, weight = normal((7, *row), (7, *row), row, dtype=torch.float32)
    y, inverse_rms, total = tp.reference("add_rms_norm", *map(to_numpy, (x, residual, weight)), eps=0.25)
    np.testing.assert_array_equal(total, to_numpy(x + residual))
    np.testing.assert_allclose(y, to_numpy(torch.rms_norm(x + residual, row, weight, 0.25)), rtol=1e-6)
    np.testing.assert_allclose(total * inverse_rms, to_numpy(torch.rms_norm(x + residual, row, None, 0.25)), rtol=1e-6)


def test_a_norm_of_the_rounded_sum_passes_but_not_one_in_16_bits():
    x, residual, weight = normal((37, 256), (37, 256), 256)
    total = x + residual
    inverse_rms = (total.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    actual = (total * inverse_rms).bfloat16() * weight, inverse_rms, total
    assert_passes("add_rms_norm", x, residual, weight, actual=actual)
    narrow = (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    assert not tp.judge(
        "add_rms_norm", x, residual, weight, actual=(total * narrow * weight, narrow.float(), total)
    ).passed


def test_add_rms_norm_quant_agrees_with_sgl(outside_data):
    golden = sgl_function(outside_data, "test_add_rmsnorm_bias.py", "add_rmsnorm_bias_quant_golden")
    x, residual, weight, scale, zero_point, bias = normal((7, 96), (7, 96), 96, 96, 96, 96)
    steps, total = golden(x, residual, weight, bias, 1e-6, 40 * scale, zero_point)
    actual = steps.clip(-128, 127).astype(np.int8), tp.convert(total, tp.BF16)
    assert_passes("add_rms_norm_quant", x, residual, weight, 40 * scale, zero_point, bias, divide=False, actual=actual)


def test_dynamic_quant_agrees_with_cann_bench(outside_data):
    (x,) = normal((2, 7, 96))
    assert_passes("dynamic_quant", x, actual=cann_bench(outside_data, 2, "dynamic_quant")(x))


@pytest.mark.parametrize("left", [False, True])
def test_swiglu_quant_agrees_with_cann_bench(outside_data, left):
    x, smooth = normal((7, 192), 96)
    actual = cann_bench(outside_data, 3, "dequant_swiglu_quant")(x, quant_scale=smooth[None], activate_left=left)
    assert_passes("swiglu_quant", x, smooth.float(), activate_left=left, actual=actual)
    assert not tp.judge("swiglu_quant", x, smooth.float(), activate_left=not left, actual=actual).passed


def test_each_group_has_its_own_smooth_and_a_row_of_zeros_stays_zero():
    x, smooth = np.float32([[7, -3], [7, -3], [0, 0]]), np.float32([[1, 1], [9, 9], [2, 4]])
    q, scale = tp.reference("dynamic_quant", x, smooth, np.int32([1, 1, 3]), to="int4")
    assert (q.tolist(), scale.tolist()) == ([[7, -3], [7, -6], [0, 0]], [1, 2, 0])


def test_mx_quant_gives_the_example_in_the_docs_of_cann():
    q, scale = tp.reference("mx_quant", np.float32([[0, 8, 64, 512]]), to="e4m3")
    assert (q.tolist(), scale.tolist()) == ([[0, 4, 32, 256]], [[[128, 0]]])


def test_mx_quant_packs_saturates_and_marks_a_block_that_is_not_finite():
    x = np.zeros(66, np.float32)
    x[:4], x[32] = [1, -31, 3, -0.1], np.inf
    q, scale = tp.reference("mx_quant", x)
    assert (q[:2].tolist(), scale.tolist()) == ([0xF0, 0x82], [[129, 255], [0, 0]])
    q[16:32] = 0x77
    assert_passes("mx_quant", x, actual=(q, scale))
    q[32] = 0x77
    assert not tp.judge("mx_quant", x, actual=(q, scale)).passed


X, ROW = np.ones((3, 4), np.float32), np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "cause"),
    [
        ("add_rms_norm", (X, X.T, ROW), {}, r"residual has shape \(4, 3\), but must have shape \(3, 4\)"),
        ("add_rms_norm", (X, X, ROW[:3]), {}, r"weight has shape \(3,\), but must have the last sizes of x"),
        ("add_rms_norm", (X[:, :0], X[:, :0], ROW[:0]), {}, "weight .* at least one element"),
        ("add_rms_norm_quant", (X, X, ROW, ROW[:1]), {}, r"scale has shape \(1,\), but must have shape \(4,\)"),
        ("add_rms_norm_quant", (X, X, ROW, ROW, None, X), {}, "bias has shape"),
        ("add_rms_norm_quant", (X, X, ROW, np.float32([1, 1, 0, 1])), {}, "scale is 0 at position 2"),
        ("dynamic_quant", (X[:, :0],), {}, "x has shape .* at least one element"),
        ("dynamic_quant", (X, X), {}, r"smooth has shape \(3, 4\), but must have shape \(4,\)"),
        ("dynamic_quant", (X, None, np.int32([3])), {}, "group_ends is given, so smooth must be too"),
        ("dynamic_quant", (X, X, np.int32([[1, 2, 3]])), {}, "group_ends has shape .* a vector"),
        ("dynamic_quant", (X, X, np.int32([1, 3])), {}, r"smooth .* must have shape \(2, 4\)"),
        ("dynamic_quant", (X, X, np.int32([2, 1, 3])), {}, r"group_ends\[1\] is 1, but must be at least 2"),
        ("dynamic_quant", (X, X, np.int32([1, 2, 4])), {}, "the last of group_ends is 4, but must be 3"),
        ("swiglu_quant", (X.T,), {}, "x has shape .* must be even"),
        ("swiglu_quant", (X, ROW), {}, r"smooth .* must have shape \(2,\)"),
        ("mx_quant", (X.T,), {}, "x has shape .* must be even"),
        ("mx_quant", (X,), {"block": 48}, "block is 48, but must be a multiple of 32"),
        ("mx_quant", (X,), {"to": "int8"}, "to: int8 is not one of"),
    ],
)
def test_a_bad_call_names_the_operand(operator, operands, attributes, cause):
    with pytest.raises(tp.BadInput, match=f"{operator}: {cause}"):
        tp.reference(operator, *operands, **attributes)

"""Quantised products, convolution, and matmul of vectors."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tileproof as tp
from support import case_of, simulated_verdict
from tileproof_ops import quantised_products

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cann_bench(outside_data):
    return lambda name: runpy.run_path(str(outside_data / "cann_bench/level3" / name / "golden.py"))[name]


def codes(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def scales(*shape, dtype=torch.float32):
    return (0.001 + torch.rand(shape) / 100).to(dtype)


def packed(values):
    """Eight int4 values in each int32, the first in the lowest bits, as npu_convert_weight_to_int4pack has them."""
    return ((values.long() & 15).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def assert_right(operator, *operands, **options):
    verdict = tp.judge(operator, *operands, **options)
    assert verdict.passed, verdict


@HALVES
@pytest.mark.parametrize("bias_type", [None, torch.int32, torch.float32], ids=str)
def test_quant_matmul_agrees_with_cann_bench(cann_bench, dtype, bias_type):
    a, b, scale, tokens = codes(2, 9, 50), codes(50, 24), scales(24), scales(9) * 10
    bias = bias_type and (torch.randn(24) * (1 if bias_type.is_floating_point else 9999)).to(bias_type)
    golden = cann_bench("quant_matmul")(a, b, scale, None, tokens, bias, str(dtype).removeprefix("torch."))
    assert_right("quant_matmul", a, b, scale, tokens, bias, to=tp.dtype(dtype), actual=golden)


@HALVES
def test_weight_quant_matmul_agrees_with_cann_bench_which_rounds_each_weight_twice(cann_bench, dtype):
    x, offset, bias = (torch.randn(shape).to(dtype) for shape in ((33, 200), (48,), (48,)))
    operands = x, codes(200, 48), scales(48, dtype=dtype), offset, bias
    assert_right("weight_quant_matmul", *operands, actual=cann_bench("weight_quant_batch_matmul")(*operands))


def test_packed_groups_agree_with_cann_bench_on_each_group(cann_bench):
    x, weight = torch.randn(5, 80).half(), codes(80, 16, bits=4)
    scale, offset = scales(3, 16).half(), torch.randn(3, 16).half()
    groups = zip(x.float().split(32, 1), weight.split(32), scale, offset, strict=True)
    golden = sum(cann_bench("weight_quant_batch_matmul")(*group) for group in groups).half()
    found = tp.reference("weight_quant_matmul", x, packed(weight), scale, offset, group_size=32)
    np.testing.assert_allclose(np.asarray(found), golden.numpy(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "how", [{}, {"stride": (2, 3), "padding": (1, 2), "dilation": (3, 2)}, {"groups": 2, "padding": 4}, {"groups": 6}]
)
def test_conv2d_agrees_with_torch(how):
    x, weight, bias = torch.randn(2, 6, 9, 11), torch.randn(12, 6 // how.get("groups", 1), 2, 3), torch.randn(12)
    golden = torch.nn.functional.conv2d(x.double(), weight.double(), bias.double(), **how).float()
    np.testing.assert_allclose(np.asarray(tp.reference("conv2d", x, weight, bias, **how)), golden.numpy(), rtol=2e-7)


VECTORS = [((5,), (5,)), ((5,), (5, 3)), ((4, 5), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,))]


@pytest.mark.parametrize(("left", "right"), [*VECTORS, ((2, 1, 4, 5), (3, 5, 6))])
def test_matmul_takes_vectors_as_torch_does(left, right):
    a, b = torch.randn(left), torch.randn(right)
    bias = torch.randn((a @ b).shape)
    assert_right("matmul", a, b, bias, actual=a @ b + bias)
    assert tp.judge("matmul", a, b, bias, actual=a @ b + bias + 0.001).status == "failed"
    assert simulated_verdict(case_of("matmul", tp.FP32, left, right, tp.TensorType(tuple(bias.shape), tp.FP32))).passed


@pytest.mark.parametrize(("left", "right"), [*VECTORS, ((2, 1, 4, 5), (3, 5, 6))])
def test_the_terms_of_a_product_add_up_to_it(left, right):
    a, b = torch.randn(left).double().numpy(), torch.randn(right).double().numpy()
    bias = torch.randn((a @ b).shape[-1:]).double().numpy()
    expected, problem = a @ b + bias, SimpleNamespace(operands=(a, b, bias), attributes={})
    index = tuple(at.reshape(-1) for at in np.indices(expected.shape))
    terms = tp.budgets.Matmul(lambda *operands: operands).terms(problem, index)
    np.testing.assert_allclose(terms.sum(1), expected.reshape(-1))


class Recorder:
    """It stands in for torch_npu, and returns the arguments of each call."""

    def __getattr__(self, name):
        return lambda *operands, **options: (name, operands, options)


def test_quant_matmul_gives_torch_npu_types_that_it_lists():
    def call(token_scale):
        operands = codes(4, 8), codes(3, 8), scales(3).bfloat16(), token_scale, scales(3).half()
        return quantised_products._npu_quant_matmul(Recorder(), *operands, transpose_b=True, to=tp.FP16)

    name, (_, b, scale), options = call(scales(4))
    assert (name, b.shape, scale.dtype) == ("npu_quant_matmul", (8, 3), torch.float32)
    assert (options["bias"].dtype, options["output_dtype"]) == (torch.float32, torch.float16)
    with pytest.raises(tp.Unsupported, match="a float bias only with a token_scale"):
        call(None)


def test_weight_quant_matmul_gives_torch_npu_groups_that_it_takes():
    def call(size):
        x, scale, bias = (scales(*shape).bfloat16() for shape in ((2, 64), (-(-64 // size), 8), (8,)))
        return quantised_products._npu_weight_quant_matmul(Recorder(), x, codes(64, 8), scale, None, bias, size)[2]

    assert [call(size)["antiquant_group_size"] for size in (32, 64)] == [32, 0]
    assert call(32)["bias"].dtype is torch.float32
    with pytest.raises(tp.Unsupported, match="a multiple of 32"):
        call(16)


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes", "cause"),
    [
        ("matmul", [(), (3,)], {}, r"a has shape \(\), but needs at least 1 dimension"),
        ("matmul", [(3,), (3,)], {"transpose_b": True}, "b has shape .* 2 dimensions to be transposed"),
        ("matmul", [(3,), (4,)], {}, "K is 3 in a and 4 in b"),
        ("matmul", [(3,), (3, 4), tp.TensorType((1, 4), tp.INT32)], {}, r"the output's shape, \(4,\)"),
        ("quant_matmul", [(3,), (3, 4), (4,)], {}, "a has shape"),
        ("quant_matmul", [(2, 3), (4, 3), (4,)], {}, "K is 3 in a and 4 in b"),
        ("quant_matmul", [(2, 2, 3), (3, 3, 4), (4,)], {}, "a and b have shapes"),
        ("quant_matmul", [(2, 3), (3, 4), (3,)], {}, r"scale has shape \(3,\), but must have shape \(4,\) or \(1,\)"),
        ("quant_matmul", [(2, 3), (3, 4), (4,), (4,)], {}, r"token_scale has shape \(4,\), but .* \(2,\)"),
        ("quant_matmul", [(2, 3), (3, 4), (4,), None, (2, 4)], {}, "bias has shape"),
        ("weight_quant_matmul", [(3,), (3, 4), (4,)], {}, "x has shape"),
        ("weight_quant_matmul", [(2, 3), (4, 3), (4,)], {}, "weight has shape .* with 3 rows"),
        ("weight_quant_matmul", [(2, 3), tp.TensorType((3, 2), tp.INT32), (2,)], {}, r"scale .*\(16,\).* holds 8"),
        ("weight_quant_matmul", [(2, 65), (65, 4), (2, 4)], {"group_size": 32}, r"scale .* must have shape \(3, 4\)"),
        ("weight_quant_matmul", [(2, 64), (64, 4), (2, 4)], {}, "scale .* with no group_size"),
        ("weight_quant_matmul", [(2, 3), (3, 4), (4,)], {"group_size": -1}, "group_size is -1"),
        ("weight_quant_matmul", [(2, 3), (3, 4), (4,), (1,)], {}, "offset has shape .* that of scale"),
        ("weight_quant_matmul", [(2, 3), (3, 4), (4,), None, tp.TensorType((4,), tp.BF16)], {}, "bias is bf16"),
        ("conv2d", [(4, 5, 5), (2, 4, 3, 3)], {}, "x has shape"),
        ("conv2d", [(1, 4, 5, 5), (2, 4, 0, 3)], {}, "weight has shape .* not empty"),
        ("conv2d", [(1, 4, 5, 5), (3, 2, 3, 3)], {"groups": 2}, "groups is 2, .* the 3 filters"),
        ("conv2d", [(1, 4, 5, 5), (2, 4, 3, 3)], {"groups": 2}, "weight has shape .* axis 1 must be 2"),
        ("conv2d", [(1, 4, 5, 5), (2, 4, 3, 3), (4,)], {}, "bias has shape"),
        ("conv2d", [(1, 4, 5, 5), (2, 4, 3, 3)], {"dilation": (1, 3)}, r"weight spans \(3, 7\)"),
        ("conv2d", [(1, 4, 5, 5), (2, 4, 3, 3)], {"stride": 0}, "stride: is 0, but .* at least 1"),
        ("conv2d", [(1, 4, 5, 5), (2, 4, 3, 3)], {"padding": (1, 1, 1)}, "padding: .* one or two"),
    ],
)
def test_a_bad_call_names_the_operand(operator, shapes, attributes, cause):
    with pytest.raises(tp.BadInput, match=f"{operator}: .*{cause}"):
        case_of(operator, tp.INT8 if operator in ("matmul", "quant_matmul") else tp.FP16, *shapes, **attributes)

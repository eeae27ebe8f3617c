"""The catalogue's budgets admit the forms that people write, and no more."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tileproof as tp
from support import simulated_verdict
from tileproof.spec.case import make_case
from tileproof.spec.loading import find_spec

NARROW = pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)


def normal(*shape, kind=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(kind)


def moved(values, ulps):
    """Away from zero."""
    bits = torch.int32 if values.dtype is torch.float32 else torch.int16
    return (values.view(bits) + ulps).view(values.dtype)


@pytest.mark.parametrize(
    ("name", "in_fp32", "in_16_bits"), [("erf", 16, 4), ("tanh", 7, 6), ("sqrt", 3, 2), ("exp", 3, 3), ("log", 4, 4)]
)
def test_a_limit_for_fp32_does_not_widen_16_bits(name, in_fp32, in_16_bits):
    for kind, limit in ((torch.float32, in_fp32), (torch.bfloat16, in_16_bits)):
        x = torch.linspace(0.26, 0.35, 50).to(kind)
        right = getattr(torch, name)(x.double()).to(kind)
        assert tp.judge(name, x, actual=moved(right, limit))
        assert not tp.judge(name, x, actual=moved(right, limit + 2))


def test_eigens_rational_tanh_passes():
    odd = [-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08]
    odd += [1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03]
    even = [1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03]
    # Its greatest errors lie between 5.8 and 6.
    x = np.concatenate([np.linspace(-7.9, 7.9, 1000), np.arange(5.8, 6, 2.0**-21)]).astype(np.float32)
    assert tp.judge("tanh", x, actual=np.polyval(np.float32(odd), x * x) * x / np.polyval(np.float32(even), x * x))


@pytest.mark.parametrize("wanted", ["none", "tanh"])
@pytest.mark.parametrize("computed", ["none", "tanh"])
def test_gelu_tells_its_forms_apart(wanted, computed):
    x = normal(999) * 2
    verdict = tp.judge("gelu", x, actual=functional.gelu(x, approximate=computed), approximate=wanted)
    assert verdict.passed == (wanted == computed)


def rms_norm(x, weight):
    return weight * (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


@NARROW
def test_hugging_faces_rms_norm_may_underflow_before_its_weight(kind):
    x, weight = normal(8, 64, kind=kind), normal(64, kind=kind, seed=1) * 100
    x[:, :32] *= torch.finfo(kind).tiny / 64
    x[0, 0], x[0, -1], weight[0] = torch.finfo(kind).tiny * torch.finfo(kind).eps, 99, torch.inf
    right = rms_norm(x, weight)
    assert right[0, 0].isnan() and tp.judge("rms_norm", x, weight, actual=right)
    right[:, 1:32] = 0
    assert not tp.judge("rms_norm", x, weight, actual=right)


@NARROW
def test_hugging_faces_swiglu_may_underflow_before_its_product(kind):
    least = torch.finfo(kind).tiny * torch.finfo(kind).eps
    gate = (torch.arange(1, 99) * least).to(kind)
    up = torch.full_like(gate, 1000)
    up[0] = torch.inf
    right = functional.silu(gate) * up
    assert tp.judge("swiglu", gate, up, actual=right)
    right[50] = (functional.silu(gate[50]) + 2 * least) * up[50]
    assert not tp.judge("swiglu", gate, up, actual=right)


@NARROW
def test_hugging_faces_rotary_may_round_its_products_but_not_its_tables(kind):
    x, angles = normal(32, 64, kind=kind), normal(32, 64, seed=1) * 3
    cos, sin = angles.cos().to(kind), angles.sin().to(kind)
    assert tp.judge("rope", x, cos, sin, actual=x * cos + rotated(x) * sin)
    assert not tp.judge("rope", x, cos, sin, actual=x * moved(cos, 1) + rotated(x) * sin)


def test_a_product_of_rotary_that_overflows_proves_nothing():
    x, cos, sin = (torch.tensor([pair], dtype=torch.float16) for pair in ([4e4, 4e4], [2, 1], [1, -1]))
    assert tp.judge("rope", x, cos, sin, actual=x * cos + rotated(x) * sin).inconclusive


SCATTERS = {
    "index_add": ((3000,), {}),
    "index_put": ((3000, 1), {"accumulate": True}),
    "scatter": ((3000,), {"reduction": "add"}),
    "scatter_elements": ((3000,), {"reduction": "add"}),
    "scatter_nd": ((3000, 1), {"reduction": "add"}),
}


@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.parametrize("term", [1, 0.75])
def test_a_scatter_adds_in_fp32(name, term):
    shape, attributes = SCATTERS[name]
    operands = np.zeros(1, np.float16), np.zeros(shape, np.int32), np.full(3000, term, np.float16)
    for total in (0, 2048, 2990 * term, 3000 * term, 9000):
        assert tp.judge(name, *operands, actual=np.float16([total]), **attributes).passed == (total == 3000 * term)


def test_a_scatter_multiplies_in_fp32():
    operands = np.ones(1, np.float16), np.zeros(3000, np.int32), np.full(3000, 1 + 2**-10, np.float16)
    right = np.float16([(1 + 2**-10) ** 3000])
    assert tp.judge("scatter_elements", *operands, actual=right, reduction="mul")
    assert not tp.judge("scatter_elements", *operands, actual=right * np.float16(1.01), reduction="mul")


def test_a_scatter_may_add_constant_updates_one_by_one():
    operands = np.zeros(2, np.float32), np.arange(90_000, dtype=np.int32) % 3 // 2, np.full(90_000, 0.1, np.float32)
    right = operands[0].copy()
    np.add.at(right, *operands[1:])
    assert tp.judge("index_add", *operands, actual=right)


@pytest.mark.parametrize("name", [*SCATTERS, "index_add_scaled"])
def test_a_suite_has_long_sums_and_the_generated_scatter_adds_them_in_fp32(name):
    spec = find_spec(name)
    cases = [make_case(spec, tp.BF16, each) for each in spec.samples(tp.BF16)]
    assert simulated_verdict(next(case for case in cases if "3000" in case.id))


def test_log_softmax_must_not_add_its_maximum_back():
    x = (normal(4, 100) * 3).round() - 1e7
    assert tp.judge("log_softmax", x, actual=x.log_softmax(-1))
    assert not tp.judge("log_softmax", x, actual=x - x.logsumexp(-1, keepdim=True))


def test_a_long_scan_shows_a_small_lost_term():
    x = normal(100_000).numpy()
    x[90_000] = 0.2
    right = x.cumsum()
    assert tp.judge("cumsum", x, actual=right)
    right[90_000:] -= 0.2
    assert not tp.judge("cumsum", x, actual=right)


@pytest.mark.parametrize("block", [1, 16, 100])
def test_a_scan_of_constants_may_go_in_blocks(block):
    x = np.full(80_000, 0.1, np.float32)
    within = x.reshape(-1, block).cumsum(1)
    carried = np.append(np.float32(0), within[:-1, -1].cumsum())
    assert tp.judge("cumsum", x, actual=(within + carried[:, None]).reshape(-1))


@pytest.mark.parametrize("pixel", [1e6, torch.inf])
def test_one_huge_pixel_excuses_only_its_neighbours(pixel):
    x, how = normal(1, 1, 20, 20), {"size": (31, 31), "half_pixel_centers": True}
    x[..., 0, 0] = pixel
    right = functional.interpolate(x, (31, 31), mode="bilinear")
    assert tp.judge("resize", x, actual=right, **how)
    right[..., 20, 20] += 0.01
    assert not tp.judge("resize", x, actual=right, **how)

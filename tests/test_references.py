"""References as people write them, and what a run makes of them."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch.nn import functional

import tileproof as tp
from support import case_of
from test_traced import BF16, attention, draw, route
from tileproof.golden.store import Store
from tileproof.run.one_case import judge_kernel
from tileproof.scalars.tensors import to_numpy, to_torch
from tileproof.verdict.verdict import Criteria

pytestmark = pytest.mark.usefixtures("one_thread")
X, W = draw((6, 40), (40,))


def in_a_loop(x, w):
    out, state = torch.zeros(x.shape, dtype=x.dtype), torch.zeros(x.shape[1])
    for step, row in enumerate(x):
        state = state * 0.9 + row.float() * w
        out[step] = state
    return out


def in_place(x, w):
    x.mul_(w).add_(1)[:, :3].clamp_(min=0)


def gradient(x, w):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(functional.layer_norm(x.float(), (40,), w.float()).square().sum(), x)[0]


def nested(x, w, *, scale=0.3):
    keep = x > 0
    return {"count": keep.sum(-1), "rest": [torch.where(keep, x * scale, w), None, (keep,)]}


def with_numbers(x, w):
    top = int(x.argmax(-1)[0].item())
    return x[:, top] * float(w.float().sum()) + sum(x.tolist()[0][:2])


def with_complex_numbers(x, w):
    turns = torch.polar(torch.ones(20), w[:20].float())
    return torch.view_as_real(torch.view_as_complex(x.float().reshape(6, 20, 2)) * turns).flatten(1).to(x.dtype)


def with_bits(x, w):
    return (x.view(torch.int16) & 0x7FFF).view(x.dtype), x.inner(w), torch.matmul(x, w, out=torch.empty(0, dtype=BF16))


def through_bits(x, w):
    cache = torch.zeros(8, 80, dtype=torch.uint8)
    cache.view(BF16)[1:7] = x
    y = x.clone()
    y.data = y.data * 2
    return y, cache


def with_a_ratio(x, w, ratio=0.4):
    count = int(x.shape[-1] * ratio)
    return torch.cat([x[:, :count] * 2, x[:, count:]], -1)


def with_fp8(x, w):
    steps, one = x.to(torch.float8_e4m3fn), torch.ones(())
    return torch._scaled_mm(steps, steps.T, one / 3, one, out_dtype=BF16)


def with_its_own_module(x, w):
    layer = torch.nn.GRU(40, 1, bias=False).to(x.dtype)
    layer.weight_ih_l0 = torch.nn.Parameter(w.expand(3, 40) / 8)
    with torch.no_grad():
        layer.weight_hh_l0.fill_(0.5)
        return layer(x)[0]


def spoilt(results):
    """Returns the results with a fault in the first float tensor."""
    leaves, structure = torch.utils._pytree.tree_flatten(results)
    at = next(at for at, each in enumerate(leaves) if torch.is_tensor(each) and each.is_floating_point())
    leaves[at] = leaves[at].detach().clone()
    leaves[at].view(-1)[-1] += leaves[at].abs().max()
    return torch.utils._pytree.tree_unflatten(leaves, structure)


@pytest.mark.parametrize(
    "reference",
    [
        in_a_loop,
        in_place,
        gradient,
        nested,
        with_numbers,
        with_complex_numbers,
        with_bits,
        through_bits,
        with_fp8,
        with_its_own_module,
    ],
)
def test_a_reference_needs_no_edit(reference):
    x, before = X.clone(), X.clone()
    actual = reference(x, W)
    actual = x if actual is None else actual
    tp.assert_matches(reference, X, W, actual=actual)
    assert tp.judge(reference, X, w=W, actual=spoilt(actual)).status == "failed"
    assert torch.equal(X, before)


def test_a_dict_is_matched_by_its_keys_and_keywords_reach_the_reference():
    actual = dict(reversed(nested(X, W, scale=2).items()))
    assert tp.judge(nested, X, W, scale=2, actual=actual)
    assert tp.judge(nested, X, W, actual=actual).diagnosis.startswith("output rest.0: ")
    with pytest.raises(tp.BadInput, match="the results have the keys total, and the reference's have count"):
        tp.judge(nested, X, W, actual={"total": X.clone()})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_module_is_judged_and_left_as_it_was(mode):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(40, 16), torch.nn.BatchNorm1d(16), torch.nn.GELU())
    with mode():
        x = X.float()
        actual, state = module(x), {name: each.clone() for name, each in module.state_dict().items()}
        assert tp.judge(module, x, actual=actual) and not tp.judge(module, x, actual=actual * 1.001)
    assert all(torch.equal(each, state[name]) for name, each in module.state_dict().items())
    assert torch.backends.mkldnn.enabled and torch.backends.cuda.flash_sdp_enabled()


def test_a_reference_may_convert_a_module_and_fill_a_cache():
    layer, table = torch.nn.Linear(40, 8).to(BF16), functools.cache(lambda: torch.arange(8).cos().to(BF16))
    actual = (functional.linear(X.float(), layer.weight.float(), layer.bias.float()) * table().float()).to(BF16)
    weight = layer.weight.detach().clone()
    table.cache_clear()
    assert tp.judge(lambda x: (layer.float()(x.float()) * table()).to(x.dtype), X, actual=actual)
    assert type(table()) is torch.Tensor and layer.weight.dtype is BF16 and torch.equal(layer.weight, weight)


def test_a_float_argument_is_exact_and_its_complement_may_be_rounded():
    actual = with_a_ratio(X, W)
    actual[:, 15] = X[:, 15]
    assert not tp.judge(with_a_ratio, X, W, 0.4, actual=actual)
    assert tp.judge(lambda x, beta: x * (1 - beta), X.float(), 0.999, actual=X.float() * (1 - torch.tensor(0.999)))


def test_no_output_is_passed_over():
    record = dataclasses.make_dataclass("Record", ["peak"])
    assert not tp.judge(lambda x: (x * 2, record(x.amax(-1))), X, actual=(X * 2, record(X.amin(-1))))
    with pytest.raises(tp.BadInput, match="the results have the keys"):
        tp.judge(lambda x: (x * 2, {"low": -x, "high": x + 1}), X, actual=(X * 2, {"a": -X, "low": X + 1}))


def test_a_backward_pass_leaves_no_gradient_behind():
    layer = torch.nn.Linear(40, 3)

    def reference(x):
        layer(x).square().sum().backward()
        return layer.weight.grad

    actual = reference(X.float()).clone()
    layer.zero_grad()
    assert tp.judge(reference, X.float(), actual=actual) and layer.weight.grad is None


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: functional.dropout(x), "draws random numbers"),
        (lambda x: x @ x, r"raised RuntimeError: .* at .*test_references.py, line \d+"),
        (lambda x: "text", "returns str, and no tensor"),
    ],
)
def test_a_bad_reference_is_named(reference, message):
    with pytest.raises(tp.BadInput, match=message):
        tp.judge(reference, X, actual=X.clone())


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True)),
        lambda x: np.array([(row - row.mean()) / row.std() for row in np.asarray(x)]),
        tp.on_torch(lambda x: functional.layer_norm(x, x.shape[-1:], eps=0)),
        lambda x: (
            tp.on_torch(torch.rsqrt)(x.var(-1, keepdims=True)).numpy() * (x - np.einsum("ij->i", x)[:, None] / 40)
        ),
    ],
)
def test_a_numpy_reference_gets_the_same_budget(reference):
    x = X.float() + 3
    spec = tp.operator("norm", reference, {"x": "rows 40"})
    for operator in (spec, reference):
        assert tp.judge(operator, x.numpy(), actual=functional.layer_norm(x, (40,), eps=0))
        assert not tp.judge(operator, x.numpy(), actual=functional.layer_norm(x, (40,), eps=1e-3))


def test_an_operator_tells_numpy_from_torch():
    def in_numpy(x: np.ndarray):
        return x.var(-1)

    def in_torch(x: torch.Tensor):
        return x.var(-1)

    for reference, correction in ((in_numpy, 0), (in_torch, 1)):
        spec = tp.operator("variance", reference, {"x": "rows columns"})
        assert tp.judge(spec, X.float(), actual=X.float().var(-1, correction=correction))
    with pytest.raises(tp.BadInput, match="other results on numpy arrays than on torch tensors"):
        tp.operator("variance", lambda x: x.var(-1), {"x": "rows columns"})


def test_an_operator_takes_a_module_or_a_function_with_a_dict():
    layer = torch.nn.Linear(40, 8).to(BF16)
    results = tp.assert_kernel(tp.operator("layer", layer, {"x": "rows 40"}), lambda x: layer(x).detach())
    assert {(each.dtype, each.status) for each in results} == {("bf16", "passed")}

    def reference(x, scale):
        return {"scaled": x.float() * scale, "top": x.argmax(-1)}

    spec = tp.operator("both", reference, {"x": "rows columns", "scale": 0.5}, dtypes=["fp16"])
    assert tp.assert_kernel(spec, lambda x, scale: dict(reversed(reference(x, scale).items())))


def test_an_output_that_shares_memory_with_an_input_is_refused():
    x, out = X.clone(), torch.empty_like(X)
    for reference, actual in (
        ("relu", x.relu_()),
        (torch.relu, x[:]),
        (torch.relu_, x),
        (lambda x: x.float().to(BF16), x),
    ):
        with pytest.raises(tp.BadInput, match=r"shares memory with .*\.clone\(\)"):
            tp.judge(reference, x, actual=actual)
    assert tp.judge("transpose", x, actual=x.T) and tp.judge(lambda x: x[:, 2:], x, actual=x[:, 2:])
    assert tp.judge(lambda x, out: out.copy_(x * 2), x, out, actual=out.copy_(x * 2))
    with pytest.raises(tp.BadInput, match="another tensor that the reference holds"):
        tp.judge(lambda w: x * w, W, actual=x.zero_())
    halves = torch.cat([X, X * 2], 1)
    assert tp.judge(lambda x: x * 2, halves[:, :40], actual=halves[:, 40:])


def rms_norm(x, w, eps=1e-5, outside=False):
    mean = x.float().square().mean(-1, keepdim=True)
    return (x.float() / (mean.sqrt() + eps if outside else (mean + eps).sqrt())).to(x.dtype) * w


def grouped(q, k, v, repeat=lambda x: x.repeat_interleave(2, 0), diagonal=0):
    hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(diagonal).logical_not()
    return (q @ repeat(k).mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ repeat(v)


Q, K, V = draw((4, 12, 16), (2, 12, 16), (2, 12, 16), dtype=torch.float32)
SLICED = draw((6, 80))[0][:, :40]


@pytest.mark.parametrize(
    ("reference", "inputs", "actual", "cause", "text"),
    [
        (rms_norm, (X / 300, W), rms_norm(X / 300, W, 0), "eps", "eps (1e-05) is absent, at test_references.py"),
        (rms_norm, (X / 300, W), rms_norm(X / 300, W, outside=True), "eps", "after the square root"),
        (rms_norm, (SLICED, W), rms_norm(SLICED.as_strided((6, 40), (40, 1)), W), "stride", "reads x as contiguous"),
        (rms_norm, (X, W), rms_norm(X, torch.ones_like(W)), "missing step", "mul is left out"),
        (grouped, (Q, K, V), grouped(Q, K, V, lambda x: x.repeat(2, 1, 1)), "head mapping", "as h % n"),
        (grouped, (Q, K, V), grouped(Q, K, V, diagonal=1), "mask", "by 1"),
        (attention, (Q[:2], K, V), attention(Q[:2].half(), K.half(), V.half()).float(), "lower precision", "fp16"),
        ("gelu", (Q,), functional.gelu(Q, approximate="tanh"), "other function", "approximate='tanh'"),
        (functional.gelu, (Q,), functional.gelu(Q, approximate="tanh"), "other function", "gelu with tanh"),
    ],
)
def test_a_diagnosis_names_the_change_that_reproduces_the_output(reference, inputs, actual, cause, text):
    verdict = tp.judge(reference, *inputs, actual=actual)
    assert verdict.causes == (cause,) and text in verdict.diagnosis


def test_a_fault_that_no_change_reproduces_is_not_clear():
    actual = rms_norm(X, W)
    actual[::2, 3::7] *= torch.linspace(1.2, 3, 6)
    verdict = tp.judge(rms_norm, X, W, actual=actual)
    assert verdict.causes == () and verdict.diagnosis.endswith("likely cause: not clear")


FUSED = """
    import os

    import torch
    import tileproof as tp

    def reference(x, w):
        # The probe is smaller, and the outputs' shapes are found with positive values.
        assert "FORBIDDEN" not in os.environ or len(x) < 256 or x.min() > 0
        return torch.nn.functional.silu(x @ w)

    def kernel(x, w):
        return (torch.nn.functional.silu(x.float() @ w.float()) * float(os.environ.get("BY", 1))).to(x.dtype)

    fused = tp.operator("fused", reference, {"x": "rows 64", "w": "64 128"}, kernel=kernel, dtypes=["bf16"])
"""


def test_a_traced_budget_is_stored_with_its_groups(project):
    project.write("fused.py", FUSED)
    project.run("golden", "regen", "fused.py", "--shape", "256")
    printed = project.run("run", "fused.py", "--shape", "256", "--frozen", code=1, FORBIDDEN="1", BY="1.004")
    assert "each element is within its budget" in printed and set(project.results().golden) == {"stored"}


def test_stored_indices_may_differ_among_near_equal_scores(tmp_path):
    spec = tp.operator("route", route, {"x": "tokens 32", "router": tp.tensor("32 8", domain=(-0.01, 0.01))})
    case, store = case_of(spec, tp.BF16, (400, 32), (32, 8)), Store(tmp_path)
    store.save(case, {})

    def kernel(inputs, poison):
        return list(map(to_numpy, route(*map(to_torch, inputs))))

    stored, inputs = store.load(case), case.generate_inputs()
    assert not np.array_equal(kernel(inputs, 0)[1].ravel(), stored[1].values)
    assert judge_kernel(case, kernel, inputs, stored, Criteria(may_compute=False), lambda: None)


def test_an_operator_with_no_conclusive_case_fails_the_run(project):
    source = """
        import numpy as np
        import tileproof as tp

        spec = tp.operator("twice", np.abs, {"x": "n h"}, valid=lambda x: np.arange(len(x)) >= LEAST, kernel=abs)
    """
    project.write("none.py", source.replace("LEAST", "10**6"))
    project.write("some.py", source.replace("LEAST", "9"))
    assert "No case of twice.abs was conclusive" in project.run("run", "none.py", "--dtype", "fp32", code=1)
    assert "No case of twice.abs was conclusive" in project.pytest("none.py", "--tp-dtype", "fp32", code=1)
    assert " inconclusive: the spec's `valid` is false everywhere" in project.run("run", "some.py", "--dtype", "fp32")


def test_mutate_plants_changes_in_a_users_reference(project):
    project.write("fused.py", FUSED)
    printed = project.run("mutate", "fused.py", "--shape", "32", "--also", "pypto", "--verbose")
    assert "survive pypto:" in printed and "SURVIVED" not in printed
    norm = "lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)"
    project.write(
        "norm.py", f"import numpy as np\nimport tileproof as tp\nop = tp.operator('norm', {norm}, dict(x='n h'))"
    )
    printed = project.run("mutate", "norm.py", "--dtype", "bf16", "--shape", "8x64", code=1)
    assert "SURVIVED norm bf16: eps: eps (1e-06) is absent, at norm.py, line 3" in printed


def test_a_numpy_reference_may_ask_for_a_stable_sort():
    x = np.float32([[2, 1, 3]])
    assert tp.judge(lambda x: np.argsort(x, kind="stable"), x, actual=np.int64([[1, 0, 2]]))


def test_each_output_may_have_a_budget_of_its_own():
    budgets = [tp.budgets.Exact(), tp.budgets.Ulps(4)]
    spec = tp.operator("pair", lambda x: (np.negative(x), np.negative(x)), {"x": "n"}, budget=budgets)
    x = np.linspace(1, 2, 9, dtype=np.float32)
    near = np.nextafter(-x, 0)
    assert tp.judge(spec, x, actual=(-x, near)) and not tp.judge(spec, x, actual=(near, -x))

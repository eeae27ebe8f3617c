"""Every operator on every back end that runs without a card. `pytest ops` runs the smoke suite on the simulator."""

from pathlib import Path

import numpy as np
import pytest

import tileproof as tp
from support import result_of, simulated_verdict
from tileproof.backends.choose import open_backend
from tileproof.kernel.soc import DEFAULT_SOC
from tileproof.run.selection import select
from tileproof.run.support import supported_types
from tileproof.settings import CaseOptions
from tileproof.spec.loading import catalogue
from tileproof.targets.pypto.target import PYPTO

every_operator = pytest.mark.parametrize("operator", catalogue())


def on_pypto(operator):
    return supported_types(catalogue()[operator], DEFAULT_SOC)["pypto"]


def tiled_result(backend, operator, kind):
    """Of the first case that is cut into several views and tiles, and that the back end takes."""
    entries = select([operator], CaseOptions(suite="full", dtype=(kind.name,)))
    results = (result_of(entry, backend) for entry in entries if entry.case.tiling.view)
    return next(result for result in results if result.status not in ("unsupported", "xfailed"))


@every_operator
@pytest.mark.parametrize("every", [4, pytest.param(1, marks=pytest.mark.conformance)])
def test_the_smoke_suite_on_torch(operator, every, one_thread):
    torch = open_backend("torch", "cpu")
    results = [result_of(entry, torch) for entry in select([operator], CaseOptions())[::every]]
    assert not [result for result in results if result.status not in ("passed", "unsupported", "xfailed")]
    assert any(result.status == "passed" for result in results)


@every_operator
def test_what_is_generated_for_pypto_is_right_on_the_simulator(operator):
    for entry in select([operator], CaseOptions()):
        try:
            kernel = PYPTO.generate(entry.case.call, DEFAULT_SOC, entry.case.tiling)
        except tp.Unsupported:
            continue
        compile(kernel.source, entry.id, "exec")
        verdict = simulated_verdict(entry.case, kernel.program)
        assert verdict.passed, f"{entry.id}\n{verdict}"


# `make conformance` takes every operator, in every type. This sample has each schedule, and keeps the tests short.
ON_PYPTO = {*list(catalogue())[::4], "add", "softmax", "matmul", "attention", "paged_attention", "scatter_nd", "cumsum"}


@pytest.mark.parametrize("operator", sorted(ON_PYPTO - {"requantize", "uniform"}))
def test_one_case_on_pypto(pypto_cpu, operator):
    result = tiled_result(pypto_cpu, operator, catalogue()[operator].dtypes[0])
    assert result.status == "passed", result.detail


@pytest.mark.conformance
@every_operator
def test_every_claimed_type_on_pypto(pypto_cpu, operator):
    results = [tiled_result(pypto_cpu, operator, kind) for kind in on_pypto(operator)]
    assert not [(result.case_id, result.detail) for result in results if result.status != "passed"]


def test_the_docs_hold_what_ops_prints(project):
    assert project.run("ops", "--markdown") in (Path(__file__).parent.parent / "docs" / "catalogue.md").read_text()


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "cause"),
    [
        ("binary_add", (X, X.T), {}, "add: shapes 2x3 and 3x2 don't broadcast"),
        ("add", (X, X, X), {}, "add: takes 2"),
        ("bitwise_and", (X, X), {}, "bitwise_and: .*fp32"),
        ("argmax", (X,), {"axis": 2}, "argmax: .*axis"),
        ("topk", (X,), {"k": 4}, "topk: k is 4"),
        ("gather", (X, np.array([0, 2], np.int32)), {}, "gather: .*2"),
        ("concat", (X, X.T), {}, "concat: "),
        ("layer_norm", (X, X[0, :2]), {}, "layer_norm: weight must be"),
        ("matmul", (X, X), {}, "matmul: needs matrices of MxK and KxN"),
        ("cast", (X * 300,), {"to": "int8"}, "cast: .*saturate"),
    ],
)
def test_a_bad_call_names_the_operator_and_the_cause(operator, operands, attributes, cause):
    with pytest.raises(tp.BadInput, match=cause):
        tp.reference(operator, *operands, **attributes)


@pytest.mark.parametrize(("indices", "right"), [([1, 2], True), ([3, 1], True), ([1, 1], False), ([1, 0], False)])
def test_any_of_tied_values_may_be_named_once(indices, right):
    x = np.array([1, 7, 7, 7], np.float32)
    assert tp.judge("topk", x, k=2, actual=(x[1:3].copy(), np.array(indices))).passed is right


def test_the_reference_of_fmod_is_exact():
    random = np.random.default_rng(0)
    b = np.ldexp(random.uniform(-2, 2, 200_000), random.integers(-140, 90, 200_000)).astype(np.float32)
    multiples = (b * np.rint(np.ldexp(random.random(b.size), random.integers(0, 34, b.size)))).astype(np.float32)
    special = tp.data.special_values(tp.FP32)
    for a, by in [(multiples, b), (np.nextafter(multiples, 0), b), (b[::-1], b), (special[:, None], special)]:
        with np.errstate(invalid="ignore"):
            wanted, found = np.fmod(a, by), tp.reference("fmod", a, by)
        np.testing.assert_array_equal(found, wanted)
        assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all()


def test_cumprod_admits_an_underflow_between_two_large_factors():
    """A scan may multiply the two small factors first, which gives 0. With no such underflow, 0 is wrong."""
    x = np.array([1e20, 1e-24, 1e-24, 1e20], np.float32)
    assert tp.judge("cumprod", x, actual=np.array([1e20, 1e-4, 1e-28, 0], np.float32))
    x = np.array([1e20, 1e-14, 1e-14, 1e20], np.float32)
    assert not tp.judge("cumprod", x, actual=np.array([1e20, 1e6, 1e-8, 0], np.float32))

"""A user's kernel and a user's operator."""

import ctypes
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tileproof as tp
from tileproof.implementations.declared import declared_tensors
from tileproof.run.selection import select
from tileproof.settings import CaseOptions

EXAMPLES = Path(__file__).parent.parent / "examples"
JIT = EXAMPLES / "kernel/jit_softmax.py"
SMALL = {"dtype": "fp32", "shape": (5, 12)}


def statuses(results):
    return {result.case_id.rpartition("-")[2]: result.status for result in results}


def test_the_examples(project):
    printed = project.pytest(EXAMPLES / "operator", EXAMPLES / "kernel/test_rms_norm.py", "--tp-dtype", "bf16")
    assert int(re.search(r"(\d+) passed in", printed)[1]) > 43
    assert set(project.results().backend) == {"torch"}


def test_a_project_finds_its_own_operator_by_name(project):
    project.write("pyproject.toml", f'[tool.tileproof]\ntargets = ["{EXAMPLES / "operator"}"]')
    project.run("run", "add_rms_norm", "--shape", "3x40", "--dtype", "bf16")
    assert project.results().case_id[0] == "add_rms_norm-add_rms_norm_kernel-bf16-3x40,3x40,40,fp32:1e-06"
    assert project.run("ops", "add_rms_norm").splitlines()[2].split()[-3:] == ["none", "none", "floats"]


def test_a_jit_kernel_is_narrowed_by_its_annotations(project, pypto_cpu):
    printed = project.run("run", "softmax", "--kernel", f"{JIT}:softmax_kernel", "-k", "*x128 and not *x128-")
    assert "back end pypto-cpu" in printed and "takes x in fp32" in printed
    found = project.results().groupby("status").case_id.apply(lambda ids: {name.rpartition("-")[2] for name in ids})
    assert found["passed"] >= {"37x128", "64x128", "130x128", "129x128"} and "8193x128" in found["skipped"]


def test_a_dropped_tail_is_diagnosed_and_shrunk(project, pypto_cpu):
    printed = project.run("run", "softmax", "--kernel", f"{JIT}:drops_the_tail", "--shape", "19x128", code=1)
    assert "never written, within [16:19, 0:128]" in printed and "likely cause: tail tiles" in printed
    assert "def drops_the_tail" in project.results().evidence[0]
    assert "fails are 1x128" in project.run("replay", project.results().case_id[0], "--shrink", code=1)


def test_a_callable_gets_strided_and_offset_inputs():
    def ignores_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).exp()

    def declines(x):
        assert x.stride(1) == 1
        assert x.is_contiguous()
        return x.exp()

    with pytest.raises(AssertionError, match=r"3 of 5 cases failed\s+FAILED \S+-strided"):
        tp.assert_kernel("exp", ignores_strides, **SMALL)
    with pytest.raises(AssertionError, match=r"FAILED \S+-offset"):
        tp.assert_kernel("exp", lambda x: x.as_strided(x.shape, x.stride(), x.storage_offset() // 8 * 8).exp(), **SMALL)
    found = statuses(tp.assert_kernel("exp", declines, **SMALL))
    assert found == {"5x12": "passed", "offset": "passed"} | dict.fromkeys(
        ("strided", "sliced", "transposed"), "unsupported"
    )


@pytest.mark.parametrize(("shift", "place"), [(1, "past the end of output 0"), (-1, "before the start of output 0")])
def test_a_store_out_of_bounds(shift, place):
    def spills(x, out):
        out.copy_(x.exp())
        ctypes.memmove(out.data_ptr() + 4 * shift, out.data_ptr(), 4 * out.numel())

    with pytest.raises(AssertionError, match=f"wrote 1 elements {place}"):
        tp.assert_kernel("exp", spills, **SMALL)


def through_its_pointer(tensor, count):
    """Returns that many elements from the tensor's address on, as a compiled kernel would see them."""
    memory = (ctypes.c_char * (count * tensor.element_size())).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


@pytest.mark.parametrize("kind", ["fp32", "int32"])
def test_a_missing_tail_mask_that_copies_poison(kind):
    def unmasked(x, out):
        wide = [through_its_pointer(each, 64) for each in (x, out)]
        torch.clamp(wide[0], min=0, out=wide[1])

    with pytest.raises(AssertionError, match="4 elements past the end"):
        tp.assert_kernel("relu", tp.adapter(strided=False)(unmasked), dtype=kind, shape=(5, 12))


def test_a_later_launch_that_spills():
    launches = []

    def spills(x, out):
        launches.append(out.copy_(x.exp()))
        out.as_strided((len(launches) - 1,), (1,), out.storage_offset() + out.numel()).zero_()

    with pytest.raises(AssertionError, match="out of bounds"):
        tp.assert_kernel("exp", tp.adapter(strided=False)(spills), repeat=2, **SMALL)


FACTOR = 1


def scaled_exp(x):
    return x.exp() * FACTOR


def test_the_kernel_that_is_tested_is_the_one_that_the_test_holds(monkeypatch):
    assert tp.assert_kernel("exp", scaled_exp, timeout=60, **SMALL)  # only a worker takes a timeout
    monkeypatch.setitem(globals(), "FACTOR", 2)
    with pytest.raises(AssertionError, match="constant factor"):
        tp.assert_kernel("exp", scaled_exp, **SMALL)


def test_options_hold_for_a_kernel_that_runs_in_this_process(tmp_path):
    def doubles(x):
        return 2 * x.exp()

    known = tmp_path / "known.toml"
    known.write_text('[[failure]]\ncase = "exp-doubles-*"\nreason = "ticket 7"')
    assert set(statuses(tp.assert_kernel("exp", doubles, known_failures=known, **SMALL)).values()) == {"xfailed"}
    with pytest.raises(AssertionError, match="no case ran"):
        tp.assert_kernel("exp", doubles, max_elements=1, **SMALL)
    with pytest.raises(tp.BadInput, match="timeout needs a worker"):
        tp.assert_kernel("exp", doubles, timeout=60, **SMALL)
    with pytest.raises(tp.BadInput, match="does not take shard"):
        tp.assert_kernel("exp", doubles, shard="1/2", **SMALL)


@dataclass(frozen=True)
class Configuration:
    axis: int = -1


def test_tuning_parameters_and_configurations():
    def add(x, y, block: int = 1024):
        return x + y

    def softmax(x, how: "Configuration" = Configuration()):
        return x.softmax(how.axis)

    assert tp.assert_kernel("add", add, dtype="fp32")
    assert any("axis=0" in result.case_id for result in tp.assert_kernel("softmax", softmax, dtype="fp32"))


def test_pad_lanes_in_a_sum_are_diagnosed():
    with pytest.raises(AssertionError, match=r"likely cause: mask \(the sum counts 4 pad lanes"):
        tp.assert_kernel("softmax", lambda x: torch.nn.functional.pad(x, (0, 4)).softmax(-1)[:, :12], **SMALL)


def test_a_workspace_has_guard_bands():
    def spills(x):
        through_its_pointer(tp.workspace(4, "fp32"), 5).zero_()
        return x.exp()

    with pytest.raises(AssertionError, match="past the end of its workspace"):
        tp.assert_kernel("exp", spills, **SMALL)


def test_state_kept_from_another_shape_shows_in_one_case():
    compiled = {}

    @tp.adapter(shapes=[(None, 12)], strided=False)
    def stale(x, out):
        out.copy_(x.sum(0) / compiled.setdefault("rows", len(x)))

    with pytest.raises(AssertionError, match="constant factor"):
        tp.assert_kernel("reduce_mean", stale, attr={"axis": 0}, **SMALL)


@pytest.mark.parametrize(
    ("operator", "kernel", "takes"),
    [
        ("softmax", lambda x, dim: x.softmax(dim), "axis=0"),
        ("exp", torch.exp, "special"),
        ("layer_norm", lambda x, w, b, out, eps: out.copy_(torch.layer_norm(x, w.shape, w, b, eps)), "negative"),
        ("add", tp.adapter(broadcasts=True)(lambda a, b: a + b), "37x1,1x100"),
    ],
)
def test_signatures(operator, kernel, takes):
    results = tp.assert_kernel(operator, kernel, dtype="fp32")
    assert any(takes in result.case_id for result in results)


@torch.library.custom_op("tileproof_tests::softmax", mutates_args=())
def registered_softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return x.softmax(dim)


@torch.library.custom_op("tileproof_tests::sum", mutates_args=("out",))
def registered_sum(x: torch.Tensor, dims: list[int], out: torch.Tensor, keepdim: bool = False) -> None:
    out.copy_(x.sum(dims, keepdim))


@pytest.mark.parametrize(
    ("operator", "kernel"),
    [
        ("softmax", registered_softmax),
        ("softmax", torch.ops.tileproof_tests.softmax),
        ("softmax", torch.ops.tileproof_tests.softmax.default),
        ("softmax", torch.ops.aten.softmax),
        ("reduce_sum", torch.ops.tileproof_tests.sum),
    ],
)
def test_a_registered_operator_is_called_by_its_schema(operator, kernel):
    assert tp.assert_kernel(operator, kernel, attr={"axis": 0}, **SMALL)


@pytest.mark.parametrize(
    ("reference", "fields"),
    [
        (lambda x, scale, by: (x * scale * by).bfloat16(), {}),
        (lambda x, scale, by: (x * scale * by).bfloat16(), {"dtypes": ["bf16"]}),
        (lambda x, scale, by: np.multiply(x, scale) * by, {"output_dtypes": ["bf16"]}),
    ],
)
def test_an_operator_whose_operands_all_have_types(reference, fields):
    operands = {"x": tp.tensor("t h", "int8"), "scale": tp.tensor("t 1", "fp32"), "by": 0.3}
    spec = tp.operator("dequantise", reference, operands, **fields)
    results = tp.assert_kernel(spec, lambda x, scale, by: (x * scale * by).bfloat16(), shape=(5, 12))
    assert {result.dtype for result in results} == {"bf16"}
    with pytest.raises(AssertionError, match="elements are wrong"):
        tp.assert_kernel(spec, lambda x, scale, by: (x * scale[:1] * by).bfloat16(), shape=(5, 12))


def test_every_pair_of_listed_sizes_is_tried():
    sizes = {"a": [1, 7, 9], "b": [2, 128], "c": [3, 4, 5, 6]}
    spec = tp.operator("same", lambda x: x, {"x": "a b c"}, sizes=sizes)
    shapes = {each.operands[0] for each in spec.samples(tp.FP32) if each.smoke}
    for (i, first), (j, second) in itertools.combinations(enumerate(sizes.values()), 2):
        assert {(shape[i], shape[j]) for shape in shapes} == set(itertools.product(first, second))
    assert len(shapes) < 3 * 2 * 4


@pytest.mark.parametrize(
    ("operator", "shape", "attribute", "operands"),
    [
        ("matmul", "8x16x32", "transpose_b=true", "8x16,32x16"),
        ("matmul", "8x16x32", "transpose_a=true", "16x8,16x32"),
        ("layer_norm", "8x16x32", "axis=1,2", "8x16x32,16x32,16x32"),
        ("index_add", "8x16", "axis=1", "8x16,16:int32,8x16"),
        ("quantize", "8x16,fp32:0.5,int8:3", "zero_first=false", "8x16,fp32:0.5,scalar:int8-uniform,all=3"),
    ],
)
def test_one_shape_is_spread_as_the_attributes_need(operator, shape, attribute, operands):
    (entry,) = select([operator], CaseOptions(dtype=("fp32",), shape=(shape,), attr=(attribute,)))
    assert f"fp32-{operands}" in entry.id


def test_a_number_stands_for_a_tensor_of_no_axes():
    assert tp.reference("quantize", np.float32([1, 100]), 0.5, 3).tolist() == [5, 127]
    assert tp.execute("dequantize", np.int8([5]), 0.5, 3).tolist() == [1]
    assert tp.execute("dequantize", np.int8([5]), 0.5, 3, backend="torch").tolist() == [1]
    with pytest.raises(tp.BadInput, match="does not fit int8"):
        tp.reference("quantize", np.float32([1]), 0.5, 300)


@pytest.mark.parametrize("axis", [0, 1])
def test_any_of_equal_finds_the_axis_of_a_users_operator(axis):
    spec = tp.operator("best", lambda x: np.argmax(x, axis), {"x": "m n"}, budget=tp.budgets.AnyOfEqual())
    x = np.float32([[5, 1, 5], [2, 7, 2], [0, 0, 3]]).swapaxes(0, 1 - axis)
    assert tp.judge(spec, x, actual=np.array([2, 1, 2])) and not tp.judge(spec, x, actual=np.array([0, 0, 2]))


@pytest.mark.parametrize("double", [None, "no_cann"])
def test_a_jit_kernels_file_may_import_torch_npu(project, pypto_cpu, double):
    project.write("real.py", JIT.read_text().replace("import pypto", "import pypto\nimport torch_npu"))
    project.run("run", "softmax", "--kernel", "real.py:softmax_kernel", "--shape", "3x128", double=double)


@pytest.mark.parametrize("field", ["status_dtype", "explicit_dtype"])
def test_an_annotations_type_is_read_in_every_release(field):
    def annotation(written):
        tensor = SimpleNamespace(shape=[8], dtype="fp16", format="TILEOP_ND", **{field: written})
        return SimpleNamespace(to_tensor=lambda name: tensor)

    def kernel(x: annotation("fp16"), out: annotation(None)): ...

    assert [each.dtype for each in declared_tensors(kernel)] == [tp.FP16, None]


def test_a_kernel_may_read_from_the_start_of_a_storage():
    def exp(x, out):
        out.new_empty(0).set_(out.untyped_storage(), 0, x.shape).copy_(
            x.new_empty(0).set_(x.untyped_storage(), 0, x.shape).exp()
        )

    assert tp.assert_kernel("exp", tp.adapter(strided=False)(exp), **SMALL)


def test_a_scalar_parameter_gets_the_cases_with_an_element():
    def adds(x, alpha: float):
        return x + alpha

    assert all("fp32:0.1" in result.case_id for result in tp.assert_kernel("add", adds, dtype="fp32")[:1])


def test_an_unpacked_shape_gives_the_rank():
    def rows(x):
        _batch, _rows, _columns = x.shape
        return x.softmax(-1)

    assert any("3x37x100" in result.case_id for result in tp.assert_kernel("softmax", rows, dtype="fp32"))


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (lambda a, b, c, d: a, tp.BadInput, "write an adapter"),
        (lambda x: None, AssertionError, "must return 1 tensor"),
        (lambda x: x.exp_(), AssertionError, "changed its input x"),
        (lambda x: 1 / 0, AssertionError, r"ZeroDivisionError.*test_own_kernels.py, line"),
        ("nowhere.py:kernel", tp.BadInput, "no such file"),
        ("torch:expp", tp.BadInput, "did you mean exp"),
    ],
)
def test_a_kernel_that_cannot_pass(kernel, error, message):
    with pytest.raises(error, match=message):
        tp.assert_kernel("exp", kernel, **SMALL)


def test_only_valid_rows_are_compared():
    spec = tp.operator(
        "first_rows",
        lambda x, count: 2 * x,
        {"x": "rows columns", "count": tp.indices("1", below="rows+1")},
        valid=lambda x, count: np.arange(len(x)) < count[0],
    )
    x, count = np.ones((4, 3), np.float32), np.array([2], np.int32)
    actual = np.full((4, 3), np.nan, np.float32)
    actual[:2] = 2
    assert tp.judge(spec, x, count, actual=actual) and not tp.judge(spec, x, count + 1, actual=actual)


def test_an_in_place_output_is_judged_and_other_inputs_are_kept():
    spec = tp.operator("axpy", lambda x, y, a: a * x + y, {"x": "n", "y": "n", "a": 0.3}, in_place={0: "y"})
    assert tp.assert_kernel(spec, lambda x, y, a: y.add_(x, alpha=a), dtype="fp32")
    with pytest.raises(AssertionError, match="changed its input x"):
        tp.assert_kernel(spec, lambda x, y, a: y.add_(x.mul_(a)), dtype="fp32")
    with pytest.raises(AssertionError, match="elements are wrong"):
        tp.assert_kernel(spec, lambda x, y, a: y + a * x, dtype="fp32")


@pytest.mark.parametrize(
    ("operands", "message"),
    [({"x": "rows,columns"}, "is not a size"), ({"x": "n", "i": tp.indices("k", below="m")}, "no operand has an axis")],
)
def test_a_bad_operator(operands, message):
    with pytest.raises(tp.BadInput, match=message):
        tp.operator("bad", lambda *_: 0, operands)


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("operator", "kernel", "failing"),
    [
        ("softmax", "operators/softmax/softmax.py:softmax_kernel", set()),
        ("silu", "operators/activation/activation.py:silu_activation_kernel", set()),
        # These three round each step to fp16.
        ("layer_norm", "basic_nn/layer_normalization/layer_norm.py:layer_norm_kernel", {"fp16"}),
        ("rms_norm", "basic_nn/layer_normalization/layer_norm.py:rms_norm_kernel", {"fp16"}),
        ("swiglu", "operators/activation/activation.py:swiglu_activation_kernel", {"fp16"}),
        # It computes x * sigmoid(1.702 x), which is another function.
        ("gelu", "operators/activation/activation.py:gelu_activation_kernel", {"fp32", "fp16", "bf16"}),
    ],
)
def test_pyptos_own_examples(project, pypto_cpu, operator, kernel, failing):
    if not (source := os.environ.get("PYPTO_SOURCE", "").partition(":")[0]):
        pytest.skip("PYPTO_SOURCE does not start with a checkout of PyPTO r0.2.0")
    path = f"{source}/examples/02_intermediate/{kernel}"
    print(project.run("run", operator, "--kernel", path, "--jobs", "1", code=int(bool(failing))).splitlines()[-1])
    results = project.results()
    assert set(results[results.status == "failed"].dtype) == failing
    # The two norms raise on anything but a matrix.
    refused = results.op.str.endswith("_norm") & ~results.case_id.str.contains(r"\d-\d+x\d+,")
    assert results[refused].status.isin(["error", "skipped"]).all()
    assert not results.reason.str.contains("\x1b").any()
    assert results[~refused].status.isin(["passed", "failed", "skipped"]).all()

"""ONNX models and test folders as cases."""

import json
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings, strategies as st
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import tileproof as tp
from support import read_model, result_of
from tileproof.backends.choose import open_backend
from tileproof.golden.store import Store
from tileproof.readers.onnx.registry import HANDLERS
from tileproof.readers.reading import entries_of
from tileproof.run.goldens import upkeep
from tileproof.run.selection import select
from tileproof.settings import CaseOptions, Settings

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "model" / "make_model.py"


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def model_of(graph, opset=20, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "acme": 1]> g {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def saved(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    entries_of.cache_clear()
    return path


def saved_folder(folder, model, *data_sets):
    for at, (inputs, outputs) in enumerate(data_sets):
        (place := folder / f"test_data_set_{at}").mkdir(parents=True)
        for role, values in (("input", inputs), ("output", outputs)):
            for number, value in enumerate(values):
                if isinstance(value, np.ndarray | np.generic):
                    value = numpy_helper.from_array(np.asarray(value))
                if isinstance(value, onnx.TensorProto):
                    onnx.save_tensor(value, place / f"{role}_{number}.pb")
    return saved(model, folder / "model.onnx").parent


def results_of(target, *dims, **options):
    sim = open_backend("sim", "cpu")
    return [result_of(entry, sim, **options) for entry in select([str(target)], CaseOptions(dim=dims))]


def assert_all_pass(results):
    assert [(result.case_id, result.detail) for result in results if result.status != "passed"] == []


@pytest.fixture
def rows_of(tmp_path):
    def read(graph, opset=20, dims=None, **weights):
        return list(read_model(saved(model_of(graph, opset, **weights), tmp_path / "net.onnx"), dims or {}))

    return read


def test_the_example_through_the_command(project):
    project.run(EXAMPLE, "block.onnx", program=(sys.executable,))
    printed = project.run("run", "block.onnx", "--dim", "batch=2", "--dim", "tokens=37", "--jobs", 1)
    assert "note: block.onnx: 14 nodes: 8 covered, 1 merged, 5 folded, 0 unsupported" in printed
    results = project.results()
    assert list(results.status) == ["passed"] * 8
    assert results.source[1] == "block.onnx, node 1 'widened'"
    assert re.fullmatch(r"matmul-block\.\w{8}\.1_widened-fp32-2x37x48,48x96-uniform,values=\w{16}", results.case_id[1])


PRODUCT = "(float[n, 5] x) => (float[n, 7] y) { y = MatMul(x, w) }"


def test_weights_keep_their_values_and_decide_what_is_merged(rows_of):
    graph = "(float[3, 5] x) => (float[3, 7] a) { a = MatMul(x, u) b = MatMul(x, same) c = MatMul(x, other) }"
    rows = rows_of(graph, u=floats(5, 7), same=floats(5, 7), other=floats(5, 7, seed=1))
    assert [row.case.generate_inputs()[1].tolist() for row in rows] == [floats(5, 7, seed=n).tolist() for n in (0, 1)]
    assert {row.remark for row in rows} == {"net.onnx: 3 nodes: 2 covered, 1 merged, 0 folded, 0 unsupported"}


def test_a_value_computed_from_weights_is_real_too(rows_of):
    graph = "(float[3, 5] x) => (float[3, 7] y) { t = Transpose(w) y = MatMul(x, t) }"
    assert np.array_equal(rows_of(graph, w=floats(7, 5))[1].case.generate_inputs()[1], floats(7, 5).T)


def test_a_constant_is_not_tamed_and_a_scalar_is_an_element(rows_of):
    by_tensor, by_scalar = rows_of(
        "(int64[20, 2] x) => (int64[20, 2] y) { y = Div(x, d) z = Add(x, s) }", d=ints(-1, 5), s=np.int64(2**53 + 1)
    )
    assert by_tensor.case.generate_inputs()[1].tolist() == [-1, 5]
    assert by_scalar.case.given[1].identical(tp.Element("int64", 2**53 + 1))


def test_drawn_inputs_suit_their_nodes(rows_of):
    rows = rows_of(
        """(float[50, 40] x, int64[300] i) => (float[50, 40] a) {
            a = Sqrt(x) b = Pow(x, half) c = Gather(x, i) d = Clip(x, low, high) e = QuantizeLinear(x, half)
        }""",
        half=np.float32(0.5),
        low=np.float32(0),
        high=np.float32(6),
    )
    root, power, gather, clip, quantize = (row.case.generate_inputs() for row in rows)
    assert root[0].min() >= 0 and power[0].min() >= 0
    assert gather[1].min() >= -50 and gather[1].max() < 50
    assert clip[0].min() < 0 and clip[0].max() > 6
    assert len(np.unique(tp.reference("quantize", *quantize))) > 200


def test_goldens_follow_the_weights(tmp_path):
    path, store = saved(model_of(PRODUCT, w=floats(5, 7)), tmp_path / "net.onnx"), tmp_path / "golden"
    (entry,) = select([str(path)], CaseOptions(dim=("n=3",)))
    upkeep.write(entry, Settings(golden=store))
    entries_of.cache_clear()
    assert upkeep.is_usable(select([str(path)], CaseOptions(dim=("n=3",)))[0], Store(store))
    (result,) = results_of(path, "n=3", golden=store, frozen=True)
    assert (result.status, result.golden) == ("passed", "stored")
    saved(model_of(PRODUCT, w=floats(5, 7, seed=1)), path)
    (result,) = results_of(path, "n=3", golden=store, frozen=True)
    assert result.status == "error" and re.search("golden regen .*net.onnx --dim n=3", result.reason)


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ({}, "net.onnx has symbolic sizes; give --dim n=SIZE --dim x:1=SIZE"),
        ({"n": 2, "m": 3}, "net.onnx has no symbolic size 'm'; it has 'n', 'x:1'"),
    ],
)
def test_a_missing_or_unknown_size_is_named(rows_of, dims, cause):
    with pytest.raises(tp.BadInput, match=cause):
        rows_of("(float[n, ?] x) => (float[n, ?] y) { y = Abs(x) }", dims=dims)


SCATTER = "(float[4, 3] d, int64[2, 1] i, float[2, 3] u, bool c, double[4, 3] wide) => (float[4, 3] y)"


@pytest.mark.parametrize(
    ("nodes", "status", "reason"),
    [
        ("y = ScatterND(d, i)", "error", "ScatterND: expects 3 inputs (data, indices, updates), got 2"),
        ("y, z = ScatterND(d, i, u)", "error", "ScatterND: expects 1 output (output), got 2"),
        ('y = ScatterND<reduction = "sub">(d, i, u)', "unsupported", "ScatterND(reduction=sub) is not supported"),
        ("y = ScatterND(d, i, d)", "error", "updates must be fp32 2x3"),
        ("y = Add(d, u)", "error", "Add: onnx finds it invalid"),
        ("y = Add(d, nothing)", "error", "its input 'nothing' is no input or weight"),
        ("y = Abs<odd = 1>(d)", "error", "odd"),
        ("y = Frobnicate(d)", "error", "opset 20 has no such operator"),
        ("y = acme.Abs(d)", "unsupported", "the domain 'acme' has no handlers"),
        ("y = Atan(d)", "unsupported", "no operator of the catalogue does this"),
        ("y = Cast<to = 1>(wide)", "unsupported", "cast does not take fp64"),
        ("y = LayerNormalization<stash_type = 16>(d, w)", "unsupported", "LayerNormalization(stash_type=16)"),
        ("y = Trilu(d, i)", "unsupported", "its input k is decided when the model runs"),
        (
            "y = If<then_branch = a () => (float[4, 3] p) { p = Abs(d) },"
            "else_branch = b () => (float[4, 3] q) { q = Neg(d) }>(c)",
            "unsupported",
            "If: its subgraphs, of 2 nodes, are not run",
        ),
    ],
)
def test_a_node_that_cannot_run_is_named_and_the_rest_run(rows_of, nodes, status, reason):
    refused, after = rows_of(f"{SCATTER} {{ [writer] {nodes} last = Exp(y) }}", w=floats(3))
    assert refused.status == status
    assert refused.reason.startswith("net.onnx, node 0 'writer': ") and reason in refused.reason
    assert after.case.description == "exp-fp32-4x3"


@pytest.mark.parametrize(
    ("sizes", "attributes", "weight", "status", "reason"),
    [
        ("1, 2, 4, 4, 4", "", (3, 2, 2, 2, 2), "unsupported", "it has 3 spatial axes, but conv2d takes at most 2"),
        ("1, 2, 4, 4", '<auto_pad = "FULL">', (3, 2, 2, 2), "unsupported", "Conv(auto_pad=FULL)"),
        ("1, 2, 4, 4", "<kernel_shape = [3, 3]>", (3, 2, 2, 2), "error", "kernel_shape"),
        ("1, 2, 4, 4", "<strides = [2]>", (3, 2, 2, 2), "error", "strides"),
        ("1, 2, 4, 4", "<pads = [1, 1]>", (3, 2, 2, 2), "error", "pads"),
        ("1, 2, 4, 4", "<group = 2>", (3, 1, 2, 2), "error", "group"),
    ],
)
def test_a_convolution_that_cannot_run_says_why(rows_of, sizes, attributes, weight, status, reason):
    unknown = ", ".join("?" * len(weight))
    (row,) = rows_of(f"(float[{sizes}] x) => (float[{unknown}] y) {{ y = Conv{attributes}(x, w) }}", w=floats(*weight))
    assert row.status == status and reason in row.reason


def test_a_shape_that_nothing_gives_is_traced_to_its_cause(rows_of):
    rows = rows_of("(float[4] x) => (float[4] y) { a = NonZero(x) b = Abs(a) c = Neg(b) y = Exp(x) }")
    assert [row.status for row in rows] == ["unsupported"] * 3 + [""]
    assert "after a node of 'NonZero'" in rows[2].reason
    assert "4 nodes: 1 covered, 0 merged, 0 folded, 3 unsupported" in rows[3].remark


def test_local_functions_and_known_branches_are_followed(rows_of):
    rows = rows_of(
        """(float[4, 3] x) => (float[4, 3] y) {
            size = Size(x)
            large = Greater(size, ten)
            z = If<then_branch = a () => (float[4, 3] p) { p = Abs(x) },
                   else_branch = b () => (float[4, 3] q) { q = Neg(x) }>(large)
            y = acme.Twice(z)
        }
        <domain: "acme", opset_import: ["": 20]> Twice (a) => (b) { b = Add(a, a) }""",
        ten=np.int64(10),
    )
    assert [row.operator for row in rows] == ["abs", "add"]


X = floats(2, 3, 4)
IMAGE = floats(1, 4, 6, 3)
BYTES = np.uint8([[0, 255], [127, 131]])
LESS_ZEROS = np.int32((BYTES - ints([3], [250])) @ (BYTES - ints(128, 0)))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("opset", "node", "x", "weights", "expected"),
    [
        (11, "Softmax(x)", X, {}, softmax(X, (1, 2))),
        (13, "Softmax<axis = 1>(x)", X, {}, softmax(X, 1)),
        (11, "ReduceSum<axes = [1]>(x)", X, {}, X.sum(1, keepdims=True)),
        (13, "ReduceSum<keepdims = 0>(x, a)", X, {"a": ints(1)}, X.sum(1)),
        (6, "Add<broadcast = 1, axis = 1>(x, a)", X, {"a": floats(3)}, X + floats(3, 1)),
        (6, "Clip<max = 0.5>(x)", X, {}, X.clip(max=0.5)),
        (6, "PRelu(x, a)", X, {"a": floats(3)}, np.where(X > 0, X, X * floats(3, 1))),
        (9, "Slice<starts = [1], ends = [-1], axes = [2]>(x)", X, {}, X[..., 1:-1]),
        (13, "Slice(x, a, b, c, c)", X, {"a": ints(-9), "b": ints(-99), "c": ints(-1)}, X[..., :1]),
        (9, "Pad<pads = [0, 0, 1, 0, 0, -2], value = 2.0>(x)", X, {}, np.insert(X[..., :2], 0, 2, -1)),
        (9, "Upsample(x, a)", IMAGE, {"a": np.float32([1, 2, 3, 1])}, IMAGE.repeat(2, 1).repeat(3, 2)),
        (10, "Resize(x, a)", X, {"a": np.float32([1, 1, 0.5])}, X[..., ::2]),
        (13, "Gemm<alpha = 2.0, beta = 0.5, transA = 1>(x, a, b)", X[0], {"a": X[1], "b": X[0, 0]}, None),
        (13, "CumSum<exclusive = 1, reverse = 1>(x, a)", X, {"a": np.int64(1)}, None),
        (13, "ArgMax<select_last_index = 1, axis = 2>(x)", X.round(), {}, None),
        (13, "MatMulInteger(x, x)", np.int8([[-128, 127], [5, -7]]), {}, None),
        (13, "MatMulInteger(x, x, p, q)", BYTES, {"p": np.uint8([3, 250]), "q": np.uint8([128, 0])}, LESS_ZEROS),
        (11, "Conv(x, a, b)", IMAGE, {"a": floats(5, 4, 3, 2), "b": floats(5)}, None),
        (11, "Conv<group = 2, pads = [2, 1, 2, 1], dilations = [2, 1]>(x, a)", IMAGE, {"a": floats(6, 2, 3, 2)}, None),
        (11, "Conv<pads = [0, 1, 2, 0], strides = [2, 1]>(x, a)", IMAGE, {"a": floats(5, 4, 3, 2)}, None),
        (11, 'Conv<auto_pad = "SAME_UPPER", strides = [2, 1]>(x, a)', IMAGE, {"a": floats(5, 4, 3, 2)}, None),
        (11, 'Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>(x, a)', IMAGE, {"a": floats(5, 4, 3, 2)}, None),
        (11, "Conv<pads = [1, 1], strides = [2], dilations = [2]>(x, a)", X, {"a": floats(5, 3, 2)}, None),
        (13, "Tile(x, a)", X, {"a": ints(2, 1, 3)}, None),
        (13, "GatherND<batch_dims = 1>(x, a)", X, {"a": ints([[2, -1]], [[0, 1]])}, None),
        (13, "OneHot<axis = 0>(x, a, b)", ints([1, -2], [0, 3]), {"a": np.int64(4), "b": floats(2)}, None),
        (20, 'Gelu<approximate = "tanh">(x)', X, {}, None),
        (20, "HardSigmoid<alpha = 0.4>(x)", X, {}, None),
    ],
)
def test_a_node_means_what_its_opset_says(tmp_path, opset, node, x, weights, expected):
    model = model_of(f"(float x) => (float y) {{ y = {node} }}", opset, **weights)
    model.graph.input[0].type.CopyFrom(
        onnx.helper.make_tensor_type_proto(numpy_helper.from_array(x).data_type, x.shape)
    )
    outputs = ReferenceEvaluator(model).run(None, {"x": x}) if expected is None else [expected]
    results = results_of(saved_folder(tmp_path, model, ([x], outputs)))
    assert results
    assert_all_pass(results)


def test_a_folder_runs_on_its_own_inputs_and_its_outputs_check_the_handlers(tmp_path, monkeypatch):
    model = model_of("(float[n, 3, 4] x) => (float[n, 3, 4] y) { a = Atan(x) b = Neg(a) y = Exp(b) }")
    folder = saved_folder(tmp_path, model, *(([x], [np.exp(-np.arctan(x))]) for x in (X, X[:1])))
    assert [result.status for result in results_of(folder)] == ["unsupported", "passed", "passed"] * 2
    assert np.array_equal(select([str(folder)], CaseOptions())[2].case.generate_inputs()[0], -np.arctan(X))
    monkeypatch.setitem(HANDLERS, "Neg", HANDLERS["Abs"])
    entries_of.cache_clear()
    misread = results_of(folder)[1]
    assert misread.status == "error" and "test_data_set_0: the expected output 'y' contradicts" in misread.reason


@pytest.mark.parametrize(
    ("node", "expected", "tolerance", "status"),
    [
        ("Neg", -X * 1.0005, None, "passed"),
        ("Neg", -X * 1.002, None, "error"),
        ("Neg", -X * 1.002, {"rtol": 0.01}, "passed"),
        ("Neg", -X[:1], None, "error"),
        ("Neg", -X.astype(np.float64), None, "error"),
        ("Identity", X, None, "skipped"),
        ("Identity", -X, None, "error"),
    ],
)
def test_expected_outputs_are_held_to_the_folders_tolerance(tmp_path, node, expected, tolerance, status):
    saved_folder(tmp_path, model_of(f"(float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = {node}(x) }}"), ([X], [expected]))
    if tolerance:
        (tmp_path / "data.json").write_text(json.dumps(tolerance))
    assert [result.status for result in results_of(tmp_path)] == [status]


@pytest.mark.parametrize(("step", "status"), [(25, "passed"), (26, "passed"), (27, "error")])
def test_an_expected_output_may_fall_on_either_side_of_a_tie(tmp_path, step, status):
    model = model_of("(float[1] x) => (uint8[1] y) { y = QuantizeLinear(x, scale) }", scale=np.float32(5 / 255))
    saved_folder(tmp_path, model, ([np.float32([0.5])], [np.uint8([step])]))
    assert [result.status for result in results_of(tmp_path)] == [status]


def test_ids_differ_across_a_folder_and_not_between_clones(tmp_path):
    ids = []
    for clone in (tmp_path / "one", tmp_path / "two"):
        for name in ("a", "b"):
            saved(model_of(PRODUCT, w=floats(5, 7)), clone / name / "onnx" / "model.onnx")
        (clone / "pyproject.toml").touch()
        ids.append({entry.id for entry in select([str(clone)], CaseOptions(dim=("n=2",)))})
    assert ids[0] == ids[1] and len(ids[0]) == 2


@pytest.mark.parametrize("name", ["<script>", "=1+1", "../x", "two\nlines\x1b[31m"])
def test_a_nodes_name_stays_text(tmp_path, name):
    model = model_of("(float[4] x) => (float[4] y) { a = Atan(x) y = Abs(a) }")
    model.graph.node[0].name = model.graph.node[1].name = name
    refused, entry = select([str(saved(model, tmp_path / "net.onnx"))], CaseOptions())
    assert refused.reason.startswith(f"net.onnx, node 0 {name!r}: Atan") and entry.source.endswith(repr(name))
    assert all(re.fullmatch(r"\w+-net\.\w+\.\w+(-fp32-4)?", each.id) for each in (refused, entry))
    assert upkeep.export(entry, Settings(), tmp_path / "out", "npy").parent == tmp_path / "out"


@pytest.fixture
def with_external_data(tmp_path):
    path = tmp_path / "inside" / "net.onnx"
    return saved(model_of(PRODUCT, w=floats(5, 7)), path, save_as_external_data=True, location="w", size_threshold=0)


def test_external_data_gives_the_same_case_even_through_a_caches_links(tmp_path, with_external_data, rows_of):
    (tmp_path / "links").mkdir()
    for name in ("net.onnx", "w"):
        (tmp_path / "links" / name).symlink_to(with_external_data.with_name(name))
    for path in (with_external_data, tmp_path / "links" / "net.onnx"):
        (row,) = read_model(path, {"n": 3})
        assert row.case.description == rows_of(PRODUCT, dims={"n": 3}, w=floats(5, 7))[0].case.description
        assert np.array_equal(row.case.generate_inputs()[1], floats(5, 7))


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("../outside", "outside the model's folder"),
        ("{}/outside", "outside the model's folder"),
        ("link", "outside the model's folder"),
        ("absent", "which is missing"),
        ("short", "needs 140 bytes at offset 0, but 'short' has 3"),
    ],
)
def test_external_data_must_lie_in_the_models_folder(tmp_path, with_external_data, location, cause):
    (tmp_path / "outside").write_bytes(floats(5, 7).tobytes())
    with_external_data.with_name("link").symlink_to(tmp_path / "outside")
    with_external_data.with_name("short").write_bytes(b"abc")
    model = onnx.load(with_external_data, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    with_external_data.write_bytes(model.SerializeToString())
    with pytest.raises(tp.BadInput, match=f"net.onnx: the tensor 'w' .*{cause}"):
        list(read_model(with_external_data, {"n": 3}))


WHOLE = model_of(
    "(float[3, 5] x) => (float[21] y) { a = MatMul(x, w) b = Softmax<axis = 0>(a) y = Reshape(b, s) }",
    w=np.ones((5, 7), np.float32),
    s=ints(-1),
).SerializeToString()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is no ONNX model"),
        (WHOLE[:90], "can't be read"),
        (b"version https://git-lfs.", "is a Git LFS pointer"),
        (model_of(PRODUCT, 999).SerializeToString(), "is of opset 999, which needs a newer onnx"),
    ],
    ids=["empty", "cut", "pointer", "too new"],
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, cause):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(tp.BadInput, match=f"net.onnx {cause}"):
        list(read_model(tmp_path / "net.onnx", {}))


@settings(max_examples=300)
@given(st.integers(0, len(WHOLE) - 1), st.integers(0, 255))
def test_a_damaged_model_gives_only_clean_errors(tmp_path_factory, at, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(WHOLE[:at] + bytes([byte]) + WHOLE[at + 1 :])
    try:
        for row in read_model(path, {}):
            assert len(row.case.generate_inputs()) > 0 if row.case else "damaged.onnx" in row.reason
    except tp.BadInput as error:
        assert "damaged.onnx" in str(error)


def test_without_onnx_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(tp.BadInput, match=r"^net.onnx: .*tileproof\[onnx\]'$"):
        read_model(Path("net.onnx"), {})


# Its expected values round to fp16 inside the softmax. Two lie 2 ULP from ours, which is over its rtol.
ROUNDED_MORE_OFTEN = "test_attention_4d_causal_fp16_expanded"


def fails_on_the_evaluator_of_onnx(case):
    ((inputs, outputs),) = case.data_sets
    found = ReferenceEvaluator(case.model).run(
        None, dict(zip((x.name for x in case.model.graph.input), inputs, strict=True))
    )
    return not np.allclose(found[0].astype(float), outputs[0].astype(float), case.rtol, case.atol)


@pytest.mark.conformance
def test_the_node_cases_of_onnx(tmp_path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    counts, reasons, wrong, proven = Counter(), Counter(), {}, set()
    for case in cases:
        folder = saved_folder(tmp_path / case.name, case.model, *case.data_sets)
        (folder / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))
        results, operator = results_of(folder), case.model.graph.node[0].op_type
        group = "expanded" if "_expanded" in case.name else "with a handler" if operator in HANDLERS else "without one"
        worst = max(results, key=lambda result: {"passed": 0, "skipped": 1, "unsupported": 2}.get(result.status, 3))
        counts[group, worst.status.replace("skipped", "folded, and agree")] += 1
        if worst.status not in ("passed", "skipped", "unsupported"):
            wrong[case.name] = worst.detail
        elif group == "with a handler" and worst.status == "unsupported":
            reasons[worst.reason.partition(": ")[2]] += 1
        elif group == "with a handler":
            proven.add(operator)
    print(f"\nonnx {onnx.__version__}: {len(cases)} node cases on sim; {len(HANDLERS)} operators have a handler")
    print(*(f"{count:5} {group}: {status}" for (group, status), count in sorted(counts.items())), sep="\n")
    print("unsupported, with a handler:", *(f"{count:5} {why}" for why, count in reasons.most_common()), sep="\n")
    print("contradicting their expected outputs:", *wrong, sep="\n      ")
    for case in (case for case in cases if case.name in wrong):
        assert "_expanded" in case.name and "contradicts the reference" in wrong[case.name], wrong[case.name]
        assert case.name == ROUNDED_MORE_OFTEN or fails_on_the_evaluator_of_onnx(case), wrong[case.name]
    assert proven == set(HANDLERS)


def test_the_docs_name_every_handler():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "onnx.md").read_text()))
    assert set(HANDLERS) <= words


@pytest.mark.conformance
def test_minilm(project):
    from huggingface_hub import hf_hub_download

    model = [hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "--jobs", 1]
    model += ["--dim", "batch_size=2", "--dim", "sequence_length=128"]
    assert "126 written" in project.run("golden", "regen", *model)
    for options in (["--backend", "sim", "--frozen"], ["--backend", "torch", "--device", "cpu"]):
        start, printed = time.perf_counter(), project.run("run", *model, *options)
        print(printed, f"the command took {time.perf_counter() - start:.1f} s")
        assert "637 nodes: 126 covered, 168 merged, 343 folded, 0 unsupported" in printed
        assert list(project.results().status) == ["passed"] * 126

"""The back ends that run without a card."""

import json
import shutil
import sys

import numpy as np
import pytest

import tileproof as tp
from support import case_of, verdict_on
from tileproof import tl
from tileproof.backends.poison import FIRST_POISON, poisoned
from tileproof.backends.pypto.dumps import Dumps
from tileproof.backends.pypto.interpreter import use_interpreter
from tileproof.implementations.registry import prepare
from tileproof.kernel.soc import DEFAULT_SOC
from tileproof.targets.pypto.target import PYPTO
from tileproof.targets.syntax import index_list
from tileproof.workers.fork import flush_output

TILED = tp.suites.TILED


def interpreted(backend, case, inputs, into):
    """Returns a copy of the folder in which PyPTO's interpreter dumped the case."""

    def work(folder):
        source = generated(case)
        use_interpreter(sys.modules["pypto"], backend.load(source)[source.kernel])
        backend.launching(case.call, source)(inputs, FIRST_POISON)
        flush_output()
        return shutil.copytree(folder / "output", into / "output")

    return backend.fork(work)


def generated(case):
    return PYPTO.generate(case.call, DEFAULT_SOC, case.tiling)


def test_a_changed_input_fails():
    def in_place(inputs, poison):
        return [np.exp(inputs[0], out=inputs[0]).copy()]

    verdict = verdict_on(case_of("exp", tp.FP32, (4, 4)), in_place)
    assert not verdict.passed and "changed its input x" in verdict.diagnosis


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case_of("exp", tp.FP32, (0, 4)), "empty tensors"),
        (case_of("reduce_sum", tp.INT64, (4, 8)), "int64"),
        (case_of("reduce_sum", tp.FP32, (32, 32), axis=1, tile=(17, 17)), "multiple of 32 bytes"),
        (case_of("add", tp.FP32, (4, 8), tp.Element("fp32", np.inf)), "NaN and infinity"),
        (case_of("add", tp.FP32, (4, 8), (4, 8), data=tp.data.SPECIAL), "NaN and infinity"),
        (case_of("matmul", tp.FP32, (32, 32), (32, 32), tile=(16, 8, 16)), "multiples of 16"),
        (case_of("exp", tp.FP32, (1024, 1024), view=(32, 32)), "would dump 8,192 MiB"),
    ],
)
def test_what_pypto_excludes_is_unsupported(pypto_cpu, case, reason):
    with pytest.raises(tp.Unsupported, match=reason):
        verdict_on(case, prepare(case.call, case.tiling, pypto_cpu))


def elements_in(node):
    if isinstance(node, dict) and node.keys() == {"data_type", "value"}:
        yield tp.Element.from_json(node)
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from elements_in(child)


@pytest.mark.parametrize("element", [tp.Element("fp32", 0.1), tp.Element("int32", 2**24 + 1), tp.Element("int16", -7)])
def test_pypto_dumps_the_element_that_went_in(pypto_cpu, element, tmp_path):
    case = case_of("add", element.dtype, (4, 32), element)
    (x,) = case.generate_inputs()
    (dump,) = interpreted(pypto_cpu, case, [x], tmp_path).glob("*/program.json")
    dumped = list(elements_in(json.loads(dump.read_text())))
    assert dumped and all(each.identical(element) and each == element for each in dumped)


def test_a_tiled_fault_in_an_early_view_reaches_the_output(pypto_cpu, tmp_path):
    """PyPTO's last dump holds the untiled result for every view but the last."""
    case = case_of("exp", tp.FP32, (37, 100), **TILED)
    out = poisoned((37, 100), tp.FP32, FIRST_POISON)
    dumps = Dumps(interpreted(pypto_cpu, case, case.generate_inputs(), tmp_path))
    first = dumps.folder / dumps.rows[2]["passName"] / dumps.rows[2]["outputTensor"]
    first.write_bytes(np.float32(-5).tobytes() + first.read_bytes()[4:])
    dumps.read_output(1, out)
    assert out[0, 0] == -5 and (out.reshape(-1)[1:] > 0).all()
    for path in dumps.folder.glob("Pass_*/*"):
        path.unlink()
    with pytest.raises(tp.KernelError, match="no result after tiling"):
        dumps.read_output(1, poisoned((37, 100), tp.FP32, FIRST_POISON))


def test_a_failed_pass_gives_its_cause_and_the_next_case_runs(pypto_cpu):
    case = case_of("exp", tp.FP32, (512, 512), tile=(8, 32), view=(512, 512))
    kernel = generated(case)
    too_big = type(kernel)(kernel.program, kernel.source.replace("(8, 32)", "(512, 512)"), kernel.kernel, "exp")
    with pytest.raises(tp.KernelError, match="exceeds MEM_UB"):
        pypto_cpu.kernel_of(case.call, too_big)(case.generate_inputs(), FIRST_POISON)
    assert tp.execute("exp", np.zeros(3, np.float32), backend="pypto-cpu").tolist() == [1, 1, 1]


def test_log1p_is_right_where_pyptos_own_overflows(pypto_cpu):
    x = np.array([1e-10, 2**24, 3.4e38, np.inf, -1], np.float32)
    tp.assert_matches("log1p", x, actual=tp.execute("log1p", x, backend="pypto-cpu"))


def test_chained_schedules_and_two_outputs(pypto_cpu):
    def kernel(x):
        shifted = tl.map(lambda tile: 1 - tile, x)
        return tl.rows(lambda tile: (tl.max(tile), tl.min(tile)), shifted.reshape((8, 64)), axis=[1])

    spec = tp.Spec(
        name="extremes",
        operands=[tp.Operand("x")],
        output=lambda x: (tp.TensorType((8,), x.dtype),) * 2,
        reference=lambda x: ((1 - x).reshape(8, 64).max(1), (1 - x).reshape(8, 64).min(1)),
        kernel=kernel,
        samples=lambda kind: [],
    )
    x = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)
    for name in ("sim", "pypto-cpu"):
        tp.assert_matches(spec, x, actual=tp.execute(spec, x, backend=name, view=(3, 32), tile=(2, 16)))


def test_generated_source_runs_without_tileproof(pypto_cpu, project):
    source = project.run("kernel", "softmax", "--dtype", "fp16", "--shape", "37x100")
    project.write("kernel.py", source)
    project.write("tileproof.py", "raise ImportError")
    assert "Compiled" in project.run("kernel.py", program=[sys.executable], PYPTO_HOME=str(project.root / "home"))


def test_pypto_cpu_leaves_no_litter(pypto_cpu, project):
    import platformdirs

    home, temporary = project.root / "home", project.root / "tmp"
    home.mkdir()
    temporary.mkdir()
    variables = {"HOME": str(home), "TMPDIR": str(temporary), "XDG_CACHE_HOME": str(platformdirs.user_cache_path())}
    printed = project.run("run", "exp", "--backend", "pypto-cpu", "--dtype", "fp32", "--shape", "4x8", **variables)
    assert "pypto-cpu" in printed.splitlines()[0] and "on the CPU" in printed.splitlines()[0]
    assert sorted(path.name for path in project.root.iterdir()) == ["home", "reports", "tmp"]
    assert not [*home.iterdir(), *temporary.iterdir()]


def test_index_constants_are_short():
    assert index_list(np.array([2, 1, *range(50), 49, 49, 49, 49])) == "[2, 1, *range(0, 50), *[49] * 4]"


def test_a_store_steps_along_an_axis_that_its_value_lacks(pypto_cpu):
    case = case_of("expand", tp.FP32, (37, 100), shape=(2, 37, 100), **TILED)
    assert verdict_on(case, prepare(case.call, case.tiling, pypto_cpu))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        # The dumps of its order have the size of the values' own, and ties are broken differently after tiling.
        ((37, 100), {"k": 100, "largest": False, "view": (16, 64), "tile": (8, 32)}),
        ((40, 2, 9), {"k": 1, "axis": 0, "view": (40, 2, 8)}),
    ],
)
def test_a_right_topk_passes_on_pypto(pypto_cpu, shape, options):
    x = np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)
    attributes = {name: value for name, value in options.items() if name not in ("view", "tile")}
    tp.assert_matches("topk", x, actual=tp.execute("topk", x, backend="pypto-cpu", **options), **attributes)


def test_pypto_cpu_leaves_the_callers_logging_alone(pypto_cpu, project):
    project.write(
        "call.py",
        """
        import logging, numpy as np, tileproof as tp
        tp.execute("exp", np.zeros(3, np.float32), backend="pypto-cpu")
        assert (logging.root.level, logging.root.handlers) == (logging.WARNING, [])
    """,
    )
    project.run("call.py", program=[sys.executable])

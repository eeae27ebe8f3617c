"""A run is green only if it tried what was asked for, and no kernel's state reaches another case."""

import functools
import os
import sys

import numpy as np
import pytest
import torch

import tileproof as tp
from support import DOUBLE_SPEC

SMALL = {"dtype": "fp32", "shape": (5, 12)}
ONE = ("--dtype", "fp32", "--jobs", "1")
TABLE = "operation,input_shape,input_dtype\nExp,[8],{}\n"


def test_only_a_kernels_own_raise_declines_a_case():
    def declines(x):
        if x.dtype == torch.float16:
            raise NotImplementedError
        return x.exp()

    results = tp.assert_kernel("exp", declines, dtype="fp32,fp16", shape=(5, 12))
    assert {(result.dtype, result.status) for result in results} == {("fp32", "passed"), ("fp16", "unsupported")}
    for beneath in (torch.special.airy_ai, torch.nn.Module()):
        with pytest.raises(AssertionError, match=r"ERROR.*\n.*NotImplementedError"):
            tp.assert_kernel("exp", lambda x, call=beneath: call(x), dtype="fp16", shape=(5, 12))


def test_a_kernel_that_declines_every_case_fails_the_run(project):
    project.write(
        "ops/kernels.py",
        """
        import tileproof as tp
        def right(x):
            return x.exp()
        def unwritten(x):
            if x.numel():
                raise NotImplementedError
            return x.clone()
        specs = [tp.with_kernel("exp", each) for each in (right, unwritten)]
        """,
    )
    assert "No case of exp.unwritten" in project.run("run", "ops", *ONE, "--shape", "3", "--shape", "0", code=1)
    project.run("report", "--gate", code=1)


def test_a_folder_runs_its_specs_and_tables_and_names_the_rest(project):
    project.write("ops/double.py", "from . import helper\n" + DOUBLE_SPEC.replace("\n    ", "\n"))
    for name, text in {
        "cases.csv": TABLE.format("fp99"),
        "loss.csv": "step,loss\n",
        "helper.py": "",
        "made.py": "",
    }.items():
        project.write(f"ops/{name}", text)
    project.write("ops/test_it.py", "import tileproof as tp\nmine = tp.with_kernel('exp', abs)")
    printed = project.run("run", "ops", *ONE, code=1)
    assert "don't run: ops/test_it.py" in printed
    assert "cases.csv, line 2" in printed and "6 passed" in printed
    assert "no case tables: ops/loss.csv" in printed and "run it): ops/made.py\n" in printed
    assert "only if it is named: ops/cases.csv, ops/loss.csv" in project.pytest("ops", "--tp-jobs", "1")


@pytest.mark.parametrize("folder", ["ops", "exp"])
def test_a_projects_operator_wins_over_a_built_in(project, folder):
    project.write("pyproject.toml", '[tool.tileproof]\ntargets = ["ops"]')
    project.write(f"{folder}/mine.py", DOUBLE_SPEC.replace('"double"', '"exp"').replace("x + x", "x * x"))
    assert f"exp is from {folder}/mine.py" in project.run("run", "exp", *ONE, code=1).splitlines()[0]


def settings():
    of_torch = (
        torch.get_default_dtype(),
        torch.empty(0).device,
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
    )
    exact = (
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        sys.float_info.min / 2 > 0,
    )
    return os.getcwd(), dict(os.environ), np.geterr(), *of_torch, *exact  # noqa: PTH109


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_flush_denormal(True),
        lambda: os.chdir("/"),
        lambda: os.environ.update(KERNEL_MODE="fast"),
        lambda: os.environ.pop("PATH", None),
        lambda: torch.set_default_dtype(torch.bfloat16),
        lambda: torch.set_default_device("meta"),
        lambda: torch.set_grad_enabled(False),
        lambda: torch.set_autocast_enabled("cpu", True),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: torch.use_deterministic_algorithms(True),
        lambda: np.seterr(all="raise"),
    ],
)
def test_what_a_kernel_sets_is_undone(change):
    before = settings()

    def exp(x):
        change()
        assert settings() != before
        return x.exp()

    tp.assert_kernel("exp", exp, **SMALL)
    assert settings() == before


def test_what_a_file_sets_holds_only_while_its_kernel_runs(project):
    project.write("build/factor.txt", "1")
    project.write(
        "ops/a.py",
        """
        import os, torch, tileproof as tp
        os.chdir("build")
        torch.set_flush_denormal(True)
        torch.set_default_dtype(torch.bfloat16)
        def flushes(x, y):
            return x * y * float(open("factor.txt").read())
        def default_type(x):
            return torch.zeros(x.shape).add_(x)
        copy = tp.operator("copy", default_type, {"x": "n"}, kernel=default_type)
        mul = tp.with_kernel("mul", flushes)
        """,
    )
    project.write(
        "ops/b.py",
        """
        import torch, tileproof as tp
        def right(x, y):
            return torch.ones(x.shape).mul_(x).mul_(y)
        mul = tp.with_kernel("mul", right)
        """,
    )
    project.run("run", "ops", *ONE, "--suite", "full", code=1)
    failures = project.results().query("status != 'passed'")
    assert set(failures.kernel) == {"flushes"} and set(failures.status) == {"failed"}


def test_names_of_files_that_are_not_utf8(project):
    name = os.fsdecode("测试".encode("gbk"))
    project.write(f"{name}/{name}.csv", TABLE.format("fp32") + "Exp,[9],fp99\n")
    project.write(f"{name}/{name}.py", DOUBLE_SPEC.replace("x + x", "x * x"))
    places = ("--golden", f"{name}-golden", "--report", f"{name}-reports")
    strictly = {"PYTHONIOENCODING": "utf-8:strict"}
    assert "7 written" in project.run("golden", "regen", name, *places[:2], code=1, **strictly)
    assert "2 passed" in project.run("run", name, "--frozen", *places, code=1, **strictly)
    project.run("report", "--xlsx", *places[2:], **strictly)
    project.run("replay", "double-fp32-37x100-view16x64-tile8x32", *places[2:], code=1, **strictly)
    assert "6 cases" in project.run("run", "--last-failed", *places, code=1, **strictly)


def test_what_a_kernel_sets_only_once_stays_for_that_kernel():
    @functools.cache
    def start():
        os.environ["KERNEL_MODE"] = "fast"
        torch.set_flush_denormal(True)
        torch.backends.cuda.matmul.fp32_precision = "tf32"

    def mul(x, y):
        start()
        return x * y if os.environ["KERNEL_MODE"] else None

    before = settings()
    with pytest.raises(AssertionError, match="flushed subnormals"):
        tp.assert_kernel("mul", mul, dtype="fp32", suite="full")
    assert settings() == before


def test_the_callers_settings_hold_for_the_kernel_and_not_for_the_verdict():
    x = torch.full((4,), 1e-20)
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(AssertionError, match="wrong type"):
        tp.assert_kernel("matmul", product, dtype="fp32", shape="8x8x8")
    torch.set_flush_denormal(True)
    try:
        assert not tp.judge("mul", x, x, actual=x * x)
    finally:
        torch.set_flush_denormal(False)


def product(a, b):
    return a @ b


def test_each_folder_has_its_own_neighbours_and_each_importer_their_state(project):
    spec = "import tileproof as tp\nfrom helper import mul\ndef {0}(x, y):\n    {1}\nop = tp.with_kernel('mul', {0})"
    project.write("a/helper.py", "def mul(x, y):\n    return x * y")
    project.write("b/helper.py", "import torch\ntorch.set_flush_denormal(True)\ndef mul(x, y):\n    return x * y")
    project.write("c/helper.py", "def mul(x, y):\n    return x * 0")
    for name in ("a/right", "b/flushes", "b/flushes_too", "c/zeros"):
        project.write(f"{name}.py", spec.format(name[2:], "return mul(x, y)"))
    project.write("a/late.py", spec.format("late", "import helper; return helper.mul(x, y)"))
    project.run("run", "c", "a", "b", *ONE, "--suite", "full", code=1)
    assert set(project.results().query("status != 'passed'").kernel) == {"flushes", "flushes_too", "zeros"}


@pytest.mark.parametrize(
    ("specs", "words", "code", "message"),
    [
        ("[k('exp', lambda x: x.exp()), k('exp', lambda x: x * 0)]", (), 2, "both named exp.lambda"),
        ("[k('exp', torch.exp), k('abs', lambda a, b, c: a)]", (), 2, "write an adapter"),
        (
            "[k('exp', torch.exp), tp.elementwise('e', body=abs, reference=abs, torch=abs)]",
            (),
            2,
            "no back end here runs all",
        ),
        ("[k('exp', torch.exp), tp.operator('e', np.abs, {'x': 'n'})]", (), 1, "No case of e was"),
        (
            "{'all': [k('exp', torch.exp), k('expand', lambda x, shape: x)]}",
            ("--max-elements=3",),
            1,
            "expand.lambda was conclusive",
        ),
    ],
)
def test_a_spec_that_is_not_tried_is_no_pass(project, specs, words, code, message):
    project.write("ops.py", f"import numpy as np, torch, tileproof as tp\nk = tp.with_kernel\nspecs = {specs}")
    assert message in project.run("run", "ops.py", *ONE, *words, code=code)


def test_a_module_that_registers_an_operator_is_imported_once(project):
    project.write(
        "mine.py", "import torch\nlibrary = torch.library.Library('me', 'DEF')\ndef exp(x):\n    return x.exp()"
    )
    project.write(
        "test_mine.py", "import mine, tileproof as tp\ndef test():\n    tp.assert_kernel('exp', mine.exp, shape='3')"
    )
    project.pytest()


def test_shards_from_before_and_after_an_edit_are_not_merged(project):
    project.write("k.py", "from helper import ONE\ndef exp(x):\n    return x.exp() * ONE")
    for shard in (1, 2):
        project.write("helper.py", f"ONE = {shard} // {shard}")
        project.run("run", "exp", "--kernel", "k.py:exp", *ONE, "--shard", f"{shard}/2")
    assert "versions of helper.py" in project.run("report", "merge", "reports", code=2)

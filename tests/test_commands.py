"""The command line and the pytest plugin, as a user meets them."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from support import DOUBLE_SPEC

ROOT = Path(__file__).parent.parent
WRONG_SPEC = DOUBLE_SPEC.replace("x + x", "x + x + 1e-3")
TROUBLED_SPEC = """
    import os, signal, time
    import tileproof as tp

    def spec(name, torch, **more):
        return tp.elementwise(name, dtypes=[tp.FP32], body=lambda x: x, reference=lambda x: x, torch=torch, **more)

    known = [tp.ExpectedFailure("*", "torch", "an outside cause")]
    crashes = spec("crashes", lambda x: os.kill(os.getpid(), signal.SIGSEGV))
    hangs = spec("hangs", lambda x: time.sleep(99))
    raises = spec("raises", lambda x: 1 / 0)
    expected = spec("expected", lambda x: -x, expected_failures=known)
    mended = spec("mended", lambda x: x.clone(), expected_failures=known)
    fine = spec("fine", lambda x: x.clone())
"""


def test_a_run_writes_its_report(project):
    printed = project.run("run", "--dtype", "fp16", "softmax", "--seed", "7", "exp", "--soc", "950")
    assert "back end sim" in printed.splitlines()[0]
    (folder,) = (project.root / "reports").iterdir()
    results = project.results()
    assert list(pd.read_csv(folder / "results.csv").case_id) == list(results.case_id)
    assert list(results.columns[:6]) == ["case_id", "op", "dtype", "backend", "status", "reason"]
    stamp = results[["run_id", "seed", "soc", "backend", "status"]].drop_duplicates()
    assert stamp.values.tolist() == [[folder.name, 7, "950", "sim", "passed"]] and results.numpy_version[0]


def test_a_failure_says_where(project):
    project.write("double.py", WRONG_SPEC)
    printed = project.run("run", "double.py", code=1)
    assert "FAILED double-fp32-37x100" in printed and "3,700 elements are wrong" in printed


def test_each_kind_of_trouble_costs_one_case(project):
    project.write("troubled.py", TROUBLED_SPEC)
    project.run("run", "troubled.py", "--backend", "torch", "--shape", "3", "--timeout", "8", code=1)
    assert list(project.results().status) == ["crashed", "timeout", "error", "xfailed", "failed", "passed"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "-k", "nothing"], "matches none"),
        (["run", "--backend", "pypto"], "torch_npu"),
        (["run", "--backend", "torch", "--device", "cuda:99"], "no device cuda:99"),
        (["run", "--device", "npu"], "CPU alone"),
        (["run", "--jobs", "0"], "above zero"),
        (["run", "exp", "--max-elements", "1", "--shape", "2"], "no case ran"),
        (["run", "broken.py"], "broken.py, line 3: NameError"),
        (["kernel", ROOT / "examples/operator"], "no source is generated"),
        (["ops", ROOT / "examples/table/cases.csv"], "use `tileproof run`"),
        (["kernel", "add", "--shape", "512x512", "--tile", "512x512"], "does not fit UB"),
    ],
)
def test_bad_usage(project, words, message):
    project.write("broken.py", "import tileproof\n\nmissing()\n")
    assert message in project.run(*words, code=2)


def test_project_defaults(project):
    project.write("specs/double.py", DOUBLE_SPEC)
    project.write("specs/script.py", "import tileproof\nraise SystemExit('must not be imported')")
    project.write("pyproject.toml", '[tool.tileproof]\ntargets = ["specs"]\nseed = 5\nsuite = "full"')
    project.run("run", "--suite", "smoke")
    assert project.results()[["op", "seed"]].values.tolist() == [["double", 5]] * 6
    assert "double(x)" in project.run("ops")
    (project.root / "golden").mkdir()
    assert "0 files" in project.run("golden", "prune", "double")
    project.write("pyproject.toml", "[tool.tileproof]\nbakend = 1")
    assert "no setting 'bakend'" in project.run("run", code=2)


def test_help_imports_nothing_heavy():
    code = "import sys, tileproof.cli, tileproof.pytest_plugin; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_doctor(project, pypto_cpu):
    lines = project.run("doctor").splitlines()
    states = {line[:22].strip(): "works" in line for line in lines if "add passed" in line or "can't run" in line}
    assert states["sim"] and states["pypto-cpu"] and states["torch --device cpu"] and not states["pypto"]


@pytest.mark.parametrize("parallel", [[], ["-n", "2"]])
def test_pytest_makes_a_test_of_each_case(project, parallel):
    project.write("ops/double.py", WRONG_SPEC)
    printed = project.pytest("ops", "-k", "not special", "-m", "fp32 and smoke", *parallel, code=1)
    assert "4 failed, 1 passed" in printed and "elements are wrong" in printed and "Traceback" not in printed
    assert sorted(project.results().status) == ["failed"] * 4 + ["passed"]


def test_pytest_options(project):
    project.write("ops/double.py", DOUBLE_SPEC)
    project.write("Exp.csv", 'input_shape,input_dtype\n"[4, 8]",fp16\n')
    assert "7 passed" in project.pytest("ops", "Exp.csv", "--tp-backend", "torch")
    assert set(project.results().backend) == {"torch"}
    assert "torch_npu" in project.pytest("ops", "--tp-backend", "pypto", code=2)
    project.pytest("ops", "--tp-shape", "9", "--tp-max-elements", "1", code=5)


def test_pytest_leaves_other_projects_alone(project):
    project.write("test_plain.py", "def test_it():\n    assert 1 + 1 == 2\n")
    assert "tileproof:" not in project.pytest()
    assert not (project.root / "reports").exists()


@pytest.mark.conformance
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(project, source):
    python, requirement = project.root / "env/bin/python", f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", project.root / "env"], check=True)
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-q", "--wheel", "-o", project.root, ROOT], check=True)
        (requirement,) = project.root.glob("*.whl")
    install = [python, "-m", "pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", requirement]
    subprocess.run(install, check=True, capture_output=True)
    project.write("golden.py", "raise SystemExit('the wrong golden')")
    project.write("ops/__init__.py", "raise SystemExit('the wrong ops')")
    project.run("run", program=[python.with_name("tileproof")])
    assert set(project.results().status) == {"passed"}


@pytest.mark.conformance
def test_the_real_torch_npu_without_cann(project):
    import torch

    wheel = f"torch-npu=={torch.__version__.partition('+')[0]}"
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", project.root / "site"]
    subprocess.run([*install, wheel, "pyyaml"], check=True, capture_output=True)
    site = {"PYTHONPATH": str(project.root / "site")}
    project.run("-c", "import torch", program=[sys.executable], code=1, **site)
    project.run("golden", "regen", "softmax", **site)
    project.run("run", "softmax", "--frozen", "--backend", "torch", **site)
    printed = project.run("run", "--backend", "pypto", code=2, **site)
    print(printed)
    assert len(printed.splitlines()) == 1 and "CANN" in printed


def test_a_large_golden_whose_reference_loads_torch(project):
    project.run("run", "erf", "--shape", "1024x1024", "--dtype", "fp32", "--jobs", "1", OMP_NUM_THREADS="4")


def test_xdist_says_why_the_back_end_is_refused(project):
    project.write("double.py", DOUBLE_SPEC)
    printed = project.pytest("double.py", "-n", "1", "--max-worker-restart=0", "--tp-backend", "nosuch", code=2)
    assert "unknown back end 'nosuch'" in printed and "failed" not in printed

"""The real torch_npu, on a stub of CANN. No operator computes there, so a right answer proves a CPU fallback.

`make conformance` gives it an environment of its own, and names its Python in TORCH_NPU_PYTHON.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

pytestmark = pytest.mark.conformance
# Copying any other layout takes an operator, which computes nothing on the stub.
CONTIGUOUS = "not (strided or sliced or transposed or offset)"
ONE = ("--dtype", "fp32", "--shape", "37x100", "--device", "1", "-k", CONTIGUOUS)
KERNELS = """
    import sys, torch, torch_npu

    if sys.argv == ["tileproof"]:  # A worker imports this file on the thread of a case.
        assert torch.ones(1).npu().device.index == 1

    def no_kernel(x):
        return torch.special.scaled_modified_bessel_k0(x) if x.numel() > 1 else torch.special.i1e(x)

    def always_on_the_cpu(x):
        return x.scatter_reduce(0, torch.zeros(x.shape, dtype=torch.long).to(x.device), x, "amax")

    def by_hand(x):
        return x.cpu().exp().npu()

    def through_a_list(x):
        return torch.tensor(torch.tensor(x.tolist()).exp().numpy(), device=x.device)

    def into_its_output(x, out):
        out.copy_(x.cpu().exp())

    def reads_lengths(x):
        return x[: torch.tensor([len(x), 0]).npu().cpu().npu().tolist()[0]]

    def from_its_storage(x):
        return x.new_empty(0).set_(x.untyped_storage(), 0, x.shape)
"""
SPECS = """
    import tileproof as tp, torch
    from kernels import *

    def spec(reference, kernel):
        return tp.operator(kernel.__name__, reference, {"x": tp.tensor("m n", domain=(1, 2))}, kernel=kernel)

    specs = [
        spec(no_kernel, no_kernel),
        spec(always_on_the_cpu, always_on_the_cpu),
        *(spec(lambda x: x.exp(), each) for each in (by_hand, through_a_list, into_its_output)),
        spec(lambda x: x.clone(), reads_lengths),
        spec(lambda x: x.clone(), from_its_storage),
    ]
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not (python := os.environ.get("TORCH_NPU_PYTHON")):
        pytest.skip("TORCH_NPU_PYTHON does not name the Python of an environment with torch_npu")
    python, home = Path(python).absolute(), tmp_path_factory.mktemp("cann")
    (package,) = python.parent.parent.glob("lib/*/site-packages/torch_npu")
    subprocess.run([sys.executable, Path(__file__).parent / "doubles/cann/build.py", package, home], check=True)
    folders = {"ASCEND_HOME_PATH": home, "ASCEND_OPP_PATH": home / "opp", "LD_LIBRARY_PATH": home / "lib64"}
    return {"program": [python.with_name("tileproof")], **{name: str(path) for name, path in folders.items()}}


@pytest.fixture
def run(project, host):
    return partial(project.run, **host)


@pytest.mark.parametrize("refuses", ["1", "0"], ids=["with its variable", "as a release without it"])
def test_a_fallback_is_never_passed(project, run, refuses):
    project.write("kernels.py", KERNELS)
    project.write("specs.py", SPECS)
    run("run", "specs.py", *ONE, "--shape", "1x1", "--shape", "5x3", code=1, TORCH_NPU_FALLBACK_CPU_DISABLE=refuses)
    results = project.results()
    fell_back = ~results.op.isin(["reads_lengths", "from_its_storage"])
    assert set(results.status[fell_back]) == {"unsupported"} and fell_back.sum() == 15
    assert results.reason[fell_back].str.contains("runs on the CPU").all()
    assert set(results.status[~fell_back]) == {"passed"} and set(results.device) == {"npu:1"}


def test_no_built_in_operator_passes(project, run):
    """A single element may be right by chance, and the transpose of a vector is a copy, which the stub does make."""
    words = ("run", "--backend", "torch", "--device", "1", "--dtype", "fp32,int32")
    run(*words, code=1, TORCH_NPU_FALLBACK_CPU_DISABLE="0")
    results = project.results()
    fell_back = results[results.reason.str.contains("runs on the CPU")]
    print(f"Of {len(results)} cases, {len(fell_back)} fell back: those of {', '.join(fell_back.op.unique())}.")
    computed = results[~results.case_id.str.fullmatch(r"transpose-\w+-\d+")]
    assert len(fell_back) and computed.query("status == 'passed' and elements > 1").empty


def test_a_first_generation_card_is_refused(run):
    assert "is not an A2" in run("run", "exp", "--backend", "torch", *ONE, CARD_NAME="Ascend910B", code=2)

"""The card's path, against the doubles in tests/doubles. None of this has run on hardware."""

import pytest

from tileproof.backends.pairing import cann_version, mismatches

ONE = ("--dtype", "fp32", "--shape", "37x100")


def on_card(project, *words, fault="", **options):
    options.setdefault("ASCEND_HOME_PATH", "/usr/local/Ascend")
    return project.run("run", *words, double="card", CARD_FAULT=fault, **options)


@pytest.mark.parametrize("backend", ["pypto", "torch"])
def test_an_operator_of_each_schedule_passes(project, backend):
    operators = ("add", "exp", "softmax", "matmul", "pad", "scatter_nd")
    printed = on_card(project, *operators, "--backend", backend, "--device", "1", "--dtype", "fp32,fp16")
    results = project.results()
    assert "Ascend910B3" in printed.splitlines()[0]
    assert set(results[results.status == "passed"].op) == set(operators)
    assert set(zip(results.backend, results.device, results.cann_version, strict=True)) == {(backend, "npu:1", "8.5.0")}


@pytest.mark.parametrize(("fault", "reason"), [("idle", "never written"), ("overwrites", "changed its input x")])
def test_a_misbehaving_kernel_fails(project, fault, reason):
    assert reason in on_card(project, "exp", "--backend", "pypto", *ONE, fault=fault, code=1)


@pytest.mark.parametrize(("fault", "reason"), [("core-fault", "507015"), ("bad-pass", "PyptoError: Run pass failed")])
def test_a_fault_that_spoils_the_process_costs_one_case(project, fault, reason):
    on_card(project, "exp", "add", "--backend", "pypto", "--device", "0", *ONE, fault=fault, code=1)
    results = project.results()
    assert list(results.status) == ["error", "passed"] and reason in results.reason[0]


@pytest.mark.parametrize("fault", ["no-exp", "no-exp old-release"])
def test_a_fallback_to_the_cpu_is_no_pass(project, fault):
    words = ("exp", "--backend", "torch", "--device", "0", *ONE, "--shape", "1", "--shape", "3")
    assert "runs on the CPU" in on_card(project, *words, fault=fault, code=2)
    assert list(project.results().status) == ["unsupported"] * 3


def test_a_worker_is_renewed_before_its_kernels_fill_the_card(project):
    shapes = [f"--shape={size}x32" for size in range(1, 14)]
    on_card(project, "exp", "--backend=pypto", "--device=0", "--dtype=fp32", *shapes, CARD_BYTES=str(12 * 34 << 20))


def test_a_kernels_file_is_loaded_on_its_own_card_and_hf32_may_stay_on(project):
    project.write(
        "mine.py",
        """
        import sys, torch
        CARD = torch.npu.current_device()
        def exp(x):
            assert CARD == 1
            return x.exp()
        """,
    )
    printed = on_card(project, "exp", "--kernel", "mine.py:exp", "--device", "1", *ONE, fault="no-compiler")
    assert "HF32 left on for conv" in printed and "matmul" not in printed


def test_fp64_is_no_pass(project):
    project.write(
        "same.py",
        """
        import tileproof as tp
        same = tp.elementwise("same", dtypes=[tp.FP64], body=lambda x: x, reference=lambda x: x, torch=lambda x: x + 0)
        """,
    )
    assert "has no fp64" in on_card(project, "same.py", "--backend", "torch", "--device", "npu", code=2)


def test_a_saturating_card_takes_no_infinities(project):
    on_card(project, "exp", "--backend", "pypto", "--dtype", "fp32", fault="saturates")
    assert project.results().reason.str.contains("saturation mode").sum() == 1


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["--device", "5"], {}, "torch sees 2 npu devices"),
        (["--soc", "950"], {}, "does not match the card"),
        ([], {"CARD_NAME": "Ascend310P3"}, "name a --soc"),
        ([], {"CARD_NAME": "Ascend910B"}, "is not an A2"),
        ([], {"ASCEND_HOME_PATH": ""}, "ASCEND_HOME_PATH is not set"),
    ],
)
def test_a_card_that_cannot_be_used_is_an_error(project, words, variables, message):
    assert message in on_card(project, "exp", "--backend", "pypto", *words, code=2, **variables)


def test_torch_npu_without_cann(project):
    project.write(
        "mine.py",
        """
        import torch
        import tileproof as tp
        mine = tp.elementwise("mine", body=lambda x: x + x, reference=lambda x: torch.from_numpy(x) * 2)
        """,
    )
    assert "18 written" in project.run("golden", "regen", "mine.py", double="no_cann")
    printed = project.run("run", "--backend", "pypto", double="no_cann", code=2)
    assert len(printed.splitlines()) == 1 and "libhccl.so" in printed and "CANN" in printed


def test_cases_that_differ_only_in_their_data_share_one_compilation(project):
    words = (
        "--backend",
        "pypto",
        "--device",
        "0",
        "--dtype",
        "fp32",
        "-k",
        "37x100 and not axis and not masked and not rare and not subnormal",
    )
    on_card(project, "softmax", *words, CARD_LOG="compiled")
    assert list(project.results().status) == ["passed"] * 3
    assert (project.root / "compiled").read_text() == "softmax_kernel\n"


def test_a_users_jit_kernel_runs_on_the_card(project):
    source = project.run("kernel", "exp", *ONE)
    project.write("mine.py", source + "\n\ndef adapted(x, out):\n    assert pypto\n    exp_kernel(x, out)\n")
    words = ("exp", "--kernel", "mine.py:adapted", "--backend", "pypto", *ONE)
    on_card(project, *words)
    assert "never written" in on_card(project, *words, fault="idle", code=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, None),
        ({"torch": "2.9.0+cu128"}, "is a CUDA build"),
        ({"torch": "2.13.0+cpu"}, "needs torch 2.9.0"),
        ({"torch-npu": "2.9.0"}, "is made for CANN 8.5"),
        ({"torch-npu": "2.9.0.post6", "CANN": "9.1.0"}, "the PyPTO that CANN brings"),
    ],
)
def test_the_doctor_names_each_mismatch(project, monkeypatch, changes, message):
    project.write("x86_64-linux/ascend_toolkit_install.info", "package_name=Ascend-cann-toolkit\nversion=9.0.0\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(project.root))
    versions = {"torch": "2.9.0+cpu", "torch-npu": "2.9.0.post2", "CANN": cann_version(), "pypto": "0.2.0"} | changes
    found = mismatches(versions, "+cu" in versions["torch"])
    assert [message in each for each in found] == ([True] if message else [])

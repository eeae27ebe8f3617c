"""The card's path, against the doubles in tests/doubles. None of this has run on hardware."""

import pytest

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


def test_a_core_fault_costs_one_case(project):
    on_card(project, "exp", "add", "--backend", "pypto", *ONE, fault="core-fault", code=1)
    results = project.results()
    assert list(results.status) == ["error", "passed"] and "507015" in results.reason[0]


@pytest.mark.parametrize("fault", ["no-exp", "no-exp loaded-early"])
def test_a_fallback_to_the_cpu_is_no_pass(project, fault):
    printed = on_card(project, "exp", "--backend", "torch", "--device", "npu", *ONE, fault=fault, code=2)
    assert "would run this on the CPU" in printed and list(project.results().status) == ["unsupported"]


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
    assert "12 written" in project.run("golden", "regen", "mine.py", double="no_cann")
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
        "37x100 and not axis and not masked and not rare",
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

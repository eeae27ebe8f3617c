"""Helpers for tests that run cases in this process."""

from tileproof.backends.sim.backend import simulated
from tileproof.golden.compute import compute_golden
from tileproof.kernel.soc import DEFAULT_SOC
from tileproof.readers.entry import Origin
from tileproof.readers.onnx import reader as onnx
from tileproof.readers.tables import reader as tables
from tileproof.run.context import open_context
from tileproof.run.launching import launch
from tileproof.run.one_case import run_case
from tileproof.settings import CaseOptions, Settings
from tileproof.spec.case import make_case
from tileproof.spec.loading import find_spec
from tileproof.spec.sample import sample
from tileproof.targets.pypto.target import PYPTO
from tileproof.verdict.verdict import judge_launch

DOUBLE_SPEC = """
    import tileproof as tp

    def twice(x):
        return x * 2

    double = tp.elementwise(
        "double",
        dtypes=[tp.FP32],
        body=lambda x: x + x,
        reference=lambda x: twice(x),
        torch=lambda x: x * 2,
        budget=tp.budgets.Exact(),
    )
"""


def case_of(operator, kind, *operands, seed=0, **options):
    return make_case(find_spec(operator), kind, sample(*operands, **options), seed)


def program_of(case, soc=DEFAULT_SOC):
    return PYPTO.program(case.call, soc, case.tiling)


def verdict_on(case, kernel):
    launched = launch(kernel, case.generate_inputs())
    inputs = case.generate_inputs()
    return judge_launch(case.call, inputs, launched, compute_golden(case.call, inputs))


def simulated_verdict(case, program=None):
    return verdict_on(case, simulated(program or program_of(case)))


def result_of(entry, backend, **options):
    return run_case(entry, open_context(Settings(backend=backend.name, device="cpu", **options)))


def read_table(path, **options):
    return tables.read(Origin(None, path, CaseOptions(**options)))


def read_model(path, dims):
    return onnx.read(Origin(None, path, CaseOptions(dim=tuple(f"{name}={size}" for name, size in dims.items()))))

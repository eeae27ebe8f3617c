"""Helpers for tests that run cases in this process."""

from tileproof.backends.base import launch
from tileproof.backends.sim.backend import simulated
from tileproof.golden.compute import compute_golden
from tileproof.kernel.soc import DEFAULT_SOC
from tileproof.spec.case import make_case
from tileproof.spec.loading import find_spec
from tileproof.spec.sample import sample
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
    return case.call.program(soc, case.tiling)


def verdict_on(case, kernel):
    launched = launch(kernel, case.draw_inputs())
    inputs = case.draw_inputs()
    return judge_launch(case.call, inputs, launched, compute_golden(case.call, inputs))


def simulated_verdict(case, program=None):
    return verdict_on(case, simulated(program or program_of(case)))

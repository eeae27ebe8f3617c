"""Which types of an operator each back end can run."""

from collections.abc import Callable
from contextlib import suppress

from tileproof.backends.choose import open_backend
from tileproof.backends.poison import FIRST_POISON
from tileproof.backends.pypto.source import generate
from tileproof.errors import Unsupported
from tileproof.kernel.soc import Soc
from tileproof.run.settings import Drawing
from tileproof.run.suites import DoesNotApply, draw_suite
from tileproof.scalars.dtypes import DType
from tileproof.spec.case import Case, make_case
from tileproof.spec.spec import Spec


def supported_types(spec: Spec, soc: Soc) -> dict[str, list[DType]]:
    """A type counts where the back end takes one of its smoke cases. torch is tried on the CPU."""
    if spec.own_kernel:
        taken = _taken_by_own_kernel(spec)
        return {"sim": [], "pypto": [], "torch": []} | {"pypto" if spec.own_kernel.on_pypto else "torch": taken}
    torch = open_backend("torch", "cpu")
    attempts: dict[str, Callable[[Case], object]] = {
        "sim": lambda case: case.call.program(soc, case.tiling),
        "pypto": lambda case: generate(case.call, soc, case.tiling),
        "torch": lambda case: torch.prepare(case.call, case.tiling)(case.draw_inputs(), FIRST_POISON),
    }
    return {
        name: [kind for kind in spec.dtypes if _takes_one(spec, kind, attempt)] for name, attempt in attempts.items()
    }


def _taken_by_own_kernel(spec: Spec) -> list[DType]:
    """Those of the cases that are fitted to it. It is not launched, since no worker isolates it here."""
    try:
        suite, _ = draw_suite(spec, [], Drawing())
    except DoesNotApply:
        return []
    return list(dict.fromkeys(drawn.case.call.dtype for drawn in suite))


def _takes_one(spec: Spec, kind: DType, attempt: Callable[[Case], object]) -> bool:
    samples = list(spec.samples(kind))
    for each in [each for each in samples if each.smoke] or samples:
        case = make_case(spec, kind, each)
        # With one element or none there may be nothing to compute, whatever the type.
        if case.largest_tensor > 1 and all(output.size for output in case.call.outputs):
            with suppress(Unsupported):
                attempt(case)
                return True
    return False

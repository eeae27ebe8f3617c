"""Choosing where the faults of an operator are planted: in its tile program, or else in its reference."""

from collections.abc import Sequence

from tileproof.readers.entry import Origin
from tileproof.readers.reading import entries_of
from tileproof.run.context import criteria_of
from tileproof.run.mutation.campaign import Mutant, mutate
from tileproof.run.mutation.reference_faults import mutate_reference
from tileproof.settings import Settings
from tileproof.spec.case import make_case


def mutants_of(origin: Origin, case_ids: Sequence[str], settings: Settings) -> list[Mutant]:
    """Returns the mutants (faulty kernels) of one operator in one dtype, each with whether these cases detect it."""
    suite = [entries_of(origin)[case_id].valid_case for case_id in case_ids]
    call, criteria = suite[0].call, criteria_of(settings)
    if call.spec.user_kernel or not call.spec.kernel:
        return mutate_reference(suite, criteria)
    every_case = (make_case(call.spec, call.dtype, each) for each in call.spec.samples(call.dtype))
    return mutate(suite, every_case, criteria.soc, criteria)

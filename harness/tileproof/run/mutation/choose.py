"""Choosing where the faults of an operator are planted: in its tile program, or else in its reference."""

from collections.abc import Sequence

from tileproof.readers.entry import STRESS, Origin
from tileproof.readers.reading import entries_of
from tileproof.run.context import criteria_of
from tileproof.run.mutation.campaign import Mutant, mutate
from tileproof.run.mutation.reference_faults import mutate_reference
from tileproof.settings import Settings
from tileproof.spec.case import make_case


def mutants_of(origin: Origin, case_ids: Sequence[str], settings: Settings) -> list[Mutant]:
    """Returns the mutants (faulty kernels) of one operator in one dtype, each with whether these cases detect it."""
    entries = [entries_of(origin)[case_id] for case_id in case_ids]
    every, criteria = [entry.valid_case for entry in entries], criteria_of(settings)
    call = every[0].call
    if call.spec.user_kernel or not call.spec.kernel:
        return mutate_reference(every, criteria)
    samples = [make_case(call.spec, call.dtype, each) for each in call.spec.samples(call.dtype)]
    # Stress cases are many, so they run only on the mutants that the others leave, and under no other standard.
    suite = [entry.valid_case for entry in entries if entry.source != STRESS]
    stress = [entry.valid_case for entry in entries if entry.source == STRESS]
    return mutate(suite, samples, criteria.soc, criteria, stress)

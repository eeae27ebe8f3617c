"""The reader of specs. It returns the cases of a suite or of --shape, then any large and random cases."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tileproof.errors import BadInput, Unsupported, running_spec_code
from tileproof.implementations.registry import implementation_of
from tileproof.kernel.tracing import TensorType
from tileproof.readers.entry import Entry, Origin
from tileproof.result import RANDOM
from tileproof.scalars.dtypes import FLOATS, DType, as_dtype
from tileproof.scalars.element import Element
from tileproof.settings import CaseOptions
from tileproof.spec.case import Case, make_case
from tileproof.spec.data import Data, between
from tileproof.spec.loading import with_kernel
from tileproof.spec.parsing import parse_attribute, parse_operands
from tileproof.spec.resizing import random_cases
from tileproof.spec.sample import Sample, SampleOperand, sample
from tileproof.spec.spec import Spec

# These are a 7B language model's hidden states, MLP activations, logits of one step, and attention scores.
_LARGE_SHAPES = ((2048, 4096), (512, 11_008), (8, 152_064), (1, 32, 512, 512))
# These are M x K x N of a projection during prefill, and during decoding.
_LARGE_PRODUCTS = ((512, 4096, 4096), (1, 4096, 11_008))
_MOST_LARGE_ELEMENTS = 1 << 26


class DoesNotApply(BadInput):
    """The error for a spec with no case left. `is_the_kernels` means that the user's kernel excluded them all."""

    is_the_kernels = False


def dtypes_of(options: CaseOptions) -> list[DType]:
    return [as_dtype(name) for names in options.dtype for name in names.split(",")]


def read(origin: Origin) -> list[Entry]:
    options, dtypes = origin.options, dtypes_of(origin.options)
    spec = with_kernel(origin.spec(), options.kernel) if options.kernel else origin.spec()
    taken = [dtype for dtype in spec.dtypes if not dtypes or dtype in dtypes]
    if not taken:
        raise DoesNotApply(f"{spec.name}: takes {', '.join(map(str, spec.dtypes))}, not {', '.join(map(str, dtypes))}")
    maker = _CaseMaker(spec, options)
    cases = [pair for dtype in taken for pair in maker.suite(dtype)]
    left_out = "; ".join(f"{reason} ({count})" for reason, count in maker.left_out.most_common(5))
    if not cases:
        refusal = DoesNotApply(f"{spec.name}: no case suits: {left_out}" if left_out else maker.refusal)
        wider = _CaseMaker(spec, replace(options, shape=()))
        refusal.is_the_kernels = bool(left_out) and not any(map(wider.suite, spec.dtypes))
        raise refusal
    remark = left_out and f"{spec.name}: cases left out: {left_out}"
    entries = [Entry("", "", spec.name, case, remark=remark, smoke=smoke) for case, smoke in cases]
    taken = list(dict.fromkeys(case.call.dtype for case, _ in cases))
    if options.suite == "nightly" and not options.shape:
        large = (case for dtype in [d for d in taken if d in FLOATS] or taken[:1] for case in maker.large(dtype))
        entries += [Entry("large", "", spec.name, case, round=1) for case in large]
    if options.random_count and not options.shape:
        entries += [Entry(RANDOM, "", spec.name, case, round=2 + at) for at, case in enumerate(maker.random(taken))]
    return entries


class _CaseMaker:
    """A maker of one spec's cases under the user's options. `left_out` counts rejected cases by reason."""

    def __init__(self, spec: Spec, options: CaseOptions) -> None:
        self.spec, self.options, self.implementation = spec, options, implementation_of(spec)
        fixed = spec.user_kernel.attributes if spec.user_kernel else {}
        self.attributes = {**fixed, **dict(map(parse_attribute, options.attr))}
        self.refusal = f"{spec.name}: has no case in the {options.suite} suite"
        self.left_out: Counter[str] = Counter()

    def suite(self, dtype: DType) -> list[tuple[Case, bool]]:
        """Returns the cases for one dtype, each paired with whether it is in the smoke suite."""
        in_other_layouts = self.implementation.in_other_layouts
        if self.options.shape:
            shaped = [self.case(dtype, parse_operands(text)) for text in self.options.shape]
            cases = [case for case in shaped if case and self.is_taken(case)]
            if cases and None in shaped:
                self.left_out[f"a --shape is refused: {self.refusal}"] += 1
            return [(each, True) for case in cases for each in (case, *in_other_layouts(case))]
        with running_spec_code(f"{self.spec.name}'s samples"):
            samples = list(self.spec.samples(dtype))
        # If a spec marks no sample for the smoke suite, that suite uses all of them.
        chosen = [each for each in samples if each.smoke and self.options.suite == "smoke"] or samples
        suite = [(case, each.smoke) for each in chosen if (case := self.fitted(self.case(dtype, each), self.left_out))]
        more = self.implementation.more_cases(filter(None, (self.fitted(self.case(dtype, each)) for each in samples)))
        return suite + [(case, True) for case in (*more, *(in_other_layouts(more[0]) if more else ()))]

    def large(self, dtype: DType) -> Iterator[Case]:
        for shape in _LARGE_PRODUCTS if self.spec.budget.on_the_cube else _LARGE_SHAPES:
            case = self.fitted(self.case(dtype, [shape]))
            if case and case.largest_tensor <= _MOST_LARGE_ELEMENTS:
                yield replace(case, label="large")

    def random(self, dtypes: Sequence[DType]) -> list[Case]:
        """Returns the random cases. The dtypes take turns, starting from one that the seed picks."""
        seed, wanted, cases = self.options.random_seed or 0, self.options.random_count, list[Case]()
        sources = [random_cases(self.spec, dtype, seed) for dtype in dtypes]
        for source in itertools.islice(itertools.cycle(sources), seed % len(dtypes), seed % len(dtypes) + 20 * wanted):
            case = next(source, None)
            if case and self.attributes:
                again = Sample(case.given, case.call.attributes, case.data, case.tiling, smoke=False)
                case = self.case(case.call.dtype, again, case.seed)
            if case := self.fitted(case):
                cases.append(replace(case, label=f"random{seed}.{len(cases)}"))
            if len(cases) == wanted:
                break
        return cases

    def case(self, dtype: DType, given: Sample | list[SampleOperand], seed: int | None = None) -> Case | None:
        """Returns the case for a sample or shapes, or None if the spec rejects the user's shapes or attributes."""
        try:
            chosen = given if isinstance(given, Sample) else _sample_of_shapes(self.spec, given, self.attributes)
            chosen = replace(chosen, attributes={**chosen.attributes, **self.attributes})
            return make_case(self.spec, dtype, chosen, self.options.seed if seed is None else seed)
        except BadInput as error:
            if isinstance(given, Sample) and not self.attributes:
                raise
            self.refusal = str(error)
            return None

    def fitted(self, case: Case | None, left_out: Counter[str] | None = None) -> Case | None:
        try:
            return case and self.implementation.fit(case, self.attributes)
        except Unsupported as refusal:
            if left_out is not None:
                left_out[str(refusal)] += 1
            return None

    def is_taken(self, case: Case) -> bool:
        try:
            self.implementation.check(case)
        except Unsupported as refusal:
            self.left_out[str(refusal)] += 1
            return False
        return True


def _sample_of_shapes(spec: Spec, operands: list[SampleOperand], attributes: Mapping[str, Any]) -> Sample:
    if len(operands) == 1 and isinstance(operands[0], tuple):
        needed = sum(not operand.optional for operand in spec.operands)
        operands = spec.spread(operands[0], attributes, needed)
    required = {name: attribute.default for name, attribute in spec.attributes.items() if attribute.required}
    data: list[Data | None] = []
    for at, (declared, operand) in enumerate(zip(spec.operands_for(len(operands)), operands, strict=False)):
        if isinstance(operand, Element) and (dtype := declared.tensor_type_for(operand)):
            operands[at] = TensorType((), dtype)
            data.append(between(operand.value, operand.value))
        elif isinstance(operand, tuple | TensorType):
            data.append(None)
    return sample(*operands, data=data if any(data) else None, smoke=True, **required)

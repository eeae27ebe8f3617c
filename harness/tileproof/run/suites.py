"""Drawing one spec's cases: a suite or the shapes that were asked for, and then the nightly's."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tileproof.errors import BadInput, Unsupported, running_spec_code
from tileproof.kernel.tracing import TensorType
from tileproof.run.parsing import parse_attribute, parse_operands
from tileproof.run.result import RANDOM
from tileproof.run.settings import Drawing
from tileproof.scalars.dtypes import FLOATS, DType
from tileproof.scalars.element import Element
from tileproof.spec.case import Case, make_case
from tileproof.spec.data import Data, between
from tileproof.spec.fitting import fit_suite, in_each_layout, more_shapes
from tileproof.spec.resizing import random_cases
from tileproof.spec.sample import Sample, SampleOperand, sample
from tileproof.spec.spec import Spec

# Of a 7B language model: hidden states, an MLP's, one step's logits, and attention scores.
_LARGE_SHAPES = ((2048, 4096), (512, 11_008), (8, 152_064), (1, 32, 512, 512))
# M x K x N: a projection while reading a prompt, and one while decoding.
_LARGE_PRODUCTS = ((512, 4096, 4096), (1, 4096, 11_008))
_MOST_LARGE_ELEMENTS = 1 << 26


class DoesNotApply(BadInput):
    """The options leave an operator no case, or else its own kernel takes none."""

    is_the_kernels = False


@dataclass(frozen=True)
class Drawn:
    case: Case
    smoke: bool = False
    source: str = ""
    round: int = 0


def draw_suite(spec: Spec, kinds: Sequence[DType], drawing: Drawing) -> tuple[list[Drawn], str]:
    """The cases, and a remark on those that a user's kernel does not take."""
    drawer = _Drawer(spec, drawing)
    taken = [kind for kind in spec.dtypes if not kinds or kind in kinds]
    if not taken:
        raise DoesNotApply(f"{spec.name}: takes {', '.join(map(str, spec.dtypes))}, not {', '.join(map(str, kinds))}")
    suite = [drawn for kind in taken for drawn in drawer.suite(kind)]
    left_out = "; ".join(f"{reason} ({count})" for reason, count in drawer.left_out.most_common(5))
    if not suite:
        refusal = DoesNotApply(f"{spec.name}: no case suits: {left_out}" if left_out else drawer.refusal)
        refusal.is_the_kernels = bool(left_out) and not ((kinds or drawing.shape) and _takes_any(spec, drawing))
        raise refusal
    taken = list(dict.fromkeys(drawn.case.call.dtype for drawn in suite))
    if drawing.suite == "nightly" and not drawing.shape:
        suite += [drawn for kind in [k for k in taken if k in FLOATS] or taken[:1] for drawn in drawer.large(kind)]
    if drawing.random_count and not drawing.shape:
        suite += drawer.random(taken)
    return suite, left_out and f"{spec.name}: cases left out: {left_out}"


def _takes_any(spec: Spec, drawing: Drawing) -> bool:
    """Whether the user's kernel takes a case of any type and shape."""
    drawer = _Drawer(spec, replace(drawing, shape=()))
    return any(drawer.suite(kind) for kind in spec.dtypes)


class _Drawer:
    def __init__(self, spec: Spec, drawing: Drawing) -> None:
        self.spec, self.drawing, self.own = spec, drawing, spec.own_kernel
        self.attributes: Mapping[str, Any] = {
            **(self.own.attributes if self.own else {}),
            **dict(map(parse_attribute, drawing.attr)),
        }
        self.refusal = f"{spec.name}: has no case in the {drawing.suite} suite"
        self.left_out: Counter[str] = Counter()

    def suite(self, kind: DType) -> list[Drawn]:
        if self.drawing.shape:
            shaped = [self.case(kind, parse_operands(text)) for text in self.drawing.shape]
            cases = [case for case in shaped if case and self.is_taken(case)]
            if cases and None in shaped:
                self.left_out[f"a --shape is refused: {self.refusal}"] += 1
            return [Drawn(each, True) for case in cases for each in (case, *in_each_layout(case))]
        with running_spec_code(f"{self.spec.name}'s samples"):
            samples = list(self.spec.samples(kind))
        # A spec that marks none for the smoke suite has all of its samples there.
        chosen = [each for each in samples if each.smoke and self.drawing.suite == "smoke"] or samples
        suite = self.cases(kind, chosen)
        if self.own:
            every = self.cases(kind, samples)
            more = more_shapes([case for case, _ in self.fitted(every, Counter(), every)])
            suite = [*self.fitted(suite, self.left_out, every), *((case, True) for case in more)]
            suite += [(each, True) for case in more[:1] for each in in_each_layout(case)]
        return [Drawn(case, smoke) for case, smoke in suite]

    def large(self, kind: DType) -> Iterator[Drawn]:
        for shape in _LARGE_PRODUCTS if self.spec.budget.on_the_cube else _LARGE_SHAPES:
            with suppress(BadInput):
                case = self.case(kind, [shape])
                for fitted, _ in self.fitted([(case, False)] if case else [], Counter()):
                    if fitted.largest_tensor <= _MOST_LARGE_ELEMENTS:
                        yield Drawn(replace(fitted, label="large"), source="large", round=1)

    def random(self, kinds: Sequence[DType]) -> list[Drawn]:
        """The types take turns, from one that the seed picks."""
        seed, wanted = self.drawing.random_seed or 0, self.drawing.random_count
        sources = [random_cases(self.spec, kind, seed) for kind in kinds]
        every = self.cases(kinds[0], list(self.spec.samples(kinds[0]))) if self.own else []
        drawn: list[Drawn] = []
        for source in itertools.islice(itertools.cycle(sources), seed % len(kinds), seed % len(kinds) + 20 * wanted):
            case = next(source, None)
            if case and self.attributes:
                again = Sample(case.given, case.call.attributes, case.data, case.tiling, smoke=False)
                case = self.case(case.call.dtype, again, case.seed)
            for fitted, _ in self.fitted([(case, False)] if case else [], Counter(), every):
                labelled = replace(fitted, label=f"random{seed}.{len(drawn)}")
                drawn.append(Drawn(labelled, source=RANDOM, round=2 + len(drawn)))
            if len(drawn) == wanted:
                break
        return drawn

    def cases(self, kind: DType, samples: Sequence[Sample]) -> list[tuple[Case, bool]]:
        return [(case, each.smoke) for each in samples if (case := self.case(kind, each))]

    def case(self, kind: DType, given: Sample | list[SampleOperand], seed: int | None = None) -> Case | None:
        """None where it does not take the shapes or attributes that the user chose."""
        try:
            drawn = given if isinstance(given, Sample) else _sample_of_shapes(self.spec, given, self.attributes)
            drawn = replace(drawn, attributes={**drawn.attributes, **self.attributes})
            return make_case(self.spec, kind, drawn, self.drawing.seed if seed is None else seed)
        except BadInput as error:
            if isinstance(given, Sample) and not self.attributes:
                raise
            self.refusal = str(error)
            return None

    def fitted(
        self, suite: list[tuple[Case, bool]], left_out: Counter[str], every: Sequence[tuple[Case, bool]] = ()
    ) -> list[tuple[Case, bool]]:
        if self.own is None:
            return suite
        as_tensors = {name for case, _ in every or suite for name in case.call.input_names}
        return fit_suite(suite, self.own, self.attributes, as_tensors, left_out)

    def is_taken(self, case: Case) -> bool:
        try:
            return not self.own or bool(self.own.plan(case.call, case.tiling))
        except Unsupported as refusal:
            self.left_out[str(refusal)] += 1
            return False


def _sample_of_shapes(spec: Spec, operands: list[SampleOperand], attributes: Mapping[str, Any]) -> Sample:
    if len(operands) == 1 and isinstance(operands[0], tuple):
        needed = sum(not operand.optional for operand in spec.operands)
        operands = spec.spread(operands[0], attributes, needed)
    required = {name: attribute.default for name, attribute in spec.attributes.items() if attribute.required}
    data: list[Data | None] = []
    for at, (declared, operand) in enumerate(zip(spec.operands_for(len(operands)), operands, strict=False)):
        if isinstance(operand, Element) and (kind := declared.tensor_type_for(operand)):
            operands[at] = TensorType((), kind)
            data.append(between(operand.value, operand.value))
        elif isinstance(operand, tuple | TensorType):
            data.append(None)
    return sample(*operands, data=data if any(data) else None, smoke=True, **required)

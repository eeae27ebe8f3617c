"""The interface through which a handler reads an ONNX node and makes test cases for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, defs, helper

from tileproof.errors import BadInput, Unsupported
from tileproof.golden.compute import compute_golden, joined, rounded
from tileproof.kernel.tracing import TensorType
from tileproof.readers.onnx.values import Value, derived
from tileproof.scalars.dtypes import Array, Shape
from tileproof.scalars.element import Element
from tileproof.spec.call import Given, leading_operand
from tileproof.spec.case import Case, make_case
from tileproof.spec.loading import find_spec
from tileproof.spec.sample import sample
from tileproof.spec.spec import Operand, Spec

# A handler takes the node and its inputs (None for an absent one), and returns its output or a list of outputs.
Handler: TypeAlias = Callable[..., Any]
Argument: TypeAlias = Value | Element | float | None


class AsDefined(Exception):
    """An exception by which a handler asks to run its node as the graph of simpler nodes that ONNX defines for it."""


@dataclass
class Node:
    """An ONNX node as a handler sees it. `inferred` holds its output shapes, and each `call` adds to `cases`."""

    proto: NodeProto
    schema: defs.OpSchema
    inferred: list[Value | None]
    file: Path
    seed: int
    cases: list[Case] = field(default_factory=list)
    _read: set[str] = field(default_factory=lambda: {"consumed_inputs"})  # It is only a memory hint.

    @property
    def version(self) -> int:
        """Returns the opset in which the node's operator last changed."""
        return self.schema.since_version

    @property
    def output_shape(self) -> Shape:
        if self.inferred[0] is None:
            raise Unsupported("its output shape is not known until the model runs")
        return self.inferred[0].shape

    def wants(self, output: int) -> bool:
        return any(self.proto.output[output : output + 1])

    def attribute(self, name: str, otherwise: Any = None) -> Any:
        """Returns an attribute's value, else its ONNX default, else `otherwise`. It marks the attribute as handled."""
        self._read.add(name)
        given = next((each for each in self.proto.attribute if each.name == name), None)
        value = self._default(name) if given is None else _plain(helper.get_attribute_value(given))
        return otherwise if value is None else value

    def setting(self, name: str, value: Value | None) -> Any:
        """Returns a parameter that is an input in some opsets and an attribute in others, or None if it is absent."""
        return self.attribute(name) if value is None else known_array(name, value).reshape(-1).tolist()

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise BadInput(f"axis {axis} is out of range for {rank} axes")
        return axis % rank

    def refuse(self, *names: str) -> Unsupported:
        """Returns the error to raise when the values of the named attributes are not supported."""
        return Refused(", ".join(f"{name}={self.attribute(name)}" for name in names))

    def unread_attributes(self) -> list[str]:
        unread = [each.name for each in self.proto.attribute if each.name not in self._read]
        return [name for name in unread if self.attribute(name) != self._default(name)]

    def call(self, operator: str, *arguments: Argument, **attributes: Any) -> Value:
        return self.call_for_all(operator, *arguments, **attributes)[0]

    def call_for_all(self, operator: str, *arguments: Argument, **attributes: Any) -> list[Value]:
        """Adds a test case for a built-in operator, and returns all its outputs, which its reference computes."""
        spec = find_spec(operator)
        declared = spec.operands_for(len(arguments))
        operands = _with_elements(declared, arguments)
        tensors = [each for each in operands if isinstance(each, Value)]
        given = [TensorType(each.shape, each.dtype) if isinstance(each, Value) else each for each in operands]
        _check_types(spec, declared, given)
        described = sample(*given, data=[tensor.as_data() for tensor in tensors], **attributes)
        case = make_case(spec, leading_operand(declared, given).dtype, described, self.seed)
        # `tame` would replace some of the model's real values, such as a divisor of -1.
        known = {at for at, each in enumerate(operands) if isinstance(each, Value) and each.known}
        untamed = (replace(each, tame=None) if at in known else each for at, each in enumerate(declared))
        self.cases.append(replace(case, call=replace(case.call, declared=tuple(untamed))))
        return [_output(case, at, tensors) for at in range(len(case.call.outputs))]

    def _default(self, name: str) -> Any:
        declared = self.schema.attributes.get(name)
        if declared is None or not declared.default_value.type:
            return None
        return _plain(helper.get_attribute_value(declared.default_value))


class Refused(Unsupported):
    """The error for an unsupported attribute value. Its text is shown in brackets: `ScatterND(reduction=sub)`."""


def known_array(name: str, value: Value) -> Array:
    if not value.known:
        raise Unsupported(f"its input {name} is decided when the model runs")
    return value.array()


def same_as(operator: str) -> Handler:
    """Returns a handler that passes the node's inputs unchanged to the built-in `operator`."""
    return lambda node, *inputs: node.call(operator, *inputs)


def _plain(value: Any) -> Any:
    return repr(value.decode(errors="replace"))[1:-1] if isinstance(value, bytes) else value


def _with_elements(declared: Sequence[Operand], arguments: Sequence[Argument]) -> list[Value | Element | None]:
    """Returns the arguments with numbers as Elements (scalar operands).

    A 0-d constant also becomes an Element if the operator takes a scalar there and another tensor remains.
    """
    operands = [each if each is None or isinstance(each, Value) else Element.of(each) for each in arguments]
    for at, each in reversed(list(enumerate(operands))):
        tensors = sum(isinstance(o, Value) and not d.dtypes for d, o in zip(declared, operands, strict=False))
        if isinstance(each, Value) and each.static and not each.ndim and declared[at].scalar and tensors > 1:
            operands[at] = Element(each.dtype, each.array()[()])
    return operands


def _check_types(spec: Spec, declared: Sequence[Operand], given: Sequence[Given]) -> None:
    """Raises Unsupported if the spec lacks an operand's dtype. It is not BadInput, since the model is valid ONNX."""
    dtype = leading_operand(declared, given).dtype
    if dtype not in spec.dtypes:
        raise Unsupported(f"{spec.name} does not take {dtype}")
    for operand, each in zip(declared, given, strict=False):
        if isinstance(each, TensorType) and each.dtype not in (operand.dtypes or (dtype,)):
            raise Unsupported(f"{spec.name} of {dtype} does not take {each.dtype} for {operand.name}")


def _output(case: Case, at: int, tensors: Sequence[Value]) -> Value:
    call, output = case.call, case.call.outputs[at]

    def reference(*inputs: Array) -> Array:
        call.validate(inputs)
        return rounded(compute_golden(call, inputs, budgeted=False), call.outputs)[at]

    def slack(*inputs: Array) -> Array:
        found = joined(compute_golden(call, inputs), call.outputs)[at].slack
        return np.zeros(output.shape) if found is None else found.reshape(output.shape)

    value = derived(output.shape, output.dtype.onnx_code or 0, tensors, reference, (case.description, at))
    return replace(value, slack=slack)

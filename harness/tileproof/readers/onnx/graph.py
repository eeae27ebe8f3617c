"""Walking an ONNX graph. Each node gives test cases, needs none (it is folded), or gives an error."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

from onnx import FunctionProto, NodeProto, TypeProto, helper

from tileproof.errors import BadInput, Unsupported, counted, first_line
from tileproof.readers.onnx import inference
from tileproof.readers.onnx.inputs import weights_of
from tileproof.readers.onnx.model_file import default_opset
from tileproof.readers.onnx.node import AsDefined, Node, Refused
from tileproof.readers.onnx.registry import HANDLERS, SHAPE_ONLY
from tileproof.readers.onnx.values import SMALL, Unknown, Value
from tileproof.spec.case import Case

Scope: TypeAlias = dict[str, Value | Unknown]


@dataclass
class Outcome:
    """The result of reading one node. With no cases and no `problem`, the node needs no test (it is folded)."""

    outputs: Sequence[Value | None] = ()
    cases: list[Case] = field(default_factory=list)
    problem: BadInput | Unsupported | None = None


@dataclass(frozen=True)
class Walk:
    """A pass over a graph's nodes that makes their cases. `declared` holds the tensors whose shapes the file states."""

    file: Path
    seed: int
    opset: int
    declared: Mapping[str, Value | None] = field(default_factory=dict)

    def through(self, nodes: Iterable[NodeProto], scope: Scope) -> Iterator[Outcome]:
        """Yields an outcome for each node, and adds its outputs to `scope`, which starts with inputs and weights."""
        for proto in nodes:
            outcome = self._outcome(proto, scope)
            # Nodes after an unsupported one can still run, if its output shapes are inferred or declared.
            for name, value in zip_longest(proto.output, outcome.outputs[: len(proto.output)]):
                scope[name] = value or self.declared.get(name) or _unknown_after(proto, scope)
            yield outcome

    def _outcome(self, proto: NodeProto, scope: Scope) -> Outcome:
        outcome, operator = Outcome(), repr(proto.op_type).strip("'")
        try:
            self._fill(outcome, proto, scope)
        except Refused as error:
            outcome.problem = Unsupported(f"{operator}({error}) is not supported")
        except (BadInput, Unsupported) as error:
            error_type = BadInput if isinstance(error, BadInput) else Unsupported
            outcome.problem = error_type(f"{operator}: {error}")
        except Exception as error:  # ONNX's checks let some malformed nodes through.
            outcome.problem = BadInput(f"{operator}: can't be read: {first_line(error)}")
        return outcome

    def _fill(self, outcome: Outcome, proto: NodeProto, scope: Scope) -> None:
        """Sets the outputs and cases of `outcome`. If it raises, outputs found so far stay set for later nodes."""
        schema = inference.schema_of(proto, self.opset)
        inputs = {name: _input(name, scope) for name in proto.input if name}
        if inner := inference.subgraph_nodes(proto):
            if proto.op_type != "If" or not inputs[proto.input[0]].known:
                raise Unsupported(f"its subgraphs, of {counted(inner, 'node')}, are not run")
            taken = "then_branch" if inputs[proto.input[0]].array().item() else "else_branch"
            branch = helper.get_node_attr_value(proto, taken)
            inside = {**scope, **weights_of(branch, self.file)}
            outcome.cases = self._body(branch.node, inside, f"its {taken}")
            outcome.outputs = _values(inside, [each.name for each in branch.output])
            return
        outcome.outputs = inferred = inference.infer(proto, schema, self.opset, inputs)
        evaluable = proto.op_type not in SHAPE_ONLY and inference.can_evaluate(proto, inputs)
        if evaluable and _is_arithmetic_on_shapes(inputs, inferred):
            outcome.outputs = inference.evaluated(proto, self.opset, inputs, inferred)
            return
        node = Node(proto, schema, inferred, self.file, self.seed)
        try:
            outputs = self._handled(node, [inputs.get(name) for name in proto.input])
        except Unsupported:
            if evaluable:
                with suppress(BadInput):
                    outcome.outputs = inference.evaluated(proto, self.opset, inputs, inferred)
            raise
        for ours, theirs in zip(outputs, inferred, strict=False):
            if ours and theirs and (ours.shape, ours.onnx_type) != (theirs.shape, theirs.onnx_type):
                raise BadInput(f"onnx infers {theirs} for its output, but tileproof gives {ours}")
        outcome.outputs, outcome.cases = outputs, node.cases

    def _handled(self, node: Node, inputs: list[Value | None]) -> Sequence[Value | None]:
        handler = HANDLERS.get(node.proto.op_type)
        if handler is None:
            return self._as_defined(node, inputs)
        try:
            inspect.signature(handler).bind(node, *inputs)
        except TypeError:
            raise Unsupported(
                f"tileproof does not support this operator with {counted(len(inputs), 'input')}"
            ) from None
        try:
            returned = handler(node, *inputs)
        except AsDefined:
            return self._as_defined(node, inputs)
        if unread := node.unread_attributes():
            raise node.refuse(*unread)
        outputs = [returned] if isinstance(returned, Value) else returned
        if missing := [at for at in range(len(outputs), len(node.proto.output)) if node.wants(at)]:
            raise Unsupported(f"no built-in operator computes its output {node.schema.outputs[missing[0]].name}")
        return outputs

    def _as_defined(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        function = _definition(node, inputs, self.opset)
        scope: Scope = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        left_out = set(function.input) - set(scope)
        for proto in function.node:
            proto.input[:] = ["" if name in left_out else name for name in proto.input]
            _bind_attributes(proto, node)
        node.cases = Walk(self.file, self.seed, default_opset(function))._body(function.node, scope, "its definition")
        return _values(scope, function.output)

    def _body(self, nodes: Iterable[NodeProto], scope: Scope, what: str) -> list[Case]:
        """Returns all cases of an If branch or of an operator's definition. Raises if any of its nodes can't run."""
        cases = []
        for outcome in self.through(nodes, scope):
            if outcome.problem:
                raise type(outcome.problem)(f"in {what}, {outcome.problem}")
            cases += outcome.cases
        return cases


def _values(scope: Scope, names: Iterable[str]) -> list[Value | None]:
    return [value if isinstance(value := scope.get(name), Value) else None for name in names]


def _input(name: str, scope: Scope) -> Value:
    if name not in scope:
        raise BadInput(f"its input {name!r} is no input or weight of the model, and no earlier node makes it")
    if isinstance(value := scope[name], Unknown):
        raise Unsupported(f"its input {value.why}")
    return value


def _unknown_after(proto: NodeProto, scope: Scope) -> Unknown:
    """Returns a placeholder for an output of unknown shape. If an input is unknown too, its reason is reused."""
    earlier = (value for name in proto.input if isinstance(value := scope.get(name), Unknown) and name)
    return next(earlier, Unknown(f"is not a tensor of a known shape, after a node of {proto.op_type!r}"))


def _is_arithmetic_on_shapes(inputs: Mapping[str, Value], outputs: Sequence[Value | None]) -> bool:
    tensors = [*inputs.values(), *filter(None, outputs)]
    return all(value.static for value in inputs.values()) and all(value.size <= SMALL for value in tensors)


def _definition(node: Node, inputs: Sequence[Value | None], opset: int) -> FunctionProto:
    schema: Any = node.schema  # The type stubs lack the attributes below.
    plain, by_context = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    if not plain and not by_context:
        raise Unsupported("no operator of the catalogue does this")
    version = max((each for each in plain + by_context if each <= opset), default=min(plain + by_context))
    if version in plain:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [(value.type_proto if value else TypeProto()).SerializeToString() for value in inputs]
        body = schema.get_context_dependent_function_with_opset_version(version, node.proto.SerializeToString(), types)
    if not body:
        raise Unsupported("onnx can't expand it into simpler nodes for these inputs and attributes")
    function: FunctionProto = FunctionProto.FromString(body)
    return function


def _bind_attributes(inner: NodeProto, outer: Node) -> None:
    """Replaces the attribute references in `inner`, a node of a function body, with the values from `outer`."""
    values = {name: each.default_value for name, each in outer.schema.attributes.items() if each.default_value.type}
    values |= {each.name: each for each in outer.proto.attribute}
    for attribute in [each for each in inner.attribute if each.ref_attr_name]:
        if attribute.ref_attr_name in values:
            name = attribute.name
            attribute.CopyFrom(values[attribute.ref_attr_name])
            attribute.name = name
        else:
            inner.attribute.remove(attribute)

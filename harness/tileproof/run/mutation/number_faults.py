"""Faults in how values are computed and rounded."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tileproof.backends.base import Kernel
from tileproof.backends.sim.backend import simulated
from tileproof.backends.sim.machine import Batch
from tileproof.budget.acceptance import flushed
from tileproof.kernel.primitives import Trait
from tileproof.kernel.program import Apply, Cast, Load, Matmul, Node, Program, Reduce, Scalar, Swap, Take
from tileproof.kernel.routine import Dot, Read
from tileproof.run.mutation.fault import Fault, Plant, in_nodes, in_values, nodes_of, results
from tileproof.scalars.dtypes import BF16, FP16, FP32, INT8, Array, DType, as_dtype
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import convert, to_fp64, ulp, widen
from tileproof.spec.call import Call

_CAN_OVERFLOW = ("add", "sub", "mul", "neg")


def _through(values: Array, narrower: DType) -> Array:
    return convert(convert(values, narrower), as_dtype(values.dtype))


def _to_bits(values: Array, bits: int) -> Array:
    """Returns the values rounded to `bits` fraction bits, with no limit on the exponent."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fractions, bits + 1)), exponents - bits - 1))


def _loads(call: Call, program: Program) -> list[Node]:
    """Returns the nodes that read the kernel's data operands, but not those that read indices or masks."""
    names = {operand.name for operand in call.declared if operand.dtypes is None}
    return [
        node
        for node in nodes_of(program)
        if isinstance(node, Load | Take | Swap | Read) and node.window.buffer.name in names
    ]


def _in_results(change: Callable[[Array, DType], Array], floats_only: bool = True) -> Plant:
    def plant(call: Call, program: Program) -> Kernel | None:
        nodes = [
            node for node in results(program) if node.dtype.is_float or (node.dtype.is_integer and not floats_only)
        ]
        return in_values(
            program, nodes, lambda batch, node, args, value: convert(change(widen(value), node.dtype), node.dtype)
        )

    return plant


def _in_products(
    program: Program, change: Callable[[Array, Array, Array], tuple[Array, Array, Array]]
) -> Kernel | None:
    """Returns a simulated kernel in which `change(total, left, right)` alters each step of a matrix product."""

    class Faulty(Batch):
        def accumulate(self, total: Array, left: Array, right: Array) -> Array:
            return super().accumulate(*change(total, left, right))

    return simulated(program, Faulty) if any(isinstance(node, Matmul | Dot) for node in nodes_of(program)) else None


def _narrowed_scalar(call: Call, program: Program) -> Kernel | None:
    narrower = BF16 if call.dtype is BF16 else FP16 if call.dtype.is_float else INT8
    given = [each.value for each in (*call.operands, *call.attributes.values()) if isinstance(each, Element)]

    def narrow(node: Node) -> Node:
        if not isinstance(node, Scalar) or node.value.item() not in given:
            return node
        value = _through(node.value, narrower)
        return node if value == node.value else replace(node, value=value)

    return in_nodes(program, narrow)


def _integers_through_fp32(call: Call, program: Program) -> Kernel | None:
    loads = _loads(call, program) if call.dtype.is_integer else []
    return in_values(program, loads, lambda batch, node, args, value: _through(value, FP32))


def _saturating(call: Call, program: Program) -> Kernel | None:
    def unbounded(batch: Batch, node: Node, args: list[Array], value: Array) -> Array:
        exact = Batch.compute(batch, replace(node, dtype=as_dtype("fp64")), list(map(to_fp64, args)))
        return np.where(
            (exact >= float(node.dtype.max + 1)) | (exact < node.dtype.min), convert(exact, node.dtype), value
        )

    def may_wrap(node: Node) -> bool:
        if isinstance(node, Cast):
            return node.args[0].dtype.is_integer and not node.dtype.holds(node.args[0].dtype)
        sums = isinstance(node, Reduce) and node.reduction.name == "sum"
        return sums or (isinstance(node, Apply) and node.primitive.name in _CAN_OVERFLOW)

    return in_values(
        program, [node for node in results(program) if node.dtype.is_integer and may_wrap(node)], unbounded
    )


def _rounding(to_steps: Callable[[Array], Array]) -> Plant:
    """Returns a function that plants a wrong final rounding. `to_steps` rounds magnitudes in ULPs to integers."""

    def misround(batch: Batch, node: Node, args: list[Array], value: Array) -> Array:
        exact = Batch.compute(batch, replace(node, dtype=as_dtype("fp64")), list(map(to_fp64, args)))
        gap = ulp(exact, node.dtype)
        wrong = convert(np.copysign(to_steps(np.abs(exact) / gap) * gap, exact), node.dtype)
        return np.where(np.abs(exact) < node.dtype.max, wrong, value)

    def rounds(node: Node) -> bool:
        if isinstance(node, Cast):
            return not node.dtype.holds(node.args[0].dtype)
        return isinstance(node, Apply) and Trait.ROUNDS in node.primitive.traits

    return lambda call, program: in_values(
        program, [n for n in results(program) if n.dtype.is_float and rounds(n)], misround
    )


def _flushing(call: Call, program: Program) -> Kernel | None:
    nodes = [node for node in (*_loads(call, program), *results(program)) if node.dtype.is_float]
    return in_values(program, nodes, lambda batch, node, args, value: flushed(value))


def _narrow_accumulator(call: Call, program: Program) -> Kernel | None:
    narrower = BF16 if call.dtype is BF16 else FP16

    def one_by_one(batch: Batch, node: Node, args: list[Array], value: Array) -> Array:
        assert isinstance(node, Reduce)
        terms = convert(batch.masked(node.axis, args[0], 0), narrower)
        return convert(np.add.accumulate(terms, node.axis).take([-1], node.axis), node.dtype)

    if not call.dtype.is_float:
        return None
    return in_values(program, _sums(program), one_by_one) or _in_products(
        program, lambda total, a, b: (_through(total, narrower), a, b)
    )


def _sums(program: Program) -> list[Node]:
    return [node for node in nodes_of(program) if isinstance(node, Reduce) and node.reduction.name == "sum"]


def _fp32_step(narrow: Callable[[Array], Array], late: bool) -> Plant:
    def plant(call: Call, program: Program) -> Kernel | None:
        if call.dtype is not FP32:
            return None
        computed = [node for node in nodes_of(program) if isinstance(node, Apply) and node.dtype is FP32]
        nodes = computed[-1:] if late and computed else _loads(call, program)
        on_the_cube = _in_products(program, lambda total, a, b: (total, narrow(a), narrow(b)))
        return on_the_cube or in_values(program, nodes, lambda batch, node, args, value: narrow(value))

    return plant


def _lost_term(call: Call, program: Program) -> Kernel | None:
    def without_the_first(batch: Batch, node: Node, args: list[Array], value: Array) -> Array:
        if isinstance(node, Matmul | Dot):
            left, right = batch.operands(node, args)
            return np.asarray(value - batch.pad((left[..., :1] @ right[..., :1, :]).astype(value.dtype), node.shape))
        assert isinstance(node, Reduce)
        terms = args[0].copy()
        np.moveaxis(terms, node.axis, 0)[0] = 0
        return batch.reduce(node, terms)

    return in_values(
        program,
        [node for node in nodes_of(program) if isinstance(node, Matmul | Dot)] or _sums(program),
        without_the_first,
    )


def _unless_exact(call: Call) -> str | None:
    return None if call.spec.budget.exact else "the operator is not correctly rounded, so either way round is right"


def _within_an_ulp_of_fp32(call: Call) -> str | None:
    inexact = call.dtype.bits >= 32 and not call.spec.budget.exact
    return "in fp32 it errs by less than one ULP, as the operator's other steps may" if inexact else None


NUMBER_FAULTS = (
    Fault("scalar narrowed", ("lower precision", "constant offset", "constant factor"), _narrowed_scalar),
    Fault(
        "integers through fp32",
        ("lower precision",),
        _integers_through_fp32,
        lambda call: f"fp32 holds every {call.dtype}" if FP32.holds(call.dtype) else None,
    ),
    Fault("saturation in place of wrapping", ("saturation",), _saturating),
    Fault(
        "saturation in place of infinity", ("saturation",), _in_results(lambda x, dtype: x.clip(dtype.min, dtype.max))
    ),
    Fault("NaN lost", ("NaN or infinity",), _in_results(lambda x, dtype: np.where(np.isnan(x), 0, x))),
    Fault("ties away from zero", ("tie rounding",), _rounding(lambda steps: np.floor(steps + 0.5)), _unless_exact),
    Fault("rounded twice", ("tie rounding",), _rounding(lambda steps: np.rint(np.rint(steps * 8) / 8)), _unless_exact),
    Fault("truncation", ("truncation",), _rounding(np.floor), _within_an_ulp_of_fp32),
    Fault("subnormals flushed", ("flushed subnormals",), _flushing),
    Fault(
        "sign of zero lost",
        ("sign of zero",),
        _in_results(lambda x, dtype: x + 0),
        lambda call: None if call.spec.budget.signed_zero else "the operator does not define the sign of zero",
    ),
    Fault("16-bit accumulator", ("lower precision",), _narrow_accumulator),
    Fault("bf16 step in fp32", ("lower precision",), _fp32_step(lambda x: _through(x, BF16), late=False)),
    Fault("10-bit step in fp32", ("lower precision",), _fp32_step(lambda x: _to_bits(x, 10), late=True)),
    Fault("one term lost", ("lost term",), _lost_term),
    Fault(
        "constant factor", ("constant factor",), _in_results(lambda x, dtype: x * (1 + 32 * max(dtype.epsilon, 2**-19)))
    ),
    Fault(
        "constant offset",
        ("constant offset",),
        _in_results(lambda x, dtype: x + (32 * max(dtype.epsilon, 2**-19) if dtype.is_float else 1), floats_only=False),
    ),
)

"""A test harness for operators on Huawei Ascend NPUs. docs/python.md describes these names.

Each is imported at first use, so that `tileproof --help` and pytest start quickly.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tileproof.backends.own import workspace
    from tileproof.budget import public as budgets
    from tileproof.compiling import jit
    from tileproof.errors import BackendUnavailable, BadInput, KernelError, TileproofError, TilingError, Unsupported
    from tileproof.kernel import language as tl
    from tileproof.kernel.tracing import TensorType
    from tileproof.report.history import load_results
    from tileproof.run.api import assert_matches, compare, execute, judge, reference
    from tileproof.run.kernel_check import assert_kernel
    from tileproof.scalars.dtypes import (
        BF16,
        BOOL,
        FLOATS,
        FP16,
        FP32,
        FP64,
        INT8,
        INT16,
        INT32,
        INT64,
        INTEGERS,
        NUMBERS,
        UINT8,
        UINT16,
        UINT32,
        UINT64,
        Array,
        DType,
        Shape,
        dtype,
    )
    from tileproof.scalars.element import Element
    from tileproof.scalars.exponential import exp
    from tileproof.scalars.fixed_point import (
        FixedMul,
        bit_mask,
        carry_shift,
        clamp_bits,
        count_leading_zeros,
        mul_and_carry_shift,
    )
    from tileproof.scalars.quantisation import Padding, QuantParam, ValueRange
    from tileproof.scalars.rounding import convert, ulp
    from tileproof.scalars.tensors import import_torch, torch_dtype
    from tileproof.spec import attributes, data, suites
    from tileproof.spec.elementwise import broadcast, elementwise
    from tileproof.spec.loading import with_kernel
    from tileproof.spec.named_sizes import indices, operator, tensor
    from tileproof.spec.own_kernel import adapter
    from tileproof.spec.sample import Sample, sample
    from tileproof.spec.spec import ExpectedFailure, Operand, Spec
    from tileproof.trace.references import on_torch
    from tileproof.verdict.verdict import Verdict

_MODULES = {
    "attributes": "spec.attributes",
    "budgets": "budget.public",
    "data": "spec.data",
    "suites": "spec.suites",
    "tl": "kernel.language",
}
# Searched in this order, which is from light to heavy.
_HOMES = (
    "errors",
    "compiling",
    "scalars.dtypes",
    "scalars.fixed_point",
    "scalars.quantisation",
    "scalars.element",
    "scalars.rounding",
    "scalars.tensors",
    "scalars.exponential",
    "trace.references",
    "kernel.tracing",
    "spec.sample",
    "spec.spec",
    "spec.elementwise",
    "spec.own_kernel",
    "spec.named_sizes",
    "spec.loading",
    "backends.own",
    "verdict.verdict",
    "run.api",
    "run.kernel_check",
    "report.history",
)

__all__ = [
    "BF16",
    "BOOL",
    "FLOATS",
    "FP16",
    "FP32",
    "FP64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "INTEGERS",
    "NUMBERS",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "Array",
    "BackendUnavailable",
    "BadInput",
    "DType",
    "Element",
    "ExpectedFailure",
    "FixedMul",
    "KernelError",
    "Operand",
    "Padding",
    "QuantParam",
    "Sample",
    "Shape",
    "Spec",
    "TensorType",
    "TileproofError",
    "TilingError",
    "Unsupported",
    "ValueRange",
    "Verdict",
    "adapter",
    "assert_kernel",
    "assert_matches",
    "attributes",
    "bit_mask",
    "broadcast",
    "budgets",
    "carry_shift",
    "clamp_bits",
    "compare",
    "convert",
    "count_leading_zeros",
    "data",
    "dtype",
    "elementwise",
    "execute",
    "exp",
    "import_torch",
    "indices",
    "jit",
    "judge",
    "load_results",
    "mul_and_carry_shift",
    "on_torch",
    "operator",
    "reference",
    "sample",
    "suites",
    "tensor",
    "tl",
    "torch_dtype",
    "ulp",
    "with_kernel",
    "workspace",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        globals()[name] = importlib.import_module(f"tileproof.{_MODULES[name]}")
    elif name in __all__:
        homes = (importlib.import_module(f"tileproof.{home}") for home in _HOMES)
        found = (vars(home)[name] for home in homes if name in vars(home))
        globals()[name] = next(each for each in found if not isinstance(each, ModuleType))
    else:
        raise AttributeError(f"module 'tileproof' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return __all__

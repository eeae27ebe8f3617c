"""The error that a right fp32 kernel may have in each elementary function: the widest limit that a vendor publishes.

- OpenCL: the OpenCL C specification, "ULP Values for Single-Precision Built-in Math Functions" (full profile).
- CUDA: the programming guide's table of single-precision functions, as quoted in intel/llvm's
  `cuda-vs-opencl-math-builtin-precisions.md`.
- Ascend C's vector instructions have modes rated at 1 ULP (asc-devkit, `Reciprocal.md`), so they set no limit here.
"""

from dataclasses import dataclass, field

from tileproof.budget.base import Problem, Ulps, last_ulps
from tileproof.scalars.dtypes import Array

ULP_LIMITS: dict[str, float] = {
    "acos": 4,  # OpenCL
    "acosh": 4,  # OpenCL and CUDA
    "asin": 4,  # OpenCL and CUDA
    "asinh": 4,  # OpenCL
    "atan": 5,  # OpenCL
    "atan2": 6,  # OpenCL
    "atanh": 5,  # OpenCL
    "cbrt": 2,  # OpenCL
    "cos": 4,  # OpenCL
    "cosh": 4,  # OpenCL
    "div": 2.5,  # OpenCL
    "erf": 16,  # OpenCL
    "erfc": 16,  # OpenCL
    "erfinv": 2,  # CUDA
    "exp": 3,  # OpenCL
    "exp2": 3,  # OpenCL
    "expm1": 3,  # OpenCL
    "hypot": 4,  # OpenCL
    "lgamma": 6,  # CUDA, which gives no limit between -10.001 and -2.264.
    "log": 3,  # OpenCL
    "log10": 3,  # OpenCL
    "log1p": 2,  # OpenCL
    "log2": 3,  # OpenCL
    "pow": 16,  # OpenCL
    "reciprocal": 2.5,  # OpenCL
    "rsqrt": 2,  # OpenCL and CUDA
    "sigmoid": 6,  # Neither table has it, so this is OpenCL's exp, a sum and OpenCL's reciprocal.
    "sin": 4,  # OpenCL
    "sinh": 4,  # OpenCL
    "sqrt": 3,  # OpenCL and CUDA
    "tan": 5,  # OpenCL
    "tanh": 7,  # OpenCL has 5, but Eigen's rational form, which XLA and MLIR use too, measures 6.9.
}


@dataclass(frozen=True)
class Elementary(Ulps):
    """A budget of `count` ULPs for an fp32 output, or `in_16_bits` ULPs for a 16-bit output."""

    in_16_bits: float = field(default=1, kw_only=True)

    def slack(self, problem: Problem, expected: Array) -> Array | None:
        count = self.in_16_bits if last_ulps(problem) else self.count
        return Ulps(count, self.condition, self.cancels).slack(problem, expected)

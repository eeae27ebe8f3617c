"""The corpus's records, its data, and the loading of outside references."""

import ast
import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType

import torch

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP32 = (torch.float32,)
HALVES = (torch.float16, torch.bfloat16)
NOT_BF16 = (torch.float32, torch.float16)
SHAPE_INDICES = (0, 1, 2)
DATA = ("normal", "uniform", "positive", "offset", "outliers", "sorted", "constant")
CAUSES = (
    "lower precision",
    "eps",
    "lost terms",
    "mask",
    "head mapping",
    "stride",
    "wrong constant",
    "missing step",
    "other function",
    "rounding mode",
    "tail",
    "other",
)


@dataclass(frozen=True)
class Case:
    """A call, `reference(*args, **kwargs)`. A reference may write to its arguments, so give it clones."""

    reference: Callable
    args: tuple
    kwargs: dict


@dataclass(frozen=True)
class Fault:
    """A kernel with one planted bug. It shows on normal data from `draw`, in each of `dtypes`."""

    name: str
    cause: str
    kernel: Callable
    dtypes: tuple = DTYPES
    draw: Callable | None = None

    def __post_init__(self):
        if self.cause not in CAUSES:
            raise ValueError(f"{self.cause!r} is not a cause")


@dataclass(frozen=True)
class Operator:
    name: str
    source: str
    draw: Callable
    right: dict
    wrong: list
    dtypes: tuple = DTYPES

    def __post_init__(self):
        """Gives each fault a draw, and only such types as the operator takes."""
        for index, fault in enumerate(self.wrong):
            dtypes = tuple(dtype for dtype in fault.dtypes if dtype in self.dtypes)
            self.wrong[index] = Fault(fault.name, fault.cause, fault.kernel, dtypes, fault.draw or self.draw)


def planted(kernel, name, cause, dtypes=DTYPES, draw=None):
    """Returns the fault that `kernel` has when its `bug` argument is `name`."""
    return Fault(name, cause, partial(kernel, bug=name), dtypes, draw)


class Sampler:
    """Draws the tensors of one case."""

    def __init__(self, dtype, seed, data, magnitude=1.0):
        self.dtype = dtype
        self.data = data
        self.magnitude = magnitude
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape, low=0.0, high=1.0):
        return low + (high - low) * torch.rand(shape, generator=self.generator)

    def integers(self, *shape, low=0, high, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype)

    def permutation(self, length):
        return torch.randperm(length, generator=self.generator)

    def weight(self, *shape, mean=0.0, spread=0.02):
        return (mean + spread * self.normal(*shape)).to(self.dtype)

    def activation(self, *shape, scale=1.0):
        return (self.pattern(*shape) * (scale * self.magnitude)).to(self.dtype)

    def pattern(self, *shape):
        match self.data:
            case "normal":
                return self.normal(*shape)
            case "uniform":
                return self.uniform(*shape, low=-1.0)
            case "positive":
                return self.uniform(*shape)
            case "offset":
                return self.normal(*shape) + 8
            case "outliers":
                return self.normal(*shape) * torch.where(self.uniform(*shape) < 0.005, 30.0, 1.0)
            case "sorted":
                return self.normal(*shape).sort(-1).values
            case "constant":
                return self.uniform(1, low=0.25, high=2.0).expand(shape).contiguous()
        raise ValueError(f"{self.data!r} is not a kind of data")


def sizes(*shapes):
    """Turns `build(sampler, *shape)` into a draw over three shapes."""

    def decorate(build):
        def draw(dtype, seed, shape_index, data, magnitude=1.0):
            return build(Sampler(dtype, seed, data, magnitude), *shapes[shape_index])

        return draw

    return decorate


def scaled(draw, magnitude):
    """Returns a draw whose activations are `magnitude` times as large."""
    return partial(draw, magnitude=magnitude)


def frozen(build):
    """Builds a module once for each type and size, with weights that depend on no case's seed."""

    @cache
    @wraps(build)
    def built(dtype, *size):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            return build(*size).to(dtype).eval().requires_grad_(False)

    return built


def initialised(module, spread=0.02):
    """Draws a module's parameters as a transformers model does, but leaves no bias at zero."""
    for parameter in module.parameters():
        parameter.normal_(0, spread)
    return module


def with_trained_gains(norm):
    """Moves a norm's gain off one and its bias off zero, where neither could be seen to be misused."""
    norm.weight.normal_(1, 0.1)
    if getattr(norm, "bias", None) is not None:
        norm.bias.normal_(0, 0.1)
    return norm


def _executed(name, source, path, **given):
    """Runs source as a module, and writes no bytecode beside it. Dynamo looks for the module in sys.modules."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(given)
    exec(compile(source, path, "exec"), vars(module))
    return module


@cache
def _module(pattern):
    path = next(SHARED.glob(pattern), None)
    if path is None:
        raise FileNotFoundError(SHARED / pattern)
    return _executed(f"outside_{path.parent.name}_{path.stem}", path.read_bytes(), path)


def cann_bench(name):
    return getattr(_module(f"cann_bench/level*/{name}/golden.py"), name)


def kernelbench(level, number):
    return _module(f"kernelbench/level{level}/{number}_*.py").Model


@cache
def sgl_kernel(file, name, *callees):
    """Returns a function from a test file that cannot be imported without torch_npu."""
    path = SHARED / "sgl_kernel_npu" / "tests" / f"{file}.py"
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in (name, *callees)]
    module = _executed(f"outside_{file}_{name}", tree, path, torch=torch, F=torch.nn.functional, math=math)
    return getattr(module, name)


def hugging_face(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)

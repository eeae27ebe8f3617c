from collections.abc import Iterator

import numpy as np

import tileproof as tp
from tileproof import tl


def _in_range(request: tp.data.Request) -> tp.Array:
    """C leaves a float that no integer of the target can hold undefined, and back ends differ on it."""
    source, to = request.tensor.dtype, request.attributes["to"]
    if not (source.is_float and to.is_integer):
        return request.ordinary()
    high = min(to.max, source.max) * (1 - 2 * source.epsilon)
    large = request.uniform(-high if to.min else 0, high)
    return tp.data.planted(request, request.uniform(-4 if to.min else 0, 4), 2, large) if large.size else large


def _ties(request: tp.data.Request) -> tp.Array:
    """Values halfway between two of the target's, and their neighbours in the source type."""
    source, to, count = request.tensor.dtype, request.attributes["to"], request.tensor.size
    half_steps = 2 * request.stream.integers(1 << to.mantissa_bits, (2 << to.mantissa_bits) - 1, count) + 1
    nudge = request.stream.integers(-1, 1, count)
    sign = 1 - 2 * request.stream.integers(0, int(source.min < 0), count)
    if source.is_float:
        halfway = np.ldexp(half_steps.astype(float), request.stream.integers(-12, 2, count) - to.mantissa_bits)
        return np.asarray(sign * (halfway + nudge * tp.ulp(halfway, source)))
    spare = max(min(source.bits - 1, int(to.max).bit_length()) - to.mantissa_bits - 2, 0)
    return np.asarray(sign * ((half_steps << request.stream.integers(0, spare, count)) + nudge))


def _samples(kind: tp.DType) -> Iterator[tp.Sample]:
    usual = tp.FP16 if kind is tp.FP32 else tp.FP32
    for shape, options in tp.suites.shapes():
        yield tp.sample(shape, to=usual, **options)
    ragged, tiled = tp.suites.RAGGED, tp.suites.TILED
    for to in tp.NUMBERS:
        smoke = to in (tp.BF16, tp.INT16)
        yield tp.sample(ragged, to=to, smoke=smoke, **tiled)
        if to.is_float or not kind.is_float:
            yield tp.sample(ragged, to=to, data=tp.data.SPECIAL, smoke=to is usual, **tiled)
            yield tp.sample(ragged, to=to, data=tp.data.WIDE, **tiled)
        if to.is_float and not to.holds(kind):
            yield tp.sample(ragged, to=to, data=tp.data.Data("ties", _ties), smoke=kind is tp.FP32, **tiled)


cast = tp.Spec(
    name="cast",
    operands=[tp.Operand("x", data=tp.data.Data("", _in_range))],
    dtypes=tp.NUMBERS,
    attributes={"to": tp.attributes.data_type(*tp.NUMBERS)},
    output=lambda x, to: tp.TensorType(x.shape, to),
    # Every golden is rounded once to its output's type, which is all that a cast does.
    reference=lambda x, to: x,
    budget=tp.budgets.Exact(signed_zero=True),
    kernel=lambda x, to: tl.map(lambda tile: tile.to(to), x),
    torch=lambda x, to: x.to(tp.torch_dtype(to), copy=True),
    batch_axes=lambda x, to: x.ndim,
    samples=_samples,
    any_data=False,
    equivalent_faults={
        "rounded twice": lambda kind: (
            "bf16 drops just the 3 bits that the first rounding keeps" if kind is tp.FP16 else None
        ),
        "saturation in place of infinity": lambda kind: (
            "every float type reaches past it" if kind.is_integer and kind.max < tp.FP16.max else None
        ),
        **dict.fromkeys(
            ("NaN lost", "subnormals flushed", "sign of zero lost"),
            lambda kind: "no integer becomes NaN, a subnormal or -0" if kind.is_integer else None,
        ),
    },
    expected_failures=[
        tp.ExpectedFailure(
            "cast-*int*-to=bf16*",
            "torch",
            "torch takes an integer to bf16 through fp32, which rounds twice: 2^24 + 2^16 + 1 gives 2^24",
            device="cpu",
            when=lambda x, to: (tp.convert(tp.convert(x, tp.FP32), to) != tp.convert(x, to)).any(),
        ),
        tp.ExpectedFailure(
            "cast-uint8-*",
            "pypto-cpu",
            "PyPTO 0.2.0's interpreter reads uint8 as int8 (FromDataType in calc_torch.cpp): 200 gives -56",
            when=lambda x, to: to.bits > 8 and (x > 127).any(),
        ),
    ],
)

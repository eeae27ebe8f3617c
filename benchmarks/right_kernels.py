"""Right implementations that share no code with each other: the simulator, torch, and plain sequential numpy."""

import numpy as np

import tileproof as tp
from tileproof.backends.choose import open_backend
from tileproof.kernel.tiling import Tiling


def in_order(terms, axis, keepdims=False):
    """One term after another, in the terms' own type."""
    kept = [at for at in range(terms.ndim) if at not in axis]
    rows = terms.transpose(*kept, *axis).reshape(
        *(terms.shape[at] for at in kept), np.prod([terms.shape[at] for at in axis], dtype=int)
    )
    total = np.cumsum(rows, -1, dtype=terms.dtype)[..., -1] if rows.shape[-1] else rows.sum(-1, dtype=terms.dtype)
    return np.expand_dims(total, axis) if keepdims else total


def exp_through_exp2(x):
    return np.exp2(x * np.float32(np.log2(np.e)))


def softmax(x, axis):
    weights = exp_through_exp2(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights * (1 / in_order(weights, axis, keepdims=True))


def matmul(a, b):
    a, b = (x if x.dtype.kind == "f" else x.astype(np.int32) for x in (a, b))
    if a.size * b.shape[-1] < 1 << 18:
        return in_order(a[:, :, None] * b, (1,))
    total = np.zeros((len(a), b.shape[1]), a.dtype)
    for column, row in zip(a.T, b, strict=True):
        total += column[:, None] * row
    return total


def first_writer_wins(data, indices, updates):
    result, depth = data.copy(), indices.shape[-1]
    rows = indices.reshape(-1, depth)[::-1]
    result[tuple(rows.T)] = updates.reshape(len(rows), *data.shape[depth:])[::-1]
    return result


# Where an operator has no entry, numpy runs its reference in working precision.
NUMPY = {
    "exp": exp_through_exp2,
    "matmul": matmul,
    "reduce_sum": in_order,
    "softmax": softmax,
    "scatter_nd": first_writer_wins,
}


def plain_numpy(call):
    def kernel(inputs, poison):
        operands = [
            tp.convert(x, call.compute if tp.dtype(x.dtype) is call.dtype else tp.dtype(x.dtype))
            for x in call.arrays(inputs)
        ]
        with np.errstate(all="ignore"):
            returned = NUMPY.get(call.spec.name, call.spec.reference)(*(x.copy() for x in operands), **call.attributes)
        results = returned if isinstance(returned, tuple) else (returned,)
        return [np.asarray(tp.convert(x, out.dtype), order="C") for x, out in zip(results, call.outputs, strict=True)]

    return kernel


def right_kernels(case, random):
    """Pairs of a name and a function that prepares the kernel."""
    sim, call = open_backend("sim"), case.call
    other = Tiling(
        tuple(random.choices([3, 16, 50, 256], k=2)), (random.choice([1, 4, 16]), random.choice([8, 16, 64, 256]))
    )
    for tiling in dict.fromkeys([case.tiling, Tiling(), other]):
        yield "sim", lambda tiling=tiling: sim.prepare(call, tiling)
    yield "torch", lambda: open_backend("torch", "cpu").prepare(call, Tiling())
    yield "numpy", lambda: plain_numpy(call)

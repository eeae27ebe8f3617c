"""Right implementations that share no code with each other: the simulator, torch, and plain sequential numpy."""

import numpy as np

import tileproof as tp
from tileproof.backends.choose import open_backend
from tileproof.implementations.registry import prepare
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


class Sequential(np.ndarray):
    """Makes a reference add its floats one by one, where numpy would add them pairwise."""

    def sum(self, axis, dtype=None, keepdims=False):
        axes = tuple(at % self.ndim for at in np.atleast_1d(axis).astype(int))
        return np.asarray(in_order(np.asarray(self), axes, keepdims)).view(Sequential)

    def __matmul__(self, other):
        return product_in_order(np.asarray(self), np.asarray(other)).view(Sequential)


def product_in_order(a, b):
    if b.ndim == 1:
        return product_in_order(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return product_in_order(a[None], b)[..., 0, :]
    if a.size * b.shape[-1] < 1 << 18:
        terms = a[..., None] * b[..., None, :, :]
        return in_order(terms, (terms.ndim - 2,))
    return sum(a[..., k, None] * b[..., k, None, :] for k in range(a.shape[-1]))


def matrix(x, layout, transposed):
    if layout == "nz":
        *batches, across, down, height, width = x.shape
        x = np.moveaxis(x, -4, -2).reshape(*batches, down * height, across * width)
    return np.asarray(x.swapaxes(-1, -2) if transposed else x, x.dtype if x.dtype.kind == "f" else np.int32)


def matmul(a, b, bias, scale, transpose_a, transpose_b, a_layout, b_layout, wide):
    total = product_in_order(matrix(a, a_layout, transpose_a), matrix(b, b_layout, transpose_b))
    total = total if bias is None else total + bias
    return total if scale is None else total.astype(np.float32) * scale


def scatter_nd(data, indices, updates, reduction):
    """Takes the updates backwards."""
    result, depth = np.array(data), indices.shape[-1]
    rows = indices.reshape(-1, depth)[::-1]
    values = updates.reshape(len(rows), *data.shape[depth:])[::-1]
    if reduction == "none":
        result[tuple(rows.T)] = values
    else:
        combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
        combine.at(result, tuple(rows.T), values)
    return result


# Where an operator has no entry, numpy runs its reference in working precision.
NUMPY = {
    "cumprod": lambda x, axis: x.cumprod(*axis) if axis else x,
    "exp": exp_through_exp2,
    "matmul": matmul,
    "reduce_prod": lambda x, axis, keepdims: x.prod(axis, x.dtype, keepdims=keepdims),
    "scatter_nd": scatter_nd,
    "softmax": softmax,
}


def plain_numpy(call):
    def working(x):
        kind = call.compute if tp.dtype(x.dtype) is call.dtype else tp.dtype(x.dtype)
        x = np.array(tp.convert(tp.convert(x, kind), kind.accumulator if kind.is_float else kind))
        return x.view(Sequential) if x.dtype == np.float32 else x

    def kernel(inputs, poison):
        operands = [None if x is None else working(x) for x in call.arrays(inputs)]
        with np.errstate(all="ignore"):
            returned = NUMPY.get(call.spec.name, call.spec.reference)(*operands, **call.attributes)
        results = map(np.asarray, returned if isinstance(returned, tuple) else (returned,))
        return [np.asarray(tp.convert(x, out.dtype), order="C") for x, out in zip(results, call.outputs, strict=True)]

    return kernel


def right_kernels(case, random):
    """Pairs of a name and a function that prepares the kernel."""
    sim, call = open_backend("sim"), case.call
    other = Tiling(
        tuple(random.choices([3, 16, 50, 256], k=2)), (random.choice([1, 4, 16]), random.choice([8, 16, 64, 256]))
    )
    if call.spec.name == "attention":  # Thousands of queries and keys take the simulator hours in tiles that small.
        other = Tiling(None, tuple(random.choices([32, 64], k=2)))
    for tiling in dict.fromkeys([case.tiling, Tiling(), other]):
        yield "sim", lambda tiling=tiling: prepare(call, tiling, sim)
    yield "torch", lambda: prepare(call, Tiling(), open_backend("torch", "cpu"))
    yield "numpy", lambda: plain_numpy(call)

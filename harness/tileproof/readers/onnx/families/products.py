"""Matrix products, convolution, attention, and rotary embeddings."""

from tileproof.errors import BadInput, Unsupported
from tileproof.readers.onnx.families.conversions import cast
from tileproof.readers.onnx.families.moves import repeated
from tileproof.readers.onnx.node import AsDefined, Handler, Node
from tileproof.readers.onnx.values import Value, constant
from tileproof.scalars.dtypes import INT8, INT32


def _matrices(a: Value, b: Value) -> tuple[Value, Value]:
    """Returns both operands as matrices. As in numpy, a vector `a` becomes a row, and a vector `b` a column."""
    return a.reshape(1, a.size) if a.ndim == 1 else a, b.reshape(b.size, 1) if b.ndim == 1 else b


def _matmul(node: Node, a: Value, b: Value) -> Value:
    return node.call("matmul", *_matrices(a, b)).reshape(*node.output_shape)


def _as_int8(node: Node, x: Value, zero: Value | None) -> tuple[Value, Value | None]:
    """Returns `x` as int8, and its zero point (None if 0). For uint8, it subtracts 128 from both."""
    if zero and zero.static and not zero.array().any():
        zero = None
    zero = zero and cast(node, zero, INT32)
    if x.dtype is INT8:
        return x, zero
    signed = cast(node, node.call("bitwise_xor", x, 128), INT8)
    return signed, node.call("sub", zero, 128) if zero else constant(-128, INT32)


def _matmul_integer(node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """Returns (a - p)(b - q) for zero points p and q, computed as ab - p·sum(b) - sum(a - p)·q with sums along K."""
    a, b = _matrices(a, b)
    (a, p), (b, q) = _as_int8(node, a, a_zero), _as_int8(node, b, b_zero)
    p = p.reshape(p.size, 1) if p and p.ndim == 1 else p
    product = node.call("matmul", a, b)
    if p:
        columns = node.call("reduce_sum", cast(node, b, INT32), axis=-2, keepdims=True)
        product = node.call("sub", product, node.call("mul", columns, p))
    if q:
        centred = node.call("sub", cast(node, a, INT32), p) if p else cast(node, a, INT32)
        rows = node.call("reduce_sum", centred, axis=-1, keepdims=True)
        product = node.call("sub", product, node.call("mul", rows, q))
    return product.reshape(*node.output_shape)


def _gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    alpha, beta = node.attribute("alpha"), node.attribute("beta")
    how = {"transpose_a": node.attribute("transA") != 0 and a.ndim > 1, "transpose_b": node.attribute("transB") != 0}
    a, b = _matrices(a, b)
    node.attribute("broadcast")  # Before opset 7 this turned broadcasting on. It changes no result.
    bias = c if c is None or beta == 1 else node.call("mul", c, beta) if beta else None
    if alpha == 1:
        return node.call("matmul", a, b, *filter(None, [bias]), **how).reshape(*node.output_shape)
    product = node.call("mul", node.call("matmul", a, b, **how), alpha)
    return (node.call("add", product, bias) if bias else product).reshape(*node.output_shape)


def _conv_pads(node: Node, x: Value, weight: Value, strides: list[int], dilations: list[int]) -> list[tuple[int, int]]:
    """Returns the padding before and after each spatial axis."""
    mode, count = node.attribute("auto_pad"), x.ndim - 2
    if mode in ("NOTSET", "VALID"):
        pads = node.attribute("pads", [0] * 2 * count)
        return list(zip(pads[:count], pads[count:], strict=True))
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        raise node.refuse("auto_pad")
    totals = [
        max((size - 1) // stride * stride + (taps - 1) * gap + 1 - size, 0)
        for size, taps, stride, gap in zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True)
    ]
    less_and_more = [(total // 2, total - total // 2) for total in totals]
    return less_and_more if mode == "SAME_UPPER" else [(more, less) for less, more in less_and_more]


def _conv(node: Node, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """Returns Conv's output. A sequence runs as an image of one row, and unequal padding is a `pad` of its own."""
    count = x.ndim - 2
    if count > 2:
        raise Unsupported(f"it has {count} spatial axes, but conv2d takes at most 2")
    if (stated := tuple(node.attribute("kernel_shape", weight.shape[2:]))) != weight.shape[2:]:
        raise BadInput(f"kernel_shape is {stated}, but the weight's filters are {weight.shape[2:]}")
    strides, dilations = (node.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = _conv_pads(node, x, weight, strides, dilations)
    if any(before != after for before, after in pads):
        x, pads = node.call("pad", x, pads=pads), [(0, 0)] * count
    if count == 1:
        x, weight = (each.reshape(*each.shape[:2], 1, each.shape[2]) for each in (x, weight))
        strides, dilations, pads = [1, *strides], [1, *dilations], [(0, 0), *pads]
    how = {"stride": strides, "padding": [before for before, _ in pads], "dilation": dilations}
    result = node.call("conv2d", x, weight, *filter(None, [bias]), groups=node.attribute("group"), **how)
    return result.reshape(*result.shape[:2], *result.shape[-count:])


def _attention(node: Node, q: Value, k: Value, v: Value, *masks_and_caches: Value | None) -> Value:
    causal, scale = node.attribute("is_causal"), node.attribute("scale")
    is_plain = q.ndim == 4 and q.onnx_type == v.onnx_type and scale != 0 and not any(masks_and_caches)
    if not is_plain or any(node.proto.output[1:]) or node.unread_attributes():
        raise AsDefined
    batch, heads, groups = *q.shape[:2], k.shape[1]
    if heads != groups:
        q = q.reshape(batch, groups, heads // groups, *q.shape[2:])
        k, v = (each.reshape(batch, groups, 1, *each.shape[2:]) for each in (k, v))
    result = node.call("attention", q, k, v, causal=causal, scale=scale or 0)
    return result.reshape(batch, heads, *result.shape[-2:])


def _rotary_embedding(node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    """Returns RotaryEmbedding's output. It repeats each cos and sin value, since ONNX has one per pair of elements."""
    interleaved, count = node.attribute("interleaved"), node.attribute("num_heads")
    heads = x if x.ndim == 4 else x.reshape(*x.shape[:2], count, x.shape[2] // count)
    if node.attribute("rotary_embedding_dim") not in (0, heads.shape[-1]):
        raise AsDefined

    def table(halves: Value) -> Value:
        halves = node.call("gather", halves, positions) if positions else halves
        batch, length, half = halves.shape
        lined_up = (batch, 1, length) if x.ndim == 4 else (batch, length, 1)
        return repeated(node, halves, 3 if interleaved else 2, 2).reshape(*lined_up, 2 * half)

    return node.call("rope", heads, table(cos), table(sin), interleaved=interleaved).reshape(*x.shape)


HANDLERS: dict[str, Handler] = {
    "Attention": _attention,
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _matmul_integer,
    "RotaryEmbedding": _rotary_embedding,
}

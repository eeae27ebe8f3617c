"""Two fused operators, each a reference and its operands' shapes.

tileproof run examples/operator
pytest examples/operator
"""

import numpy as np

import tileproof as tp


def reference(x, residual, weight, eps):
    total = x + residual
    normal = total.float() * (total.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return normal.to(x.dtype) * weight, total


def add_rms_norm_kernel(x, residual, weight, eps):
    total = x.float() + residual.float()
    residual.copy_(total)
    return (total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(x.dtype)


add_rms_norm = tp.operator(
    "add_rms_norm",
    reference,
    {"x": "tokens hidden", "residual": "tokens hidden", "weight": "hidden", "eps": tp.Element("fp32", 1e-6)},
    in_place={1: "residual"},
    kernel=add_rms_norm_kernel,
)


def embed_kernel(table, ids, lengths, out):
    for row, length in enumerate(lengths.tolist()):
        out[row, :length] = table[ids[row, :length].long()]


padded_embedding = tp.operator(
    "padded_embedding",
    lambda table, ids, lengths: table[ids],
    {
        "table": "words hidden",
        "ids": tp.indices("batch steps", below="words"),
        "lengths": tp.indices("batch", below="steps+1"),
    },
    valid=lambda table, ids, lengths: np.arange(ids.shape[1]) < lengths[:, None],
    budget=tp.budgets.Exact(),
    kernel=embed_kernel,
)

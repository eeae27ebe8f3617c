"""Writes a small model to try tileproof on: an embedding, a feed-forward block and a softmax.

python examples/model/make_model.py block.onnx
tileproof run block.onnx --dim batch=2 --dim tokens=37
"""

import sys

import numpy as np
import onnx
from onnx import numpy_helper, parser

GRAPH = """
<ir_version: 9, opset_import: ["": 20]>
block (int64[batch, tokens] ids) => (float[batch, tokens, 10] classes) {
    embedded = Gather(table, ids)
    widened = MatMul(embedded, up)
    active = Gelu(widened)
    narrowed = MatMul(active, down)
    summed = Add(embedded, narrowed)
    normal = LayerNormalization(summed, gain, shift)
    again = Add(normal, embedded)
    flat = Flatten<axis = 2>(again)
    scores = Gemm<transB = 1>(flat, head, head_bias)
    weights = Softmax(scores)
    leading = Shape<end = 2>(ids)
    rest = Constant<value_ints = [-1]>()
    shape = Concat<axis = 0>(leading, rest)
    classes = Reshape(weights, shape)
}
"""
WEIGHTS = {
    "table": (100, 48),
    "up": (48, 96),
    "down": (96, 48),
    "gain": (48,),
    "shift": (48,),
    "head": (10, 48),
    "head_bias": (10,),
}

model, random = parser.parse_model(GRAPH), np.random.default_rng(0)
for name, shape in WEIGHTS.items():
    model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.2, shape).astype(np.float32), name))
for node in model.graph.node:
    node.name = node.output[0]
onnx.checker.check_model(model)
onnx.save(model, sys.argv[1])

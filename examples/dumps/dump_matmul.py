"""Dumps a product as an Ascend C sample does: raw inputs, and the raw output.

python examples/dumps/dump_matmul.py
tileproof judge matmul a.bin b.bin --actual c.bin --shape 48x200x72 --dtype fp16
"""

import numpy as np

a, b = (np.random.default_rng(0).normal(size=shape).astype(np.float16) for shape in ((48, 200), (200, 72)))
c = (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)
for name, tensor in {"a": a, "b": b, "c": c}.items():
    tensor.tofile(f"{name}.bin")

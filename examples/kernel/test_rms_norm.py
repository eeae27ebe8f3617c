"""A function with a signature of its own, an adapter for it, and a test.

pytest examples/kernel/test_rms_norm.py
tileproof run rms_norm --kernel examples/kernel/test_rms_norm.py:adapted
"""

import torch

import tileproof as tp


def launch_rms_norm(out, scratch, weight, x, epsilon):
    """It stands for a torch_npu custom operator, an Ascend C extension or a Triton launcher."""
    torch.mean(x.float().square(), -1, keepdim=True, out=scratch)
    out.copy_(x.float() * torch.rsqrt(scratch + epsilon) * weight.float())


@tp.adapter(dtypes=["fp16", "fp32"], shapes=[(None, None)])
def adapted(x, weight, out, eps):
    launch_rms_norm(out, tp.workspace((len(x), 1), "fp32"), weight, x, eps)


def test_rms_norm():
    tp.assert_kernel("rms_norm", adapted)

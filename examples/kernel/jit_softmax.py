"""PyPTO kernels as you would write them, with no word of the harness.

tileproof run softmax --kernel examples/kernel/jit_softmax.py:softmax_kernel
tileproof run softmax --kernel examples/kernel/jit_softmax.py:drops_the_tail    # fails, and says why
"""

import pypto

ROWS = 16


def softmax_of(rows):
    pypto.set_vec_tile_shapes(8, 128)
    weights = pypto.exp(rows - pypto.amax(rows, dim=-1, keepdim=True))
    return weights / pypto.sum(weights, dim=-1, keepdim=True)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, 128], pypto.DT_FP32), out: pypto.Tensor([pypto.DYNAMIC, 128], pypto.DT_FP32)
):
    count = x.shape[0]
    for step in pypto.loop((count + ROWS - 1) // ROWS):
        valid = [(count - step * ROWS).min(ROWS), 128]
        rows = pypto.view(x, [ROWS, 128], [step * ROWS, 0], valid_shape=valid)
        pypto.assemble(softmax_of(rows), [step * ROWS, 0], out)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def drops_the_tail(
    x: pypto.Tensor([pypto.DYNAMIC, 128], pypto.DT_FP32), out: pypto.Tensor([pypto.DYNAMIC, 128], pypto.DT_FP32)
):
    for step in pypto.loop(x.shape[0] // ROWS):
        pypto.assemble(softmax_of(pypto.view(x, [ROWS, 128], [step * ROWS, 0])), [step * ROWS, 0], out)

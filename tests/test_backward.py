"""Gradients, judged against autograd of the reference."""

import pytest
import torch
import torch.nn.functional as F

import tileproof as tp

pytestmark = pytest.mark.usefixtures("one_thread")


def layer_norm(x, weight, bias):
    wide = x.float() - x.float().mean(-1, keepdim=True)
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight.float() + bias.float()).to(x.dtype)


def layer_norm_backward(dy, x, weight, bias, lost=1):
    g, centred = dy.float() * weight.float(), x.float() - x.float().mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    normal = centred * scale
    dx = scale * (g - lost * g.mean(-1, keepdim=True) - normal * (g * normal).mean(-1, keepdim=True))
    return [each.to(x.dtype) for each in (dx, (dy.float() * normal).sum(0), dy.float().sum(0))]


def attention(q, k, v):
    return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()).to(q.dtype)


def flash_backward(dy, q, k, v, lost=1):
    """As FlashAttention computes it: the row term comes from the rounded output."""
    scale, dtype = q.shape[-1] ** -0.5, q.dtype
    dy, q, k, v = (each.float() for each in (dy, q, k, v))
    p = (q @ k.mT * scale).softmax(-1)
    output = (p.to(dtype).float() @ v).to(dtype).float()
    ds = (p * (dy @ v.mT - lost * (dy * output).sum(-1, keepdim=True))).to(dtype).float()
    return [each.to(dtype) for each in (ds @ k * scale, ds.mT @ q * scale, p.to(dtype).float().mT @ dy)]


def cross_entropy(logits, target):
    return logits.float().logsumexp(-1) - logits.float().gather(-1, target[:, None])[:, 0]


def cross_entropy_backward(dy, logits, target, lost=1):
    return ((logits.float().softmax(-1) - lost * F.one_hot(target, logits.shape[1])) * dy[:, None]).to(logits.dtype)


OPERATORS = {
    "layer_norm": (
        layer_norm,
        {"x": "rows width", "weight": "width", "bias": "width"},
        lambda x, w, b: F.layer_norm(x.float(), w.shape, w.float(), b.float()).to(x.dtype),
        layer_norm_backward,
        "37x100",
    ),
    "attention": (
        attention,
        {"q": "1 2 queries 64", "k": "1 2 keys 64", "v": "1 2 keys 64"},
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        flash_backward,
        "33x150",
    ),
    "cross_entropy": (
        cross_entropy,
        {"logits": "rows classes", "target": tp.indices("rows", below="classes", dtype="int64")},
        lambda logits, target: F.cross_entropy(logits.float(), target, reduction="none"),
        cross_entropy_backward,
        "37x100",
    ),
}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_gradients_pass_from_torch_and_by_hand_and_fail_with_a_term_left_out(name, dtype):
    reference, operands, from_torch, by_hand, shape = OPERATORS[name]
    spec, options = tp.operator(name, reference, operands), {"dtype": dtype, "shape": shape}
    assert tp.assert_kernel(spec, from_torch, backward=True, **options)[0].case_id.startswith(f"{name}_backward-")
    contiguous = tp.adapter(strided=False)
    assert tp.assert_kernel(spec, contiguous(from_torch), backward=by_hand, **options)
    with pytest.raises(AssertionError, match="elements are wrong"):
        tp.assert_kernel(spec, contiguous(from_torch), backward=lambda *given: by_hand(*given, lost=0), **options)


def test_the_row_term_of_attention_may_come_from_the_output_but_not_be_off_by_much():
    def gradients(dy, *operands):
        return torch.autograd.grad(attention(*(leaves := [x.detach().requires_grad_() for x in operands])), leaves, dy)

    torch.manual_seed(0)
    for keys, scale in ((1, 1), (3, 1), (200, 5), (200, 1)):
        given = [(scale * torch.randn(2, n, 64)).bfloat16() for n in (300, 300, keys, keys)]
        tp.assert_matches(gradients, *given, actual=flash_backward(*given))
    assert not tp.judge(gradients, *given, actual=flash_backward(*given, lost=0.97))


def test_an_autograd_function_and_a_separate_kernel_on_the_command_line(project):
    project.write(
        "mine.py",
        """
        import torch

        def gradient(dy, x):
            return (dy.float() * x.float().exp()).to(x.dtype)

        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x.exp()

            @staticmethod
            def backward(context, dy):
                return gradient(dy.abs(), *context.saved_tensors)
        """,
    )
    words = ("run", "exp", "--dtype", "fp32", "--shape", "5x7")
    printed = project.run(*words, "--kernel", "mine.py:Exp", "--backward", code=1)
    assert "FAILED exp_backward-Exp-fp32-5x7,5x7" in printed
    assert "FAILED" in project.run("replay", "exp_backward-Exp-fp32-5x7,5x7", code=1)
    assert "1 passed" in project.run(*words, "--backward-kernel", "mine.py:gradient")

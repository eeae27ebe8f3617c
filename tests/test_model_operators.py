"""The operators of language models, against references that others wrote, and their messages for bad calls."""

import ast
import runpy
import typing

import numpy as np
import pytest
import torch

import tileproof as tp


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def cann_bench(outside_data, level, name):
    return runpy.run_path(str(outside_data / "cann_bench" / level / name / "golden.py"))[name]


def functions_in(path):
    """Of a file whose imports need a card. Only its functions are defined."""
    module = ast.parse(path.read_text())
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    names = {**vars(typing), "torch": torch, "F": torch.nn.functional, "PAD_SLOT_ID": -1, "CaseConfig": None}
    exec(compile(module, str(path), "exec"), names)
    return names


def assert_agrees(found, wanted):
    for one, other in zip(*(each if isinstance(each, tuple) else (each,) for each in (found, wanted)), strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(np.asarray(one), np.asarray(other), rtol=1e-5, atol=1e-6)


def test_gating_agrees_with_cann_bench(outside_data):
    x, golden = floats(9, 60), cann_bench(outside_data, "level3", "moe_gating_top_k_softmax")
    assert_agrees(tp.reference("moe_gating_topk", x, k=4), golden(x, k=4)[:2])


@pytest.mark.parametrize(("group_score", "experts"), [("max", [0, 1]), ("top2", [3, 2])])
def test_groups_and_a_bias_decide_the_experts_but_not_their_weights(group_score, experts):
    scores, bias = torch.tensor([[0.9, 0.1, 0.7, 0.6]]), torch.tensor([0, 0, 0, 0.15])
    options = {"score": "sigmoid", "groups": 2, "group_score": group_score, "scale": 2}
    chosen = scores[:, experts]
    found = tp.reference("moe_gating_topk", scores.logit(), bias, k=2, **options)
    assert_agrees(found, (2 * chosen / chosen.sum(), np.array([experts])))


@pytest.mark.parametrize(("experts", "right"), [([1, 2], True), ([3, 1], True), ([1, 1], False), ([1, 0], False)])
def test_any_of_tied_experts_may_be_chosen_once(experts, right):
    x = torch.tensor([[1.0, 2, 2, 2]])
    assert tp.judge("moe_gating_topk", x, k=2, actual=(x.softmax(1)[:, 1:3], integers(experts))).passed is right


def test_unpermute_agrees_with_cann_bench(outside_data):
    permuted, rows, weights = floats(15, 7), floats(15).argsort().int(), floats(5, 3)
    golden = cann_bench(outside_data, "level3", "moe_finalize_routing")
    wanted = golden(permuted, rows, scales=weights, drop_pad_mode=2)
    assert_agrees(tp.reference("moe_unpermute", permuted, rows, weights), wanted)


def test_permute_agrees_with_torchs_stable_sort_and_unpermute_undoes_it():
    tokens, experts = floats(20, 7), floats(20, 5).topk(2).indices
    order = experts.flatten().sort(stable=True).indices
    permuted, rows = tp.reference("moe_permute", tokens, experts)
    assert_agrees((permuted, rows), (tokens.repeat_interleave(2, 0)[order], order.argsort()))
    assert_agrees(tp.reference("moe_unpermute", permuted, rows, torch.full((20, 2), 0.5)), tokens)


@pytest.mark.parametrize("activation", ["none", "silu"])
@pytest.mark.parametrize(("shape", "starts"), [((4, 2, 6), None), ((12, 6), integers(0, 1, 1, 3, 12))])
def test_causal_conv1d_agrees_with_sglang(outside_data, shape, starts, activation):
    golden = functions_in(outside_data / "sgl_kernel_npu/tests/test_conv1d_prefill.py")["reference_causal_conv1d"]
    x, weight, state, bias = floats(*shape), floats(4, 6), floats(4, 3, 6), floats(6)
    y, new_state, _ = golden(x, weight, state, starts, torch.arange(4), torch.ones(4), bias, activation == "silu")
    found = tp.reference("causal_conv1d", x, weight, state, bias, starts, activation=activation)
    assert_agrees(found, (y.reshape(shape), new_state))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weight", "label_smoothing"), [(None, 0), (floats(11).sigmoid(), 0.25)])
def test_cross_entropy_agrees_with_torch(reduction, weight, label_smoothing):
    operands = floats(5, 11), torch.tensor([0, 3, 10, 3, 7]), weight
    options = {"reduction": reduction, "ignore_index": 3, "label_smoothing": label_smoothing}
    wanted = torch.nn.functional.cross_entropy(*operands, **options)
    assert_agrees(tp.reference("cross_entropy", *operands, **options), wanted.reshape(-1))


def test_kv_cache_write_agrees_with_torchs_index_copy_and_skips_padding():
    new, caches = (floats(3, 2, 5), floats(3, 2, 6)), (floats(2, 4, 2, 5), floats(2, 4, 2, 6))
    wanted = tuple(
        cache.flatten(0, 1).index_copy(0, torch.tensor([6, 1]), rows[::2]).reshape(cache.shape)
        for rows, cache in zip(new, caches, strict=True)
    )
    assert_agrees(tp.reference("kv_cache_write", *new, *caches, integers(6, -1, 1)), wanted)


X, KEY, CACHE, STATE = floats(2, 6), floats(2, 1, 3), floats(2, 4, 1, 3), floats(2, 1, 6)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "cause"),
    [
        ("moe_gating_topk", (X[0],), {}, r"x has shape \(6,\), but must be \(tokens, experts\)"),
        ("moe_gating_topk", (X, X), {}, "bias has shape"),
        ("moe_gating_topk", (X,), {"groups": 4}, "groups is 4, but .* 6 experts"),
        ("moe_gating_topk", (X,), {"k_groups": 2}, "k_groups is 2"),
        ("moe_gating_topk", (X,), {"groups": 6, "group_score": "top2"}, "group_score is top2"),
        ("moe_gating_topk", (X,), {"groups": 2, "k": 4}, "k is 4, but must be from 1 to 3"),
        ("moe_permute", (KEY, integers([0], [1])), {}, "tokens has shape"),
        ("moe_permute", (X, integers(0, 1)), {}, r"experts has shape \(2,\), but must be \(2, k\)"),
        ("moe_permute", (X, integers([0], [-1])), {}, "experts holds -1"),
        ("moe_unpermute", (X, integers(0)), {}, "rows has shape"),
        ("moe_unpermute", (X, integers(0, 0)), {}, "rows lacks 1"),
        ("moe_unpermute", (X, integers(0, 1), X), {}, "weights has shape .* 2 elements"),
        ("causal_conv1d", (X, X, STATE), {}, "x has shape .* if starts is given"),
        ("causal_conv1d", (STATE, X[:1], STATE), {}, "weight has shape .* at least 2 taps"),
        ("causal_conv1d", (STATE, X, STATE[:1]), {}, r"state has shape .* \(2, 1, 6\)"),
        ("causal_conv1d", (STATE, X, STATE, X), {}, "bias has shape"),
        ("causal_conv1d", (X, X, STATE, None, integers(0, 1, 3)), {}, "starts runs from 0 to 3, .* 2 tokens"),
        ("causal_conv1d", (X, X, STATE, None, integers(0, 3, 2)), {}, "starts falls from 3 to 2"),
        ("cross_entropy", (KEY, integers(0, 1)), {}, "logits has shape"),
        ("cross_entropy", (X, integers(0)), {}, "target has shape"),
        ("cross_entropy", (X, integers(0, -1)), {}, "target holds -1, .* ignore_index, -100"),
        ("cross_entropy", (X, integers(0, 1), X), {}, "weight has shape"),
        ("cross_entropy", (X, integers(0, 1)), {"label_smoothing": 1}, "label_smoothing is 1"),
        ("kv_cache_write", (KEY, KEY[:1], CACHE, CACHE, integers(0, 1)), {}, "value has shape"),
        ("kv_cache_write", (KEY, KEY, CACHE[0], CACHE, integers(0, 1)), {}, "key_cache has shape"),
        ("kv_cache_write", (KEY, KEY, CACHE, CACHE[:1], integers(0, 1)), {}, "value_cache has shape"),
        ("kv_cache_write", (KEY, KEY, CACHE, CACHE, integers(0)), {}, "slots has shape"),
        ("kv_cache_write", (KEY, KEY, CACHE, CACHE, integers(0, 8)), {}, "slots holds 8, .* from 0 to 7, or -1"),
        ("kv_cache_write", (KEY, KEY, CACHE, CACHE, integers(5, 5)), {}, "slots holds 5 more than once"),
    ],
)
def test_a_bad_call_names_the_operand(operator, operands, attributes, cause):
    with pytest.raises(tp.BadInput, match=f"{operator}: {cause}"):
        tp.reference(operator, *operands, **attributes)

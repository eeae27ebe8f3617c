"""Kernels whose loops are written out, and the operators that need them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tileproof as tp
from outside import cann_bench, sgl_function
from support import case_of, program_of, simulated_verdict
from tileproof import tl
from tileproof.scalars.tensors import to_torch
from tileproof.targets.pypto.target import PYPTO


@pytest.mark.parametrize("causal", [False, True])
def test_attention_needs_the_same_memory_for_any_number_of_keys(causal):
    def plan(keys):
        program = program_of(
            case_of("attention", tp.BF16, (2, 512, 128), (2, keys, 128), (2, keys, 128), causal=causal)
        )
        return [place for place in PYPTO.memory_plan(program) if place.location != "input"]

    assert plan(1024) == plan(32_768)
    assert {"L0A", "L0B", "L0C", "L1", "UB", "state"} <= {place.location for place in plan(1024)}


def test_buffers_that_overlap_give_wrong_numbers():
    case = case_of("softmax", tp.FP32, (9, 40))
    program = program_of(case)
    (stage,) = program.stages
    shared = replace(stage, places=tuple(range(len(place)) for place in stage.places))
    assert simulated_verdict(case, program).passed
    assert not simulated_verdict(case, replace(program, stages=(shared,))).passed


def run(kernel, *inputs):
    operands = [tp.Operand(f"x{at}", dtypes=(tp.dtype(x.dtype),) if at else None) for at, x in enumerate(inputs)]
    return tp.execute(
        tp.Spec(name="mine", operands=operands, reference=abs, samples=list, kernel=kernel), *inputs, backend="sim"
    )


def test_an_offset_from_a_table_is_checked():
    def gather(x, table):
        out = tl.empty(x.shape, x.dtype)
        for row in tl.blocks(x.shape[0], 1):
            tl.write(out, row, 4, tl.read(x, tl.Span(tl.entry(table, row.start), 1, 1), 4))
        return out

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(run(gather, x, np.array([2, 0, 0], np.int32)), x[[2, 0, 0]])
    with pytest.raises(tp.KernelError, match=r"out of bounds.* positions 3 to 3 on axis 0 of x0"):
        run(gather, x, np.array([2, 3, 0], np.int32))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda x, out, rows: tl.write(out, rows, 4, tl.read(x, rows, 3)),
            "the tile is fp32 2x3, but its place is fp32 2x4",
        ),
        (lambda x, out, rows: tl.write(x, rows, 4, tl.read(x, rows, 4)), "only to a tensor from tl.empty"),
        (lambda x, out, rows: tl.dot(tl.read(x, rows, 4), tl.read(x, rows, 4)), "dot needs tiles of MxK and KxN"),
        (lambda x, out, rows: bool(rows.start), "can't branch"),
        (
            lambda x, out, rows: tl.fold(lambda _, a: [tl.sum(a)], [tl.full(0, rows, 4)], tl.blocks(4, 2)),
            "returns a tile of fp32 2x1",
        ),
        (lambda x, out, rows: "stop", "leaves a tl.loop or tl.blocks early"),
    ],
)
def test_mistakes_in_a_kernel_are_named(body, message):
    def kernel(x):
        out = tl.empty(x.shape, x.dtype)
        for rows in tl.blocks(4, 2):
            if body(x, out, rows) == "stop":
                break
        return out

    with pytest.raises(tp.BadInput, match=message):
        run(kernel, np.ones((4, 4), np.float32))


PAGED = (2, 4, 8), (5, 4, 2, 8), (5, 4, 2, 8), (2, 2), (2,)


@pytest.mark.parametrize(
    ("operator", "shapes", "at", "values", "message"),
    [
        ("paged_attention", PAGED, 4, [9, 1], "lengths holds 9, but a length must be from 0 to 8"),
        ("paged_attention", PAGED, 3, [[0, 5], [1, -1]], "block_table names the block 5"),
        ("paged_attention", PAGED, 3, [[0, 1]], r"block_table has shape \(1, 2\)"),
        ("grouped_matmul", ((6, 4), (2, 4, 3), (2,)), 2, [4, 5], "group_list ends in .* the 6 rows of x"),
    ],
)
def test_tables_that_contradict_the_sizes_are_named(operator, shapes, at, values, message):
    inputs = case_of(operator, tp.FP32, *shapes).generate_inputs()
    inputs[at] = np.array(values, np.int32)
    with pytest.raises(tp.BadInput, match=message):
        tp.reference(operator, *inputs)


def test_attention_agrees_with_torchs_grouped_heads():
    q, k, v = map(to_torch, case_of("attention", tp.FP32, (2, 6, 9, 8), (2, 2, 11, 8), (2, 2, 11, 4)).generate_inputs())
    tp.assert_matches(
        "attention",
        q,
        k,
        v,
        causal=True,
        actual=torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    )


def test_a_kernel_that_takes_its_output_is_not_given_the_mask_in_its_place():
    def kernel(q, k, v, out):
        out.copy_(torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=q.ndim > 2))

    spec = replace(tp.with_kernel("attention", kernel), stress=False)
    assert {each.status for each in tp.assert_kernel(spec, kernel, dtype="fp32")} == {"passed"}


def tensors(operator, *shapes):
    return [to_torch(x) for x in case_of(operator, tp.FP32, *shapes).generate_inputs()]


def test_the_references_agree_with_those_of_others(outside_data):
    q, keys, values, table, lengths = given = tensors(
        "paged_attention", (3, 4, 8), (9, 4, 2, 8), (9, 4, 2, 6), (3, 3), (3,)
    )
    golden = sgl_function(outside_data, "test_decode_attention.py", "decode_gqa_golden")
    tp.assert_matches(
        "paged_attention",
        *given,
        scale=0.25,
        actual=golden(q.clone(), keys, values, [1] * 3, lengths.tolist(), table, 0.25),
    )

    x, weight, ends = given = tensors("grouped_matmul", (20, 8), (4, 8, 5), (4,))
    parts = cann_bench(outside_data, 3, "grouped_matmul")(x, weight, group_list=ends.tolist())
    tp.assert_matches("grouped_matmul", *given, actual=torch.cat(parts))

    *sequences, state = given = tensors(
        "gated_delta_rule", *[(2, 9, 3, 8)] * 2, (2, 9, 3, 5), *[(2, 9, 3)] * 2, (2, 3, 5, 8)
    )
    chunked = sgl_function(
        outside_data, "../sgl_kernel_npu/fla/chunk.py", "chunk_gated_delta_rule_native", "inv_tril_inplace"
    )
    out, final = chunked(*sequences, chunk_size=4, initial_state=state.mT, output_final_state=True)
    tp.assert_matches("gated_delta_rule", *given, actual=(out, final.mT))

"""Stress cases, suites made from a test's inputs, structured inputs, races and batch invariance."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import tileproof as tp
from tileproof.readers.entry import Origin
from tileproof.readers.reading import entries_of
from tileproof.run.context import open_context
from tileproof.run.one_case import run_case
from tileproof.settings import CaseOptions, Settings
from tileproof.spec.sizes import FreeSizes
from tileproof.stress.cost import CostModel
from tileproof.stress.survey import Survey

pytestmark = pytest.mark.usefixtures("one_thread")


def entries(spec, **options):
    return list(entries_of(Origin(spec.name, None, CaseOptions(**options), spec)).values())


def first_failure(spec, suite="smoke", **settings):
    """Stops there, and tests no cause, since each failing verdict is slow."""
    context = open_context(Settings(backend="torch", device="cpu", **settings))
    vars(context)["criteria"] = replace(context.criteria, tests_causes=False)
    results = (run_case(entry, context) for entry in entries(spec, suite=suite))
    return next((result for result in results if result.status != "passed"), None)


def rms(x, weight, eps=1e-6):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(x.dtype)


def rms_inputs():
    torch.manual_seed(0)
    return torch.randn(8, 64).bfloat16(), torch.ones(64).bfloat16()


def packed(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(1) == 1 else x


@pytest.mark.parametrize(
    ("wrong", "case"),
    [
        (lambda x, w: rms(x, w) * (len(x) <= 65_535), "-70001x"),
        (lambda x, w: rms(x, w) * (x.shape[1] != 8193), "x8193,"),
        (lambda x, w: rms(packed(x), w), "-sliced"),
        (lambda x, w: rms(x.mT.reshape(x.shape) if x.stride(0) == 1 else x, w), "-transposed"),
        (lambda x, w: rms(x, w, 0), "zero_rows"),
        (lambda x, w: rms(x, w, 1.2e-6), "tiny_rows"),
        (lambda x, w: rms(x, w[0]), "spread"),
    ],
)
def test_the_smoke_suite_of_two_examples_finds_what_they_hide(wrong, case):
    assert tp.judge(rms, *rms_inputs(), actual=wrong(*rms_inputs())).passed
    assert case in first_failure(tp.operator("rms", rms, inputs=rms_inputs(), kernel=wrong)).case_id


def test_a_right_kernel_passes_and_is_told_what_was_inferred(capsys):
    results = tp.assert_kernel(
        rms, lambda x, w: torch.rms_norm(x.float(), w.shape, w.float(), 1e-6).to(x.dtype), inputs=rms_inputs()
    )
    assert len(results) > 25
    assert "these sizes vary: x.0, x.1 = weight.0" in capsys.readouterr().out


def test_built_in_operators_get_stress_cases_too():
    def masked_start(x):
        return x.log_softmax(-1).masked_fill((x[..., :128] == -math.inf).all(-1, keepdim=True), math.nan)

    spec = replace(tp.with_kernel("log_softmax", masked_start), dtypes=[tp.FP32])
    assert "masked_blocks" in first_failure(spec).case_id


def test_axes_that_are_multiples_go_together_and_fixed_ones_stay():
    def gated(x, weight, positions, table):
        return x[:, : len(weight)] * x[:, len(weight) :] * weight + table[positions]

    inputs = torch.randn(6, 32), torch.randn(16), torch.randint(50, (6,)), torch.randn(50, 16)
    assert "x.0 = positions.0, x.1/2 = weight.0 = table.1, table.0" in tp.operator("gated", gated, inputs=inputs).remark
    spec = tp.operator("gated", gated, inputs=inputs, fixed=["weight"])
    assert {entry.case.call.inputs[0].shape[1] for entry in entries(spec)} == {32}
    with pytest.raises(tp.BadInput, match=r"fixed names 'y', but the axes are x\.0"):
        tp.operator("gated", gated, inputs=inputs, fixed=["y"])


def test_a_function_of_sizes_is_narrowed_by_what_it_refuses():
    def inputs(rows=4, width=64):
        if width > 256:
            raise ValueError("too wide")
        return torch.randn(rows, width), torch.rand(width), 1e-5

    found = entries(tp.operator("rms", rms, inputs=inputs, sizes={"rows": [4, 9]}))
    assert {entry.case.call.inputs[0].shape[0] for entry in found} == {4, 9}
    assert 64 < max(entry.case.call.inputs[0].shape[1] for entry in found) <= 256
    assert re.search(r"does not take their sizes \(\d+\)", found[0].remark)


def test_an_input_that_the_reference_writes_is_judged():
    def store(cache, new):
        cache[: len(new)] = new

    def inputs(rows=3, width=8):
        return torch.randn(rows + 2, width), torch.randn(rows, width)

    assert not first_failure(tp.operator("store", store, inputs=inputs, kernel=store))
    assert first_failure(tp.operator("store", store, inputs=inputs, kernel=lambda cache, new: None)).status == "failed"


def test_marks_that_the_reference_looks_for_and_empty_groups_are_tried():
    def inputs(width=4):
        return torch.randn(9, width), torch.randint(5, (9,)), torch.tensor([0, 2, 6, 9])

    def sums(x, ids, ends):
        return torch.stack([part.sum(0) for part in (x * (ids >= 0)[:, None]).tensor_split(ends[1:-1].tolist())])

    def failure(kernel):
        return first_failure(tp.operator("sums", sums, inputs=inputs, kernel=kernel)).case_id

    assert "marked" in failure(lambda x, ids, ends: sums(x, ids.abs(), ends))
    assert "empty_group" in failure(lambda x, ids, ends: sums(x, ids, ends) / (ends.diff() > 0)[:, None])


def test_the_cost_of_attention_is_known_to_be_quadratic():
    spec = tp.operator("scores", lambda q, k: (q @ k.T).softmax(-1) @ k, {"q": "s d", "k": "s d"}, dtypes=["fp32"])
    case = next(entry.case for entry in entries(spec))
    cost = CostModel(FreeSizes(case), Survey(case), {"s": 1, "d": 1})
    assert cost({"s": 8192, "d": 3}).elements == pytest.approx(8192**2, rel=0.01)


STRUCTURED = {
    "x": "tokens width",
    "lengths": tp.inputs.lengths("batch", up_to="pages*4"),
    "starts": tp.inputs.offsets("batch+1", of="lengths"),
    "groups": tp.inputs.groups("batch", total="tokens"),
    "ends": tp.inputs.offsets("batch+1", total="tokens"),
    "table": tp.inputs.block_table("batch pages", blocks="blocks", lengths="lengths", block_size=4, pad=-1),
    "cache": "blocks 4",
    "slots": tp.inputs.slots("tokens", below="blocks*4"),
    "routes": tp.inputs.routing("tokens 2", experts="width"),
    "mask": tp.inputs.mask("tokens width"),
    "scale": tp.inputs.derived("tokens", lambda x: x.abs().amax(-1) / 127),
}


def test_structured_inputs_are_valid_at_every_size():
    spec = tp.operator("structured", lambda x, *others: x.relu(), STRUCTURED, dtypes=["fp32"])
    found, has_empty_groups = entries(spec), False
    for case in (entry.case for entry in found):
        x, lengths, starts, groups, ends, table, cache, slots, routes, mask, scale = case.generate_inputs()
        assert np.array_equal(np.diff(starts), lengths) and starts[0] == 0
        assert groups.sum() == ends[-1] == len(x) and min(groups.min(), np.diff(ends).min()) >= 0
        assert np.array_equal((table >= 0).sum(1), -(-lengths // 4)) and table.max() < len(cache)
        for used in (table[table >= 0], slots[slots >= 0]):
            assert len(set(used)) == len(used)
        assert slots.max() < cache.size and (len(slots) < 2 or slots.min() == -1)
        assert (routes[:, 0] != routes[:, 1]).all() and routes.max() < x.shape[1] and mask.any(1).all()
        np.testing.assert_array_equal(scale, np.abs(x).max(-1) / np.float32(127))
        has_empty_groups |= (groups == 0).any()
    assert len(found) > 40 and has_empty_groups


def test_packed_inputs_reach_the_kernel_packed_and_the_reference_plain():
    def kernel(codes, weight):
        low_first = torch.stack([(codes << 28 - 4 * at) >> 28 for at in range(8)], -1).flatten(1)
        return low_first * weight.permute(1, 2, 0, 3).reshape(32, 16)[:20]

    operands = {"codes": tp.inputs.int4("20 16"), "weight": tp.inputs.nz("20 16")}
    tp.assert_kernel(tp.operator("packed", lambda codes, weight: codes * weight, operands, dtypes=["fp32"]), kernel)


def test_a_declaration_that_contradicts_the_reference_names_the_operand():
    spec = tp.operator("biased", lambda x, bias: (x + bias).relu(), {"x": "rows width", "bias": "rows"})
    with pytest.raises(
        tp.BadInput, match=r"bias is declared as \[rows\], but the reference takes \[width\].* of 37x100"
    ):
        entries(spec)


def test_a_reference_that_refuses_odd_sizes_narrows_the_suite():
    found = entries(
        tp.operator("pairs", lambda x: x.unflatten(1, (-1, 2)).sum(-1), {"x": "rows width"}, dtypes=["fp32"])
    )
    assert all(entry.case.call.inputs[0].shape[1] % 2 == 0 for entry in found)
    assert "does not take their sizes" in found[0].remark


def test_an_output_that_is_the_input():
    def flipped(x, out):
        out[0] = 0
        torch.neg(x, out=out)

    assert tp.assert_kernel("neg", flipped, dtype="fp32", shape=(5, 7))
    with pytest.raises(AssertionError, match=r"1 of .*\n\nFAILED neg-flipped-fp32-5x7-aliased"):
        tp.assert_kernel("neg", tp.adapter(aliases=True)(flipped), dtype="fp32", shape=(5, 7))


def test_a_fault_in_one_launch_of_five_on_one_case_is_caught_and_a_right_variation_is_not():
    def racing(error):
        launches = itertools.count(1)
        return lambda x: (
            x.exp() * (1 + error if x.shape == (37, 100) and x.is_contiguous() and next(launches) == 5 else 1)
        )

    def failure(error):
        return first_failure(
            replace(
                tp.with_kernel("exp", racing(error)),
                dtypes=[tp.FP32],
                stress=False,
                samples=lambda _: [tp.sample((37, 100), smoke=True)],
            )
        )

    assert "launch 5 is wrong, though those before it were right" in failure(0.01).detail
    assert failure(2**-23) is None


def test_batch_invariance():
    def split_when_few(x):
        return x.flip(-1).cumsum(-1)[:, -1] * 1 if len(x) > 2 else sum(x.T)

    options = {"dtype": "fp32", "shape": (16, 300), "attr": {"axis": 1}}
    assert tp.assert_kernel("reduce_sum", split_when_few, **options)
    assert tp.assert_kernel("reduce_sum", lambda x: sum(x.T), batch_invariant=True, **options)
    with pytest.raises(AssertionError, match="row 15 of 16 has other bits when it runs alone"):
        tp.assert_kernel("reduce_sum", split_when_few, batch_invariant=True, **options)


def test_a_huge_case_passes_2_to_the_31_and_says_what_memory_it_needs(monkeypatch):
    def wraps(x):
        return x.neg().flatten()[torch.arange(x.numel()) % 2**21].view(x.shape)

    context = open_context(Settings(backend="torch", device="cpu"))
    right, wrong = (
        entries(replace(tp.with_kernel("neg", each), dtypes=[tp.FP16]), suite="huge")[-1]
        for each in (lambda x: -x, wraps)
    )
    assert wrong.copies * wrong.case.largest_tensor > 2**31 and "huge" in wrong.id
    assert run_case(replace(right, copies=3), context).status == "passed"
    assert re.match(r"in rows [\d,]+ to [\d,]+ of", run_case(replace(wrong, copies=3), context).detail)
    monkeypatch.setattr("tileproof.run.one_case.host_memory", lambda: 2**33)
    assert run_case(wrong, context).reason == "it needs about 24 GiB of memory, and this host has 8 GiB"


def test_a_failure_is_isolated_reported_replayed_and_shrunk(project):
    project.write(
        "test_mine.py",
        """
        import os, torch, tileproof as tp

        INPUTS = torch.randn(8, 50).T, torch.randint(50, (40,)), 0.5

        def reference(table, ids, scale):
            return table[ids] * scale

        def kernel(table, ids, scale):
            if len(ids) > 70_000:
                os.abort()
            return table[ids % 1000] * scale

        def test_wrong():
            tp.assert_kernel(reference, kernel, inputs=INPUTS, fixed="table.1")

        def test_right():
            tp.assert_kernel(reference, reference, inputs=INPUTS, fixed="table")
        """,
    )
    printed = project.pytest("test_mine.py", code=1)
    assert "1 failed, 1 passed" in printed and "table.1 stays 8, since it is fixed" in printed
    (page,) = project.root.glob("reports/.assert_kernel/*/2*/report.html")
    assert "crashed" in set(tp.load_results(page.parent.parent).status)
    words = re.search(r"replay: tileproof (replay .*)", printed)[1].replace("'", "").split()
    assert re.search(r"fails are 10[0-2]\dx8,\d\d?$", project.run(*words, "--shrink", code=1).strip())

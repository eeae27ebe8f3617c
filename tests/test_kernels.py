"""Tiling, the memory plan and the simulator."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st

import tileproof as tp
from support import case_of, program_of, simulated_verdict, verdict_on
from tileproof import tl
from tileproof.implementations.registry import prepare
from tileproof.kernel.program import Reduce
from tileproof.kernel.soc import SOCS, find_soc
from tileproof.targets.pypto.memory import plan_memory

TILED = tp.suites.TILED


def with_stage(program, stage):
    return replace(program, stages=(stage,))


def test_a_dropped_tail_fails():
    case = case_of("add", tp.FP32, (37, 100), (37, 100), **TILED)
    program = program_of(case)
    verdict = simulated_verdict(case, with_stage(program, replace(program.stages[0], trips=(2, 2))))
    assert simulated_verdict(case).passed and not verdict.passed
    assert "500 of 3,700 elements were never written, within [32:37, 0:100]" in verdict.diagnosis


@pytest.mark.parametrize("pad", [0, np.nan])
def test_a_wrongly_padded_max_fails(pad):
    case = case_of("softmax", tp.FP16, (37, 100), data=tp.data.NEGATIVE, **TILED)
    program = program_of(case)
    stage = program.stages[0].rewrite(
        lambda node: replace(node, pad=pad) if isinstance(node, Reduce) and node.reduction.name == "max" else node
    )
    assert simulated_verdict(case).passed and not simulated_verdict(case, with_stage(program, stage)).passed


@pytest.mark.parametrize(("kind", "value"), [(tp.FP32, np.nan), (tp.UINT8, 0x5A), (tp.UINT8, 0xA5), (tp.INT32, 0)])
def test_an_unwritten_output_fails_even_where_the_poison_is_the_answer(kind, value):
    case = case_of("cast", kind, (4, 8), to=kind, data=tp.data.between(value, value))
    verdict = simulated_verdict(case, replace(program_of(case), stages=()))
    assert simulated_verdict(case).passed and "32 of 32 elements were never written" in verdict.diagnosis


def test_a_store_out_of_bounds_is_caught():
    case = case_of("exp", tp.FP32, (37, 100))
    program = program_of(case)
    stage = program.stages[0]
    store = replace(stage.stores[0], window=replace(stage.stores[0].window, offset=(0, 1)))
    verdict = simulated_verdict(case, with_stage(program, replace(stage, stores=(store,))))
    assert not verdict.passed and "positions 1 to 100 on axis 1 of out" in verdict.diagnosis


def test_sums_are_carried_in_tile_order():
    x = np.zeros((1, 32), np.float32)
    x[0, [0, 16, 24]] = 2**24, 1, 1
    assert [tp.execute("reduce_sum", x, axis=1, tile=(1, width)).item() for width in (8, 16)] == [2**24, 2**24 + 2]


sizes = st.integers(1, 12)


@given(st.data(), st.lists(st.integers(0, 7), max_size=6).map(tuple), st.sampled_from(tp.FLOATS))
def test_any_tiling_gives_a_right_result(data, shape, kind):
    operator = data.draw(st.sampled_from(["add", "softmax", "reduce_sum", "pad"]))
    tiling = {key: data.draw(st.none() | st.lists(sizes, min_size=1, max_size=3)) for key in ("view", "tile")}
    if operator == "add":
        other = tuple(data.draw(st.sampled_from([1, size])) for size in shape)
        case = case_of(operator, kind, other[data.draw(st.integers(0, 2)) :], shape, **tiling)
    elif operator == "pad":
        mode = data.draw(st.sampled_from(["constant", "reflect", "symmetric", "edge"] if all(shape) else ["constant"]))
        pads = [(data.draw(st.integers(-max(size - 1, 0), 2)), data.draw(st.integers(0, 2))) for size in shape]
        case = case_of(operator, kind, shape, pads=pads, mode=mode, value=1.5, **tiling)
    else:
        axis = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
        case = case_of(operator, kind, shape, axis=axis, **tiling)
    assert simulated_verdict(case).passed


def test_a_tile_that_does_not_fit_is_refused_with_the_figures():
    case = case_of("add", tp.FP32, (512, 512), (512, 512), tile=(100, 256))
    with pytest.raises(tp.TilingError, match=r"UB on 910B.*204,800 bytes.*196,608.*map\.b_view"):
        program_of(case)
    assert program_of(case, SOCS["950"]).stages[0].tile == (100, 256)
    with pytest.raises(tp.TilingError, match=r"L0C on 910B.*262,144.*131,072"):
        program_of(case_of("matmul", tp.FP16, (512, 512), (512, 512), tile=(256, 64, 256)))


@pytest.mark.parametrize(("operator", "most_rows"), [("gelu", 64), ("softmax", 96)])
def test_the_memory_check_agrees_with_pyptos_compiler(pypto_cpu, monkeypatch, operator, most_rows):
    """gelu's live buffers overflow UB, and PyPTO spills them. softmax's broadcast maximum takes a whole tile."""
    fits, overflows = (case_of(operator, tp.FP32, (rows, 256), tile=(rows, 256)) for rows in (most_rows, most_rows + 1))
    assert verdict_on(fits, prepare(fits.call, fits.tiling, pypto_cpu))
    with pytest.raises(tp.TilingError, match="does not fit UB"):
        program_of(overflows)
    for module in ("targets.pypto.tiling", "targets.pypto.limits"):
        monkeypatch.setattr(f"tileproof.{module}.check_fits", lambda stage, soc: None)
    with pytest.raises(tp.KernelError, match="exceeds MEM_UB"):
        verdict_on(overflows, prepare(overflows.call, overflows.tiling, pypto_cpu))


def test_the_plan_clips_tiles_and_reuses_dead_buffers():
    plan = plan_memory(program_of(case_of("softmax", tp.FP16, (8, 64), tile=(999, 9984))))
    on_chip = [place for place in plan if place.location == "UB"]
    assert [place.location for place in plan[:2]] == ["input", "output"]
    assert {place.shape for place in on_chip} == {(8, 64), (8, 1)}
    assert max(place.end for place in on_chip) < sum(place.size for place in on_chip) / 2


@pytest.mark.parametrize("soc", SOCS.values(), ids=SOCS)
def test_automatic_tiles_keep_pyptos_rules(soc):
    for shape, axis in itertools.product([(4096, 4096), (3, 10**6), (10**6, 3), (64, 64, 64, 64)], (0, -1)):
        stage = program_of(case_of("softmax", tp.FP16, shape, axis=axis), soc).stages[0]
        assert stage.tile[-1] * 2 % 32 == 0 and stage.tile[-2] <= 255 and np.prod(stage.tile) * 4 <= 65536
        assert stage.view[axis] == shape[axis]


def test_card_names():
    names = ("Ascend910B3", "Ascend910_9382", "Ascend950PR_9579", "910b")
    assert [find_soc(name).name for name in names] == ["910B", "910B", "950", "910B"]
    with pytest.raises(tp.BadInput):
        find_soc("Ascend310P3")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x + x.to(tp.FP16), "tiles of one type"),
        (lambda x: tl.sum(x), "needs the `rows` schedule"),
        (lambda x: x if x else x + 1, "can't branch"),
    ],
)
def test_a_bad_body_says_why(body, message):
    with pytest.raises(tp.BadInput, match=message):
        tp.execute(tp.elementwise("bad", body=body, reference=lambda x: x), np.ones(3, np.float32))

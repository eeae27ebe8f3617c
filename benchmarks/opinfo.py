"""Judges torch's own CPU operators, on their OpInfo samples, with each operator as its own reference.

    python benchmarks/opinfo.py [--samples N] [OPERATOR...]

It needs the `bench` extra. It exits with 1 if a failure has no entry in EXPLAINED, or an entry no failure.
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache

# torch's results that are not what its own formula gives in fp64, each with the cause.
_POSITIONS = "its bf16 kernel computes positions in bf16, so it reads or counts in a neighbouring cell"
_SIGNS = "an eigenvector's sign is free, and fp32 and fp64 choose differently"
EXPLAINED = {
    "arange": "its bf16 kernel rounds each vector's first value to bf16 before it adds the steps",
    "matrix_exp": "its bf16 kernel gives NaN or inf where the result is finite",
    **dict.fromkeys(("histc", "grid_sampler_2d", "grid_sampler_3d"), _POSITIONS),
    **dict.fromkeys(("linalg.eig", "linalg.eigh"), _SIGNS),
}
# The one cause that a verdict can confirm: torch's bf16 kernel rounds between its steps, where a fused kernel need not.
ROUNDS_MORE = "passes with 16-bit steps"


@cache
def operators():
    """Returns those that give the same values at each call. The `empty` family returns unset memory."""
    from torch.testing._internal.common_methods_invocations import op_db

    def is_random(op):
        wrapped = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
        return (wrapped and "attention" not in op.name) or op.has_nondeterministic_output or "empty" in op.name

    return {op.full_name: op for op in op_db if not is_random(op)}


def judge_operator(name, most):
    """Returns the count of each outcome, and a description of the first of each that is not a pass."""
    import torch

    import tileproof as tp

    op, counts, firsts = operators()[name], Counter(), {}
    for dtype in (each for each in (torch.float32, torch.bfloat16) if each in op.supported_dtypes("cpu")):
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 400))
        for sample in samples[:: max(-(-len(samples) // most), 1)]:
            if sample.kwargs.get("dropout_p"):
                continue
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            is_dense = getattr(sample.input, "layout", torch.strided) is torch.strided
            copies = copy.deepcopy((args, kwargs)) if is_dense else (args, kwargs)
            try:
                actual = op.op(*copies[0], **copies[1])
            except Exception:  # Then there is nothing to judge.
                continue
            try:
                verdict = tp.judge(op.op, *args, actual=actual, **kwargs)
                status, text = verdict.status, str(verdict)
                if status == "failed" and tp.judge(op.op, *args, actual=actual, accept="16-bit-steps", **kwargs):
                    status = ROUNDS_MORE
            except tp.BadInput as refusal:
                status, text = "refused", str(refusal)
            counts[status] += 1
            firsts.setdefault(status, f"{dtype}, {sample.summary()}: {text}")
    return counts, firsts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--samples", type=int, default=12, help="for each operator and type, evenly spread")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    names, samples, outcomes, surprises = options.operators or list(operators()), Counter(), Counter(), 0
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        for name, (counts, firsts) in zip(
            names, pool.map(judge_operator, names, itertools.repeat(options.samples)), strict=True
        ):
            if not counts:
                continue
            samples.update(counts)
            outcome = next(
                (each for each in ("refused", "failed", ROUNDS_MORE, "passed") if counts[each]), "inconclusive"
            )
            outcomes[outcome] += 1
            surprises += bool(counts["failed"]) != (name in EXPLAINED)
            if name in EXPLAINED:
                print(f"{name}, {dict(counts)}: {EXPLAINED[name]}", flush=True)
            if counts[ROUNDS_MORE]:
                print(f"{name} {ROUNDS_MORE} on {counts[ROUNDS_MORE]} of {counts.total()} samples", flush=True)
            for status in firsts.keys() - {"passed", ROUNDS_MORE, *["failed"] * (name in EXPLAINED)}:
                print(f"{status.upper()} {name}, {dict(counts)}, {firsts[status]}", flush=True)
    judged = outcomes["passed"] + outcomes["failed"] + outcomes[ROUNDS_MORE]
    print(f"\n{judged} of {outcomes.total()} operators get a verdict on every sample: {dict(outcomes)}")
    print(f"Samples: {dict(samples)}")
    return int(bool(surprises))


if __name__ == "__main__":
    raise SystemExit(main())

"""Prints docs/accuracy.md's tables: wrong kernels passed and right kernels failed, for each standard.

    python benchmarks/verdicts.py [--cases N] [--seed N] [--no-fused] [--models | OPERATOR...]

It exits with 1 if tileproof's own verdict is ever wrong.
"""

import argparse
import itertools
import multiprocessing
import os
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import fused_verdicts
import tileproof as tp
from right_kernels import right_kernels
from tileproof.golden.compute import compute_golden, joined
from tileproof.implementations.torch_form import torch_on_the_cpu
from tileproof.kernel.soc import DEFAULT_SOC
from tileproof.run.launching import launch
from tileproof.run.mutation.campaign import mutate
from tileproof.spec.case import make_case
from tileproof.spec.loading import catalogue
from tileproof.stress.random_cases import random_cases
from tileproof.verdict.standards import STANDARDS
from tileproof.verdict.verdict import OUR_STANDARD, Criteria, judge_launch

TRACED = "tileproof, traced in place of written"
WITH_TRACED = ("matmul", "reduce_sum", "softmax")
# A case of these takes far longer, so they run apart.
OF_MODELS = [
    "attention",
    "paged_attention",
    "kv_cache_write",
    "add_rms_norm",
    "dynamic_quant",
    "add_rms_norm_quant",
    "swiglu_quant",
    "mx_quant",
    "quant_matmul",
    "weight_quant_matmul",
    "grouped_matmul",
    "conv2d",
    "moe_gating_topk",
    "moe_permute",
    "moe_unpermute",
    "causal_conv1d",
    "gated_delta_rule",
    "cross_entropy",
]
# The other standards are slow, so they judge every so many cases.
STANDARDS_EVERY = 10


def with_traced_budget(spec):
    return replace(spec, budget=tp.budgets.Traced())


def right_outputs(operator, kind, count, seed):
    spec, tally, failures = catalogue()[operator], Counter(), []
    traced = with_traced_budget(spec) if operator in WITH_TRACED else None
    choices = random.Random(f"{operator}/{kind}/{seed}")
    for number, case in enumerate(itertools.islice(random_cases(spec, kind, seed), count)):
        inputs, criteria = (
            case.generate_inputs(),
            Criteria(also=() if number % STANDARDS_EVERY else tuple(STANDARDS), benchmark=torch_on_the_cpu),
        )
        calls = {OUR_STANDARD: case.call} | ({TRACED: replace(case.call, spec=traced)} if traced else {})
        goldens = {name: joined(compute_golden(call, inputs), call.outputs) for name, call in calls.items()}
        tally["cases"] += 1
        for implementation, prepare in right_kernels(case, choices):
            try:
                launched = launch(prepare(), inputs)
            except (tp.Unsupported, tp.TilingError):
                continue
            launched = replace(launched, outputs=case.call.only_valid(case.call.arrays(inputs), launched.outputs))
            known = case.expected_failure(implementation, "cpu")
            if known and not judge_launch(
                case.call, inputs, launched, goldens[OUR_STANDARD], Criteria(tests_causes=False)
            ):
                tally["really wrong", implementation] += 1
                continue
            tally["outputs", implementation] += 1
            for name, call in calls.items():
                verdict = judge_launch(
                    call, inputs, launched, goldens[name], criteria if name == OUR_STANDARD else None
                )
                tally["inconclusive", name] += verdict.inconclusive
                for standard, answer in ({name: verdict.status != "failed"} | verdict.standards).items():
                    tally["right", standard] += answer is not None
                    tally["right failed", standard] += answer is False
                if verdict.status == "failed":
                    failures.append(f"{name} fails {implementation} on {case.id}, seed {case.seed}\n{verdict}")
    return tally, failures


def mutants(operator, kind):
    spec, tally, survivors = catalogue()[operator], Counter(), []
    specs = [(spec, tuple(STANDARDS))] + [(with_traced_budget(spec), ())] * (operator in WITH_TRACED)
    for each, also in specs:
        suite = [make_case(each, kind, sample) for sample in each.samples(kind)]
        for mutant in (
            m
            for m in mutate(suite, [], DEFAULT_SOC, Criteria(also=also, benchmark=torch_on_the_cpu))
            if not m.equivalent
        ):
            for standard, killed in mutant.killed.items():
                tally["wrong", standard if also else TRACED] += 1
                tally["wrong passed", standard if also else TRACED] += not killed
            if also:
                tally["named"] += bool(mutant.named)
                survivors += [f"{operator} {kind}: {mutant.fault} survives"] * (not mutant.killer)
    return tally, survivors


def share(tally, part, whole, name):
    count, total = tally[part, name], tally[whole, name]
    return f"{count:,} of {total:,} ({count / total:.1%})" if total else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    single = [name for name in catalogue() if name not in OF_MODELS]
    parser.add_argument("operators", nargs="*", default=single)
    parser.add_argument("--models", action="store_true", help="take the operators of language models instead")
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-mutants", action="store_true")
    parser.add_argument("--no-fused", action="store_true", help="leave out the tables of fused_verdicts.py")
    options = parser.parse_args()
    if options.models:
        options.operators = OF_MODELS
    kernels = [(name, kind) for name in options.operators for kind in catalogue()[name].dtypes]
    # Rounding is where a verdict can go wrong, so a float type gets four times the cases.
    weights = [4 if kind.is_float else 1 for _, kind in kernels]
    counts = [-(-options.cases * weight // sum(weights)) for weight in weights]
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    tally, mistakes = Counter(), []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(right_outputs, *each, count, options.seed) for each, count in zip(kernels, counts, strict=True)
        ]
        jobs += [pool.submit(mutants, *each) for each in kernels if not options.no_mutants]
        for job in jobs:
            some, found = job.result()
            tally.update(some)
            mistakes += found
            print(*(f"{line}\n" for line in found[:2]), sep="", end="", flush=True)
    print("| standard | wrong kernels passed | right outputs failed |\n|---|---|---|")
    for name in (OUR_STANDARD, TRACED, *STANDARDS):
        print(
            "|",
            name,
            "|",
            share(tally, "wrong passed", "wrong", name),
            "|",
            share(tally, "right failed", "right", name),
            "|",
        )
    outputs = ", ".join(f"{tally['outputs', name]:,} from {name}" for name in ("sim", "torch", "numpy"))
    print(f"\n{tally['cases']:,} random cases gave right outputs: {outputs}.")
    print(f"{tally['inconclusive', OUR_STANDARD]:,} right outputs are inconclusive.")
    print(f"{tally['really wrong', 'torch']:,} of torch's outputs are left out as expected failures.")
    print(f"The diagnosis names the planted cause for {tally['named']:,} of {tally['wrong', OUR_STANDARD]:,} mutants.")
    if options.operators != single or options.no_fused:
        return int(bool(mistakes))
    return fused_verdicts.main(["--first-seed", str(options.seed)]) or int(bool(mistakes))


if __name__ == "__main__":
    raise SystemExit(main())

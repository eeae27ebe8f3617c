"""Prints docs/accuracy.md's tables on fused operators, whose references others wrote.

    python benchmarks/fused_verdicts.py [--set NAME] [--seeds N] [--first-seed N] [OPERATOR...]

It needs ../shared and the `bench` extra. It exits with 1 if tileproof fails a right output or passes a wrong one.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

SETS = ("developed", "held_out", "second_set", "third_set")
OURS = "tileproof"
PEERS = ("rtol = atol = 1e-2", "`torch.testing.assert_close`", "FlashAttention's rule")
# For each cause that the corpus names, the diagnoses that are true of it.
TRUE_CAUSES = {
    "wrong constant": {"wrong constant", "constant factor", "constant offset"},
    "stride": {"stride", "transposed"},
    "rounding mode": {"rounding mode", "truncation", "tie rounding"},
    "other": {"wrong index", "wrong order"},
    "tail": {"tail tiles", "unaligned row ends", "never written"},
}
# Compilers whose output is sometimes far from eager torch's, each with the cause. We have to fail those outputs.
NOT_RIGHT = {
    ("pairwise_loss", "onnxruntime"): "where the exporter's log(sigmoid(x)) gives NaN",
    ("selective_scan", "torch.compile"): "where inductor's vector code is wrong, and its scalar code right",
}


def is_far(output, eager):
    return not (output - eager).abs().max() <= 0.02 * eager.abs().max()


def operators_of(name):
    return {each.name: each for each in importlib.import_module(f"fused.{name}").OPERATORS}


def under_peers(case, outputs, eager):
    """The first two compare with the reference's own output. The third allows twice that output's greatest error."""
    import torch

    from tileproof.api.plain_references import bind_function
    from tileproof.trace.references import named_results

    call, *_ = bind_function(case.reference, case.args, case.kwargs)
    exact = [torch.from_numpy(each).double() for each in call.spec.budget.exact_run.golden]
    own = list(named_results(eager).values())

    def is_close(found, **tolerances):
        try:
            torch.testing.assert_close(found, own, **tolerances)
        except AssertionError:
            return False
        return True

    for output in outputs:
        found = list(named_results(output).values())
        worst = [[(x.double() - g).abs().max() for x in (a, b)] for a, b, g in zip(found, own, exact, strict=True)]
        answers = is_close(found, rtol=1e-2, atol=1e-2), is_close(found), all(a <= 2 * b for a, b in worst)
        yield dict(zip(PEERS, answers, strict=True))


def judged(case, kernels):
    """Yields each kernel's name, our verdict, and whether it passes under each standard."""
    import tileproof as tp
    from fused.compilers import eager

    outputs = {name: kernel(case) for name, kernel in kernels.items()}
    for (name, output), answers in zip(outputs.items(), under_peers(case, outputs.values(), eager(case)), strict=True):
        verdict = tp.judge(case.reference, *case.args, actual=output, **case.kwargs)
        yield name, verdict, {OURS: verdict.passed} | answers


def right_outputs(set_name, name, at, seeds, compiles):
    from fused import compilers, corpus

    operator, tally, mistakes = operators_of(set_name)[name], Counter(), []
    dtype = operator.dtypes[at]
    for shape in corpus.SHAPE_INDICES:
        kernels = {"eager torch": compilers.eager} | operator.right
        if compiles and shape == (at + len(name)) % len(corpus.SHAPE_INDICES):  # Compiling is slow, so one shape.
            example = operator.draw(dtype, 0, shape, "normal")
            built = {"torch.compile": compilers.compiled(example), "onnxruntime": compilers.onnx_runtime(example)}
            kernels |= {source: kernel for source, kernel in built.items() if kernel}
        for data, seed in itertools.product(corpus.DATA, seeds):
            case = operator.draw(dtype, seed, shape, data)
            for source, verdict, answers in judged(case, kernels):
                if (name, source) in NOT_RIGHT and is_far(kernels[source](case), compilers.eager(case)):
                    mistakes += [(True, f"{source} passed with a wrong output on {name}")] * verdict.passed
                    tally["left out", NOT_RIGHT[name, source]] += 1
                    continue
                tally["outputs", "kernels in production style" if source in operator.right else source] += 1
                tally["inconclusive", data] += verdict.inconclusive
                for standard, passed in answers.items():
                    tally["right", standard] += 1
                    tally["right failed", standard] += not (passed or (standard == OURS and verdict.inconclusive))
                if not verdict.passed:
                    where = f"{name} {dtype}, shape {shape}, {data} data, seed {seed}"
                    mistakes.append((not verdict.inconclusive, f"{source} on {where}: {verdict}"))
    return tally, mistakes


def wrong_outputs(set_name, name, seed):
    from fused import corpus

    tally, mistakes = Counter(), []
    also_true = getattr(importlib.import_module(f"fused.{set_name}"), "ALSO_TRUE", {})
    for number, fault in enumerate(operators_of(set_name)[name].wrong):
        for at, dtype in enumerate(fault.dtypes):
            shape = (number + at + seed) % len(corpus.SHAPE_INDICES)
            ((_, verdict, answers),) = judged(fault.draw(dtype, seed, shape, "normal"), {fault.name: fault.kernel})
            for standard, passed in answers.items():
                tally["wrong", standard] += 1
                tally["wrong passed", standard] += passed
            labels = {fault.cause, *also_true.get((name, fault.name), ())}
            named, true = set(verdict.causes), set().union(*(TRUE_CAUSES.get(each, {each}) for each in labels))
            outcome = "not clear" if not named else "true" if named <= true else "wrong"
            tally["diagnosis", outcome if verdict.status == "failed" else verdict.status] += 1
            if outcome != "true":
                said = [line for line in verdict.diagnosis.splitlines() if line.startswith("likely")] or [verdict]
                where = f"{name} {dtype}, shape {shape}, seed {seed}: {fault.name} ({fault.cause})"
                mistakes.append((verdict.passed, f"{where}: {'; '.join(map(str, said))}"))
    return tally, mistakes


def share(part, whole):
    return f"{part:,} of {whole:,} ({part / whole:.1%})" if whole else ""


def print_tables(tally):
    print("| verdict | wrong outputs passed | right outputs failed |\n|---|---|---|")
    for name in (OURS, *PEERS):
        cells = [
            share(tally[f"{kind} {what}", name], tally[kind, name])
            for kind, what in (("wrong", "passed"), ("right", "failed"))
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    titles = {"outputs": "Right outputs", "left out": "Left out", "inconclusive": "Inconclusive"}
    for heading, title in (titles | {"diagnosis": "Diagnoses"}).items():
        counts = {name: count for (kind, name), count in tally.items() if kind == heading and count}
        print(f"\n{title}: {', '.join(f'{count:,} {name}' for name, count in counts.items()) or 'none'}", end="")
    print("\n")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--set", choices=SETS, action="append")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--no-compilers", action="store_true")
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args(arguments)
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    seeds, went_wrong = range(options.first_seed, options.first_seed + options.seeds), False
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        for set_name in options.set or SETS:
            chosen = [
                each for each in operators_of(set_name).values() if each.name in (options.operators or [each.name])
            ]
            jobs = [
                pool.submit(right_outputs, set_name, each.name, at, seeds, not options.no_compilers)
                for each in chosen
                for at in range(len(each.dtypes) if seeds else 0)
            ]
            jobs += [
                pool.submit(wrong_outputs, set_name, each.name, seeds.start) for each in chosen if not options.no_faults
            ]
            tally = Counter()
            for some, mistakes in (job.result() for job in jobs):
                tally.update(some)
                went_wrong |= any(is_a_mistake for is_a_mistake, _ in mistakes)
                print(*(f"{text}\n" for _, text in mistakes), sep="", end="", flush=True)
            print(f"\n{set_name}: {len(chosen)} operators\n")
            print_tables(tally)
    return int(went_wrong)


if __name__ == "__main__":
    raise SystemExit(main())

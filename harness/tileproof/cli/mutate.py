"""`tileproof mutate`."""

from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tileproof.errors import BadInput, TileproofError, counted, describe_error
from tileproof.readers.entry import Origin
from tileproof.report.terminal import print_table, with_progress
from tileproof.run.context import criteria_of
from tileproof.run.mutation.campaign import Mutant
from tileproof.run.mutation.choose import mutants_of
from tileproof.run.runner import new_pool
from tileproof.run.selection import select
from tileproof.settings import load_settings
from tileproof.verdict.verdict import OUR_STANDARD

_FEW = 3


def mutate(arguments: Namespace) -> int:
    """Plants faults in kernels, and prints which are detected. Returns 1 if tileproof's verdict misses one."""
    settings = load_settings(vars(arguments))
    settings = replace(settings, standard=None, also=settings.also or ("all",))
    standards = (OUR_STANDARD, *criteria_of(settings).also)
    groups: dict[tuple[Origin, str, str], list[str]] = {}
    entries = select(settings.targets, settings.case_options, settings.keyword, settings.project_targets)
    for entry in sorted(entries, key=lambda entry: not entry.smoke):
        if entry.case and not entry.why_not_run(settings.max_elements):
            groups.setdefault((entry.origin, entry.operator, entry.case.call.dtype.name), []).append(entry.id)
    print(f"tileproof: planting faults, against {sum(map(len, groups.values()))} cases", flush=True)

    works, found = {key: partial(mutants_of, key[0], ids, settings) for key, ids in groups.items()}, list[Mutant]()
    with new_pool(settings.jobs) as pool:
        for (_, operator, dtype), answer in with_progress(pool.map(works), len(works), "kernels"):
            if isinstance(answer, BaseException):
                raise TileproofError(f"{operator} {dtype}: {describe_error(answer)}")
            found += answer
    found.sort(key=lambda mutant: (mutant.operator, mutant.dtype))
    mutants = [mutant for mutant in found if not mutant.equivalent]
    if not mutants:
        raise BadInput("no fault can be planted in any of the selected cases")
    _print_left_out(found, arguments.verbose)
    _print_scores(mutants, standards, arguments.verbose)
    _print_missed_by_smoke(mutants, {entry.id for entry in entries if not entry.smoke}, arguments.verbose)
    survivors = [mutant for mutant in mutants if not mutant.killer]
    for mutant in survivors:
        print(f"SURVIVED {mutant.operator} {mutant.dtype}: {mutant.fault}")
    for mutant in mutants if arguments.verbose else ():
        if mutant.named is False:
            print(f"misdiagnosed: {mutant.fault} in {mutant.killer}: {', '.join(mutant.diagnosed) or 'not clear'}")
    diagnosed = [mutant.named for mutant in mutants if mutant.named is not None]
    summary = f"{len(mutants) - len(survivors)} of {len(mutants)} mutants killed"
    if diagnosed:
        named = sum(diagnosed)
        summary += f"; the diagnosis names the planted cause for {named} ({named / len(diagnosed):.1%})"
    print(summary)
    return int(bool(survivors))


def _print_missed_by_smoke(mutants: Sequence[Mutant], not_in_smoke: Collection[str], verbose: bool) -> None:
    """Prints the cases that the smoke suite lacks. Its own cases ran first, so any other killer is one of them."""
    faults: dict[str, list[str]] = {}
    for mutant in mutants:
        if mutant.killer in not_in_smoke:
            faults.setdefault(mutant.killer, []).append(mutant.fault)
    if faults:
        missed = counted(sum(map(len, faults.values())), "mutant")
        print(f"the smoke suite misses {missed}; to catch them, mark {counted(len(faults), 'sample')} with smoke=True:")
    for case_id, names in list(faults.items())[: None if verbose else _FEW]:
        print(f"  {case_id}: {', '.join(names)}")
    if len(faults) > _FEW and not verbose:
        print("  and more, which --verbose lists")


def _print_left_out(mutants: Sequence[Mutant], verbose: bool) -> None:
    reasons: dict[str, dict[str, list[str]]] = {}
    for mutant in mutants:
        if mutant.equivalent:
            kernels = reasons.setdefault(mutant.equivalent, {}).setdefault(mutant.fault, [])
            kernels.append(f"{mutant.operator} {mutant.dtype}")
    print("\nLeft out as equivalent:" if reasons else "")
    for reason, faults in reasons.items():
        if len(faults) > _FEW and not verbose:
            print(f"  {len(faults)} faults, which --verbose lists: {reason}")
            continue
        for fault, kernels in faults.items():
            which = ", ".join(kernels) if verbose or len(kernels) <= _FEW else f"{len(kernels)} kernels"
            print(f"  {fault} ({which}): {reason}")


def _print_scores(mutants: Sequence[Mutant], standards: Sequence[str], verbose: bool) -> None:
    rows, missed = [], {}
    for name in standards:
        judged = [mutant for mutant in mutants if name in mutant.killed]
        missed[name] = [mutant for mutant in judged if not mutant.killed[name]]
        killed = f"{1 - len(missed[name]) / len(judged):.1%}" if judged else ""
        rows.append((name, len(judged), len(missed[name]), killed))
    print()
    print_table(("standard", "mutants", "survive", "killed"), rows)
    print()
    for name in standards[1:]:
        faults: dict[str, list[str]] = {}
        for mutant in missed[name]:
            fault = mutant.fault if verbose else mutant.fault.partition(":")[0]
            faults.setdefault(fault, []).append(f"{mutant.operator} {mutant.dtype}")
        listed = (f"{fault} ({', '.join(kernels) if verbose else len(kernels)})" for fault, kernels in faults.items())
        print(f"survive {name}: {'; '.join(listed) or 'none'}")
    print()

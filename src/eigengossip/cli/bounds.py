"""``eigengossip bounds``."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.groups import BatchSize, ConstantOptions, DataOptions, GossipOptions
from eigengossip.cli.output import notice, print_json, print_table, printable
from eigengossip.io.display import figure
from eigengossip.problems.constants import CONVEX, NON_CONVEX

_training = groups.panel("Training")


def bounds(
    topologies: groups.Topologies,
    *,
    rounds: Annotated[
        int, _training("Rounds after which to bound the error.", **groups.COUNT)
    ] = 10_000,
    target: Annotated[float, _training("The error to count the rounds to.")] = 0.01,
    step_size: Annotated[float | None, _training("Default: each bound's best.", *groups.LR)] = None,
    initial_excess: Annotated[
        float | None, groups.constant_option("F0. Default: L r0 / 2.")
    ] = None,
    batch_size: BatchSize = 1,
    seed: Annotated[int, groups.problem_option("For the partition.")] = 0,
    as_json: groups.Json = False,
    data_options: DataOptions,
    constants: ConstantOptions,
    gossip_options: GossipOptions,
) -> None:
    """Give the paper's rates, and explicit bounds with their step sizes and rounds to a target.

    Example: `eigengossip bounds ring:32 --noise 1 --heterogeneity 0.1`

    The constants are measured if there is `--data` or a `--model`, and otherwise are those given.
    """
    gossips = gossip_options.load(topologies)
    bounds_of = partial(eg.bounds, rounds=rounds, target=target, step_size=step_size, seed=seed)
    announced: tuple[str, ...] = ()
    if groups.given(data_options):
        problem = data_options.load("logistic", constants)
        measured = {}
        for n in dict.fromkeys(gossip.n for gossip in gossips):
            notice(f"the constants on {n:,} nodes", "Measuring")
            measured[n] = eg.measure_constants(problem, n, batch_size=batch_size, seed=seed)
        if initial_excess is not None:
            notice("F0 was measured, so --initial-excess was not used.")
        results, announced = [bounds_of(g, measured[g.n]) for g in gossips], problem.notes
    elif constants.dimension is not None:
        raise ValueError(
            "Bounds do not depend on --dimension; leave it out, or add --model quadratic."
        )
    else:
        stated = groups.given(constants)
        if initial_excess is not None:
            stated["initial_excess"] = initial_excess
        basis = dict.fromkeys(CONVEX, "default") | dict.fromkeys(stated, "stated")
        given = eg.Constants(**stated, basis=basis)
        results = [bounds_of(g, given, batch_size=batch_size) for g in gossips]
    if as_json:
        print_json(list(map(asdict, results)))
    else:
        _print(results)
    notes = [note for row in results for note in (*row.constants.notes, *row.notes)]
    for note in dict.fromkeys(note for note in notes if note not in announced):
        notice(note)


def _print(results: list[eg.Bounds]) -> None:
    shown = None
    for result in results:
        if result.constants != shown:
            _print_constants(shown := result.constants)
        numbers = f"p = {figure(result.spectral_gap)}, Q = {figure(result.noise_gain)}"
        print(printable(f"== {result.topology}: {numbers}, after {result.rounds:,} rounds"))
        if result.rates:
            print("\nRates, up to constants")
            print_table(list(map(_rate, result.rates)), labels=2)
        print("\nUpper bounds on the expected error")
        print_table([_guarantee(bound, result.target) for bound in result.guarantees], labels=3)
        print()
        if counts := result.transient_iterations:
            orders = (f"{figure(count, digits=2)} by {name}" for name, count in counts.items())
            print(f"Transient iterations, up to constants: {', '.join(orders)}.")
        if result.limited_by:
            print(_advice(result), end="\n\n")


def _advice(result: eg.Bounds) -> str:
    zeta = figure(result.constants.heterogeneity, digits=3)
    threshold = figure(result.heterogeneity_threshold, digits=3)
    if result.limited_by == "heterogeneity":
        return f"Heterogeneity, and so p, matters most: zeta = {zeta} is above {threshold}."
    reason = f"is not above {threshold}"
    if result.constants.iid:
        reason = "is the sampling error of IID shares, which is spread over all modes as noise is"
    return f"Noise, and so Q, matters most: zeta = {zeta} {reason}."


def _print_constants(constants: eg.Constants) -> None:
    print_table(
        [
            {
                "constant": name.replace("_", " "),
                "symbol": symbol,
                "cases": cases,
                "basis": constants.basis[name],
                "value": figure(getattr(constants, name)),
            }
            for cases, symbols in (("convex", CONVEX), ("non-convex", NON_CONVEX))
            for name, symbol in symbols.items()
        ],
        labels=4,
    )
    print()


def _rate(rate: eg.Rate) -> dict[str, str]:
    terms = {name: figure(value, digits=3) for name, value in rate.terms.items()}
    return {"case": rate.case, "statement": rate.statement, **terms, "dominant": rate.dominant}


def _guarantee(bound: eg.Guarantee, target: float) -> dict[str, str]:
    return {
        "case": bound.case,
        "statement": bound.statement,
        "form": bound.form,
        "bound": figure(bound.value, digits=3),
        "at step": figure(bound.step_size, digits=3),
        "step limit": figure(bound.step_size_limit, digits=3),
        f"rounds to {target:g}": figure(bound.rounds_to_target, digits=3),
        "with step": figure(bound.step_size_for_target, digits=3),
    }

"""``eigengossip analyze``."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.groups import BatchSize, DataOptions, GossipOptions
from eigengossip.cli.output import notice, print_json, print_table, printable
from eigengossip.core.limits import number, whole
from eigengossip.io.display import figure
from eigengossip.report.canvas import check_format
from eigengossip.theory.gains.exact import require_spectrum

_measure = groups.panel("Analysis")
_MEASURES = {
    "tracking_noise_gain": "tracking Q",
    "effective_neighbours": "neighbours",
    "neglia_alpha": "alpha",
}


def analyze(
    topologies: groups.Topologies,
    *,
    algorithm: Annotated[
        str | None,
        _measure("Add the noise gain of this algorithm, such as `diloco,every=25`."),
    ] = None,
    plot: Annotated[
        Path | None,
        groups.output("Draw the spectra into a .png, .pdf or .svg file.", "--plot", "-o"),
    ] = None,
    eigenvalues: Annotated[bool, _measure("List them all.", "--eigenvalues")] = False,
    full: Annotated[
        bool,
        _measure(
            "Add the gain of gradient tracking, the effective number of neighbours, and "
            "Neglia's alpha, whose shares are measured if there is `--data`.",
            "--full",
        ),
    ] = False,
    decay: Annotated[float, _measure("The gamma of the effective neighbours.")] = 0.9,
    parameters: Annotated[
        int,
        _measure("The size of the float32 model whose bytes are counted.", **groups.COUNT),
    ] = 1_000_000,
    method: Annotated[
        str, _measure("auto, closed-form, dense, factorisation or stochastic.")
    ] = "auto",
    seed: Annotated[
        int,
        _measure("For the probes of an estimate. A random graph has its own: `regular:64,seed=1`."),
    ] = 0,
    as_json: groups.Json = False,
    gossip_options: GossipOptions,
    data_options: DataOptions,
    batch_size: BatchSize = 1,
) -> None:
    """Compute the noise gain Q and the spectral gap p, and check the paper's Assumption 1.

    Example: `eigengossip analyze ring:64 torus:8x8 --plot spectra.png`
    """
    whole("--parameters", parameters)
    if number("--decay", decay, most=1) == 1:
        raise ValueError("--decay must be below 1; try 0.99.")
    if plot:
        check_format(plot)
    gossips = gossip_options.load(topologies)
    problem = data_options.load("logistic") if groups.given(data_options) else None
    rows = []
    rule = groups.algorithm(algorithm)
    for gossip in gossips:
        analysis = eg.analyze(gossip, algorithm=rule, method=method, seed=seed)
        row = asdict(analysis) | {"bytes_per_round": analysis.bytes_per_round(parameters)}
        if full or problem:
            gradients = problem and eg.sample_gradients(
                problem, gossip.n, batch_size=batch_size, seed=seed
            )
            row |= _measures(gossip, gradients, decay, method, seed)
        if eigenvalues:
            listed = _has_spectrum(gossip, "--eigenvalues")
            row["eigenvalues"] = eg.eigenvalues(gossip).tolist() if listed else None
        rows.append(row | {"notes": gossip.notes})
    if as_json:
        print_json(rows)
    else:
        _print(rows, parameters)
        if full or problem:
            shares = "measured at the start of training" if problem else "taken as equal"
            print(
                f"Effective neighbours at a decay of {decay:g}. The shares of alpha are {shares}."
            )
    if plot:
        _plot(gossips, plot)


def _measures(
    gossip: eg.Gossip, gradients: Any, decay: float, method: str, seed: int
) -> dict[str, float | None]:
    measures = (
        partial(eg.tracking_noise_gain, gossip, method=method),
        partial(eg.effective_neighbours, gossip, decay, method=method),
        partial(eg.neglia_alpha, gossip, gradients),
    )
    found: dict[str, float | None] = {}
    for name, measure in zip(_MEASURES, measures, strict=True):
        try:
            estimate = measure(seed=seed)
        except ValueError as error:  # One measure beyond its limits should not cost the others.
            notice(f"{gossip.name} has no {name.replace('_', ' ')}. {error}")
            estimate = None
        found[name], found[f"{name}_error"] = estimate or (None, None)
    return found


def _has_spectrum(gossip: eg.Gossip, flag: str) -> bool:
    try:
        require_spectrum(gossip)
    except ValueError as error:
        notice(f"{flag} leaves out {gossip.name}. {error}")
        return False
    return True


def _plot(gossips: list[eg.Gossip], path: Path) -> None:
    if not (drawn := [gossip for gossip in gossips if _has_spectrum(gossip, "--plot")]):
        raise ValueError("No topology has a spectrum to draw; leave --plot out.")
    eg.plot_spectrum(drawn, path)
    notice(str(path), "Saved")


def _traffic(row: dict[str, Any]) -> dict[str, str]:
    return {
        "messages": figure(row["messages_per_round"], digits=3),
        "MB": figure(row["bytes_per_round"] / 1e6, digits=3),
    }


def _of_algorithm(row: dict[str, Any]) -> dict[str, str]:
    gain, limit = row["algorithm_noise_gain"], row["max_outer_lr"]
    unstable = gain == math.inf and row["noise_gain"] != math.inf
    shown = "unstable" if unstable else figure(gain, row["algorithm_noise_gain_error"])
    rates = "-" if limit is None else "any" if limit == math.inf else f"below {limit:.3g}"
    outer = {"outer": row["outer"], "stable outer-lr": rates} if row["outer"] else {}
    return {"algorithm's gain": shown} | outer


def _print(rows: list[dict[str, Any]], parameters: int) -> None:
    def estimate(row: dict[str, Any], key: str) -> str:
        return figure(row[key], row[f"{key}_error"])

    name = rows[0]["algorithm"]
    print_table([
        {
            "topology": row["topology"],
            "nodes": f"{row['nodes']:,}",
            "edges": f"{row['edges']:,}",
            "degree": f"{row['max_degree']:,}",
            "gap p": estimate(row, "spectral_gap"),
            "(1-p)/p": figure(row["gap_bound"]),
            "noise gain Q": estimate(row, "noise_gain"),
            **{label: estimate(row, key) for key, label in _MEASURES.items() if key in row},
            **(_traffic(row) if name == "dsgd" else _of_algorithm(row)),
            "method": row["method"],
        }
        for row in rows
    ])  # fmt: skip
    if name == "dsgd":
        print(f"\nMessages and MB are per node and round, for {parameters:,} float32 parameters.")
    else:
        print(f"\nThe algorithm is {printable(name)}. `simulate` counts the bytes that it sends.")
    if any(value for row in rows for key, value in row.items() if key.endswith("_error")):
        print("A number with ± is an estimate, with its error. The others are exact.")
    for row in rows:
        if found := "; ".join(row["violations"].values()):
            print(printable(f"Assumption 1 fails for {row['topology']}: {found}."))
    if not any(row["violations"] for row in rows):
        print("Assumption 1 of the paper holds.")
    for row in rows:
        if row.get("eigenvalues"):
            listed = " ".join(f"{round(value, 12) + 0:.6g}" for value in row["eigenvalues"])
            print(f"\nEigenvalues of {printable(row['topology'])}: {listed}")

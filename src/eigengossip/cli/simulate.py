"""``eigengossip simulate``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.groups import BatchSize, ConstantOptions, DataOptions, GossipOptions
from eigengossip.cli.output import figure, notice, print_json, print_table, progress_bar
from eigengossip.limits import whole
from eigengossip.problems.task import Problem
from eigengossip.simulation.sweep import MAX_RUNS

_INTERRUPTED = 130


def simulate(
    topologies: groups.Topologies,
    *,
    rounds: Annotated[int, typer.Option(help="Rounds in each run.")] = 2000,
    batch_size: BatchSize = 1,
    step_size: Annotated[
        list[str] | None,
        typer.Option(metavar="S[,S...]", help="One, or a grid. Default: a grid for the problem."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to average over.")] = 1,
    seed: Annotated[int, typer.Option(help="The first seed.")] = 0,
    algorithm: Annotated[str, typer.Option(help="dsgd.")] = "dsgd",
    dtype: Annotated[str, typer.Option(help="float32 or float64.")] = "float32",
    evaluations: Annotated[
        int | None, typer.Option(help="Points on a curve. Default: 10 to 50, by the run's length.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="Default: every core.")] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A folder for the tables and the figure.")
    ] = None,
    forecast: Annotated[
        bool, typer.Option("--forecast", help="Draw forecasts over the curves (ridge, quadratic).")
    ] = False,
    as_json: groups.Json = False,
    data_options: DataOptions,
    constants: ConstantOptions,
    gossip_options: GossipOptions,
) -> None:
    """Train with decentralized SGD, and show each topology at its best step size.

    The default is logistic regression on the embedded digits.
    """
    grid = groups.step_sizes(step_size)
    if forecast and out is None:
        raise ValueError("--forecast draws on the figure, so it needs a folder; add -o FOLDER.")
    gossips = gossip_options.load(topologies)
    problem = data_options.load("logistic", constants)
    try:
        with progress_bar("Training") as progress:
            sweep = eg.simulate(
                gossips,
                problem,
                rounds=rounds,
                batch_size=batch_size,
                step_size=grid,
                seeds=range(seed, seed + whole("seeds", seeds, 1, MAX_RUNS)),
                algorithm=algorithm,
                dtype=dtype,
                evaluations=evaluations,
                threads=threads,
                out=out,
                progress=progress,
            )
    except eg.Interrupted as stop:
        sweep = stop.sweep
        notice(f"{len(sweep.runs)} runs had finished.", "Stopped")

    rows = sweep.summary()
    if as_json:
        print_json([asdict(row) for row in rows])
    elif rows:
        _print(rows)
    told = {*problem.notes, *(f"{g.name}: {note}" for g in gossips for note in g.notes)}
    for note in [*(note for note in sweep.notes if note not in told), *_advice(rows)]:
        notice(note)
    if out and rows:
        overlay = _forecasts(sweep, gossips, problem) if forecast and sweep.complete else []
        for suffix in ("png", "pdf"):
            eg.plot_curves(sweep, out / f"curves.{suffix}", forecasts=overlay)
        notice(f"curves.png, curves.pdf, curves.csv, summary.csv and sweep.json in {out}", "Saved")
    if not sweep.complete:
        raise typer.Exit(_INTERRUPTED)


def _print(rows: list[eg.Summary]) -> None:
    table = [
        {
            "topology": row.topology,
            "noise gain Q": figure(row.noise_gain, row.noise_gain_error),
            "(1-p)/p": figure(row.gap_bound),
            "step": f"{row.step_size:g}" if row.status == "ok" else "diverged",
            "train loss": figure(row.train_loss, row.train_loss_stderr),
            "node loss": figure(row.node_loss, row.node_loss_stderr),
            "consensus error": figure(row.consensus_error, row.consensus_error_stderr),
            "accuracy %": figure(100 * row.test_accuracy, 100 * row.test_accuracy_stderr),
            "ms/round": figure(1000 * row.seconds_per_round, digits=2),
        }
        for row in rows
    ]
    if all(line["accuracy %"] == "-" for line in table):
        table = [{key: cell for key, cell in line.items() if key != "accuracy %"} for line in table]
    print_table(table)
    counts = sorted({row.seeds for row in rows})
    spread = f"mean ± standard error of {' or '.join(map(str, counts))} seeds"
    print(f"\nFinal values at the best step size: {'one seed' if counts == [1] else spread}.")


def _advice(rows: list[eg.Summary]) -> list[str]:
    """Say the same thing once for all the topologies that it is true of."""
    subjects: dict[str, list[str]] = {}
    for row in rows:
        remarks = []
        if row.status == "diverged":
            remarks.append("Every step size diverged, so try smaller ones")
        elif row.diverged_step_sizes:
            remarks.append(f"Diverged at step size {', '.join(map(str, row.diverged_step_sizes))}")
        if row.grid_edge:
            beyond = row.grid_edge.replace("est", "er")
            remarks.append(
                f"The best step size is the {row.grid_edge} tried, so try a {beyond} one"
            )
        for remark in remarks:
            subjects.setdefault(remark, []).append(row.topology)
    return [f"{remark} ({'; '.join(names)})." for remark, names in subjects.items()]


def _forecasts(sweep: eg.Sweep, gossips: list[eg.Gossip], problem: Problem) -> list[eg.Forecast]:
    shared = {key: sweep.settings[key] for key in ("rounds", "batch_size")}
    found, notes = [], []
    for gossip, row in zip(gossips, sweep.summary(), strict=True):
        try:
            found.append(eg.forecast(gossip, problem, step_size=row.step_size, **shared))
        except ValueError as error:
            notes.append(str(error))
        else:
            notes += found[-1].notes
            if found[-1].status == "unstable":
                limit = f"{found[-1].max_step_size:.3g}"
                notes.append(f"{gossip.name} has no forecast, as its step size is above {limit}.")
    for note in dict.fromkeys(notes):
        notice(note)
    return found

"""``eigengossip simulate``."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

import eigengossip as eg
from eigengossip.algorithms.presets import PRESETS
from eigengossip.cli import groups
from eigengossip.cli.groups import ConstantOptions, DataOptions, GossipOptions, given
from eigengossip.cli.output import (
    INTERRUPTED,
    notice,
    print_json,
    print_table,
    progress_bar,
)
from eigengossip.core.limits import choice
from eigengossip.io.display import figure
from eigengossip.report.curves import AXES

_option, _running = groups.panel("Training"), groups.panel("Running")


@dataclass(frozen=True)
class SweepOptions:
    """The arguments of `eigengossip.simulate`."""

    algorithm: Annotated[
        list[str] | None,
        _option(
            f"{', '.join(PRESETS)} or `package.module:factory`. Default: dsgd. Each takes the keys "
            "optimizer, every, outer, outer-lr, outer-momentum, compress, fragments and delay. "
            "Options follow a name: `dsgd,momentum,beta=0.95`.",
            metavar="A[,A...]",
        ),
    ] = None
    rounds: Annotated[int | None, _option("Rounds in each run. Default: 2000.", **groups.COUNT)] = (
        None
    )
    batch_size: Annotated[int | None, _option("Examples for each node. Default: 1.")] = None
    step_size: Annotated[
        list[str] | None, _option("Default: a grid that suits the problem.", metavar="S[,S...]")
    ] = None
    step_schedule: Annotated[
        str | None, _option("constant, linear, cosine, inverse or step, as in `cosine,warmup=100`.")
    ] = None
    weight_decay: Annotated[float | None, _option("Default: 0.01 for adamw, and otherwise 0.")] = (
        None
    )
    faults: Annotated[
        list[str] | None,
        _option(
            "Nodes that leave, return and lag, in rounds: `uptime=200,downtime=50` and "
            "`stragglers=1,slowdown=10`. Repeat it to compare, with `none` too."
        ),
    ] = None
    seeds: Annotated[int | None, _option("How many seeds to average over. Default: 1.")] = None
    seed: Annotated[int | None, _option("The first seed. Default: 0.")] = None
    dtype: Annotated[str | None, _option("float32 (the default) or float64.")] = None
    evaluations: Annotated[int | None, _option("Points on a curve. Default: 3 to 50.")] = None
    device: Annotated[str | None, _running("cpu (the default) or cuda.")] = None
    threads: Annotated[int | None, _running("Default: every core.")] = None
    scheduler: Annotated[str | None, _running("A Dask scheduler to run on.", metavar="ADDRESS")] = (
        None
    )
    out: Annotated[
        Path | None,
        _running("A folder for results, from which a sweep resumes.", "--out", "-o"),
    ] = None
    checkpoint_seconds: Annotated[
        float | None, _running("Work between a run's checkpoints. Default: 60.")
    ] = None


def simulate(
    topologies: Annotated[list[str] | None, groups.TOPOLOGIES] = None,
    *,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of these options. Flags take precedence.")
    ] = None,
    against: Annotated[str, typer.Option(help="Draw curves against rounds or bytes.")] = "rounds",
    forecast: Annotated[
        bool, typer.Option("--forecast", help="Draw forecasts over the curves (ridge, quadratic).")
    ] = False,
    as_json: groups.Json = False,
    sweep_options: SweepOptions,
    data_options: DataOptions,
    constants: ConstantOptions,
    gossip_options: GossipOptions,
) -> None:
    """Train, and show each topology and algorithm at its best step size.

    The default is decentralized SGD for logistic regression on the embedded digits.
    """
    against = choice("axis", against, AXES)
    flags = given(sweep_options, data_options, constants, gossip_options)
    files = [Path(word) for word in topologies or () if word.lower().endswith(".toml")]
    if len(files := files + ([config] if config else [])) > 1:
        raise ValueError("A sweep has one TOML file; run the others after it.")
    if named := [word for word in topologies or () if not word.lower().endswith(".toml")]:
        flags["topologies"] = named
    arguments = eg.load_experiment(*files, **flags)
    out = Path(arguments["out"]).expanduser() if "out" in arguments else None
    if out is None and (forecast or against != "rounds"):
        raise ValueError("--forecast and --against are for the figure; add -o FOLDER to get one.")
    told = groups.announce(arguments["topologies"], arguments["problem"])
    try:
        with progress_bar("Training") as progress:
            sweep = eg.simulate(**arguments, progress=progress)
    except eg.Interrupted as stop:
        sweep = stop.sweep
        resume = "Run the same command to go on." if out else "With -o FOLDER, a sweep can resume."
        notice(f"{len(sweep.runs)} of the runs had finished. {resume}", "Stopped")

    rows, caveats = sweep.summary(), []
    if out and rows:
        inputs = arguments["topologies"], arguments["problem"]
        overlay = eg.forecast_sweep(sweep, *inputs) if forecast else []
        for suffix in ("png", "pdf"):
            eg.plot_curves(sweep, out / f"curves.{suffix}", against=against, forecasts=overlay)
        caveats = list(dict.fromkeys(note for each in overlay for note in each.notes))
    if as_json:
        print_json([asdict(row) for row in rows])
    elif rows:
        _print(list({row.label: row for row in rows}.values()), "context" in sweep.settings)
    for note in [*(note for note in sweep.notes if note not in told), *sweep.advice(), *caveats]:
        notice(note)
    if out and rows:
        notice(f"curves.png, curves.pdf, curves.csv, summary.csv and sweep.json in {out}", "Saved")
    if not sweep.complete:
        raise typer.Exit(INTERRUPTED)


def _print(rows: list[eg.Summary], text: bool) -> None:
    table = [
        {
            "topology": row.trained_on,
            "algorithm": row.algorithm,
            "faults": row.faults or "none",
            "noise gain Q": figure(row.noise_gain, row.noise_gain_error),
            "(1-p)/p": figure(row.gap_bound),
            "step": f"{row.step_size:g}" if row.status == "ok" else "diverged",
            "train loss": figure(row.train_loss, row.train_loss_stderr),
            "node loss": figure(row.node_loss, row.node_loss_stderr),
            "consensus error": figure(row.consensus_error, row.consensus_error_stderr),
            "test loss": figure(row.test_loss, row.test_loss_stderr),
            "accuracy %": figure(100 * row.test_accuracy, 100 * row.test_accuracy_stderr),
            "kB/round": figure(row.bytes_per_round / 1000, digits=3),
            "ms/round": figure(1000 * row.seconds_per_round, digits=3),
        }
        for row in rows
    ]
    plain = all(row.algorithm == "dsgd" for row in rows)
    idle = {"algorithm", "kB/round"} if plain else set()
    idle |= {"node loss", "(1-p)/p"} if text else {"test loss"}
    idle |= {"accuracy %"} if all(line["accuracy %"] == "-" for line in table) else set()
    idle |= set() if any(row.faults for row in rows) else {"faults"}
    kept = [{key: cell for key, cell in line.items() if key not in idle} for line in table]
    print_table(kept, labels=len({"topology", "algorithm", "faults"} - idle))
    counts = sorted({row.seeds for row in rows})
    spread = f"mean ± standard error of {' or '.join(map(str, counts))} seeds"
    print(f"\nFinal values at the best step size: {'one seed' if counts == [1] else spread}.")

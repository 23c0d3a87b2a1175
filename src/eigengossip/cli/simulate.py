"""``eigengossip simulate``."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.groups import ConstantOptions, DataOptions, GossipOptions, given
from eigengossip.cli.output import figure, notice, print_json, print_table, progress_bar
from eigengossip.limits import choice
from eigengossip.report.curves import AXES

_INTERRUPTED = 130


def _option(text: str, *names: str, panel: str = "Training", **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


@dataclass(frozen=True)
class SweepOptions:
    """The arguments of `eigengossip.simulate`."""

    algorithm: Annotated[
        list[str] | None,
        _option(
            "dsgd (the default), momentum, quasi-global, adam, tracking, exact-diffusion, "
            "push-sum, choco, all-reduce, local-sgd, no-communication or `package.module:factory`. "
            "Options follow a name: `dsgd,momentum,beta=0.95`.",
            metavar="A[,A...]",
        ),
    ] = None
    rounds: Annotated[int | None, _option("Rounds in each run. Default: 2000.")] = None
    batch_size: Annotated[int | None, _option("Examples for each node. Default: 1.")] = None
    step_size: Annotated[
        list[str] | None, _option("Default: a grid that suits the problem.", metavar="S[,S...]")
    ] = None
    step_schedule: Annotated[
        str | None, _option("constant, linear, cosine, inverse or step, as in `cosine,warmup=100`.")
    ] = None
    weight_decay: Annotated[float | None, _option("Decoupled from the loss. Default: 0.")] = None
    seeds: Annotated[int | None, _option("How many seeds to average over. Default: 1.")] = None
    seed: Annotated[int | None, _option("The first seed. Default: 0.")] = None
    dtype: Annotated[str | None, _option("float32 (the default) or float64.")] = None
    evaluations: Annotated[int | None, _option("Points on a curve. Default: 10 to 50.")] = None
    device: Annotated[str | None, _option("cpu (the default) or cuda.", panel="Running")] = None
    threads: Annotated[int | None, _option("Default: every core.", panel="Running")] = None
    scheduler: Annotated[
        str | None, _option("A Dask scheduler to run on.", panel="Running", metavar="ADDRESS")
    ] = None
    out: Annotated[
        Path | None,
        _option(
            "A folder for results, from which a sweep resumes.", "--out", "-o", panel="Running"
        ),
    ] = None
    checkpoint_seconds: Annotated[
        float | None, _option("Work between a run's checkpoints. Default: 60.", panel="Running")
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
    if "step_size" in flags:
        flags["step_size"] = groups.step_sizes(flags["step_size"])
    if topologies and config is None and topologies[0].lower().endswith(".toml"):
        config, topologies = Path(topologies[0]), topologies[1:]
    arguments = eg.load_experiment(
        config, **flags | ({"topologies": topologies} if topologies else {})
    )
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
        notice(f"{len(sweep.runs)} runs had finished. {resume}", "Stopped")

    rows = sweep.summary()
    distinct = list({row.label: row for row in rows}.values())
    if as_json:
        print_json([asdict(row) for row in rows])
    elif rows:
        _print(distinct)
    for note in [*(note for note in sweep.notes if note not in told), *_advice(distinct)]:
        notice(note)
    if out and rows:
        overlay = _forecasts(sweep, arguments) if forecast else []
        for suffix in ("png", "pdf"):
            eg.plot_curves(sweep, out / f"curves.{suffix}", against=against, forecasts=overlay)
        notice(f"curves.png, curves.pdf, curves.csv, summary.csv and sweep.json in {out}", "Saved")
    if not sweep.complete:
        raise typer.Exit(_INTERRUPTED)


def _print(rows: list[eg.Summary]) -> None:
    table = [
        {
            "topology": row.gossip,
            "algorithm": row.algorithm,
            "noise gain Q": figure(row.noise_gain, row.noise_gain_error),
            "(1-p)/p": figure(row.gap_bound),
            "step": f"{row.step_size:g}" if row.status == "ok" else "diverged",
            "train loss": figure(row.train_loss, row.train_loss_stderr),
            "node loss": figure(row.node_loss, row.node_loss_stderr),
            "consensus error": figure(row.consensus_error, row.consensus_error_stderr),
            "accuracy %": figure(100 * row.test_accuracy, 100 * row.test_accuracy_stderr),
            "kB/round": figure(row.bytes_per_round / 1000, digits=3),
            "ms/round": figure(1000 * row.seconds_per_round, digits=3),
        }
        for row in rows
    ]
    plain = all(row.algorithm == "dsgd" for row in rows)
    idle = {"algorithm", "kB/round"} if plain else set()
    idle |= {"accuracy %"} if all(line["accuracy %"] == "-" for line in table) else set()
    kept = [{key: cell for key, cell in line.items() if key not in idle} for line in table]
    print_table(kept, labels=1 if plain else 2)
    counts = sorted({row.seeds for row in rows})
    spread = f"mean ± standard error of {' or '.join(map(str, counts))} seeds"
    print(f"\nFinal values at the best step size: {'one seed' if counts == [1] else spread}.")


def _advice(rows: list[eg.Summary]) -> list[str]:
    """Say the same thing once for all the rows that it is true of."""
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
            subjects.setdefault(remark, []).append(row.label)
    return [f"{remark} ({'; '.join(names)})." for remark, names in subjects.items()]


def _forecasts(sweep: eg.Sweep, arguments: dict[str, Any]) -> list[eg.Forecast]:
    settings, gossips = sweep.settings, {g.name: g for g in arguments["topologies"]}
    shared = {key: settings[key] for key in ("rounds", "batch_size")}
    plain = settings["step_schedule"] == "constant" and not settings["weight_decay"]
    found, notes = [], []
    for row in sweep.summary():
        if row.algorithm != "dsgd" or not plain:
            notes.append("Forecasts cover dsgd alone, with a constant step and no weight decay.")
            continue
        try:
            gossip, problem = gossips[row.topology], arguments["problem"]
            found.append(eg.forecast(gossip, problem, step_size=row.step_size, **shared))
        except ValueError as error:
            notes.append(str(error))
            continue
        notes += found[-1].notes
        if found[-1].status == "unstable":
            limit = f"{found[-1].max_step_size:.3g}"
            notes.append(f"{row.topology} has no forecast, as its step size is above {limit}.")
    for note in dict.fromkeys(notes):
        notice(note)
    return found

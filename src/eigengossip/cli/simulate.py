"""``eigengossip simulate``."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

import eigengossip as eg
from eigengossip.algorithms.presets import KEYS, PRESETS
from eigengossip.cli import groups
from eigengossip.cli.groups import ConstantOptions, DataOptions, GossipOptions, LinkOptions, given
from eigengossip.cli.output import (
    INTERRUPTED,
    notice,
    print_json,
    print_table,
    progress_bar,
)
from eigengossip.core.limits import choice
from eigengossip.io.display import figure
from eigengossip.problems.metrics import NAMES
from eigengossip.report import canvas
from eigengossip.report.curves import AXES
from eigengossip.report.series import value_of
from eigengossip.simulation.measures import measures_of
from eigengossip.simulation.storage.store import FILES
from eigengossip.simulation.targets import COSTS, name_among

_option, _running = groups.panel("Training"), groups.panel("Running")
_compare, _show = groups.panel("Comparing"), groups.panel("Figures and tables")


@dataclass(frozen=True)
class SweepOptions:
    """The arguments of `eigengossip.simulate`."""

    algorithm: Annotated[
        list[str] | None,
        _option(
            f"{', '.join(PRESETS)} or `package.module:factory`. Default: dsgd. Each takes the keys "
            f"{', '.join(KEYS).replace('_', '-')}. "
            "Options follow a name: `dsgd,momentum,beta=0.95`.",
            metavar="A[,A...]",
        ),
    ] = None
    rounds: Annotated[int | None, _option("Rounds in each run. Default: 2000.", **groups.COUNT)] = (
        None
    )
    epochs: Annotated[float | None, _option("Or passes over the data, without replacement.")] = None
    batch_size: Annotated[int | None, _option("Examples for each node. Default: 1.")] = None
    step_size: Annotated[
        list[str] | None,
        _option("Default: a grid that suits the problem.", *groups.LR, metavar="S[,S...]"),
    ] = None
    step_schedule: Annotated[
        str | None, _option("constant, linear, cosine, inverse or step, as in `cosine,warmup=100`.")
    ] = None
    weight_decay: Annotated[float | None, _option(groups.WEIGHT_DECAY)] = None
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
    threads: Annotated[int | None, _running("Default: every core, or OMP_NUM_THREADS.")] = None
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
    grid: Annotated[
        list[str] | None,
        _compare(
            "A row for each value of any option, as in `every=10,50`, `n=16,64` or `alpha=0.1,1`.",
            metavar="KEY=V[,V...]",
        ),
    ] = None
    tune: Annotated[
        list[str] | None,
        _compare("Values of which each row takes its best.", metavar="KEY=V[,V...]"),
    ] = None
    tune_by: Annotated[
        str | None, _compare("A metric, or `rounds-to-target` and the like. Default: train-loss.")
    ] = None
    metrics: Annotated[
        list[str] | None,
        _compare(
            "gradient-norm, node-accuracy, distance-to-optimum or `package.module:function`.",
            metavar="M[,M...]",
        ),
    ] = None
    target: Annotated[
        str | None, _compare("Whose costs to report, as in `'test-accuracy>0.9'`.")
    ] = None
    stop_at_target: Annotated[bool | None, _compare("End a run there.", "--stop-at-target")] = None
    keep_parameters: Annotated[
        bool | None, _compare("Save each run's final models.", "--keep-parameters")
    ] = None
    links: Annotated[
        str | None, _compare("A table of links, on which to model the time.", metavar="NETWORK")
    ] = None
    compute: Annotated[str | None, _compare("A node's time for a minibatch, as in `25ms`.")] = None
    parameters: Annotated[
        int | None, _compare("The size of the model to send. Default: its own.", **groups.COUNT)
    ] = None


def simulate(
    topologies: Annotated[list[str] | None, groups.TOPOLOGIES] = None,
    *,
    config: Annotated[
        Path | None, _running("A TOML file of these options. Flags take precedence.")
    ] = None,
    against: Annotated[
        str,
        _show(
            "Curves against rounds, epochs, bytes or seconds; or a final value "
            "against Q or an option of the grid."
        ),
    ] = "rounds",
    show: Annotated[str | None, _show("The metrics to draw.", metavar="M[,M...]")] = None,
    panels: Annotated[
        str | None, _show("A panel for each value of an option, topology or algorithm.")
    ] = None,
    versus: Annotated[
        str | None, _show("Paired differences from an algorithm, a topology or `KEY=V`.")
    ] = None,
    forecast: Annotated[bool, _show("Draw forecasts over the curves.", "--forecast")] = False,
    as_json: groups.Json = False,
    sweep_options: SweepOptions,
    link_options: LinkOptions,
    data_options: DataOptions,
    constants: ConstantOptions,
    gossip_options: GossipOptions,
) -> None:
    """Train, and show each topology and algorithm at its best learning rate.

    Example: `eigengossip simulate ring:16 torus:4x4 --lr 0.3,1,3 --seeds 3 -o out`

    The default is decentralized SGD for logistic regression on the embedded digits.
    """
    flags = given(sweep_options, link_options, data_options, constants, gossip_options)
    files = [Path(word) for word in topologies or () if word.lower().endswith(".toml")]
    if len(files := files + ([config] if config else [])) > 1:
        raise ValueError("A sweep has one TOML file; run the others after it.")
    if named := [word for word in topologies or () if not word.lower().endswith(".toml")]:
        flags["topologies"] = named
    arguments = eg.load_experiment(*files, **flags)
    out = Path(arguments["out"]).expanduser() if "out" in arguments else None
    varied = [key.replace("_", "-") for key in arguments.get("grid", ())]
    gains = "q", "noise-gain", "algorithm-noise-gain", "gap-bound"
    against = choice("axis", against, [*AXES, *gains, *varied])
    if panels:
        choice("kind of panels", panels, [*varied, "faults", "topology", "algorithm"])
    if out is None and (forecast or against != "rounds" or show or panels):
        raise ValueError(
            "--forecast, --against, --show and --panels are for the figure; add -o FOLDER."
        )
    _require_drawable(arguments, against, show)
    announced = groups.announce(arguments["topologies"], arguments["problem"])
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
        curves = partial(eg.plot_curves, sweep, forecasts=overlay, panels=panels)
        if against in AXES:
            drawn = {"curves": curves(against=against, metrics=show)}
        else:
            metric = show or _tuned_metric(sweep)
            final = eg.plot_final(sweep, against=against, metric=metric, panels=panels)
            drawn = {"curves": curves(), "final": final}
        for name, suffix in product(drawn, ("png", "pdf")):
            canvas.save(drawn[name], out / f"{name}.{suffix}")
        for suffix in "md", "tex":
            eg.tabulate(sweep, versus=versus).save(out / f"summary.{suffix}")
        caveats = list(dict.fromkeys(note for each in overlay for note in each.notes))
    if as_json:
        print_json([row.as_dict() for row in rows])
    elif rows:
        _print(sweep)
        if versus:
            _print_differences(sweep, versus)
    for note in [
        *(note for note in sweep.notes if note not in announced),
        *sweep.advice(),
        *caveats,
    ]:
        notice(note)
    if out and rows:
        notice(f"{', '.join(name for name in FILES if (out / name).exists())} in {out}", "Saved")
    if not sweep.complete:
        raise typer.Exit(INTERRUPTED)


def _require_drawable(arguments: Mapping[str, Any], against: str, show: str | None) -> None:
    """Refuse before the training a figure that could not be drawn after it."""
    if against == "seconds" and "links" not in arguments:
        raise ValueError("--against seconds needs a model of the time; add --links and --compute.")
    known = [*NAMES, *measures_of(arguments.get("metrics")), *(() if against in AXES else COSTS)]
    for name in show.split(",") if show else ():
        name_among(name, known)


def _tuned_metric(sweep: eg.Sweep) -> str:
    return sweep.settings.get("tune_by", "train_loss").rpartition(":")[2]


def _print(sweep: eg.Sweep) -> None:
    rows = list({row.label: row for row in sweep.summary()}.values())  # A baseline comes once.
    options = dict.fromkeys(key for row in rows for key in row.options if key != "step_size")
    extra = [key for key in rows[0].extra if not key.endswith("_stderr")]
    has_outer = "outer" not in options and any(row.outer for row in rows)
    table = [
        {
            "topology": row.trained_on,
            "algorithm": value_of(row, "algorithm"),
            **({"outer": row.outer or "-"} if has_outer else {}),
            **{key.replace("_", "-"): str(row.options.get(key, "-")) for key in options},
            "noise gain Q": figure(row.noise_gain, row.noise_gain_error),
            "algorithm's gain": figure(row.algorithm_noise_gain, row.algorithm_noise_gain_error),
            "(1-p)/p": figure(row.gap_bound),
            "lr": f"{row.step_size:g}" if row.status == "ok" else "diverged",
            "train loss": figure(row.train_loss, row.train_loss_stderr),
            "node loss": figure(row.node_loss, row.node_loss_stderr),
            "consensus error": figure(row.consensus_error, row.consensus_error_stderr),
            "test loss": figure(row.test_loss, row.test_loss_stderr),
            "accuracy %": figure(100 * row.test_accuracy, 100 * row.test_accuracy_stderr),
            **{
                key.replace("_", " "): figure(row.extra[key], row.extra[f"{key}_stderr"])
                for key in extra
            },
            "kB/round": figure(row.bytes_per_round / 1000, digits=3),
            "ms/round": figure(1000 * row.seconds_per_round, digits=3),
        }
        for row in rows
    ]
    plain = all(row.algorithm == "dsgd" for row in rows)
    hidden = {"algorithm", "algorithm's gain", "kB/round"} if plain else {"(1-p)/p"}
    hidden |= {"node loss", "(1-p)/p"} if "context" in sweep.settings else {"test loss"}
    hidden |= {"accuracy %"} if all(line["accuracy %"] == "-" for line in table) else set()
    hidden -= {"test loss"} if "test" in _tuned_metric(sweep) else set()
    kept = [{key: cell for key, cell in line.items() if key not in hidden} for line in table]
    print_table(kept, labels=len({"topology", "algorithm"} - hidden) + has_outer + len(options))
    counts = sorted({row.seeds for row in rows})
    spread = f"mean ± standard error of {' or '.join(map(str, counts))} seeds"
    print(f"\nFinal values at the best learning rate: {'one seed' if counts == [1] else spread}.")


def _print_differences(sweep: eg.Sweep, versus: str) -> None:
    metric = _tuned_metric(sweep)
    table = [
        {
            "row": it.label,
            "less": it.versus,
            metric.replace("_", " "): figure(it.mean, it.stderr),
            "95% interval": f"{figure(it.low, digits=3)} to {figure(it.high, digits=3)}",
        }
        for it in sweep.differences(versus, metric)
    ]
    if table:
        print()
        print_table(table, labels=2)

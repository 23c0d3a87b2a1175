"""``eigengossip train`` and ``eigengossip probe``, which run as the ranks of a job."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import eigengossip as eg
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.cli import groups
from eigengossip.cli.groups import DataOptions, GossipOptions, given
from eigengossip.cli.output import notice, print_json, print_table
from eigengossip.experiments.settings import PLANNED
from eigengossip.io.display import figure
from eigengossip.runtime.network.addresses import JOB, LISTEN, SITE, SITES, sites_of

_option, _job, _sites = map(groups.panel, ("Training", "Job", "Sites"))
Device = Annotated[str, _job("cpu, or cuda for each rank's own GPU.")]
Timeout = Annotated[
    float | None,
    _job(
        "Seconds to wait for another node. Default: 300; 3600 for sites to start. "
        "With --survive, for a heartbeat: 15."
    ),
]


@dataclass(frozen=True)
class SiteOptions:
    """Which site this is, and where the others are."""

    site: Annotated[int | None, _sites(f"Which of the sites this is, from 0. Or set {SITE}.")] = (
        None
    )
    sites: Annotated[
        str | None,
        _sites(
            f"Where the others reach each site, or - if it only dials out. Or set {SITES}.",
            metavar="HOST:PORT,...",
        ),
    ] = None
    listen: Annotated[
        str | None,
        _sites(
            f"Where this site listens, if not at its own port. Or set {LISTEN}.",
            metavar="HOST:PORT",
        ),
    ] = None
    job: Annotated[str | None, _sites(f"A name that all sites must share. Or set {JOB}.")] = None


@dataclass(frozen=True)
class TrainOptions:
    """The arguments of `eigengossip.torch.train`."""

    step_size: Annotated[float | None, _option("Required, unless a plan gives it.", *groups.LR)] = (
        None
    )
    algorithm: Annotated[str | None, _option("One of `simulate`'s. Default: dsgd.")] = None
    rounds: Annotated[int | None, _option("Default: 2000.", **groups.COUNT)] = None
    batch_size: Annotated[int | None, _option("Examples for each rank. Default: 1.")] = None
    step_schedule: Annotated[str | None, _option("As for `simulate`.")] = None
    weight_decay: Annotated[float | None, _option(groups.WEIGHT_DECAY)] = None
    seed: Annotated[int | None, _option("Default: 0.")] = None
    dtype: Annotated[str | None, _option("float32 (the default) or float64.")] = None
    evaluations: Annotated[int | None, _option("Points on the curve. Default: 5.")] = None
    checkpoint_rounds: Annotated[int | None, _option("Between checkpoints. Default: 500.")] = None


def train(
    topology: Annotated[str, groups.TOPOLOGIES],
    *,
    out: Annotated[
        Path | None,
        groups.output("A folder for the model, from which a job resumes.", "--out", "-o"),
    ] = None,
    device: Device = "cpu",
    timeout: Timeout = None,
    site_options: SiteOptions,
    survive: Annotated[
        bool, _sites("Go on while nodes die, freeze and come back.", "--survive")
    ] = False,
    min_sites: Annotated[
        int | None, _sites("With --survive, the sites that a start needs. Default: all.")
    ] = None,
    as_json: groups.Json = False,
    train_options: TrainOptions,
    data_options: DataOptions,
    gossip_options: GossipOptions,
) -> None:
    """Train for real, with a process for each node.

    Example: `torchrun --nproc-per-node 4 -m eigengossip train ring:4 --lr 0.5`

    Or start it at each site, with `--site` and `--sites`. A plan brings its own model, data and
    settings, which flags override.
    """
    import torch.distributed as dist

    from eigengossip.runtime.membership.launch import TIMEOUT, join_as
    from eigengossip.torch import train

    options, is_site = given(train_options), bool(sites_of(**vars(site_options)))
    with nullcontext() if is_site else _only_rank_0_prints():
        gossip = eg.topology(topology, **given(gossip_options))
        wait = TIMEOUT if survive else timeout or TIMEOUT
        place = device if is_site else join_as(gossip, device, survive=survive, timeout=wait)
        flags = given(data_options) | {key: options[key] for key in options.keys() & PLANNED}
        experiment = eg.load_experiment(topologies=gossip, device=str(place), **flags)
        groups.announce(experiment["topologies"], problem := experiment["problem"])
    reports = False

    def progress(rounds: int, metrics: eg.Metrics) -> None:
        nonlocal reports
        reports = True
        notice(f"train loss {figure(metrics.train_loss)}", f"Round {rounds:,}")

    def monitor(stats: Any) -> None:
        if is_site or dist.get_rank() == 0:
            notice(str(stats), f"Round {stats.rounds:,}")

    options |= vars(site_options) | {"monitor": monitor, "min_sites": min_sites}
    options["algorithm"] = one_algorithm(experiment.get("algorithm", "dsgd"), clock=True)
    run = train(
        gossip, problem, **options, out=out, timeout=timeout, survive=survive, progress=progress
    )
    if reports or is_site or dist.get_rank() == 0:
        _report(run, as_json)
        if out and run.status == "ok":
            notice(f"model.pt, curve.csv and checkpoints in {out}", "Saved")
    if run.status == "diverged":
        raise typer.Exit(1)


def probe(
    *,
    out: Annotated[
        Path | None, groups.output("A .csv file for `plan` and `design`.", "--out", "-o")
    ] = None,
    seconds: Annotated[float, _job("The least time to test each bandwidth.")] = 0.5,
    device: Device = "cpu",
    timeout: Timeout = None,
    site_options: SiteOptions,
    no_route: Annotated[
        list[str] | None,
        _sites("Two sites that cannot reach each other. Repeat it.", metavar="I,J"),
    ] = None,
    as_json: groups.Json = False,
) -> None:
    """Measure the latency and the bandwidth between every two ranks or sites.

    Example: `torchrun --nproc-per-node 4 -m eigengossip probe -o links.csv`

    Or start it at each site, with `--site` and `--sites`.
    """
    import torch.distributed as dist

    from eigengossip.torch import probe

    pairs = [list(map(groups.count, pair.replace(",", " ").split())) for pair in no_route or ()]
    options: dict[str, Any] = vars(site_options) | {"timeout": timeout, "no_route": pairs}
    links = probe(out, seconds=seconds, device=device, **options)
    if not sites_of(**vars(site_options)) and dist.get_rank():
        return
    if as_json:
        print_json([link._asdict() for link in links])
    else:
        headings = "ranks", "one-way latency, ms", "bandwidth, Mbit/s"
        cells = [(f"{a} and {b}", figure(ms, digits=3), figure(rate)) for a, b, ms, rate in links]
        print_table([dict(zip(headings, row, strict=True)) for row in cells])
        print("\nEstimates from short tests of each pair. The bandwidth is that of the slower way.")
    notice(*((str(out), "Saved") if out else ("Nothing was saved; -o FILE.csv keeps the table.",)))


def launch(
    script: Annotated[list[str], typer.Argument(help="A Python script, and its own arguments.")],
    *,
    ranks: Annotated[int, _job("How many processes to start, as one for each GPU.")] = 1,
) -> None:
    """Start a site's ranks on this machine, as torchrun would, but listening on loopback alone.

    Example: `eigengossip launch --ranks 2 examples/gossip_training.py ring:2 out`

    If one rank fails, the others are stopped. SIGTERM is passed on to all.
    """
    from eigengossip.runtime.membership.ranks import run_ranks

    raise typer.Exit(run_ranks(ranks, script))


def key() -> None:
    """Print the key that sites use to prove themselves to each other, and to encrypt.

    Example: `eigengossip key`

    Give it to every other site as `EIGENGOSSIP_KEY`, or in the same file: `eigengossip/key` in the
    user's configuration folder. That is made on first use. Whoever has the key can join the job.
    """
    from eigengossip.runtime.network.key import key_in_use

    print(key_in_use().text)


@contextmanager
def _only_rank_0_prints() -> Iterator[None]:
    """Leave notices to rank 0, since all ranks would give the same."""
    with redirect_stderr(sys.stderr if os.environ.get("RANK", "0") == "0" else io.StringIO()):
        yield


def _report(run: eg.Run, as_json: bool) -> None:
    final, rounds = run.curve.final, int(run.curve.rounds[-1])
    pace = run.training_seconds / max(1, rounds)
    if as_json:
        keys = "topology", "algorithm", "nodes", "step_size", "status", "engine", "bytes_per_round"
        named = {key: getattr(run, key) for key in keys}
        print_json(named | final.named() | {"rounds": rounds, "seconds_per_round": pace})
        return
    row = {
        "topology": run.trained_on,
        "algorithm": run.algorithm,
        "ranks": str(run.nodes),
        "rounds": f"{rounds:,}",
        "train loss": figure(final.train_loss),
        "node loss": figure(final.node_loss),
        "consensus error": figure(final.consensus_error),
        "test loss": figure(final.test_loss),
        "accuracy %": figure(100 * final.test_accuracy),
        "kB/round": figure(run.bytes_per_round / 1000, digits=3),
        "ms/round": figure(1000 * pace, digits=3),
    }
    print_table([row], labels=2)
    if run.status == "diverged":
        notice("The run diverged; try a smaller learning rate.")

"""Design weights, links or schedules for a low noise gain Q.

Example: `eigengossip design weights tree:31 -o weights.json`

`eigengossip design COMMAND --help` has an example of each.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.design_common import Common
from eigengossip.cli.groups import BatchSize, DataOptions
from eigengossip.cli.output import notice
from eigengossip.io.files import write_csv
from eigengossip.theory.loss.formula import PARAMETERS, ROUNDS

_design, _search = groups.panel("Design"), groups.panel("Search")
_NETWORK = typer.Argument(metavar="NETWORK", help="A network file or a spec.", show_default=False)
Network = Annotated[str, _NETWORK]
Allowed = Annotated[str | None, _NETWORK]
Out = Annotated[Path | None, groups.output("A .json file that every command takes.", "--out", "-o")]
Nodes = Annotated[int | None, _design("Instead of a network: any pair may talk.")]
Degree = Annotated[int | None, _design("The most links at a node.")]
Algorithm = Annotated[
    str | None, _design("Design for this algorithm's noise gain or loss, such as `diloco`.")
]
Rounds = Annotated[int, _design("The job's steps, for the loss.", **groups.COUNT)]
Parameters = Annotated[int, _design("The model's size, for the loss.", **groups.COUNT)]
Seed = Annotated[int, _search("For random choices, and for the partition of data.")]


def weights(
    network: Network,
    *,
    out: Out = None,
    objective: Annotated[
        str | None,
        _design(
            "noise (Q, the default), gap (fastest mixing), loss (of a language model), or blend: "
            "sigma^2 Q + zeta^2 (1-p)/p^2, from `--noise` and `--heterogeneity` or from `--data`."
        ),
    ] = None,
    algorithm: Algorithm = None,
    rounds: Rounds = ROUNDS,
    parameters: Parameters = PARAMETERS,
    signed: Annotated[bool, _design("Allow negative weights.", "--signed")] = False,
    damping: Annotated[
        float, _design("gamma: below 1, slow modes count less, as at a finite step size.")
    ] = 1.0,
    start: Annotated[str | None, _search("An earlier design to start from.")] = None,
    tolerance: Annotated[
        float | None, _search("The gap to prove. Default: 1e-4, or 0.01 above 500 nodes.")
    ] = None,
    noise: Annotated[float | None, _design("sigma. Default: 1.")] = None,
    heterogeneity: Annotated[float | None, _design("zeta. Default: 0.")] = None,
    batch_size: BatchSize = 1,
    seed: Seed = 0,
    common: Common,
    data_options: DataOptions,
) -> None:
    """Find the best weights on a network's links, with a proof.

    Example: `eigengossip design weights tree:31 -o weights.json`
    """
    gossip, given = common.load(network, out), {"noise": noise, "heterogeneity": heterogeneity}
    stated: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    problem: eg.Problem | eg.Constants | None = eg.Constants(**stated) if stated else None
    if groups.given(data_options):
        if stated:
            raise ValueError("Data give sigma and zeta; leave out --noise and --heterogeneity.")
        problem = data_options.load("logistic")
    design = common.search(
        eg.design.weights,
        gossip,
        objective=objective,
        algorithm=groups.algorithm(algorithm),
        rounds=rounds,
        parameters=parameters,
        problem=problem,
        batch_size=batch_size,
        damping=damping,
        signed=signed,
        start=start,
        tolerance=tolerance,
        seed=seed,
    )
    common.report(design, out)


def graph(
    network: Allowed = None,
    *,
    out: Out = None,
    nodes: Nodes = None,
    degree: Degree = None,
    edges: Annotated[int | None, _design("The most links in all.")] = None,
    algorithm: Algorithm = None,
    objective: Annotated[
        str | None, _design("noise (the default), or loss of a language model.")
    ] = None,
    rounds: Rounds = ROUNDS,
    parameters: Parameters = PARAMETERS,
    directed: Annotated[
        bool, _design("Let messages go one way, if all pairs may talk.", "--directed")
    ] = False,
    require: Annotated[
        list[str] | None,
        _design("A link that must be there, as `A,B`, or a file of them; may be repeated."),
    ] = None,
    labels: Annotated[
        Path | None,
        _design("A table of each node's class counts or shares. Or give `--partition`."),
    ] = None,
    noise: Annotated[
        float, _design("With labels: gradient noise, against the pull of one class.")
    ] = 1.0,
    effort: Annotated[float, _search("Multiplies the length of the search.")] = 1.0,
    seed: Seed = 0,
    common: Common,
    data_options: DataOptions,
) -> None:
    """Choose links and weights, under a limit on the degree or on the number of links.

    Example: `eigengossip design graph --nodes 12 --degree 3 -o graph.json`
    """
    gossip = common.load(network, out)
    shares: Any = labels
    if groups.given(data_options):
        if labels:
            raise ValueError("--labels and --data both give the labels; leave one out.")
        count = gossip.n if gossip else nodes or 2
        shares = eg.design.label_shares(
            replace(data_options, model=None).load("logistic"), count, seed=seed
        )
    design = common.search(
        eg.design.graph,
        gossip,
        nodes=nodes,
        degree=degree,
        edges=edges,
        objective=objective,
        algorithm=groups.algorithm(algorithm),
        rounds=rounds,
        parameters=parameters,
        directed=directed,
        required=[pair for text in require or [] for pair in _pairs(text)],
        labels=shares,
        noise=noise,
        effort=effort,
        seed=seed,
    )
    common.report(design, out)


def front(
    network: Network,
    *,
    out: Annotated[
        Path | None, groups.output("A folder for the designs and front.csv.", "--out", "-o")
    ] = None,
    cost: Annotated[str | None, _design("Which of the links' numbers is the cost.")] = None,
    transfer: Annotated[
        float, _design("The time to send one message, in the unit of the costs.")
    ] = 0.0,
    routed: Annotated[
        bool, _design("Let any pair talk, along the cheapest path.", "--routed")
    ] = False,
    degree: Degree = None,
    points: Annotated[int, _design("How many times to design for.")] = 12,
    seed: Seed = 0,
    common: Common,
) -> None:
    """Trade Q against the time of a round, given the links' costs.

    Example: `eigengossip design front latencies.csv --transfer 10 -o front`
    """
    gossip = common.load(network)
    if out and out.is_file():
        raise ValueError(f"{out} is a file, and a front needs a folder; give another name.")
    if routed:
        gossip = eg.design.routed(gossip, cost=cost)
    settings = {"cost": cost, "transfer": transfer, "degree": degree, "points": points}
    found = common.search(eg.design.front, gossip, **settings, seed=seed)
    rows, count = found.compare(), len(found.points)
    if out:
        for point in found.points:
            eg.save_topology(point.gossip, out / f"{point.gossip.name}.json")
        write_csv(out / "front.csv", list(rows[0]), map(dict.values, rows))
        notice(f"front.csv, and front-1.json to front-{count}.json, in {out}", "Saved")
        if (stale := out / f"front-{count + 1}.json").exists():
            notice(f"{stale.name} and any after it are left from an earlier front.")
    summary = {"points": rows[:count], "baselines": rows[count:]}
    remarks = ["The baselines have Metropolis weights."] if summary["baselines"] else []
    common.show(found, summary, rows, remarks)
    common.finish(found)


def links(
    network: Network,
    *,
    count: Annotated[int, _design("How many additions and removals to list.")] = 5,
    common: Common,
) -> None:
    """Rank which single link to add or remove.

    Example: `eigengossip design links line:12 --count 3`
    """
    ranking = common.search(eg.design.links, common.load(network), count=count)
    rows = ranking.compare()
    common.show(ranking, {"edits": rows}, rows, ["The ranking is by Q with Metropolis weights."])
    common.finish(ranking)


def schedule(
    network: Network,
    *,
    out: Out = None,
    budget: Annotated[
        float, _design("The expected share of the matchings that are on in a round.")
    ] = 0.5,
    objective: Annotated[
        str, _design("noise (the true Q), or gap (MATCHA as published).")
    ] = "noise",
    signed: Annotated[
        bool | None,
        _design(
            "Whether weights may be negative. By default, only MATCHA's may.",
            "--signed/--non-negative",
        ),
    ] = None,
    common: Common,
) -> None:
    """Switch matchings on at random, within a budget.

    Example: `eigengossip design schedule grid:3x3 --budget 0.5 -o schedule.json`
    """
    gossip = common.load(network, out, static=False)
    settings = {"budget": budget, "objective": objective, "signed": signed}
    common.report(common.search(eg.design.schedule, gossip, **settings), out)


def periodic(
    network: Allowed = None,
    *,
    out: Out = None,
    nodes: Nodes = None,
    peers: Annotated[int, _design("The most that a node talks to in a round.")] = 1,
    directed: Annotated[
        bool,
        _design(
            "Whether messages may go one way, if all pairs may talk.", "--directed/--undirected"
        ),
    ] = True,
    common: Common,
) -> None:
    """Design rounds that repeat, with few peers in each.

    Example: `eigengossip design periodic --nodes 10 --peers 2 -o rounds.json`
    """
    gossip = common.load(network, out, static=False)
    settings = {"nodes": nodes, "peers": peers, "directed": directed}
    common.report(common.search(eg.design.periodic, gossip, **settings), out)


def _pairs(text: str) -> Iterable[Iterable[str]]:
    if Path(text).is_file():
        listed = eg.topology(Path(text)).network
        return [list(map(listed.name_of, link)) for link in listed.links.tolist()]
    if text.count(",") != 1:
        raise ValueError(
            f"--require takes two nodes as A,B or a file of links, not {text!r}; give a node by "
            "its number if its name has a comma."
        )
    return [text.split(",")]

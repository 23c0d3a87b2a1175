"""Groups of options that several commands take."""

import inspect
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from fractions import Fraction
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

import eigengossip as eg
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.cli.output import notice
from eigengossip.experiments.building import build_problem, own_algorithms
from eigengossip.gossip.building.build import several
from eigengossip.problems.task import Problem
from eigengossip.simulation.sweep import assumptions


def count(text: str | int) -> int:
    """Read a whole number, which may have an exponent, or end in k, M, B or T.

    >>> count("1.3B"), count("25e6")
    (1300000000, 25000000)
    """
    found = re.fullmatch(r"(-?\d+(?:_\d+)*(?:\.\d+)?(?:e\d\d?)?) ?([kmbt]?)", str(text).lower())
    if not found or (value := Fraction(found[1]) * 1000 ** " kmbt".index(found[2] or " ")) % 1:
        raise typer.BadParameter(f"{text!r} is not a whole number, such as 5000, 1e6 or 1.3B.")
    return int(value)


#: Makes an option read whole numbers that may have an exponent.
COUNT: dict[str, Any] = {"parser": count, "metavar": "N"}
TOPOLOGIES = typer.Argument(
    metavar="TOPOLOGY",
    help="A network file, or a spec such as `ring:64`, `torus:8x8` or `regular:64,degree=4`.",
    show_default=False,
)
Topologies = Annotated[list[str], TOPOLOGIES]
#: The names of the flag for the step size, which is the learning rate.
LR = "--step-size", "--lr", "--learning-rate"
WEIGHT_DECAY = "Default: 0.01 for adamw, 0.1 for muon, and otherwise 0."


def panel(title: str) -> Callable[..., Any]:
    """Return what makes options, from their help and any names, under one heading."""

    def option(text: str, *names: str, **more: Any) -> Any:
        return typer.Option(*names, help=text, rich_help_panel=title, **more)

    return option


output, problem_option, constant_option = map(panel, ("Output", "Problem", "Constants"))
link_option, _gossip = panel("Links"), panel("Every topology")
Json = Annotated[bool, output("Print JSON instead of a table.", "--json")]
BatchSize = Annotated[int, problem_option("Examples in each node's minibatch.")]


@dataclass(frozen=True)
class GossipOptions:
    """The arguments of `eigengossip.topology`."""

    weights: Annotated[
        str | None, _gossip("metropolis (the default), max-degree, best-constant or lazy.")
    ] = None
    bulk: Annotated[
        float | None, _gossip("Set every eigenvalue after the second to this value.")
    ] = None
    drop: Annotated[float | None, _gossip("The chance that a link fails in a round.")] = None
    steps: Annotated[int | None, _gossip("Gossip steps in each round.")] = None
    chebyshev: Annotated[bool | None, _gossip("Accelerate those steps.", "--chebyshev")] = None
    local_steps: Annotated[int | None, _gossip("Gossip once in so many rounds.")] = None
    largest_component: Annotated[
        bool | None, _gossip("Keep the largest connected part.", "--largest-component")
    ] = None
    read_as: Annotated[
        str | None, _gossip("What a file holds: weights, adjacency, costs or edges.")
    ] = None
    directed: Annotated[
        bool | None, _gossip("Whether links are one-way.", "--directed/--undirected")
    ] = None
    signed: Annotated[bool | None, _gossip("Accept negative weights.", "--signed")] = None
    repair: Annotated[bool | None, _gossip("Repair weights that were rounded.", "--repair")] = None

    def load(self, sources: list[str]) -> list[eg.Gossip]:
        """Build the topologies, and say what was assumed."""
        gossips = several([eg.topology(source, **asdict(self)) for source in sources])
        announce(gossips)
        return gossips


@dataclass(frozen=True)
class DataOptions:
    """The arguments of `eigengossip.logistic`, `eigengossip.ridge` and `eigengossip.load_data`."""

    model: Annotated[
        str | None,
        problem_option(
            "logistic, ridge, quadratic, mlp, lenet, `gpt,layers=2,width=64,heads=4,context=64`, "
            "`hf:NAME,context=128` or `package.module:factory`."
        ),
    ] = None
    data: Annotated[
        str | None,
        problem_option(
            "digits (the default), mnist, fashion-mnist, cifar10, a folder or a file. For a "
            "language model: text, JSON Lines, Parquet, tokens, or stdlib (the default)."
        ),
    ] = None
    l2: Annotated[float | None, problem_option("Adds l2/2 times the squared norm. Default: 0.")] = (
        None
    )
    partition: Annotated[
        str | None,
        problem_option(
            "shared (the default), iid, or the non-IID sorted, shards:2 and dirichlet:0.1."
        ),
    ] = None
    label: Annotated[
        str | None, problem_option("The name or number of a CSV file's label column.")
    ] = None
    targets: Annotated[str | None, problem_option("Whether targets are classes or values.")] = None
    autocast: Annotated[
        bool | None, problem_option("Compute a network's gradients in bfloat16.", "--autocast")
    ] = None
    compile: Annotated[bool | None, problem_option("Use torch.compile.", "--compile")] = None

    def load(self, default: str, *constants: "ConstantOptions") -> Problem:
        """Build the problem, and say what was assumed."""
        problem = build_problem(default, given(self, *constants))
        announce([], problem)
        return problem


@dataclass(frozen=True)
class ConstantOptions:
    """The arguments of `eigengossip.quadratic`."""

    dimension: Annotated[int | None, constant_option("Of the quadratic. Default: 10.")] = None
    smoothness: Annotated[
        float | None, constant_option("L, the largest curvature. Default: 1.")
    ] = None
    strong_convexity: Annotated[
        float | None,
        constant_option(
            "mu, the least curvature. Default: L / 10 for a quadratic, and otherwise 0."
        ),
    ] = None
    noise: Annotated[
        float | None,
        constant_option("sigma, the gradient noise; for a quadratic, of one example. Default: 1."),
    ] = None
    heterogeneity: Annotated[
        float | None, constant_option("zeta, how non-IID the gradients are. Default: 0.")
    ] = None
    squared_distance: Annotated[
        float | None, constant_option("r0, from the start to the optimum. Default: 1.")
    ] = None


@dataclass(frozen=True)
class LinkOptions:
    """The arguments of `eigengossip.read_links`."""

    bandwidth: Annotated[str | None, link_option("Each node's uplink, as in `100Mbit`.")] = None
    latency: Annotated[str | None, link_option("The same for all links, as in `20ms`.")] = None
    latency_unit: Annotated[str | None, link_option("Of the file: ms, s, us or km.")] = None
    round_trip: Annotated[
        bool | None, link_option("Whether latencies are there and back.", "--round-trip/--one-way")
    ] = None
    bandwidth_unit: Annotated[str | None, link_option("Of the file, as in `Mbit`.")] = None
    cost: Annotated[str | None, link_option("Which of the links' numbers is the latency.")] = None
    bandwidth_column: Annotated[
        str | None, link_option("Which is the bandwidth, or which file.")
    ] = None
    sites: Annotated[
        str | None,
        link_option(
            "A table of each site's speed, ranks, uplink and prices.",
            "--site-table",
            metavar="FILE",
        ),
    ] = None
    egress: Annotated[float | None, link_option("Dollars for each GB that a site sends.")] = None
    gpu_memory: Annotated[str | None, link_option("That of each GPU, as in `80GB`.")] = None
    no_route: Annotated[
        list[str] | None, link_option("Two sites that cannot talk. May be repeated.", metavar="A,B")
    ] = None


def given(*groups: Any) -> dict[str, Any]:
    """Return the options of these groups that the user set."""
    return {
        key: value for g in groups for key, value in asdict(g).items() if value not in (None, [])
    }


def announce(gossips: list[eg.Gossip], problem: Problem | None = None) -> list[str]:
    """Say what was assumed in reading the input, and return what was said."""
    notes = assumptions(gossips, problem)
    notes += [
        f"{gossip.name} is disconnected; --largest-component keeps its largest part."
        for gossip in gossips
        if not gossip.connected
        and gossip.network.link_count
        and gossip.period == 1
        and gossip.symmetric
    ]
    for note in notes:
        notice(note)
    return notes


def protect(source: str, out: Path | None) -> None:
    """Refuse to write over the file that a topology came from."""
    read = Path(source if Path(source).exists() else source.partition(",")[0])
    if out and out.exists() and read.exists() and out.samefile(read):
        raise ValueError(f"{out} is the file being read; choose another name for the result.")


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass argument in its place, and gather them again."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if is_dataclass(parameter.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command, assigned=("__name__", "__doc__"))
    def flat(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field: arguments.pop(field) for field in fields[name]})
        command(**arguments)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, own in signature.parameters.items()
        for parameter in (fields[name].values() if name in groups else [own])
    ]
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    return flat


def algorithm(text: str | None) -> "eg.Algorithm | None":
    """Return the one algorithm that a flag names, which may be the user's own."""
    return None if text is None else one_algorithm(own_algorithms(text))

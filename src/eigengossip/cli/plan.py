"""``eigengossip plan``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import eigengossip as eg
from eigengossip.algorithms.options import parsed
from eigengossip.cli import groups
from eigengossip.cli.groups import (
    ConstantOptions,
    DataOptions,
    GossipOptions,
    LinkOptions,
    given,
    link_option,
    panel,
)
from eigengossip.cli.output import notice, print_json, print_table, printable, status_line
from eigengossip.experiments.building import build_problem, own_algorithms
from eigengossip.problems.variants import is_named

_WORST = 3  # of the sites, and of the links, whose loss is printed
_model, _target, _search = map(panel, ("Your model", "Target", "Search"))


@dataclass(frozen=True)
class PlanOptions:
    """The arguments of `eigengossip.plan`."""

    target_loss: Annotated[float | None, _target("For the nodes' own models.")] = None
    target_accuracy: Annotated[float | None, _target("Or an accuracy, from 0 to 1.")] = None
    rounds: Annotated[
        int | None,
        _target(
            "Or the job's length: the target is the loss of DDP after so many steps.",
            **groups.COUNT,
        ),
    ] = None
    max_rounds: Annotated[
        int | None,
        _target("Stop a run after so many. Default: 10 times all-reduce's.", **groups.COUNT),
    ] = None
    batch_size: Annotated[int | None, _model("Examples for each node. Default: 16.")] = None
    parameters: Annotated[
        int | None,
        _model("The size of the model, as in `1.3B`. Default: its own.", **groups.COUNT),
    ] = None
    compute: Annotated[
        str | None, _model("A node's time for a minibatch, as in `25ms`. Default: timed here.")
    ] = None
    algorithm: Annotated[
        list[str] | None,
        _search("Try these as they are, in place of composing one.", metavar="A[,A...]"),
    ] = None
    optimizer: Annotated[
        str | None, _search("Those to try. Default: adamw and muon for a large model.")
    ] = None
    minimize: Annotated[str | None, _search("time (the default) or dollars.")] = None
    transport: Annotated[
        str | None, _search("sites (the default), or group for the ranks of one torchrun.")
    ] = None
    survive: Annotated[
        bool | None, _search("Plan a job that goes on when sites are lost.", "--survive")
    ] = None
    simulate: Annotated[
        bool | None,
        _search(
            "Whether to train candidates. Default: below 100M parameters, and not for hf:NAME.",
            "--simulate/--no-simulate",
        ),
    ] = None
    local_steps: Annotated[
        str | None,
        _search("Rounds between exchanges. Default: 1,4,16,64, or up to 512.", metavar="K[,K...]"),
    ] = None
    routed: Annotated[
        bool | None, _search("Let nodes without a link gossip through others.", "--routed")
    ] = None
    seeds: Annotated[
        int | None, _search("Seeds that judge the best. Default: 8; 3 for neural networks.")
    ] = None
    seed: Annotated[int | None, _search("The seed to tune on. Default: 0.")] = None


def plan(
    networks: Annotated[
        list[str],
        typer.Argument(
            metavar="NETWORK",
            help="Tables of latency or bandwidth, a network file, a spec or a number of nodes.",
        ),
    ],
    *,
    out: Annotated[
        Path | None, groups.output("A folder for plan.json and report.html.", "--out", "-o")
    ] = None,
    as_json: groups.Json = False,
    device: Annotated[str | None, _model("Where to simulate and time: cpu or cuda.")] = None,
    read_as: Annotated[
        str | None, link_option("What a file holds: costs, edges or adjacency.")
    ] = None,
    largest_component: Annotated[
        bool | None, link_option("Keep the largest connected part.", "--largest-component")
    ] = None,
    link_options: LinkOptions,
    plan_options: PlanOptions,
    data_options: DataOptions,
    constants: ConstantOptions,
) -> None:
    """Find who should talk to whom on your links, with what algorithm, and what it will cost.

    Example: `eigengossip plan 4 --latency 50ms --parameters 1.3B --compute 2s -o plan`

    For a large language model it estimates the time to the loss of DDP. With data, candidates are
    trained in the simulator. With `--noise` or `--heterogeneity`, they are ranked by theory.
    """
    if out and out.is_file():
        raise ValueError(f"{out} is a file; give -o a folder, for plan.json and report.html.")
    for network in networks:
        groups.protect(network, out and out / "plan.json")
    reading = given(GossipOptions(largest_component=largest_component, read_as=read_as))
    if reading and any(map(str.isdecimal, networks)):
        raise ValueError("--read-as and --largest-component are for files; leave them out.")
    sources = [eg.topology(it, **reading) if reading else it for it in networks]
    links = eg.read_links(sources, **given(link_options))
    options, flags = given(plan_options), given(data_options)
    if "algorithm" in options:
        options["algorithm"] = own_algorithms(options["algorithm"])
    if "local_steps" in options:
        options["local_steps"] = list(map(groups.count, options["local_steps"].split(",")))
    problem: Any = None
    if given(constants) and flags.get("model") != "quadratic":
        if flags or device or constants.dimension:
            raise ValueError(
                "With constants such as --noise a plan is by theory, and takes no data or model; "
                "leave one kind out, and give a model's size as --parameters."
            )
        problem = eg.Constants(**given(constants))
    elif layout := _large_model(flags, options):
        options |= {"parameters": layout, "simulate": False}
    elif flags or device:
        problem = build_problem(
            "logistic", flags | given(constants) | ({"device": device} if device else {})
        )

    with status_line("Preparing") as show:
        result = eg.plan(links, problem, **options, progress=lambda name: show(name, "Simulating"))
    if out:
        named = flags.keys() & {"model", "data", "label", "targets"}
        eg.save_plan(result, out, **{key: flags[key] for key in named})
    for note in result.notes:
        notice(note)
    if as_json:
        print_json(result.summary())
    else:
        _print(result, str(Path(out or "", "plan.json")))
    if out:
        notice(f"plan.json and report.html in {out}", "Saved")
    elif not as_json:
        notice("Nothing was saved; -o FOLDER keeps the plan, with a report.")


def _print(result: eg.Plan, path: str) -> None:
    from eigengossip.planning import reasons

    best, lines = result.best, result.commands(path)
    own = f" Learning rate: {result.learning_rate:g}." if result.learning_rate else ""
    print(f"Recommended: {printable(best.name)}\n{printable(result.reason)}")
    print(f"Weights: {best.weights}. Algorithm: {best.algorithm}.{own}\n")
    print_table(result.table())
    print(f"\n{reasons.LEGEND}\n{result.method}\n\n{reasons.on_outages(result)}")
    if rows := reasons.outage_table(result):
        sites, links = rows[: 1 + result.links.n], rows[1 + result.links.n :]
        print_table(sites[: 1 + _WORST] + links[:_WORST])
        if max(len(sites) - 1, len(links)) > _WORST:
            print("Those are the worst. The report and --json have all.")
    if lines[-1][1].endswith("train.py"):
        print(
            "\nPut this in train.py, after the model is made:",
            result.script(path),
            "Then run:",
            sep="\n\n",
        )
    else:
        print(f"\nWith a copy of {printable(path)} at each site, run:")
    for site, line in lines:
        print(f"  # {printable(site)}\n  {printable(line)}")
    print(*result.preparations, sep="\n")


def _large_model(flags: dict[str, Any], options: dict[str, Any]) -> "eg.Layout | None":
    """Return the tensors of a model of Transformers that is only to be priced, and not loaded."""
    name = parsed(flags.get("model", ""))[0]
    of_runs = {"target_loss", "target_accuracy", "max_rounds", "seeds", "parameters"}
    if not is_named(name) or options.get("simulate") or options.keys() & of_runs or len(flags) > 1:
        return None
    from eigengossip.torch import layout

    options.pop("batch_size", None)  # which --compute has allowed for
    return layout(name)
